//! Accounts for the writes of kept instructions, and of those that were tried and did not complete.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use relog_cpu::{Frame, PhysAddr};
use relog_replay::excerpt::Edit;

use super::{Input, Ledger};
use crate::excerpt_writer::When;

/// More stores than one instruction or one delivery makes.
const STORES_AT_ONCE: usize = 4;
/// More page table entries than one instruction changes.
const ENTRIES_AT_ONCE: usize = 24;

impl Ledger {
    pub(super) fn note_kept_write(&mut self, frame: Frame) {
        let Some(held) = self.frames.get_mut(&frame) else { return };
        self.moved.insert(frame);
        if !mem::replace(&mut held.writable, true) {
            self.writable.push(frame);
        }
        if !mem::replace(&mut held.unhashed, true) {
            self.unhashed.push(frame);
        }
    }

    pub(super) fn note_store(&mut self, frame: Frame, range: Range<usize>, replaces: bool) {
        self.note_kept_write(frame);
        let Some(held) = self.frames.get_mut(&frame) else { return };
        if held.knows(range.clone()) {
            return;
        }
        if held.note_write(range.clone(), replaces) {
            self.unsettled.push(frame);
        }
        remember(&mut self.last_stores, (frame, range), STORES_AT_ONCE);
    }

    /// Notes that the page walker sets bits in an entry for a kept instruction.
    pub fn note_entry_bits(&mut self, entry: PhysAddr) {
        self.note_kept_write(entry.frame());
        remember(&mut self.last_entries, entry, ENTRIES_AT_ONCE);
    }

    /// Tells the player of the unknown bytes that were written since the last stop. If the last
    /// instruction was not `completed`, its stores may not have happened, so the latest are
    /// forgotten. Returns whether any were.
    pub fn settle(&mut self, completed: bool) -> bool {
        let forgets = !completed && !self.last_stores.is_empty();
        for (frame, range) in self.last_stores.drain(..).filter(|_| !completed) {
            if let Some(held) = self.frames.get_mut(&frame) {
                held.note_write(range, false);
                self.evictions.push(frame);
            }
        }
        for frame in self.unsettled.drain(..) {
            self.frames.get_mut(&frame).into_iter().for_each(|held| held.settle(&mut self.out));
        }
        forgets
    }

    /// Makes the player's memory exact where its processor is stopped: an instruction that was
    /// tried and did not complete may have set bits in page tables, which the player never tried.
    pub fn pause(&mut self, input: Input) {
        while let Some(entry) = self.last_entries.pop_front() {
            let (frame, byte) = (entry.frame(), entry.offset()..entry.offset() + 1);
            if let Some(held) = self.frames.get(&frame)
                && held.before.is_none()
                && held.knows(byte.clone())
                && !input.filter.secret(frame).is_some_and(|secret| secret.contains(byte.start))
            {
                let (offset, bytes) = (byte.start as u16, &input.page(frame)[byte]);
                self.out.edit(When::Now, Edit::Patch { frame: held.slot, offset, bytes });
            }
        }
        for frame in self.writable.drain(..) {
            self.frames.get_mut(&frame).into_iter().for_each(|held| held.writable = false);
            self.evictions.push(frame);
        }
    }
}

fn remember<T>(latest: &mut VecDeque<T>, item: T, most: usize) {
    if latest.len() == most {
        latest.pop_front();
    }
    latest.push_back(item);
}
