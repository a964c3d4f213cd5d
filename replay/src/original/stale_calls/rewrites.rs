//! Notices the calls that a JIT rewrites near the end of a page.

use std::collections::VecDeque;
use std::iter::once;
use std::ops::Range;

use relog_cpu::{
    Access, AccessKind, Accessor, Frame, GuestRam, Observer, PAGE_SIZE, PhysAddr, Ram, Verdict,
    VirtAddr,
};
use rustc_hash::{FxHashMap, FxHashSet};

const CALL_OPCODE: u8 = 0xe8;
const CALL_LENGTH: usize = 5;
/// Where a call starts if less than the longest instruction follows it in its page.
const LATE_OFFSETS: Range<usize> = PAGE_SIZE - 15 - CALL_LENGTH + 1..PAGE_SIZE - CALL_LENGTH;
/// Older rewrites are forgotten. A call stays stale only until its page is written again.
const MOST_REWRITES: usize = 1024;

/// A direct call that user code has given another target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Rewrite {
    pub call: VirtAddr,
    /// Where its displacement lies.
    pub operand: PhysAddr,
    pub old: u32,
    pub new: u32,
}

impl Rewrite {
    pub fn old_target(&self) -> u64 {
        (self.call + CALL_LENGTH as u64).0.wrapping_add_signed((self.old as i32).into())
    }
}

/// Watches the writes to the ends of the frames that user code has run from.
#[derive(Clone, Default)]
pub(super) struct Rewrites {
    code: FxHashSet<Frame>,
    to_evict: Option<Frame>,
    /// The number of writes, for the frames that it was asked to count them in.
    writes: FxHashMap<Frame, u64>,
    /// In order. A write is reported before it happens, so `new` is not known yet.
    seen: VecDeque<Rewrite>,
}

impl Rewrites {
    /// The rewrites so far, the latest first.
    pub fn latest_first(&self, ram: &Ram) -> Vec<Rewrite> {
        let mut all: Vec<Rewrite> = Vec::new();
        for rewrite in self.seen.iter().rev() {
            let next = all.iter().rfind(|later| later.operand == rewrite.operand);
            let new = next.map_or_else(|| displacement(ram, rewrite.operand), |next| next.old);
            let rewrite = Rewrite { new, ..*rewrite };
            if rewrite.new != rewrite.old {
                all.push(rewrite);
            }
        }
        all
    }

    /// Counts the writes to a frame from now on, and returns the number so far.
    pub fn count_writes(&mut self, memory: &mut GuestRam, frame: Frame) -> u64 {
        memory.evict_writes(frame);
        *self.writes.entry(frame).or_default()
    }

    pub fn writes_to(&self, frame: Frame) -> Option<u64> {
        self.writes.get(&frame).copied()
    }

    fn note_write(&mut self, ram: &Ram, access: &Access) {
        let Some(page) = ram.page(access.phys.frame()) else { return };
        let start = access.phys.offset();
        let is_hit = |&call: &usize| call < start && start < call + CALL_LENGTH;
        for call in LATE_OFFSETS.filter(is_hit).filter(|&call| page[call] == CALL_OPCODE) {
            let operand = access.phys.frame().address() + (call + 1) as u64;
            let (call, old) = (access.virt.page() + call as u64, displacement(ram, operand));
            if self.seen.len() == MOST_REWRITES {
                self.seen.pop_front();
            }
            self.seen.push_back(Rewrite { call, operand, old, new: old });
        }
    }
}

impl Observer for Rewrites {
    fn access(&mut self, ram: &Ram, access: &Access) -> Verdict {
        let frame = access.phys.frame();
        let verdict = match (access.accessor, access.kind) {
            (Accessor::User, AccessKind::Fetch) if self.code.insert(frame) => {
                self.to_evict = Some(frame);
                Verdict::Cache
            }
            (Accessor::User, AccessKind::Write) if self.code.contains(&frame) => {
                self.note_write(ram, access);
                Verdict::except(once(LATE_OFFSETS.start..PAGE_SIZE))
            }
            _ => Verdict::Cache,
        };
        match self.writes.get_mut(&frame) {
            Some(writes) if access.kind == AccessKind::Write => {
                *writes += 1;
                Verdict::Once
            }
            _ => verdict,
        }
    }

    fn next_eviction(&mut self) -> Option<Frame> {
        self.to_evict.take()
    }
}

pub(super) fn displacement(ram: &Ram, operand: PhysAddr) -> u32 {
    let mut bytes = [0; 4];
    ram.read(operand, &mut bytes);
    u32::from_le_bytes(bytes)
}
