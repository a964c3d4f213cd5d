//! The account of the memory that the output's player has, frame by frame.
//!
//! A frame is *absent*, *current* or *stale*. Kept instructions change a current frame on both
//! sides alike. Any other write makes it stale and evicts it from the TLB, so the next kept access
//! is seen, and the difference is stored at the last stop before it.
//!
//! `supply` stores what is needed from the `input`, and `writes` follows the kept instructions.
//! `page` is the account of one frame, `slots` numbers the frames in the output, and `evictions`
//! collects what the TLB must forget. `transit` holds what one kept process sends to another.

mod evictions;
mod input;
mod page;
mod slots;
mod supply;
mod transit;
mod writes;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::mem;
use std::ops::Range;

use relog_cpu::{Access, AccessKind, Frame, PAGE_SIZE, PhysAddr, Ram, Verdict, VirtAddr};
use relog_introspect::SpaceId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Granularity;
use crate::excerpt_writer::{ExcerptWriter, When};
use evictions::Evictions;
pub(super) use input::InputMemory;
use page::{Edits, OutputPage};
use relog_replay::excerpt::{Edit, MemorySum};
pub(super) use slots::Slots;
pub(super) use supply::{Hint, Need};
use transit::{SHORTEST_MESSAGE, Transit};

/// How much of a frame something covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    Part,
    Whole,
}

/// Its fields are lists of the frames in some state, so that no stop has to look at all frames.
pub(super) struct OutputMemory {
    pub out: ExcerptWriter,
    /// Frames whose accesses must be seen again.
    pub evictions: Evictions,
    /// Whether this stage leaves out the instructions that run. A gap of the input does not count,
    /// as what its stitch brings was chosen by an earlier stage.
    in_stage_gap: bool,
    frames: FxHashMap<Frame, OutputPage>,
    slots: Slots,
    transit: Transit,
    /// Frames that have gone stale since [`Self::take_stale`].
    stale: Vec<Frame>,
    /// How many of `stale` are hidden.
    stale_hidden: usize,
    /// Frames that have been edited or written by others since the opening.
    changed: FxHashSet<Frame>,
    /// Frames that may hold results of instructions that this stage left out: in a gap, or in the
    /// parent of a kept process.
    written_in_gap: FxHashSet<Frame>,
    unhashed: Vec<Frame>,
    /// Frames that kept instructions may write unseen.
    writable: Vec<Frame>,
    /// Frames with unknown bytes that were written since the last stop.
    unreported: Vec<Frame>,
    /// The latest stores to unknown bytes, and the latest writes of the page walker. They may be
    /// those of an instruction that did not complete.
    last_stores: VecDeque<(Frame, Range<usize>)>,
    last_entries: VecDeque<PhysAddr>,
    /// The sum of the frames' hashes, less the bias of the present opening.
    fingerprint: MemorySum,
    bias: MemorySum,
}

impl OutputMemory {
    pub fn new(out: ExcerptWriter, slots: Slots) -> Self {
        Self {
            out,
            evictions: Evictions::default(),
            in_stage_gap: false,
            frames: FxHashMap::default(),
            slots,
            transit: Transit::default(),
            stale: Vec::new(),
            stale_hidden: 0,
            changed: FxHashSet::default(),
            written_in_gap: FxHashSet::default(),
            unhashed: Vec::new(),
            writable: Vec::new(),
            unreported: Vec::new(),
            last_stores: VecDeque::new(),
            last_entries: VecDeque::new(),
            fingerprint: MemorySum::default(),
            bias: MemorySum::default(),
        }
    }

    pub fn get(&self, frame: Frame) -> Option<&OutputPage> {
        self.frames.get(&frame)
    }

    pub fn get_mut(&mut self, frame: Frame) -> Option<&mut OutputPage> {
        self.frames.get_mut(&frame)
    }

    /// How much the player has of a frame, unless that is absent or stale.
    pub fn current(&self, frame: Frame) -> Option<Extent> {
        self.get(frame).filter(|stored| stored.before.is_none()).map(OutputPage::extent)
    }

    /// Which further accesses may go unseen after a kept one, if the player `has` this much of the
    /// frame. A fetch has been given all that the player may have.
    #[inline]
    pub fn verdict(&mut self, has: Extent, access: &Access) -> Verdict {
        let frame = access.phys.frame();
        if has == Extent::Whole || access.kind == AccessKind::Fetch {
            return Verdict::Cache;
        }
        // Any other frame that is used much becomes whole, for which its uses must be counted.
        let stored = self.written_in_gap.contains(&frame).then(|| self.frames.get_mut(&frame));
        stored.flatten().map_or(Verdict::Once, OutputPage::verdict)
    }

    pub fn was_written_in_gap(&self, frame: Frame) -> bool {
        self.written_in_gap.contains(&frame)
    }

    pub fn is_in_stage_gap(&self) -> bool {
        self.in_stage_gap
    }

    pub fn begin_stage_gap(&mut self) {
        self.in_stage_gap = true;
    }

    /// Ends a gap of either origin.
    pub fn end_gap(&mut self) {
        self.in_stage_gap = false;
        self.evictions.end_gap();
    }

    /// Whether the frame is as it was at the opening, which can still take more.
    pub fn is_as_at_opening(&self, frame: Frame) -> bool {
        self.out.is_open() && !self.changed.contains(&frame)
    }

    /// Begins a snapshot or a stitch.
    pub fn open(&mut self) {
        self.out.open();
        self.changed.clear();
        self.fingerprint += mem::take(&mut self.bias);
        self.hide_stale(When::Opening);
        self.evictions.everything();
    }

    /// Edits a stored frame, and keeps the fingerprint right.
    fn edit(
        &mut self,
        input: InputMemory,
        frame: Frame,
        when: When,
        change: impl FnOnce(&mut OutputPage, &mut Edits),
    ) {
        let Some(stored) = self.frames.get_mut(&frame) else { return };
        let edits = &mut Edits { out: &mut self.out, when, page: input.page(frame) };
        if when == When::Now {
            change(stored, edits);
            stored.outdate_hash(frame, &mut self.unhashed);
            return;
        }
        if stored.unhashed {
            self.fingerprint.add(stored.slot, stored.rehash(edits.page));
        }
        change(stored, edits);
        let bias = stored.rehash(edits.page);
        self.bias.add(stored.slot, bias);
        self.out.add_bias(stored.slot, bias);
    }

    /// Notes an access that the player does not repeat.
    #[inline]
    pub fn note_foreign(&mut self, ram: &Ram, access: &Access) {
        if access.kind == AccessKind::Write {
            let replaces_all = !access.reads && access.length == PAGE_SIZE;
            let replaced = if replaces_all { Extent::Whole } else { Extent::Part };
            self.note_foreign_write(ram, access.phys.frame(), replaced);
        }
    }

    /// Notes that something that is not kept is about to replace some or all of a frame.
    pub fn note_foreign_write(&mut self, ram: &Ram, frame: Frame, replaced: Extent) {
        if self.in_stage_gap {
            self.written_in_gap.insert(frame);
        } else if replaced == Extent::Whole {
            self.written_in_gap.remove(&frame);
        }
        self.make_stale(ram, frame);
    }

    pub fn make_stale(&mut self, ram: &Ram, frame: Frame) {
        if self.out.is_open() {
            self.changed.insert(frame);
        }
        if let (Some(stored @ OutputPage { before: None, .. }), Some(page)) =
            (self.frames.get_mut(&frame), ram.page(frame))
        {
            stored.before = Some(Box::new(*page));
            self.stale.push(frame);
            self.evictions.push(frame);
        }
    }

    /// Tells the player that the stale frames are out of date, without saying how.
    pub fn hide_stale(&mut self, when: When) {
        let first = mem::replace(&mut self.stale_hidden, self.stale.len());
        for frame in &self.stale[first..] {
            if let Some(stored @ OutputPage { before: Some(_), hidden: false, .. }) =
                self.frames.get_mut(frame)
            {
                stored.hidden = true;
                self.out.edit(when, Edit::Hide(stored.slot));
            }
        }
    }

    pub fn take_stale(&mut self) -> Vec<Frame> {
        self.stale_hidden = 0;
        mem::take(&mut self.stale)
    }

    /// Brings a stale frame up to date before it is needed, so that a debugger sees who wrote it.
    pub fn sync(&mut self, input: InputMemory, frame: Frame, address: Option<(SpaceId, VirtAddr)>) {
        let Some(stored @ OutputPage { before: Some(_), hidden: false, .. }) =
            self.frames.get_mut(&frame)
        else {
            return;
        };
        if input.known.is_hidden(frame) {
            stored.hidden = true;
            return self.out.edit(When::Now, Edit::Hide(stored.slot));
        }
        let store_changes = input.filter.granularity(frame, false) == Granularity::Page;
        let (slot, is_whole, page) = (stored.slot, stored.is_whole(), input.page(frame));
        stored.name_address(&mut Edits { out: &mut self.out, when: When::Now, page }, address);
        let usable = input.usable(frame, 0..0);
        if let Some(before) = &mut stored.before
            && store_changes
            && is_whole
            && usable.is_full()
        {
            self.transit.receive(&mut self.out, slot, before, page);
        }
        self.edit(input, frame, When::Now, |stored, edits| {
            stored.renew(edits, usable, store_changes);
        });
        self.changed.insert(frame);
        self.evictions.push(frame);
    }

    /// Has the player remember bytes of one frame that the kernel takes, if it has them, in case
    /// they come back to a kept process. No kept instruction may have run since the last record.
    pub fn send(&mut self, ram: &Ram, at: PhysAddr, length: usize) {
        let range = at.offset()..at.offset() + length;
        if let (Some(stored @ OutputPage { before: None, .. }), Some(page)) =
            (self.frames.get(&at.frame()), ram.page(at.frame()))
            && length >= SHORTEST_MESSAGE
            && stored.knows(range.clone())
        {
            let from = stored.slot.address() + at.offset() as u64;
            self.transit.send(&mut self.out, &mut self.slots, from, &page[range]);
        }
    }

    /// Takes a frame that is stale and that nothing maps out of the output.
    pub fn release(&mut self, frame: Frame) {
        if let Entry::Occupied(entry) = self.frames.entry(frame)
            && entry.get().before.is_some()
        {
            let mut stored = entry.remove();
            stored.clear(&mut self.out);
            self.fingerprint.add(stored.slot, stored.hash.wrapping_neg());
            self.slots.give_back(stored.slot);
        }
    }

    /// The fingerprint of the player's memory, less the bias. Bytes that have become secret are
    /// forgotten first.
    pub fn fingerprint(&mut self, input: InputMemory) -> MemorySum {
        self.make_exact(input);
        for frame in self.unhashed.drain(..) {
            let Some(stored @ OutputPage { unhashed: true, .. }) = self.frames.get_mut(&frame)
            else {
                continue;
            };
            let edits = &mut Edits { out: &mut self.out, when: When::Now, page: input.page(frame) };
            if let Some(secret) = input.filter.secret(frame).filter(|_| !stored.hidden)
                && !(stored.known() & secret).is_empty()
            {
                stored.forget(edits, secret);
                self.changed.insert(frame);
                self.evictions.push(frame);
            }
            self.fingerprint.add(stored.slot, stored.rehash(edits.page));
        }
        self.transit.rehash(&mut self.fingerprint);
        self.fingerprint
    }
}
