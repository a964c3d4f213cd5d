//! The fingerprints that an excerpt holds. They are computed from what the file holds and no more.

use std::ops::AddAssign;

use relog_cpu::{Bucket, Frame, RegisterSet, Registers};
use relog_machine::event::Check as MachineCheck;
use relog_recording::mirror;
use relog_recording::wire::v1;

use crate::registers::scrubbed;

const BUCKETS: usize = 16;

/// Fingerprints of the known state.
#[derive(Clone, Debug, PartialEq)]
pub struct Check {
    /// Of RAM, without a process slice's page tables and without the bias.
    pub memory: MemorySum,
    /// Absent while no kept thread runs.
    pub registers: Option<RegisterCheck>,
}

/// A fingerprint of the registers, which can name those that differ.
#[derive(Clone, Debug, PartialEq)]
pub struct RegisterCheck {
    /// The registers that count as reset.
    hidden: u64,
    fingerprint: u64,
    /// A byte for each general register and for `rip`, to name those that differ.
    short_hashes: [u8; Registers::NAMES.len()],
}

impl RegisterCheck {
    /// The check of `registers`, with those that are `hidden` as after a reset.
    pub fn new(registers: &Registers, hidden: RegisterSet) -> Self {
        let registers = scrubbed(registers, hidden);
        let short_hashes = MachineCheck::short_hashes(&registers);
        Self { hidden: hidden.0, fingerprint: registers.fingerprint(), short_hashes }
    }

    /// The names of those `registers` that differ. There is one at least if any does.
    pub fn differences(&self, registers: &Registers) -> Vec<&'static str> {
        let found = Self::new(registers, RegisterSet(self.hidden));
        let names = MachineCheck::differing_registers(&self.short_hashes, &found.short_hashes);
        if names.is_empty() && found != *self { vec!["the registers"] } else { names }
    }
}

/// Wrapping sums of the hashes of some frames, which can name the frames in which two differ.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemorySum {
    /// The sum over all the frames.
    pub fingerprint: u64,
    /// Frames fall into buckets by their numbers.
    buckets: [Bucket; BUCKETS],
}

impl MemorySum {
    /// Adds a frame's hash, or a change in it.
    pub fn add(&mut self, frame: Frame, hash: u64) {
        self.fingerprint = self.fingerprint.wrapping_add(hash);
        self.buckets[frame.0 as usize % BUCKETS] += Bucket::of(frame, hash);
    }

    /// For each bucket that differs, the frame below `limit` that does, if there is only one.
    pub fn differences(&self, other: &Self, limit: usize) -> Vec<Option<Frame>> {
        Bucket::differences(&self.buckets, &other.buckets, limit)
    }
}

impl AddAssign for MemorySum {
    fn add_assign(&mut self, other: Self) {
        self.fingerprint = self.fingerprint.wrapping_add(other.fingerprint);
        self.buckets.iter_mut().zip(other.buckets).for_each(|(bucket, other)| *bucket += other);
    }
}

mirror! {
    struct Check = v1::ExcerptCheck { memory, registers }
    struct RegisterCheck = v1::RegisterCheck { hidden, fingerprint, short_hashes }
    struct MemorySum = v1::MemorySum { fingerprint, buckets }
}
