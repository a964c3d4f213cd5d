//! Which frames have been written.
//!
//! Translated code can write a frame only while it is in every set, so whoever takes a frame out of
//! one sees its next write.

use super::GuestRam;
use crate::Frame;
use std::sync::{Arc, Weak};

/// Names a set of written frames, which [`GuestRam::new_dirty_set`] began to collect.
#[derive(Debug)]
pub struct DirtySet(Arc<usize>);

/// For each set that can be handed out, its handle while that lives.
pub(super) type Owners = [Weak<usize>; UNHASHED];

/// The set of the frames whose share of the fingerprint may be out of date.
pub(super) const UNHASHED: usize = 6;
/// The set that no frame leaves. It alone is kept as a list.
const EVER: usize = 7;
pub(super) const SETS: usize = 7;
pub(super) const OWN_SETS: u8 = 1 << UNHASHED | 1 << EVER;

impl GuestRam {
    /// Notes that a frame of RAM may have been written.
    #[inline]
    pub fn mark_dirty(&mut self, frame: Frame) {
        self.add_to_sets(frame, self.dirty_in_use);
    }

    /// The same for a frame whose share of the fingerprint is up to date.
    pub(super) fn mark_hashed_dirty(&mut self, frame: Frame) {
        self.add_to_sets(frame, self.dirty_in_use & !(1 << UNHASHED));
    }

    #[inline]
    fn add_to_sets(&mut self, frame: Frame, sets: u8) {
        let member = &mut self.frames[frame.0 as usize].dirty;
        let missing = sets & !*member;
        *member |= sets;
        for set in numbers(missing) {
            match set {
                EVER => {
                    self.ram.begin_to_use(frame);
                    self.written.push(frame);
                }
                _ => self.dirty[set].insert(frame),
            }
        }
    }

    pub(super) fn leave_sets(&mut self, frame: Frame, sets: u8) {
        self.frames[frame.0 as usize].dirty &= !sets;
        numbers(sets).for_each(|set| self.dirty[set].remove(frame));
        self.tlb.protect(frame);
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
        for index in 0..self.written.len() {
            self.add_to_sets(self.written[index], 1 << *set);
        }
        DirtySet(set)
    }

    /// The number of frames in a set.
    #[inline]
    pub fn dirty_frames(&self, set: &DirtySet) -> usize {
        self.dirty[*set.0].len()
    }

    /// Empties a set, and returns the frames that may have been written since that was last done.
    pub fn take_dirty(&mut self, set: &DirtySet) -> Vec<Frame> {
        let frames: Vec<_> = self.dirty[*set.0].iter_from(Frame(0)).collect();
        frames.iter().for_each(|&frame| self.leave_sets(frame, 1 << *set.0));
        frames
    }

    /// Takes the set's next frame from `start` on, or else its first, and hashes it.
    ///
    /// The other engine's writes show only as a changed hash. If that were not the hash of what the
    /// caller now reads, the frame could change back unseen.
    pub fn take_next_dirty(&mut self, set: &DirtySet, start: Frame) -> Option<Frame> {
        let frames = &self.dirty[*set.0];
        let frame = frames.first_from(start).or_else(|| frames.first_from(Frame(0)))?;
        self.find_unseen_writes(frame);
        self.leave_sets(frame, 1 << *set.0 | 1 << UNHASHED);
        Some(frame)
    }

    /// Every frame that may not be zero.
    pub fn written(&self) -> &[Frame] {
        &self.written
    }
}

/// The numbers of the sets in a mask.
#[inline]
fn numbers(mut sets: u8) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (sets != 0).then(|| sets.trailing_zeros() as usize)?;
        sets &= sets - 1;
        Some(lowest)
    })
}
