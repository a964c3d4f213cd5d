//! Stores what a kept access needs and the player lacks.

use std::collections::hash_map::Entry;
use std::ops::Range;

use relog_cpu::{Access, AccessKind, Accessor, Frame, PAGE_SIZE, Page, PhysAddr, VirtAddr};
use relog_introspect::SpaceId;
use relog_replay::ByteSet;
use relog_replay::excerpt::Edit;

use super::{Extent, InputMemory, OutputMemory, OutputPage};
use crate::excerpt_writer::When;
use crate::relogger::Granularity;

const WHOLE: Range<usize> = 0..PAGE_SIZE;
/// After this many accesses that need nothing new, a partly known frame is busy.
const BUSY: u32 = 4096;

/// What the player is about to do with a frame.
#[derive(Clone, Debug)]
pub(crate) enum Need {
    Read(Range<usize>),
    /// Read any of it.
    Page,
    Modify(Range<usize>),
    /// Write without reading.
    Replace(Range<usize>),
}

impl Need {
    /// What the player needs in order to repeat an access.
    #[inline]
    pub fn of(access: &Access) -> Self {
        let range = access.phys.offset()..access.phys.offset() + access.length;
        match access.kind {
            _ if access.accessor == Accessor::Walker => Self::Page,
            AccessKind::Fetch => Self::Page,
            AccessKind::Read => Self::Read(range),
            AccessKind::Write if access.reads => Self::Modify(range),
            AccessKind::Write => Self::Replace(range),
        }
    }
}

/// What else is known about a frame that is needed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hint {
    /// It must not go into the opening, even if it has not changed since.
    pub only_now: bool,
    /// Where a process has it.
    pub address: Option<(SpaceId, VirtAddr)>,
    /// A frame that it may be a copy of.
    pub like: Option<Frame>,
    /// It is being mapped, and may hold data of a parent process that the output leaves out.
    pub is_inherited: bool,
}

impl OutputMemory {
    /// Sees to it that the player has what it needs. Returns how much of the frame it then has.
    #[inline]
    pub fn provide(&mut self, input: InputMemory, frame: Frame, need: Need, hint: Hint) -> Extent {
        let (range, writes) = match &need {
            Need::Read(range) => (range.clone(), false),
            Need::Page => (WHOLE, false),
            Need::Modify(range) | Need::Replace(range) => (range.clone(), true),
        };
        match self.frames.get_mut(&frame) {
            Some(stored) if stored.before.is_none() && stored.knows(range.clone()) => {
                let has = stored.extent();
                stored.uses = stored.uses.saturating_add(1);
                let busy = has == Extent::Part && stored.uses == BUSY;
                if writes && !stored.writable {
                    self.note_kept_write(frame);
                }
                if busy { self.supply_busy(input, frame, hint) } else { has }
            }
            Some(stored) if stored.before.is_none() && matches!(need, Need::Read(_)) => {
                let revealed = self.reveal(input, frame, range);
                revealed.unwrap_or_else(|| self.supply(input, frame, need, hint))
            }
            _ => self.supply(input, frame, need, hint),
        }
    }

    /// The same for a read that has been made.
    #[inline]
    pub fn provide_late(&mut self, input: InputMemory, at: PhysAddr, length: usize) {
        let need = Need::Read(at.offset()..at.offset() + length);
        if self.provide(input, at.frame(), need, Hint::default()) == Extent::Whole {
            self.evictions.push(at.frame());
        }
    }

    /// A short cut for the commonest supply: a few more bytes of a current frame, none of them special.
    fn reveal(&mut self, input: InputMemory, frame: Frame, range: Range<usize>) -> Option<Extent> {
        let is_plain = !self.slots.are_renumbered()
            && !self.in_stage_gap
            && !self.is_as_at_opening(frame)
            && input.known.is_whole(frame)
            && input.filter.granularity(frame, false) == Granularity::BytesUnlessBusy
            && !input.filter.secret(frame).is_some_and(|it| it.intersects(range.clone()));
        let stored = self.frames.get_mut(&frame).filter(|_| is_plain)?;
        stored.reveal(&mut self.out, input.page(frame), range);
        stored.outdate_hash(frame, &mut self.unhashed);
        Some(stored.extent())
    }

    /// Supplies the rest of a busy frame, if the filter lets it.
    fn supply_busy(&mut self, input: InputMemory, frame: Frame, hint: Hint) -> Extent {
        let from_gap = self.written_in_gap.contains(&frame);
        match input.filter.granularity(frame, from_gap) {
            Granularity::BytesUnlessBusy => {
                self.supply(input, frame, Need::Page, Hint { only_now: true, ..hint })
            }
            Granularity::Page | Granularity::Bytes => Extent::Part,
        }
    }

    fn supply(&mut self, input: InputMemory, frame: Frame, need: Need, hint: Hint) -> Extent {
        let replaces_all = matches!(need, Need::Replace(WHOLE));
        // A page that has not changed since the interval began can still join its snapshot.
        let fits_opening = self.is_as_at_opening(frame) && !hint.only_now;
        self.changed.insert(frame);
        let when = if fits_opening { When::Opening } else { When::Now };
        self.hold(frame, when);
        if hint.is_inherited {
            self.written_in_gap.insert(frame);
        }
        if replaces_all {
            self.written_in_gap.remove(&frame);
            // What a current frame holds may have been read since the last stop, and must stay.
            if self.frames.get(&frame).is_some_and(|stored| stored.before.is_some()) {
                self.edit(input, frame, When::Now, |stored, edits| stored.clear(edits.out));
            }
        } else {
            self.store(input, frame, &need, when, hint);
        }
        // Writes that went unseen while the frame was absent or stale matter again.
        if self.slots.are_renumbered() || self.in_stage_gap {
            self.evictions.push(frame);
        }
        match need {
            Need::Modify(range) => self.note_store(frame, range, false),
            Need::Replace(range) => self.note_store(frame, range, true),
            Need::Read(_) | Need::Page => {}
        }
        let has = self.frames.get(&frame).map_or(Extent::Part, OutputPage::extent);
        if has == Extent::Whole {
            self.written_in_gap.remove(&frame);
        }
        has
    }

    fn hold(&mut self, frame: Frame, when: When) {
        if let Entry::Vacant(entry) = self.frames.entry(frame) {
            let slot = self.slots.take(frame, when);
            entry.insert(OutputPage::new(*slot.as_ref().unwrap_or(&frame)));
            self.out.note(slot);
        }
    }

    fn store(&mut self, input: InputMemory, frame: Frame, need: &Need, when: When, hint: Hint) {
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
        let in_gap = self.in_stage_gap;
        self.edit(input, frame, when, |stored, edits| {
            if let Some((from, before)) = original.filter(|_| stored.is_blank() && !stored.hidden) {
                edits.out.edit(when, Edit::Copy { from, to: stored.slot });
                stored.set_known(ByteSet::FULL);
                stored.before = Some(before);
            }
            let store_changes = by_page(from_gap && (stored.hidden || in_gap || hint.is_inherited));
            stored.name_address(edits, hint.address);
            stored.renew(edits, usable, store_changes);
            stored.store(edits, wanted & usable & !stored.known());
        });
    }

    /// The player's copy of `like`, if `page` is mostly the same.
    fn original(&self, input: InputMemory, like: Frame, page: &Page) -> Option<(Frame, Box<Page>)> {
        let stored = self.frames.get(&like).filter(|stored| stored.is_whole() && !stored.hidden)?;
        let old = stored.before.as_deref().unwrap_or(input.page(like));
        let count = |bytes: ByteSet| bytes.runs().map(|run| run.len()).sum::<usize>();
        let similar = 2 * count(ByteSet::differences(old, page)) < count(ByteSet::nonzero(page));
        similar.then(|| (stored.slot, Box::new(*old)))
    }
}
