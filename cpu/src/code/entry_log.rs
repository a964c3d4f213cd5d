//! The places at which user code has lately been entered, for another engine to follow.

use crate::Frame;

/// The log starts afresh at this length.
const CAPACITY: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct EntryLog {
    recent: Vec<(Frame, u16)>,
    /// The number of entries before those.
    forgotten: u64,
}

impl EntryLog {
    pub(crate) fn push(&mut self, frame: Frame, offset: u16) {
        if self.recent.len() == CAPACITY {
            self.forgotten = self.total();
            self.recent.clear();
        }
        self.recent.push((frame, offset));
    }

    pub(crate) fn total(&self) -> u64 {
        self.forgotten + self.recent.len() as u64
    }

    /// All but the first `seen`, unless some of those have been forgotten.
    pub(crate) fn after(&self, seen: u64) -> Option<&[(Frame, u16)]> {
        self.recent.get(seen.checked_sub(self.forgotten)? as usize..)
    }
}
