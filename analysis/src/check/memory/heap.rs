//! The blocks of a heap, and the bytes between them.
//!
//! A replay cannot pad blocks or delay their reuse. So the bytes that are forbidden are those that
//! the allocator keeps anyway: its headers, the slack of its rounding, and what it has not yet reused.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;
use relog_cpu::PAGE_SIZE;

use super::shadow::{CLEAN, FORBIDDEN, Run, Shadow, UNDEFINED};
use crate::check::code::Allocator;
use crate::check::faults::{Diagnosis, Site, bytes};
use crate::check::{Kind, Relation};

/// Only this much of a block is marked, since a block can be far larger than the guest's RAM.
pub const MOST_MARKED: u64 = 4 << 30;
/// How far past a block the bytes that no other has are forbidden, in a heap that is known whole.
const REACH: u64 = 64;

/// What an allocation gave.
#[derive(Clone, Copy)]
pub struct Block {
    pub address: u64,
    pub size: u64,
    pub allocated: Site,
    /// Where that call returned to.
    pub caller: u64,
}

impl Block {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.size
    }

    fn marked(&self) -> Range<u64> {
        self.address..self.address + self.size.min(MOST_MARKED)
    }
}

/// A released block, up to `end` from its key. The rest may have been reused.
#[derive(Clone, Copy)]
struct Remains {
    end: u64,
    block: Block,
    released: Site,
}

impl Allocator {
    /// A block with the header before it, and all up to where the next block could start.
    pub fn footprint(self, block: &Range<u64>) -> Range<u64> {
        let size = block.end - block.start;
        let (header, stride) = match self {
            Self::Glibc => (8, (size + 8).next_multiple_of(16).max(32)),
            Self::Musl => (4, (size + 4).next_multiple_of(16)),
            Self::Other => (0, size.next_multiple_of(8)),
        };
        // What lies past the page may be another mapping, unless that is the block's own slack.
        let page_end = (block.end + header).next_multiple_of(PAGE_SIZE as u64);
        let end = (block.start + stride).min(page_end.max(block.start + stride - header));
        block.start.saturating_sub(header)..end
    }
}

/// The heap of one address space.
#[derive(Clone, Default)]
pub struct Heap {
    pub shadow: Shadow,
    pub live: BTreeMap<u64, Block>,
    released: BTreeMap<u64, Remains>,
    /// The allocations whose undefined bytes have been copied to these addresses.
    copies: RangeMap<u64, Site>,
    /// Whether every allocation has been seen.
    pub is_whole: bool,
}

impl Heap {
    /// Adds a block, whose bytes are undefined unless it `is_defined`.
    pub fn allocate(&mut self, block: Block, allocator: Allocator, is_defined: bool) {
        let footprint = allocator.footprint(&block.range());
        self.forget_released(&footprint);
        self.shadow.fill(&(footprint.start..block.address), FORBIDDEN);
        self.shadow.fill(&block.marked(), if is_defined { CLEAN } else { UNDEFINED });
        self.shadow.fill(&(block.marked().end..block.range().end), CLEAN);
        let mut end = footprint.end;
        if self.is_whole && allocator == Allocator::Glibc && self.shadow.at(end) != FORBIDDEN {
            let next = self.live.range(block.address + 1..).next().map_or(u64::MAX, |(&at, _)| at);
            end = (end + REACH).min(next).min(end.next_multiple_of(PAGE_SIZE as u64));
        }
        self.shadow.fill(&(block.range().end..end), FORBIDDEN);
        self.live.insert(block.address, block);
    }

    /// Releases the block at `address`. Gives `None` for one that may be older than the check.
    pub fn release(&mut self, address: u64, site: Site) -> Result<Option<Block>, Diagnosis> {
        let Some(block) = self.live.remove(&address) else {
            return self.diagnose_release(address).map_or(Ok(None), Err);
        };
        self.shadow.fill(&block.marked(), FORBIDDEN);
        let end = block.range().end.max(address + 1);
        self.released.insert(address, Remains { end, block, released: site });
        Ok(Some(block))
    }

    /// Lets all that the allocator calls usable be used.
    pub fn widen(&mut self, address: u64, size: u64) {
        if let Some(block) = self.live.get_mut(&address)
            && (block.size..MOST_MARKED).contains(&size)
        {
            self.shadow.fill(&(block.range().end..address + size), CLEAN);
            block.size = size;
        }
    }

    /// Notes that the kernel has put fresh memory there.
    pub fn remap(&mut self, range: &Range<u64>) {
        self.forget_released(range);
        self.shadow.fill(range, CLEAN);
    }

    fn forget_released(&mut self, range: &Range<u64>) {
        if range.is_empty() {
            return;
        }
        while let Some((&start, &remains)) = self.released.range(..range.end).next_back()
            && remains.end > range.start
        {
            if start < range.start {
                self.released.insert(start, Remains { end: range.start, ..remains });
            } else {
                self.released.remove(&start);
            }
            if remains.end > range.end {
                self.released.insert(range.end, remains);
            }
        }
        if self.copies.overlaps(range) {
            self.copies.remove(range.clone());
        }
    }

    /// The live block that has this byte.
    pub fn block_at(&self, address: u64) -> Option<&Block> {
        let (_, block) = self.live.range(..=address).next_back()?;
        (address == block.address || block.range().contains(&address)).then_some(block)
    }

    fn remains_at(&self, address: u64) -> Option<&Remains> {
        self.released.range(..=address).next_back().map(|(_, it)| it).filter(|it| address < it.end)
    }

    /// The allocation that an undefined byte comes from.
    pub fn origin(&self, address: u64) -> Option<Site> {
        self.copies.get(&address).copied().or_else(|| Some(self.block_at(address)?.allocated))
    }

    pub fn set_origin(&mut self, range: Range<u64>, origin: Option<Site>) {
        if let Some(origin) = origin.filter(|_| !range.is_empty()) {
            self.copies.insert(range, origin);
        }
    }

    /// What is undefined in a range, and where the first of that comes from.
    pub fn undefined_in(&self, range: &Range<u64>) -> (Vec<Run>, Option<Site>) {
        let runs = self.shadow.undefined_runs(range);
        let origin = runs.first().and_then(|run| self.origin(range.start + run.offsets.start));
        (runs, origin)
    }

    /// Notes a copy of as many bytes as `to` has.
    pub fn copy(&mut self, from: &Range<u64>, to: Range<u64>) {
        let (runs, origin) = self.undefined_in(from);
        self.shadow.write_runs(&to, &runs);
        self.set_origin(to, origin);
    }

    /// Says what is wrong with `action`, which has reached a forbidden byte.
    pub fn diagnose(&self, action: &str, address: u64) -> Diagnosis {
        if let Some(Remains { block, released, .. }) = self.remains_at(address) {
            return Diagnosis {
                kind: Kind::UseAfterFree,
                description: format!("{action}, {}", describe(address, block, "freed ")),
                related: vec![
                    (Relation::Release, *released),
                    (Relation::Allocation, block.allocated),
                ],
            };
        }
        let before = self.live.range(..=address).next_back().map(|(_, block)| block);
        let after = self.live.range(address..).next().map(|(_, block)| block);
        let distance = |block: &&Block| match address.checked_sub(block.range().end) {
            Some(past) => past,
            None => block.address.saturating_sub(address),
        };
        let nearest = before.into_iter().chain(after).min_by_key(distance);
        let nearest = nearest.filter(|block| distance(block) < PAGE_SIZE as u64);
        let place = nearest.map_or("outside any block".into(), |it| describe(address, it, ""));
        Diagnosis {
            kind: Kind::HeapOverflow,
            description: format!("{action}, {place}"),
            related: nearest.iter().map(|it| (Relation::Allocation, it.allocated)).collect(),
        }
    }

    fn diagnose_release(&self, address: u64) -> Option<Diagnosis> {
        let action = format!("release of {address:#x}");
        if let Some(Remains { block, .. }) = self.remains_at(address) {
            let kind = if block.address == address { Kind::DoubleFree } else { Kind::InvalidFree };
            return Some(Diagnosis { kind, ..self.diagnose(&action, address) });
        }
        let (place, related) = match self.block_at(address) {
            Some(it) => (describe(address, it, ""), vec![(Relation::Allocation, it.allocated)]),
            None if self.is_whole => ("which is in no block".into(), Vec::new()),
            None => return None,
        };
        Some(Diagnosis {
            kind: Kind::InvalidFree,
            description: format!("{action}, {place}"),
            related,
        })
    }
}

fn describe(address: u64, block: &Block, state: &str) -> String {
    let place = match address.checked_sub(block.address) {
        None => format!("{} before", bytes(block.address - address)),
        Some(offset) if offset < block.size.max(1) => format!("at offset {offset} of"),
        Some(offset) => format!("{} after", bytes(offset - block.size)),
    };
    format!("{place} a {state}block of {}", bytes(block.size))
}
