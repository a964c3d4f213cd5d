//! Names for the stops of one timeline.

use crate::Stop;

/// A stop of one timeline. It is finer than a [`Position`](crate::Position), at which several
/// stops can lie, and unlike one it means nothing to a replay that was opened elsewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    /// The replay's count, which names a state.
    pub count: u64,
    /// Tells apart the events that lead up to that state.
    phase: u32,
}

impl Mark {
    /// All events have been applied, and the next instruction is about to run.
    const READY: u32 = u32::MAX - 1;
    /// What comes next has turned out to be a trap, a gap or the end.
    const LEAVING: u32 = u32::MAX;

    /// Just before the instruction with this count.
    pub fn before(count: u64) -> Self {
        Self { count, phase: Self::READY }
    }

    /// Before the events at this count.
    pub(super) fn opening(count: u64) -> Self {
        Self { count, phase: 0 }
    }

    /// The mark after a replay that was here has made `stop` at `count`.
    pub(super) fn after(self, stop: &Stop, count: u64) -> Self {
        let phase = if count == self.count { self.phase } else { 0 };
        let next = match stop {
            Stop::Limit | Stop::Breakpoint | Stop::Stopped | Stop::Guarded => Self::READY,
            Stop::Entering(_) | Stop::Gap(_) | Stop::End => Self::LEAVING,
            _ => phase.saturating_add(1).min(Self::READY),
        };
        Self { count, phase: phase.max(next) }
    }

    /// Whether more events may come before the next instruction.
    pub(super) fn is_among_events(self) -> bool {
        self.phase < Self::READY
    }

    /// The limit for a run from `now` that must not pass this mark.
    pub fn limit_from(self, now: Self) -> u64 {
        self.count + u64::from(now.count == self.count && self.phase == Self::LEAVING)
    }
}
