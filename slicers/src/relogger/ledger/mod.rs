//! The account of the memory that the output's player has, frame by frame.
//!
//! A frame is *absent*, *current* or *stale*. Kept instructions change a current frame on both
//! sides alike. Any other write makes it stale and evicts it from the TLB, so the next kept access
//! is seen, and the difference is stored at the last stop before it.
//!
//! `supply` stores what is needed from the `input`, and `writes` follows the kept instructions.
//! `held` is the account of one frame, and `slots` numbers the frames in the output.

mod held;
mod input;
mod slots;
mod supply;
mod writes;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::mem;
use std::ops::Range;

use relog_cpu::{Frame, PhysAddr, Ram, VirtAddr};
use relog_introspect::SpaceId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Granularity;
use crate::excerpt_writer::{ExcerptWriter, When};
use held::{Edits, Held};
pub(super) use input::Input;
use relog_replay::excerpt::{Edit, MemorySum};
pub(super) use slots::Slots;
pub(super) use supply::{Hint, Need};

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
    fingerprint: MemorySum,
    bias: MemorySum,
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
            fingerprint: MemorySum::default(),
            bias: MemorySum::default(),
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
        self.fingerprint += mem::take(&mut self.bias);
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
            self.fingerprint.add(held.slot, held.rehash(edits.page));
        }
        change(held, edits);
        let bias = held.rehash(edits.page);
        self.bias.add(held.slot, bias);
        self.out.add_bias(held.slot, bias);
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
            held.name_address(edits, address);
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
            self.fingerprint.add(held.slot, held.hash.wrapping_neg());
            self.slots.give_back(held.slot);
        }
    }

    /// The fingerprint of the player's memory, less the bias. Bytes that have become secret are
    /// forgotten first.
    pub fn fingerprint(&mut self, input: Input) -> MemorySum {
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
            self.fingerprint.add(held.slot, held.rehash(edits.page));
        }
        self.fingerprint
    }
}
