//! The accesses to shared memory that a later one could still race with.

use std::ops::Range;

use relog_cpu::{PAGE_SIZE, VirtAddr};
use relog_replay::ByteSet;
use rustc_hash::{FxHashMap, FxHashSet};

use super::clocks::{Clock, Epoch};
use crate::check::faults::Site;

const WORD: usize = 8;

/// An access, or several by one instruction in one epoch.
#[derive(Clone, Copy)]
pub struct Record {
    pub site: Site,
    pub pc: u64,
    pub epoch: Epoch,
    pub writes: bool,
}

/// An access to some bytes of an aligned word, one bit each.
struct Entry {
    record: Record,
    bytes: u8,
}

#[derive(Default)]
struct Page {
    /// By word, as far as any has been used.
    words: Vec<Vec<Entry>>,
    /// The bytes that threads synchronise through.
    atomic: Option<Box<ByteSet>>,
}

/// The history of the shared pages of one address space.
#[derive(Default)]
pub struct History(FxHashMap<VirtAddr, Page>);

/// The words that hold some offsets of a page, each with the bits for its bytes.
fn words(offsets: Range<usize>) -> impl Iterator<Item = (usize, u8)> {
    (offsets.start / WORD..offsets.end.div_ceil(WORD)).map(move |word| {
        let below = |offset: usize| (1u16 << offset.saturating_sub(word * WORD).min(WORD)) - 1;
        (word, (below(offsets.end) & !below(offsets.start)) as u8)
    })
}

fn offsets(at: VirtAddr, length: usize) -> Range<usize> {
    at.offset()..at.offset() + length
}

impl History {
    pub fn new(pages: &FxHashSet<VirtAddr>) -> Self {
        Self(pages.iter().map(|&page| (page, Page::default())).collect())
    }

    pub fn is_shared(&self, at: VirtAddr) -> bool {
        self.0.contains_key(&at.page())
    }

    pub fn is_atomic(&self, at: VirtAddr) -> bool {
        let atomic = self.0.get(&at.page()).and_then(|page| page.atomic.as_ref());
        atomic.is_some_and(|bytes| bytes.find(at.offset(), true) == at.offset())
    }

    pub fn set_atomic(&mut self, at: VirtAddr) {
        if let Some(page) = self.0.get_mut(&at.page()) {
            page.atomic.get_or_insert_with(|| Box::new(ByteSet::EMPTY)).insert(offsets(at, 1));
        }
    }

    /// Whether this epoch has already done as much to these bytes of one page.
    pub fn repeats(&self, at: VirtAddr, length: usize, epoch: Epoch, writes: bool) -> bool {
        let Some(page) = self.0.get(&at.page()) else { return true };
        words(offsets(at, length)).all(|(word, bytes)| {
            let entries = page.words.get(word).into_iter().flatten();
            let same =
                entries.filter(|it| it.record.epoch == epoch && (it.record.writes || !writes));
            same.fold(bytes, |left, entry| left & !entry.bytes) == 0
        })
    }

    /// Adds an access within one page, and returns an earlier one that it races with.
    pub fn add(
        &mut self,
        at: VirtAddr,
        length: usize,
        new: Record,
        clock: &Clock,
    ) -> Option<Record> {
        let (page, mut rival) = (self.0.get_mut(&at.page())?, None);
        for (word, bytes) in words(offsets(at, length)) {
            if page.words.len() <= word {
                page.words.resize_with(word + 1, Vec::new);
            }
            let (entries, mut is_added) = (&mut page.words[word], false);
            entries.retain_mut(|Entry { record: old, bytes: old_bytes }| {
                let is_ordered = clock.follows(old.epoch);
                if *old_bytes & bytes != 0 && !is_ordered && (old.writes || new.writes) {
                    rival = Some(*old);
                }
                if (old.epoch, old.pc, old.writes) == (new.epoch, new.pc, new.writes) {
                    *old_bytes |= bytes;
                    is_added = true;
                } else if new.writes || is_ordered && !old.writes {
                    // Whatever would race with the old access races with this one, or has been reported.
                    *old_bytes &= !bytes;
                }
                *old_bytes != 0
            });
            if !is_added {
                entries.reserve_exact(1);
                entries.push(Entry { record: new, bytes });
            }
        }
        rival
    }

    /// The parts of a range that lie in shared pages.
    pub fn shared_parts(&self, range: &Range<u64>) -> Vec<(VirtAddr, usize)> {
        let part = |page: VirtAddr| {
            let (start, end) = (range.start.max(page.0), range.end.min(page.0 + PAGE_SIZE as u64));
            (start < end).then(|| (VirtAddr(start), (end - start) as usize))
        };
        let pages = (VirtAddr(range.start).page().0..range.end).step_by(PAGE_SIZE).map(VirtAddr);
        match pages.size_hint().0 > self.0.len() {
            true => self.0.keys().copied().filter_map(part).collect(),
            false => pages.filter(|&page| self.is_shared(page)).filter_map(part).collect(),
        }
    }

    /// Forgets all about memory that has a new use.
    pub fn forget(&mut self, range: &Range<u64>) {
        for (at, length) in self.shared_parts(range) {
            let page = self.0.get_mut(&at.page()).expect("it is shared");
            page.atomic.iter_mut().for_each(|atomic| atomic.remove(offsets(at, length)));
            for (word, _) in words(offsets(at, length)) {
                page.words.get_mut(word).into_iter().for_each(Vec::clear);
            }
        }
    }
}
