//! The fingerprint of RAM: the wrapping sum of a hash for each frame.
//!
//! A frame is *unhashed* from its first write until its hash is next computed. So a fingerprint
//! costs what was written, and a caller that cannot wait for all of that can ask for less: the sum
//! over a range of frames, or a few hashes ahead of time.

use super::dirty::UNHASHED;
use super::{GuestRam, PageHashBuckets};
use crate::{Frame, PAGE_SIZE, Page};
use std::ops::Range;
use std::sync::LazyLock;
use twox_hash::XxHash3_64;

/// What a frame holds, against when it was last hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// The same bytes.
    Same,
    /// Other bytes.
    Changed,
}

/// A frame that has changed for this many fingerprints is expected to change for the next.
const HOT_STREAK: u16 = 2;

/// One frame's share of [`GuestRam::fingerprint`], which is the wrapping sum. A zero page gives zero.
pub fn page_fingerprint(frame: Frame, page: &Page) -> u64 {
    static ZERO: LazyLock<u64> = LazyLock::new(|| XxHash3_64::oneshot(&[0; PAGE_SIZE]));
    let weight = XxHash3_64::oneshot(&frame.0.to_le_bytes()) | 1;
    (XxHash3_64::oneshot(page) ^ *ZERO).wrapping_mul(weight)
}

impl GuestRam {
    /// A hash of all RAM. Only the [unhashed](Self::unhashed_frames) frames are read.
    pub fn fingerprint(&mut self) -> u64 {
        self.hash_range(Frame(0)..Frame(u32::MAX));
        self.fingerprint
    }

    /// The same, less the shares of some frames, which are not read. The ranges must be in order.
    pub fn fingerprint_without(&mut self, excluded: &[Range<Frame>]) -> u64 {
        let (mut next, mut shares) = (Frame(0), 0_u64);
        for Range { start, end } in excluded {
            self.hash_range(next..*start);
            let frames = self.frames.iter().take(end.0 as usize).skip(start.0 as usize);
            shares = frames.fold(shares, |sum, info| sum.wrapping_add(info.hash));
            next = *end;
        }
        self.hash_range(next..Frame(u32::MAX));
        self.fingerprint.wrapping_sub(shares)
    }

    /// The share of some frames in the fingerprint, and in its buckets. No others are read.
    pub fn fingerprint_of(&mut self, frames: Range<Frame>) -> (u64, PageHashBuckets) {
        self.hash_range(frames.clone());
        let (mut sum, mut buckets) = (0_u64, PageHashBuckets::default());
        for frame in (frames.start.0..frames.end.0.min(self.ram.frame_limit() as u32)).map(Frame) {
            let hash = self.frames[frame.0 as usize].hash;
            sum = sum.wrapping_add(hash);
            buckets.update(frame, hash);
        }
        (sum, buckets)
    }

    /// The number of frames that the next [`Self::fingerprint`] will read.
    #[inline]
    pub fn unhashed_frames(&self) -> usize {
        self.dirty[UNHASHED].len()
    }

    /// The end of the longest range from `start` that holds no more than `count` of those frames.
    pub fn end_of_unhashed(&self, start: Frame, count: usize) -> Frame {
        let beyond = self.dirty[UNHASHED].iter_from(start).nth(count);
        beyond.unwrap_or(Frame(self.ram.frame_limit() as u32))
    }

    /// Hashes up to `count` of those frames, which no fingerprint then reads until they change.
    pub fn hash_ahead(&mut self, count: usize) {
        let frames = self.dirty[UNHASHED].iter_from(Frame(0));
        let frames: Vec<_> =
            frames.filter(|&frame| !self.claims.is_being_written(frame)).take(count).collect();
        for frame in frames {
            self.rehash(frame);
            self.leave_sets(frame, 1 << UNHASHED);
        }
    }

    fn hash_range(&mut self, Range { mut start, end }: Range<Frame>) {
        while let Some(frame) = self.dirty[UNHASHED].first_from(start).filter(|&it| it < end) {
            let changed = self.rehash(frame) == Contents::Changed;
            let streak = &mut self.frames[frame.0 as usize].streak;
            *streak = if changed { streak.saturating_add(1) } else { 0 };
            // Hashing a frame that keeps changing costs less than seeing its next write.
            let is_hot = *streak >= HOT_STREAK;
            let is_in_aperture = self.tlb.apertures.stays_writable(frame, changed);
            if !is_hot && !is_in_aperture {
                self.leave_sets(frame, 1 << UNHASHED);
            }
            start = Frame(frame.0 + 1);
        }
    }

    /// The frames that count as hashed, and whose hash is wrong. It reads all of RAM.
    pub fn frames_with_stale_hashes(&self) -> impl Iterator<Item = Frame> {
        (0..self.ram.frame_limit() as u32).map(Frame).filter(|&frame| {
            let info = &self.frames[frame.0 as usize];
            let hash = || self.ram.page(frame).map_or(0, |page| page_fingerprint(frame, page));
            info.dirty & 1 << UNHASHED == 0 && hash() != info.hash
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
