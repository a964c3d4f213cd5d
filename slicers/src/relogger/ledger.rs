//! The account of the memory that the output's player has, frame by frame.
//!
//! A frame is *absent*, *current* or *stale*. Kept instructions change a current frame on both
//! sides alike. Any other write makes it stale and evicts it from the TLB, so the next kept access
//! is seen, and the difference is stored at the last stop before it.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::mem;
use std::ops::Range;

use relog_cpu::{Frame, PAGE_SIZE, Page, PhysAddr, Ram, VirtAddr};
use relog_introspect::SpaceId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::held::{Edits, Held};
use super::slots::Slots;
use super::{Filter, Granularity};
use crate::excerpt::{Edit, ExcerptWriter, When};
use crate::{ByteSet, Known};

const WHOLE: Range<usize> = 0..PAGE_SIZE;
/// After this many accesses in a row that need nothing new, a partly known frame is busy.
const BUSY: u32 = 4096;
/// More stores than one instruction or one delivery makes.
const STORES_AT_ONCE: usize = 4;
/// More page table entries than one instruction changes.
const ENTRIES_AT_ONCE: usize = 24;

/// The replay's memory, and what may be stored of it.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub ram: &'a Ram,
    pub known: &'a Known,
    pub filter: &'a dyn Filter,
}

impl<'a> Input<'a> {
    fn page(&self, frame: Frame) -> &'a Page {
        self.ram.page(frame).unwrap_or(&[0; PAGE_SIZE])
    }

    /// The bytes that the input has and the filter allows. It has any that are being `modified`.
    fn usable(&self, frame: Frame, modified: Range<usize>) -> ByteSet {
        let present = if self.known.is_whole(frame) || self.known.is_hidden(frame) {
            self.known.bytes(frame)
        } else {
            // The input learns of the bytes that its instructions wrote only at its next stop.
            self.known.bytes(frame) | ByteSet::nonzero(self.page(frame)) | ByteSet::of(modified)
        };
        self.filter.secret(frame).map_or(present, |secret| present & !secret)
    }
}

/// What the player is about to do with a frame.
#[derive(Clone, Debug)]
pub(super) enum Need {
    Read(Range<usize>),
    /// Read any of it.
    Page,
    Modify(Range<usize>),
    /// Write without reading.
    Replace(Range<usize>),
}

/// What else is known about a frame that is needed.
#[derive(Clone, Copy, Default)]
pub(super) struct Hint {
    /// It must not go into the opening, even if it has not changed since.
    pub only_now: bool,
    /// Where a process has it.
    pub address: Option<(SpaceId, VirtAddr)>,
    /// A frame that it may be a copy of.
    pub like: Option<Frame>,
}

/// Its fields are lists of the frames in some state, so that no stop has to look at all frames.
pub(super) struct Ledger {
    pub out: ExcerptWriter,
    /// Frames whose accesses must be seen again.
    pub evictions: Vec<Frame>,
    /// Whether the instructions that run are cut.
    pub in_gap: bool,
    frames: FxHashMap<Frame, Held>,
    slots: Slots,
    /// Frames that have gone stale since [`Self::take_stale`].
    stale: Vec<Frame>,
    /// How many of `stale` are hidden.
    stale_hidden: usize,
    /// Frames that have been edited or written by others since the opening.
    moved: FxHashSet<Frame>,
    written_in_gap: FxHashSet<Frame>,
    unhashed: Vec<Frame>,
    writable: Vec<Frame>,
    unsettled: Vec<Frame>,
    /// The latest stores to unknown bytes, and the latest writes of the page walker. They may be
    /// those of an instruction that did not complete.
    last_stores: VecDeque<(Frame, Range<usize>)>,
    last_entries: VecDeque<PhysAddr>,
    /// The sum of the frames' hashes, less the bias of the present opening.
    fingerprint: u64,
    bias: u64,
}

impl Ledger {
    pub fn new(out: ExcerptWriter, slots: Slots) -> Self {
        Self {
            out,
            evictions: Vec::new(),
            in_gap: false,
            frames: FxHashMap::default(),
            slots,
            stale: Vec::new(),
            stale_hidden: 0,
            moved: FxHashSet::default(),
            written_in_gap: FxHashSet::default(),
            unhashed: Vec::new(),
            writable: Vec::new(),
            unsettled: Vec::new(),
            last_stores: VecDeque::new(),
            last_entries: VecDeque::new(),
            fingerprint: 0,
            bias: 0,
        }
    }

    pub fn get(&self, frame: Frame) -> Option<&Held> {
        self.frames.get(&frame)
    }

    pub fn get_mut(&mut self, frame: Frame) -> Option<&mut Held> {
        self.frames.get_mut(&frame)
    }

    /// Whether the frame is as it was at the opening, which can still take more.
    pub fn is_as_at_opening(&self, frame: Frame) -> bool {
        self.out.is_open() && !self.moved.contains(&frame)
    }

    /// Begins a snapshot or a stitch.
    pub fn open(&mut self) {
        self.out.open();
        self.moved.clear();
        self.fingerprint = self.fingerprint.wrapping_add(mem::take(&mut self.bias));
    }

    /// Sees to it that the player has what it needs. Returns whether it has all of the frame, so
    /// that further accesses need not be seen.
    #[inline]
    pub fn provide(&mut self, input: Input, frame: Frame, need: Need, hint: Hint) -> bool {
        let (range, writes) = match &need {
            Need::Read(range) => (range.clone(), false),
            Need::Page => (WHOLE, false),
            Need::Modify(range) | Need::Replace(range) => (range.clone(), true),
        };
        match self.frames.get_mut(&frame) {
            Some(held) if held.before.is_none() && held.knows(range.clone()) => {
                let whole = held.is_whole();
                held.uses = held.uses.saturating_add(1);
                let busy = !whole && held.uses == BUSY;
                if writes && !held.writable {
                    self.note_kept_write(frame);
                }
                if busy { self.supply_busy(input, frame, hint) } else { whole }
            }
            _ => self.supply(input, frame, need, hint),
        }
    }

    /// Supplies the rest of a busy frame, if the filter lets it.
    fn supply_busy(&mut self, input: Input, frame: Frame, hint: Hint) -> bool {
        let from_gap = self.written_in_gap.contains(&frame);
        input.filter.granularity(frame, from_gap) == Granularity::BytesUnlessBusy
            && self.supply(input, frame, Need::Page, Hint { only_now: true, ..hint })
    }

    fn supply(&mut self, input: Input, frame: Frame, need: Need, hint: Hint) -> bool {
        let replaces_all = matches!(need, Need::Replace(WHOLE));
        let at_opening = self.moved.insert(frame) && self.out.is_open();
        let when = if at_opening && !hint.only_now { When::Opening } else { When::Now };
        self.hold(frame, when);
        if replaces_all {
            self.written_in_gap.remove(&frame);
            // What a current frame holds may have been read since the last stop, and must stay.
            if self.frames.get(&frame).is_some_and(|held| held.before.is_some()) {
                self.edit(input, frame, When::Now, |held, edits| held.clear(edits.out));
            }
        } else {
            self.store(input, frame, &need, when, hint);
        }
        // Writes that went unseen while the frame was absent or stale matter again.
        if self.slots.are_renumbered() || self.in_gap {
            self.evictions.push(frame);
        }
        match need {
            Need::Modify(range) => self.note_store(frame, range, false),
            Need::Replace(range) => self.note_store(frame, range, true),
            Need::Read(_) | Need::Page => {}
        }
        let whole = self.frames.get(&frame).is_some_and(Held::is_whole);
        if whole {
            self.written_in_gap.remove(&frame);
        }
        whole
    }

    fn hold(&mut self, frame: Frame, when: When) {
        if let Entry::Vacant(entry) = self.frames.entry(frame) {
            let slot = self.slots.take(frame, when);
            entry.insert(Held::new(*slot.as_ref().unwrap_or(&frame)));
            self.out.note(slot);
        }
    }

    fn store(&mut self, input: Input, frame: Frame, need: &Need, when: When, hint: Hint) {
        let modified = if let Need::Modify(range) = need { range.clone() } else { 0..0 };
        let (usable, page) = (input.usable(frame, modified), input.page(frame));
        // A page of zeros shows nothing of the gap.
        let from_gap = self.written_in_gap.contains(&frame) && *page != [0; PAGE_SIZE];
        let by_page = |from_gap| input.filter.granularity(frame, from_gap) == Granularity::Page;
        let is_blank = || {
            *page == [0; PAGE_SIZE]
                && input.filter.granularity(frame, false) == Granularity::BytesUnlessBusy
        };
        let wanted = match need {
            _ if by_page(from_gap) || is_blank() => ByteSet::FULL,
            Need::Page => ByteSet::FULL,
            Need::Read(range) | Need::Modify(range) => ByteSet::of(range.clone()),
            Need::Replace(_) => ByteSet::EMPTY,
        };
        let original = hint.like.filter(|_| when == When::Now && (wanted & usable).is_full());
        let original = original.and_then(|like| self.original(input, like, page));
        let in_gap = self.in_gap;
        self.edit(input, frame, when, |held, edits| {
            if let Some((from, before)) = original.filter(|_| held.is_blank() && !held.hidden) {
                edits.out.edit(when, Edit::Copy { from, to: held.slot });
                held.set_known(ByteSet::FULL);
                held.before = Some(before);
            }
            let store_changes = by_page(from_gap && (held.hidden || in_gap));
            held.uses = 0;
            name_address(held, edits, hint.address);
            held.renew(edits, usable, store_changes);
            held.store(edits, wanted & usable & !held.known());
        });
    }

    /// The player's copy of `like`, if `page` is mostly the same.
    fn original(&self, input: Input, like: Frame, page: &Page) -> Option<(Frame, Box<Page>)> {
        let held = self.frames.get(&like).filter(|held| held.is_whole() && !held.hidden)?;
        let old = held.before.as_deref().unwrap_or(input.page(like));
        let count = |bytes: ByteSet| bytes.runs().map(|run| run.len()).sum::<usize>();
        let similar = 2 * count(ByteSet::differences(old, page)) < count(ByteSet::nonzero(page));
        similar.then(|| (held.slot, Box::new(*old)))
    }

    /// Edits a held frame, and keeps the fingerprint right.
    fn edit(
        &mut self,
        input: Input,
        frame: Frame,
        when: When,
        change: impl FnOnce(&mut Held, &mut Edits),
    ) {
        let Some(held) = self.frames.get_mut(&frame) else { return };
        let edits = &mut Edits { out: &mut self.out, when, page: input.page(frame) };
        if when == When::Now {
            change(held, edits);
            if !mem::replace(&mut held.unhashed, true) {
                self.unhashed.push(frame);
            }
            return;
        }
        if held.unhashed {
            self.fingerprint = self.fingerprint.wrapping_add(held.rehash(edits.page));
        }
        change(held, edits);
        let bias = held.rehash(edits.page);
        self.bias = self.bias.wrapping_add(bias);
        self.out.add_bias(bias);
    }

    fn note_kept_write(&mut self, frame: Frame) {
        let Some(held) = self.frames.get_mut(&frame) else { return };
        self.moved.insert(frame);
        if !mem::replace(&mut held.writable, true) {
            self.writable.push(frame);
        }
        if !mem::replace(&mut held.unhashed, true) {
            self.unhashed.push(frame);
        }
    }

    fn note_store(&mut self, frame: Frame, range: Range<usize>, replaces: bool) {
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

    /// Notes that something that is not kept is about to write a frame. `replaces_all` says that
    /// nothing of its old contents will be left.
    pub fn note_foreign_write(&mut self, ram: &Ram, frame: Frame, replaces_all: bool) {
        if self.in_gap {
            self.written_in_gap.insert(frame);
        } else if replaces_all {
            self.written_in_gap.remove(&frame);
        }
        self.make_stale(ram, frame);
    }

    pub fn make_stale(&mut self, ram: &Ram, frame: Frame) {
        if self.out.is_open() {
            self.moved.insert(frame);
        }
        if let (Some(held @ Held { before: None, .. }), Some(page)) =
            (self.frames.get_mut(&frame), ram.page(frame))
        {
            held.before = Some(Box::new(*page));
            self.stale.push(frame);
            self.evictions.push(frame);
        }
    }

    /// Tells the player that the stale frames are out of date, without saying how.
    pub fn hide_stale(&mut self, when: When) {
        for frame in &self.stale[mem::replace(&mut self.stale_hidden, self.stale.len())..] {
            if let Some(held @ Held { before: Some(_), hidden: false, .. }) =
                self.frames.get_mut(frame)
            {
                held.hidden = true;
                self.out.edit(when, Edit::Hide(held.slot));
            }
        }
    }

    pub fn take_stale(&mut self) -> Vec<Frame> {
        self.stale_hidden = 0;
        mem::take(&mut self.stale)
    }

    /// Brings a stale frame up to date before it is needed, so that a debugger sees who wrote it.
    pub fn sync(&mut self, input: Input, frame: Frame, address: Option<(SpaceId, VirtAddr)>) {
        let Some(held @ Held { before: Some(_), hidden: false, .. }) = self.frames.get_mut(&frame)
        else {
            return;
        };
        if input.known.is_hidden(frame) {
            held.hidden = true;
            return self.out.edit(When::Now, Edit::Hide(held.slot));
        }
        let store_changes = input.filter.granularity(frame, false) == Granularity::Page;
        self.edit(input, frame, When::Now, |held, edits| {
            name_address(held, edits, address);
            held.renew(edits, input.usable(frame, 0..0), store_changes);
        });
        self.moved.insert(frame);
        self.evictions.push(frame);
    }

    /// Takes a frame that is stale and that nothing maps out of the output.
    pub fn release(&mut self, frame: Frame) {
        if let Entry::Occupied(entry) = self.frames.entry(frame)
            && entry.get().before.is_some()
        {
            let mut held = entry.remove();
            held.clear(&mut self.out);
            self.fingerprint = self.fingerprint.wrapping_sub(held.hash);
            self.slots.give_back(held.slot);
        }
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

    /// The fingerprint of the player's memory, less the bias. Bytes that have become secret are
    /// forgotten first.
    pub fn fingerprint(&mut self, input: Input) -> u64 {
        self.pause(input);
        for frame in self.unhashed.drain(..) {
            let Some(held @ Held { unhashed: true, .. }) = self.frames.get_mut(&frame) else {
                continue;
            };
            let edits = &mut Edits { out: &mut self.out, when: When::Now, page: input.page(frame) };
            if let Some(secret) = input.filter.secret(frame).filter(|_| !held.hidden)
                && held.forget(edits, secret)
            {
                self.moved.insert(frame);
                self.evictions.push(frame);
            }
            self.fingerprint = self.fingerprint.wrapping_add(held.rehash(edits.page));
        }
        self.fingerprint
    }
}

/// Says where a process has a frame whose changes are about to be stored.
fn name_address(held: &Held, edits: &mut Edits, address: Option<(SpaceId, VirtAddr)>) {
    if let (Some((space, page)), Some(before), false) = (address, &held.before, held.hidden)
        && **before != *edits.page
    {
        edits.out.edit(edits.when, Edit::Address { space, page, frame: held.slot });
    }
}

fn remember<T>(latest: &mut VecDeque<T>, item: T, most: usize) {
    if latest.len() == most {
        latest.pop_front();
    }
    latest.push_back(item);
}
