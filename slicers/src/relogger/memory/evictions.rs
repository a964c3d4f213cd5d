//! The accesses that the relogger had let go unseen, and must see again.

use std::mem;

use relog_cpu::{Frame, Interest};
use relog_replay::Replay;

/// Rather than evict more frames than this one by one, all are.
const FEW_FRAMES: usize = 512;

#[derive(Default)]
pub(crate) struct Evictions {
    frames: Vec<Frame>,
    /// Frames whose reads may stay unseen.
    written: Vec<Frame>,
    /// Frames whose TLB entries are fine in this gap, and would hide a kept access after it.
    after_gap: Vec<Frame>,
    also: Besides,
    /// Renewed to have the replay evict everything.
    interest: Interest,
}

/// What is to be evicted at the present stop besides single frames.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Besides {
    #[default]
    Nothing,
    UserPages,
    Everything,
}

impl Evictions {
    pub fn push(&mut self, frame: Frame) {
        self.frames.push(frame);
    }

    /// Has a frame's writes seen again. Only for use at a stop.
    pub fn writes(&mut self, frame: Frame) {
        self.written.push(frame);
    }

    /// A frame to evict in the middle of a run.
    #[inline]
    pub fn pop(&mut self) -> Option<Frame> {
        self.frames.pop()
    }

    /// Has a frame evicted when the present gap ends.
    pub fn after_gap(&mut self, frame: Frame) {
        // One more than a few means all.
        if self.after_gap.len() <= FEW_FRAMES {
            self.after_gap.push(frame);
        }
    }

    pub(super) fn end_gap(&mut self) {
        self.frames.append(&mut self.after_gap);
    }

    /// Has every page of user mode evicted. Only for use at a stop.
    pub fn user_pages(&mut self) {
        self.also = self.also.max(Besides::UserPages);
    }

    /// Has every frame evicted. Only for use at a stop.
    pub fn everything(&mut self) {
        self.also = Besides::Everything;
    }

    pub fn interest(&self) -> Interest {
        self.interest
    }

    /// Carries out all that is due, at a stop.
    pub fn apply(&mut self, replay: &mut Replay) {
        if self.frames.len() > FEW_FRAMES {
            self.everything();
        }
        let memory = replay.cpu_mut().memory_mut();
        match mem::take(&mut self.also) {
            Besides::Nothing => {}
            Besides::UserPages => memory.flush_user_entries(),
            Besides::Everything => {
                self.frames.clear();
                self.interest = Interest::fresh();
            }
        }
        self.frames.drain(..).for_each(|frame| memory.evict(frame));
        self.written.drain(..).for_each(|frame| memory.evict_writes(frame));
    }
}
