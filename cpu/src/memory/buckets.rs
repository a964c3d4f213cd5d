//! A summary of RAM that can name the pages in which two copies differ.
//!
//! Frames fall into buckets by their number. A bucket sums their hashes, and their hashes times
//! their numbers. Where only one of its frames differs, the ratio of the differences is its number.

use crate::Frame;
use std::ops::AddAssign;

/// The sum of some frames' hashes, and the sum of each times the frame's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bucket(pub u32, pub u32);

impl AddAssign for Bucket {
    fn add_assign(&mut self, other: Self) {
        *self = Self(self.0.wrapping_add(other.0), self.1.wrapping_add(other.1));
    }
}

impl Bucket {
    /// The share of a frame's hash, or of a change in it.
    pub fn of(frame: Frame, hash: u64) -> Self {
        Self(hash as u32, (hash as u32).wrapping_mul(frame.0))
    }

    /// For each bucket in which two lists differ, the frame that does, if there is only one.
    pub fn differences(ours: &[Self], theirs: &[Self], frame_limit: usize) -> Vec<Option<Frame>> {
        let culprit = |(index, (one, other)): (usize, (&Self, &Self))| {
            let (sum, product) = (one.0.wrapping_sub(other.0), one.1.wrapping_sub(other.1));
            let members = (index as u32..frame_limit as u32).step_by(ours.len());
            let mut fits = members.filter(|&frame| sum.wrapping_mul(frame) == product);
            fits.next().filter(|_| fits.next().is_none()).map(Frame)
        };
        let pairs = ours.iter().zip(theirs).enumerate();
        pairs.filter(|(_, (one, other))| one != other).map(culprit).collect()
    }
}

/// The buckets of all RAM.
#[derive(Clone)]
pub struct PageHashBuckets([Bucket; Self::BUCKETS]);

impl Default for PageHashBuckets {
    fn default() -> Self {
        Self([Bucket::default(); _])
    }
}

impl PageHashBuckets {
    /// The most buckets that there can be.
    pub const BUCKETS: usize = 64;

    /// Follows a change in a frame's hash.
    pub(super) fn update(&mut self, frame: Frame, change: u64) {
        self.0[frame.0 as usize % Self::BUCKETS] += Bucket::of(frame, change);
    }

    /// The same summary in fewer buckets, whose `count` is a power of two.
    pub fn folded(&self, count: usize) -> Vec<Bucket> {
        let mut buckets = vec![Bucket::default(); count];
        for (&bucket, index) in self.0.iter().zip((0..count).cycle()) {
            buckets[index] += bucket;
        }
        buckets
    }
}
