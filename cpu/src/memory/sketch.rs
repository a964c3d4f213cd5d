//! A summary of RAM that can name the pages in which two copies differ.
//!
//! Frames fall into buckets by their number. A bucket sums their hashes, and their hashes times
//! their numbers. Where only one of its frames differs, the ratio of the differences is its number.

use crate::Frame;
use serde::{Deserialize, Serialize};

/// The sum of hashes, and the sum of hashes times frame numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket(u32, u32);

/// The summary, with all its buckets.
#[derive(Clone)]
pub struct Sketch([Bucket; Self::BUCKETS]);

impl Default for Sketch {
    fn default() -> Self {
        Self([Bucket::default(); _])
    }
}

impl Bucket {
    fn add(&mut self, other: Self) {
        *self = Self(self.0.wrapping_add(other.0), self.1.wrapping_add(other.1));
    }
}

impl Sketch {
    /// The most buckets that there can be.
    pub const BUCKETS: usize = 64;

    /// Follows a change in a frame's hash.
    pub(super) fn update(&mut self, frame: Frame, old: u64, new: u64) {
        let change = ((new >> 32) as u32).wrapping_sub((old >> 32) as u32);
        self.0[frame.0 as usize % Self::BUCKETS].add(Bucket(change, change.wrapping_mul(frame.0)));
    }

    /// The same summary in fewer buckets.
    pub fn folded(&self, count: usize) -> Vec<Bucket> {
        let mut buckets = vec![Bucket::default(); count];
        for (&bucket, index) in self.0.iter().zip((0..count).cycle()) {
            buckets[index].add(bucket);
        }
        buckets
    }

    /// For each bucket that differs from another copy's, the frame that does, if there is only one.
    pub fn differences(&self, other: &[Bucket], frame_limit: usize) -> Vec<Option<Frame>> {
        let pairs = self.folded(other.len()).into_iter().zip(other).enumerate();
        let differing = pairs.filter(|(_, (ours, theirs))| ours != *theirs);
        let culprit = |(index, (ours, theirs)): (usize, (Bucket, &Bucket))| {
            let (sum, moment) = (ours.0.wrapping_sub(theirs.0), ours.1.wrapping_sub(theirs.1));
            let members =
                (0..frame_limit).filter(|frame| frame % Self::BUCKETS % other.len() == index);
            let mut fits = members.filter(|&frame| sum.wrapping_mul(frame as u32) == moment);
            fits.next().filter(|_| fits.next().is_none()).map(|frame| Frame(frame as u32))
        };
        differing.map(culprit).collect()
    }
}
