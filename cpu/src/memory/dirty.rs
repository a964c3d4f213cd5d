//! Which frames have been written, and the fingerprint of RAM.

use super::{Memory, Sketch};
use crate::{Frame, PAGE_SIZE, Page};
use std::sync::LazyLock;
use twox_hash::XxHash3_64;

/// The users of dirty sets. Each has a set of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracker {
    /// The recorder's checkpoints.
    Checkpoint,
    /// A debugger's checkpoints.
    Debugger,
    /// A stage.
    Stage,
    /// The recorder's choice of a landmark.
    Landmark,
}

const FINGERPRINT: usize = 4;
const EVER: usize = 5;
pub(super) const SETS: usize = 6;
/// A frame that has changed for this many fingerprints is expected to change for the next.
const HOT_STREAK: u16 = 2;
const ALL_SETS: u8 = (1 << SETS) - 1;

/// One frame's share of [`Memory::fingerprint`], which is the wrapping sum. A zero page gives zero.
pub fn page_fingerprint(frame: Frame, page: &Page) -> u64 {
    static ZERO: LazyLock<u64> = LazyLock::new(|| XxHash3_64::oneshot(&[0; PAGE_SIZE]));
    let weight = XxHash3_64::oneshot(&frame.0.to_le_bytes()) | 1;
    (XxHash3_64::oneshot(page) ^ *ZERO).wrapping_mul(weight)
}

impl Memory {
    /// Notes that a frame of RAM may have been written.
    #[inline]
    pub fn mark_dirty(&mut self, frame: Frame) {
        self.add_to_sets(frame, ALL_SETS);
    }

    /// The same for a frame whose share of the fingerprint is up to date.
    pub(super) fn mark_hashed_dirty(&mut self, frame: Frame) {
        self.add_to_sets(frame, ALL_SETS & !(1 << FINGERPRINT));
    }

    #[inline]
    fn add_to_sets(&mut self, frame: Frame, sets: u8) {
        let member = &mut self.frames[frame.0 as usize].dirty;
        let mut missing = sets & !*member;
        *member |= sets;
        while missing != 0 {
            self.dirty[missing.trailing_zeros() as usize].push(frame);
            missing &= missing - 1;
        }
    }

    /// The frames that may have been written since the last call for this tracker.
    pub fn take_dirty(&mut self, tracker: Tracker) -> Vec<Frame> {
        let frames = std::mem::take(&mut self.dirty[tracker as usize]);
        frames.iter().for_each(|&frame| self.leave_set(frame, tracker as usize));
        frames
    }

    fn leave_set(&mut self, frame: Frame, set: usize) {
        self.frames[frame.0 as usize].dirty &= !(1 << set);
        self.tlb.protect(frame);
    }

    /// Every frame that may not be zero.
    pub fn written(&self) -> &[Frame] {
        &self.dirty[EVER]
    }

    /// A hash of all RAM. Only frames that may have been written since the last call are read.
    pub fn fingerprint(&mut self) -> u64 {
        let mut frames = std::mem::take(&mut self.dirty[FINGERPRINT]);
        // In order, the host's processor reads ahead.
        frames.sort_unstable();
        // Hashing a frame that keeps changing costs less than seeing its next write.
        frames.retain(|&frame| {
            let changed = self.rehash(frame);
            let streak = &mut self.frames[frame.0 as usize].streak;
            *streak = if changed { streak.saturating_add(1) } else { 0 };
            let hot = *streak >= HOT_STREAK;
            if !hot {
                self.leave_set(frame, FINGERPRINT);
            }
            hot
        });
        self.dirty[FINGERPRINT] = frames;
        self.fingerprint
    }

    /// What names the frames behind a difference in the last [`Self::fingerprint`].
    pub fn sketch(&self) -> &Sketch {
        &self.sketch
    }

    /// Brings one frame's share of the fingerprint up to date, and says whether it changed.
    pub(super) fn rehash(&mut self, frame: Frame) -> bool {
        let new = self.ram.page(frame).map_or(0, |page| page_fingerprint(frame, page));
        let old = std::mem::replace(&mut self.frames[frame.0 as usize].hash, new);
        self.fingerprint = self.fingerprint.wrapping_sub(old).wrapping_add(new);
        self.sketch.update(frame, new.wrapping_sub(old));
        new != old
    }
}
