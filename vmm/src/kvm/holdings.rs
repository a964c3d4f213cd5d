//! What a worker has claimed of the guest's RAM, and which pages it had better leave to others.
//!
//! It holds one address space. A claim is made before a page is mapped, and given up only between
//! bursts, since the present one may already have used it.

use std::collections::BTreeSet;

use relog_cpu::{Borrower, Borrowers, Cpu, Frame, GuestRam, Right, VirtAddr};
use rustc_hash::{FxHashMap, FxHashSet};

use super::shadow::region_of;

/// A page that has been wanted by others this often is not mapped again.
const DISPUTES_BEFORE_SHUNNING: u8 = 2;

/// The pages that are mapped through one leaf table, and the guest's tables on the way to them.
struct Region {
    pages: u32,
    tables: Vec<Frame>,
}

#[derive(Default)]
pub(super) struct Holdings {
    borrower: Borrower,
    pages: BTreeSet<(Frame, VirtAddr)>,
    regions: FxHashMap<VirtAddr, Region>,
    /// How many regions depend on each table.
    tables: FxHashMap<Frame, u32>,
    /// The frames that have lost a right since [`Self::settle`].
    narrowed: Vec<Frame>,
    /// How often others have wanted each page, and the regions of those pages.
    disputes: FxHashMap<VirtAddr, u8>,
    disputed_regions: FxHashSet<VirtAddr>,
}

impl Holdings {
    pub(super) fn new(borrower: Borrower) -> Self {
        Self { borrower, ..Self::default() }
    }

    /// The others whose claims stand in the way of a right to a frame.
    pub(super) fn rivals(&self, memory: &GuestRam, frame: Frame, right: Right) -> Borrowers {
        memory.rivals(frame, right).without(self.borrower)
    }

    /// Whether another burst can write one of the guest's tables on the way to a page.
    pub(super) fn is_path_unstable(&self, cpu: &Cpu, page: VirtAddr) -> bool {
        let writers = |table| self.rivals(cpu.memory(), table, Right::Walk);
        tables_for(cpu, page).any(|it| !(writers(it) & cpu.memory().enforced_claims()).is_empty())
    }

    pub(super) fn shuns(&self, page: VirtAddr) -> bool {
        self.disputes.get(&page).is_some_and(|&count| count >= DISPUTES_BEFORE_SHUNNING)
    }

    /// Whether others have wanted the page, so that it should be mapped only if it is really used.
    pub(super) fn is_disputed(&self, page: VirtAddr) -> bool {
        self.disputes.contains_key(&page)
    }

    pub(super) fn is_in_disputed_region(&self, page: VirtAddr) -> bool {
        self.disputed_regions.contains(&region_of(page))
    }

    pub(super) fn note_dispute(&mut self, page: VirtAddr) {
        let count = self.disputes.entry(page).or_default();
        *count = count.saturating_add(1);
        self.disputed_regions.insert(region_of(page));
    }

    pub(super) fn forget_disputes(&mut self) {
        self.disputes.clear();
        self.disputed_regions.clear();
    }

    /// Claims a page of the current address space for reading, with the tables that lead to it.
    pub(super) fn add(&mut self, cpu: &mut Cpu, page: VirtAddr, frame: Frame) {
        if !self.regions.contains_key(&region_of(page)) {
            let tables: Vec<_> = tables_for(cpu, page).collect();
            for &table in &tables {
                *self.tables.entry(table).or_default() += 1;
                if !cpu.memory().rivals(table, Right::Write).contains(self.borrower) {
                    cpu.memory_mut().set_claim(self.borrower, table, Some(Right::Walk));
                }
            }
            self.regions.insert(region_of(page), Region { pages: 0, tables });
        }
        self.regions.entry(region_of(page)).and_modify(|region| region.pages += 1);
        self.pages.insert((frame, page));
        if !cpu.memory().rivals(frame, Right::Read).contains(self.borrower) {
            cpu.memory_mut().set_claim(self.borrower, frame, Some(Right::Read));
        }
    }

    pub(super) fn remove(&mut self, page: VirtAddr, frame: Frame) {
        self.pages.remove(&(frame, page));
        self.narrowed.push(frame);
        let Some(region) = self.regions.get_mut(&region_of(page)) else { return };
        region.pages -= 1;
        if region.pages > 0 {
            return;
        }
        for table in self.regions.remove(&region_of(page)).into_iter().flat_map(|it| it.tables) {
            self.tables.entry(table).and_modify(|regions| *regions -= 1);
            self.narrowed.push(table);
        }
    }

    pub(super) fn remove_all(&mut self) {
        self.narrowed.extend(std::mem::take(&mut self.pages).into_iter().map(|(frame, _)| frame));
        self.narrowed.extend(self.tables.drain().map(|(table, _)| table));
        self.regions.clear();
    }

    /// Notes that a frame has lost the right to be written or executed.
    pub(super) fn narrow(&mut self, frame: Frame) {
        self.narrowed.push(frame);
    }

    /// Whether any right has been lost since [`Self::settle`].
    pub(super) fn has_narrowed(&self) -> bool {
        !self.narrowed.is_empty()
    }

    /// The pages at which a frame is mapped.
    pub(super) fn pages_of(&self, frame: Frame) -> impl Iterator<Item = VirtAddr> {
        self.pages.range((frame, VirtAddr(0))..=(frame, VirtAddr(u64::MAX))).map(|&(_, page)| page)
    }

    /// Cuts the claims down to what is mapped. No burst may be under way.
    pub(super) fn settle(&mut self, memory: &mut GuestRam, is_writable: impl Fn(Frame) -> bool) {
        for frame in std::mem::take(&mut self.narrowed) {
            let right = match self.tables.get(&frame) {
                _ if is_writable(frame) => Some(Right::Write),
                _ if self.pages_of(frame).next().is_some() => Some(Right::Read),
                Some(1..) => Some(Right::Walk),
                Some(0) | None => None,
            };
            if right.is_none() {
                self.tables.remove(&frame);
            }
            memory.set_claim(self.borrower, frame, right);
        }
    }
}

fn tables_for(cpu: &Cpu, page: VirtAddr) -> impl Iterator<Item = Frame> + use<> {
    let entries = cpu.ram().entries_for(cpu.system().page_tables(), page);
    entries.into_iter().map(|entry| entry.frame())
}
