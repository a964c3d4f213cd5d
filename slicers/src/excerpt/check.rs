//! The fingerprints that an excerpt holds. They are computed from what the file holds and no more.

use std::ops::AddAssign;

use relog_cpu::{Frame, RegisterSet, Registers};
use serde::{Deserialize, Serialize};

use crate::registers::{NAMES, scrubbed};

const BUCKETS: usize = 16;

/// Fingerprints of the known state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Check {
    /// Of RAM, without a process slice's page tables and without the bias.
    pub memory: MemorySum,
    /// Absent while no kept thread runs.
    pub registers: Option<RegisterCheck>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RegisterCheck {
    /// The registers that count as reset.
    hidden: u64,
    #[serde(with = "postcard::fixint::le")]
    fingerprint: u64,
    /// A byte for each general register and for `rip`, to name those that differ.
    short_hashes: [u8; NAMES.len()],
}

impl RegisterCheck {
    pub fn new(registers: &Registers, hidden: RegisterSet) -> Self {
        let registers = scrubbed(registers, hidden);
        let short_hashes = relog_vmm::event::Check::short_hashes(&registers);
        Self { hidden: hidden.0, fingerprint: registers.fingerprint(), short_hashes }
    }

    /// The names of those `registers` that differ. There is one at least if any does.
    pub fn differences(&self, registers: &Registers) -> Vec<&'static str> {
        let found = Self::new(registers, RegisterSet(self.hidden));
        let differs = |&i: &usize| self.short_hashes[i] != found.short_hashes[i];
        let names: Vec<_> = (0..NAMES.len()).filter(differs).map(|i| NAMES[i]).collect();
        if names.is_empty() && found != *self { vec!["the registers"] } else { names }
    }
}

/// Wrapping sums of the hashes of some frames, which can name the frames in which two differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemorySum {
    #[serde(with = "postcard::fixint::le")]
    pub fingerprint: u64,
    /// Frames fall into buckets by their numbers.
    buckets: [Bucket; BUCKETS],
}

/// Where only one frame differs, the ratio of the differences in the two sums is its number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Bucket {
    hashes: u32,
    hashes_times_numbers: u32,
}

impl MemorySum {
    /// Adds a frame's hash, or a change in it.
    pub fn add(&mut self, frame: Frame, hash: u64) {
        self.fingerprint = self.fingerprint.wrapping_add(hash);
        let hashes = hash as u32;
        self.buckets[frame.0 as usize % BUCKETS] +=
            Bucket { hashes, hashes_times_numbers: hashes.wrapping_mul(frame.0) };
    }

    /// For each bucket that differs, the frame below `limit` that does, if there is only one.
    pub fn differences(&self, other: &Self, limit: usize) -> Vec<Option<Frame>> {
        let differing = (0..BUCKETS).filter(|&index| self.buckets[index] != other.buckets[index]);
        let only_frame = |index: usize| {
            let (one, other) = (self.buckets[index], other.buckets[index]);
            let hash = one.hashes.wrapping_sub(other.hashes);
            let product = one.hashes_times_numbers.wrapping_sub(other.hashes_times_numbers);
            let members = (index..limit).step_by(BUCKETS).map(|number| Frame(number as u32));
            let mut fitting = members.filter(|frame| hash.wrapping_mul(frame.0) == product);
            fitting.next().filter(|_| fitting.next().is_none())
        };
        differing.map(only_frame).collect()
    }
}

impl AddAssign for MemorySum {
    fn add_assign(&mut self, other: Self) {
        self.fingerprint = self.fingerprint.wrapping_add(other.fingerprint);
        self.buckets.iter_mut().zip(other.buckets).for_each(|(bucket, other)| *bucket += other);
    }
}

impl AddAssign for Bucket {
    fn add_assign(&mut self, other: Self) {
        self.hashes = self.hashes.wrapping_add(other.hashes);
        self.hashes_times_numbers =
            self.hashes_times_numbers.wrapping_add(other.hashes_times_numbers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_named_unless_another_in_its_bucket_differs_too() {
        let (mut random, mut one) = (fastrand::Rng::with_seed(4), MemorySum::default());
        (0..1000).for_each(|number| one.add(Frame(number), random.u64(..)));
        let mut other = one;
        for number in [0, 999, 3, 3 + BUCKETS as u32] {
            other.add(Frame(number), random.u64(..));
        }
        assert_eq!(one.differences(&other, 1000), [Some(Frame(0)), None, Some(Frame(999))]);
    }
}
