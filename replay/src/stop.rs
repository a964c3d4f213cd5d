//! What a replay reports.

use std::ops::Range;

use relog_cpu::{PhysAddr, Source, Trap, VirtAddr};
pub use relog_devices::Stream;
use relog_introspect::ProcessEvent;

/// Why [`Replay::run`](crate::Replay::run) returned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The count has reached the limit. Every other stop at this count has been reported, except
    /// [`Entering`](Self::Entering) and [`Gap`](Self::Gap), so a count names one state.
    Limit,
    /// The time or position given to [`Replay::stop_at`](crate::Replay::stop_at) has come.
    Time,
    /// The next instruction has a breakpoint. Running on executes it.
    Breakpoint,
    /// The observer stopped the next instruction before it had any effect.
    Stopped,
    /// The next instruction uses a guarded register. Only a step runs it.
    Guarded,
    /// The processor is about to enter the kernel, which counts as one instruction. In a process
    /// slice the kernel is not there, and nothing runs until the next [`Returned`](Self::Returned).
    ///
    /// A [`Trap::Switch`] to another vCPU looks the same. If that is in user mode, `Returned` follows.
    Entering(Trap),
    /// The processor is in user mode again, perhaps in another thread.
    Returned,
    /// The last instruction read this value from outside.
    Supplied(Source, u64),
    /// Time has passed, or memory was [injected](crate::Replay::injected).
    Input,
    /// The guest printed something.
    Output(Output),
    /// Something happened to a process. The [table](crate::Replay::processes) shows it already.
    Process(ProcessEvent),
    /// A kept interval ends here, and these times are missing. Crossing the gap counts as one
    /// instruction. The range is empty where only some instructions are missing, as after redaction.
    Gap(Range<u64>),
    /// The gap is crossed. In a process slice a [`Returned`](Self::Returned) comes before anything runs.
    Stitched,
    /// The recording is over. Running on reports this again.
    End,
}

impl Stop {
    /// Whether the replay's time moves at this stop. These stops are the same instants in a
    /// recording and in its excerpts, whatever limits and breakpoints are set.
    pub fn tells_time(&self) -> bool {
        use Stop::*;
        !matches!(self, Limit | Time | Breakpoint | Stopped | Guarded | Supplied(..))
    }
}

/// What the guest wrote to its console, or a process slice to descriptor 1 or 2.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// Where it belongs.
    pub stream: Stream,
    /// The text, from the replayed memory. Bytes that were redacted are asterisks.
    pub bytes: Vec<u8>,
    /// Where in RAM the bytes are, in order. Empty for the serial port.
    pub ranges: Vec<(PhysAddr, usize)>,
}

/// Bytes within one frame that were written from outside the replayed instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Injected {
    /// The first byte.
    pub phys: PhysAddr,
    /// The number of bytes.
    pub length: usize,
    /// For a change in a process slice, an address of the first byte in the process it was for.
    pub virt: Option<VirtAddr>,
    /// Whether something in the guest wrote the bytes. If not, they only became known or unknown.
    pub changed: bool,
    /// Where a process slice has copied the bytes from: a shared page that is about to be written,
    /// or data that one process sends to another.
    pub copied_from: Option<PhysAddr>,
}
