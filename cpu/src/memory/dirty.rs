//! Which frames have been written, and the fingerprint of RAM.

use super::{GuestRam, PageHashBuckets};
use crate::{Frame, PAGE_SIZE, Page};
use std::sync::{Arc, LazyLock, Weak};
use twox_hash::XxHash3_64;

/// Names a set of written frames, which [`GuestRam::new_dirty_set`] began to collect.
#[derive(Debug)]
pub struct DirtySet(Arc<usize>);

/// What a frame holds, against when it was last hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// The same bytes.
    Same,
    /// Other bytes.
    Changed,
}

/// For each set that can be handed out, its handle while that lives.
pub(super) type Owners = [Weak<usize>; FINGERPRINT];

const FINGERPRINT: usize = 6;
const EVER: usize = 7;
pub(super) const SETS: usize = 8;
/// A frame that has changed for this many fingerprints is expected to change for the next.
const HOT_STREAK: u16 = 2;
pub(super) const OWN_SETS: u8 = 1 << FINGERPRINT | 1 << EVER;

/// One frame's share of [`GuestRam::fingerprint`], which is the wrapping sum. A zero page gives zero.
pub fn page_fingerprint(frame: Frame, page: &Page) -> u64 {
    static ZERO: LazyLock<u64> = LazyLock::new(|| XxHash3_64::oneshot(&[0; PAGE_SIZE]));
    let weight = XxHash3_64::oneshot(&frame.0.to_le_bytes()) | 1;
    (XxHash3_64::oneshot(page) ^ *ZERO).wrapping_mul(weight)
}

impl GuestRam {
    /// Notes that a frame of RAM may have been written.
    #[inline]
    pub fn mark_dirty(&mut self, frame: Frame) {
        self.add_to_sets(frame, self.dirty_in_use);
    }

    /// The same for a frame whose share of the fingerprint is up to date.
    pub(super) fn mark_hashed_dirty(&mut self, frame: Frame) {
        self.add_to_sets(frame, self.dirty_in_use & !(1 << FINGERPRINT));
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

    /// Begins a set, which at first holds every frame that may not be zero.
    ///
    /// # Panics
    ///
    /// If six sets are alive already.
    pub fn new_dirty_set(&mut self) -> DirtySet {
        let free = self.dirty_owners.iter().position(|owner| owner.strong_count() == 0);
        let set = Arc::new(free.expect("at most six dirty sets are alive"));
        self.dirty_owners[*set] = Arc::downgrade(&set);
        self.dirty_in_use |= 1 << *set;
        for index in 0..self.dirty[EVER].len() {
            self.add_to_sets(self.dirty[EVER][index], 1 << *set);
        }
        DirtySet(set)
    }

    /// Empties a set, and returns the frames that may have been written since that was last done.
    pub fn take_dirty(&mut self, set: &DirtySet) -> Vec<Frame> {
        let frames = std::mem::take(&mut self.dirty[*set.0]);
        frames.iter().for_each(|&frame| self.leave_set(frame, *set.0));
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
            let changed = self.rehash(frame) == Contents::Changed;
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

    /// The frames whose share of the last [`Self::fingerprint`] is wrong. It reads all of RAM.
    pub fn frames_with_stale_hashes(&self) -> impl Iterator<Item = Frame> {
        (0..self.ram.frame_limit() as u32).map(Frame).filter(|&frame| {
            let hash = self.ram.page(frame).map_or(0, |page| page_fingerprint(frame, page));
            hash != self.frames[frame.0 as usize].hash
        })
    }

    /// What names the frames behind a difference in the last [`Self::fingerprint`].
    pub fn page_hash_buckets(&self) -> &PageHashBuckets {
        &self.buckets
    }

    /// Brings one frame's share of the fingerprint up to date.
    pub(super) fn rehash(&mut self, frame: Frame) -> Contents {
        let new = self.ram.page(frame).map_or(0, |page| page_fingerprint(frame, page));
        let old = std::mem::replace(&mut self.frames[frame.0 as usize].hash, new);
        self.fingerprint = self.fingerprint.wrapping_sub(old).wrapping_add(new);
        self.buckets.update(frame, new.wrapping_sub(old));
        if new == old { Contents::Same } else { Contents::Changed }
    }
}
