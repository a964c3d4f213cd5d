//! For each byte of an address space: whether it may be used, and which of its bits are undefined.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;

use relog_cpu::{ByteSet, PAGE_SIZE, VirtAddr};
use rustc_hash::FxHashMap;

/// The state of a byte. The low eight bits say which of its bits are undefined.
pub type Mark = u16;
pub const CLEAN: Mark = 0;
pub const UNDEFINED: Mark = 0xff;
/// The byte is the allocator's. None of its bits counts as undefined.
pub const FORBIDDEN: Mark = 0x100;

#[derive(Clone)]
struct Marks {
    bytes: [Mark; PAGE_SIZE],
    /// The bytes that are not clean.
    marked: ByteSet,
}

#[derive(Clone)]
enum Page {
    Uniform(Mark),
    /// Shared with forks until it changes.
    Mixed(Rc<Marks>),
}

/// The marks of an address space. A page is here just if it has any, and is then cached but for those.
#[derive(Clone, Default)]
pub struct Shadow {
    pages: FxHashMap<VirtAddr, Page>,
    /// The pages that may have gained a mark, and are yet to be evicted.
    pub newly_marked: Vec<VirtAddr>,
}

/// Bytes that have the same undefined bits, by their distance from the start of a range.
pub struct Run {
    pub offsets: Range<u64>,
    pub mark: Mark,
}

/// The pages of a range, each with its offsets.
fn pieces(range: &Range<u64>) -> impl Iterator<Item = (VirtAddr, Range<usize>)> + use<> {
    let pieces = VirtAddr(range.start).pieces(range.end.saturating_sub(range.start) as usize);
    pieces.map(|(at, part)| (at.page(), at.offset()..at.offset() + part.len()))
}

impl Page {
    fn at(&self, offset: usize) -> Mark {
        match self {
            Self::Uniform(mark) => *mark,
            Self::Mixed(marks) => marks.bytes[offset],
        }
    }

    #[inline]
    fn union(&self, offsets: Range<usize>) -> Mark {
        match self {
            Self::Uniform(mark) => *mark,
            Self::Mixed(marks) => marks.bytes[offsets].iter().fold(CLEAN, |all, mark| all | mark),
        }
    }

    /// Changes some marks, and returns whether any is left in the page.
    fn change(&mut self, offsets: Range<usize>, new: impl Fn(Mark) -> Mark) -> bool {
        match self {
            Self::Uniform(mark) if offsets.len() == PAGE_SIZE || new(*mark) == *mark => {
                *mark = new(*mark);
                *mark != CLEAN
            }
            Self::Uniform(mark) => {
                let marked = if *mark == CLEAN { ByteSet::EMPTY } else { ByteSet::FULL };
                *self = Self::Mixed(Rc::new(Marks { bytes: [*mark; PAGE_SIZE], marked }));
                self.change(offsets, new)
            }
            Self::Mixed(marks) => {
                let Marks { bytes, marked } = Rc::make_mut(marks);
                let mut at = offsets.start;
                bytes[offsets.clone()].iter_mut().for_each(|mark| *mark = new(*mark));
                for run in bytes[offsets].chunk_by(|a, b| (*a == CLEAN) == (*b == CLEAN)) {
                    let range = at..at + run.len();
                    at = range.end;
                    if run[0] == CLEAN { marked.remove(range) } else { marked.insert(range) }
                }
                !marked.is_empty()
            }
        }
    }
}

impl Shadow {
    /// The union of the marks of some bytes in one page, unless that page has none at all.
    #[inline]
    pub fn of_access(&self, at: VirtAddr, length: usize) -> Option<Mark> {
        Some(self.pages.get(&at.page())?.union(at.offset()..at.offset() + length))
    }

    /// The bytes of a page that are not clean.
    pub fn marked_bytes(&self, page: VirtAddr) -> ByteSet {
        match self.pages.get(&page) {
            Some(Page::Mixed(marks)) => marks.marked,
            Some(Page::Uniform(_)) => ByteSet::FULL,
            None => ByteSet::EMPTY,
        }
    }

    pub fn at(&self, address: u64) -> Mark {
        self.of_access(VirtAddr(address), 1).unwrap_or(CLEAN)
    }

    /// The first byte of a range that has any of the bits `wanted`.
    #[inline]
    pub fn find(&self, range: &Range<u64>, wanted: Mark) -> Option<u64> {
        let (start, length) = (VirtAddr(range.start), range.end.saturating_sub(range.start));
        let is_in_one_page = length <= (PAGE_SIZE - start.offset()) as u64;
        if is_in_one_page && self.of_access(start, length as usize).unwrap_or(CLEAN) & wanted == 0 {
            return None;
        }
        self.search(range, wanted)
    }

    fn search(&self, range: &Range<u64>, wanted: Mark) -> Option<u64> {
        self.marked_pieces(range).find_map(|(page, mut offsets)| {
            let marks =
                self.pages.get(&page).filter(|it| it.union(offsets.clone()) & wanted != 0)?;
            Some(page.0 + offsets.find(|&offset| marks.at(offset) & wanted != 0)? as u64)
        })
    }

    /// Gives a range one mark.
    pub fn fill(&mut self, range: &Range<u64>, mark: Mark) {
        self.change(range, |_| mark);
    }

    /// Notes a write of bytes whose undefined bits are `mark`. What is forbidden stays so.
    pub fn write(&mut self, range: &Range<u64>, mark: Mark) {
        self.change(range, |old| if old == FORBIDDEN { old } else { mark });
    }

    /// The parts of a range that have undefined bits.
    pub fn undefined_runs(&self, range: &Range<u64>) -> Vec<Run> {
        let mut runs = Vec::<Run>::new();
        let mut add = |start: u64, length: usize, mark: Mark| {
            let offsets = start - range.start..start - range.start + length as u64;
            match runs.last_mut() {
                _ if mark & UNDEFINED == 0 => {}
                Some(last) if (last.offsets.end, last.mark) == (offsets.start, mark) => {
                    last.offsets.end = offsets.end;
                }
                _ => runs.push(Run { offsets, mark }),
            }
        };
        for (page, offsets) in self.marked_pieces(range) {
            let mut at = page.0 + offsets.start as u64;
            match self.pages.get(&page).filter(|it| it.union(offsets.clone()) & UNDEFINED != 0) {
                None => {}
                Some(Page::Uniform(mark)) => add(at, offsets.len(), *mark),
                Some(Page::Mixed(marks)) => {
                    for same in marks.bytes[offsets].chunk_by(|a, b| a == b) {
                        add(at, same.len(), same[0]);
                        at += same.len() as u64;
                    }
                }
            }
        }
        runs
    }

    /// Notes a write to `range` of bytes that are defined, but for `runs`.
    pub fn write_runs(&mut self, range: &Range<u64>, runs: &[Run]) {
        self.write(range, CLEAN);
        for Run { offsets, mark } in runs {
            let end = range.end.min(range.start + offsets.end);
            self.write(&(range.start + offsets.start..end), *mark);
        }
    }

    fn change(&mut self, range: &Range<u64>, new: impl Fn(Mark) -> Mark + Copy) {
        let only_removes = new(CLEAN) == CLEAN;
        let range = if only_removes { self.trimmed(range) } else { range.clone() };
        for (page, offsets) in pieces(&range) {
            match self.pages.entry(page) {
                Entry::Occupied(mut entry) => {
                    if !entry.get_mut().change(offsets, new) {
                        entry.remove();
                    }
                }
                Entry::Vacant(_) if only_removes => {}
                Entry::Vacant(entry) => {
                    entry.insert(Page::Uniform(CLEAN)).change(offsets, new);
                }
            }
            if !only_removes && self.newly_marked.last() != Some(&page) {
                self.newly_marked.push(page);
            }
        }
    }

    fn marked_pieces(
        &self,
        range: &Range<u64>,
    ) -> impl Iterator<Item = (VirtAddr, Range<usize>)> + use<> {
        pieces(&self.trimmed(range))
    }

    /// A part of `range` that has all its marks. A faulty size can be terabytes.
    fn trimmed(&self, range: &Range<u64>) -> Range<u64> {
        const WORTH_TRIMMING: u64 = 1 << 30;
        if range.end.saturating_sub(range.start) < WORTH_TRIMMING {
            return range.clone();
        }
        let pages = self.pages.keys().map(|page| page.0..page.0 + PAGE_SIZE as u64);
        let inside = pages.filter(|page| page.end > range.start && page.start < range.end);
        let hull = inside.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0);
        let start = hull.start.max(range.start);
        // The marks of other mappings may lie far beyond those of the first.
        start..hull.end.min(range.end).min(start.saturating_add(64 * WORTH_TRIMMING))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_array() {
        const SIZE: u64 = 4 * PAGE_SIZE as u64;
        let (mut shadow, mut plain) = (Shadow::default(), vec![CLEAN; SIZE as usize]);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let step = if random.bool() { 1 } else { PAGE_SIZE as u64 };
            let [a, b] = [(); 2].map(|()| random.u64(..=SIZE) / step * step);
            let (range, mark) =
                (a.min(b)..a.max(b), [CLEAN, UNDEFINED, 3, FORBIDDEN][random.usize(..4)]);
            let part = &mut plain[range.start as usize..range.end as usize];
            let first = part.iter().position(|it| it & mark != 0).map(|it| range.start + it as u64);
            assert_eq!(shadow.find(&range, mark), first);
            let runs = shadow.undefined_runs(&range);
            shadow.write_runs(&range, &runs);
            assert!(range.clone().zip(&*part).all(|(at, &mark)| shadow.at(at) == mark));
            shadow.fill(&range, mark);
            part.fill(mark);
            for (index, page) in plain.chunks(PAGE_SIZE).enumerate() {
                let is_here = shadow.of_access(VirtAddr((index * PAGE_SIZE) as u64), 1).is_some();
                let marked = ByteSet::from_fn(|offset| page[offset] != CLEAN);
                assert_eq!(is_here, !marked.is_empty());
                assert_eq!(shadow.marked_bytes(VirtAddr((index * PAGE_SIZE) as u64)), marked);
            }
        }
    }
}
