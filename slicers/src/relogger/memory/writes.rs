//! Accounts for the writes of kept instructions, and of those that were tried and did not complete.

use std::collections::VecDeque;
use std::ops::Range;

use relog_cpu::{Frame, PhysAddr};
use relog_replay::excerpt::Edit;

use super::{InputMemory, OutputMemory};
use crate::excerpt_writer::When;

/// More stores than one instruction or one delivery makes.
const STORES_AT_ONCE: usize = 4;
/// More page table entries than one instruction changes.
const ENTRIES_AT_ONCE: usize = 24;

impl OutputMemory {
    pub(super) fn note_kept_write(&mut self, frame: Frame) {
        let Some(stored) = self.frames.get_mut(&frame) else { return };
        self.changed.insert(frame);
        if !stored.writable {
            stored.writable = true;
            self.writable.push(frame);
        }
        stored.outdate_hash(frame, &mut self.unhashed);
    }

    pub(super) fn note_store(&mut self, frame: Frame, range: Range<usize>, replaces: bool) {
        self.note_kept_write(frame);
        let Some(stored) = self.frames.get_mut(&frame) else { return };
        if stored.knows(range.clone()) {
            return;
        }
        if !stored.has_unreported_stores() {
            self.unreported.push(frame);
        }
        stored.note_write(range.clone(), replaces);
        if !replaces {
            self.evictions.push(frame);
        }
        remember(&mut self.last_stores, (frame, range), STORES_AT_ONCE);
    }

    /// Notes that the page walker sets bits in an entry for a kept instruction.
    pub fn note_entry_bits(&mut self, entry: PhysAddr) {
        self.note_kept_write(entry.frame());
        remember(&mut self.last_entries, entry, ENTRIES_AT_ONCE);
    }

    /// Whether unknown bytes were written since the last stop.
    pub fn has_recent_stores(&self) -> bool {
        !self.last_stores.is_empty()
    }

    /// Makes the bytes of the latest stores unknown again, as they may be those of an instruction
    /// that did not complete.
    pub fn forget_recent_stores(&mut self) {
        for (frame, range) in self.last_stores.drain(..) {
            if let Some(stored) = self.frames.get_mut(&frame) {
                stored.note_write(range, false);
                self.evictions.push(frame);
            }
        }
    }

    /// Tells the player of the unknown bytes that were written since the last stop.
    pub fn report_stores(&mut self) {
        self.last_stores.clear();
        for frame in self.unreported.drain(..) {
            if let Some(stored) = self.frames.get_mut(&frame) {
                stored.report_stores(&mut self.out);
            }
        }
    }

    /// Makes the player's memory exact where its processor is stopped: an instruction that was
    /// tried and did not complete may have set bits in page tables, which the player never tried.
    pub fn make_exact(&mut self, input: InputMemory) {
        while let Some(entry) = self.last_entries.pop_front() {
            let (frame, byte) = (entry.frame(), entry.offset()..entry.offset() + 1);
            if let Some(stored) = self.frames.get(&frame)
                && stored.before.is_none()
                && stored.knows(byte.clone())
                && !input.filter.secret(frame).is_some_and(|secret| secret.contains(byte.start))
            {
                let (offset, bytes) = (byte.start as u16, &input.page(frame)[byte]);
                self.out.edit(When::Now, Edit::Patch { frame: stored.slot, offset, bytes });
            }
        }
        for frame in self.writable.drain(..) {
            self.frames.get_mut(&frame).into_iter().for_each(|stored| stored.writable = false);
            self.evictions.writes(frame);
        }
    }
}

fn remember<T>(latest: &mut VecDeque<T>, item: T, most: usize) {
    if latest.len() == most {
        latest.pop_front();
    }
    latest.push_back(item);
}
