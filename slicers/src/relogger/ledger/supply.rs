//! Stores what a kept access needs and the player lacks.

use std::collections::hash_map::Entry;
use std::ops::Range;

use relog_cpu::{Frame, PAGE_SIZE, Page, VirtAddr};
use relog_introspect::SpaceId;
use relog_replay::ByteSet;
use relog_replay::excerpt::Edit;

use super::{Held, Input, Ledger};
use crate::excerpt_writer::When;
use crate::relogger::Granularity;

const WHOLE: Range<usize> = 0..PAGE_SIZE;
/// After this many accesses in a row that need nothing new, a partly known frame is busy.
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

/// What else is known about a frame that is needed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hint {
    /// It must not go into the opening, even if it has not changed since.
    pub only_now: bool,
    /// Where a process has it.
    pub address: Option<(SpaceId, VirtAddr)>,
    /// A frame that it may be a copy of.
    pub like: Option<Frame>,
}

impl Ledger {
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
            held.name_address(edits, hint.address);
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
}
