//! Where the input is, and what it has reported that the output does not hold yet.

use std::ops::Range;

use relog_cpu::Trap;
use relog_replay::{Replay, Stop};

use super::Gap;

pub(super) struct Cursor {
    /// The input's count at the last stop.
    pub count: u64,
    /// The last stop, until it is written.
    pub unwritten: Option<Stop>,
    /// A kernel entry that was announced and has not happened yet.
    pub entering: Option<Entering>,
    /// The gap of the input's own that is being crossed.
    pub gap: Option<Gap>,
    pub attempt: Attempt,
}

/// A kernel entry.
pub(super) struct Entering {
    pub trap: Trap,
    /// The arithmetic flags, less any secret.
    pub flags: u8,
}

/// Whether the player can try the next instruction as the input did, should that end in a trap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attempt {
    Repeatable,
    /// It may lack the memory for that: the input tried before a stitch or not at all, or bytes have
    /// been forgotten since. The player is handed the trap instead.
    Unrepeatable,
}

impl Cursor {
    pub fn new(replay: &Replay) -> Self {
        Self {
            count: replay.count(),
            unwritten: None,
            entering: replay.entering().map(Entering::new),
            gap: replay.gap().as_ref().map(kind_of),
            attempt: Attempt::Repeatable,
        }
    }

    /// Notes what a stop says about what comes next.
    pub fn note(&mut self, stop: &Stop) {
        match stop {
            Stop::Entering(trap) => self.entering = Some(Entering::new(*trap)),
            Stop::Gap(times) => self.gap = Some(kind_of(times)),
            Stop::Stitched => self.gap = None,
            _ => {}
        }
    }
}

impl Entering {
    fn new(trap: Trap) -> Self {
        Self { trap, flags: 0 }
    }
}

fn kind_of(missing_times: &Range<u64>) -> Gap {
    if missing_times.is_empty() { Gap::Skip } else { Gap::Cut }
}
