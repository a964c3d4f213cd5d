//! What a replay reports.

use std::ops::Range;

use relog_replay::Stop as Inner;

/// Why [`Replay::run`](crate::Replay::run) returned. What a variant carries is internal: match it
/// with `_`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The count has reached the limit. Every other stop at this count has been reported, except
    /// [`Entering`](Self::Entering) and [`Gap`](Self::Gap), so a count names one state.
    Limit,
    /// The time given to [`Replay::stop_at_time`](crate::Replay::stop_at_time) has come.
    Time,
    /// The next instruction has a breakpoint. Running on executes it.
    Breakpoint,
    /// The observer stopped the next instruction before it had any effect.
    Stopped,
    /// The next instruction uses a guarded register.
    Guarded,
    /// The processor is about to enter the kernel, which counts as one instruction. In a process
    /// slice the kernel is not there, and nothing runs until the next [`Returned`](Self::Returned).
    Entering(Detail),
    /// The processor is in user mode again, perhaps in another thread.
    Returned,
    /// The last instruction read a value from outside.
    Supplied(Detail, u64),
    /// Time has passed, or memory was written from outside.
    Input,
    /// The guest printed something.
    Output(Detail),
    /// Something happened to a process. The [table](crate::Replay::processes) shows it already.
    Process(Detail),
    /// A kept interval ends here, or some instructions are missing. Crossing the gap counts as one
    /// instruction.
    Gap(Range<u64>),
    /// The gap is crossed. In a process slice a [`Returned`](Self::Returned) comes before anything runs.
    Stitched,
    /// The recording is over. Running on reports this again.
    End,
}

/// What a [`Stop`] carries. It can be compared, and printed for debugging.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Detail(Inner);

impl Stop {
    /// The supported form of a stop. One that has none is not reported, and the replay runs on.
    pub(super) fn supported(stop: Inner) -> Option<Self> {
        Some(match stop {
            Inner::Limit => Self::Limit,
            Inner::Time => Self::Time,
            Inner::Breakpoint => Self::Breakpoint,
            Inner::Stopped => Self::Stopped,
            Inner::Guarded => Self::Guarded,
            Inner::Entering(_) => Self::Entering(Detail(stop)),
            Inner::Returned => Self::Returned,
            Inner::Supplied(_, value) => Self::Supplied(Detail(stop), value),
            Inner::Input => Self::Input,
            Inner::Output(_) => Self::Output(Detail(stop)),
            Inner::Process(_) => Self::Process(Detail(stop)),
            Inner::Gap(times) => Self::Gap(times),
            Inner::Stitched => Self::Stitched,
            Inner::End => Self::End,
            _ => return None,
        })
    }
}
