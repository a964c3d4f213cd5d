//! The sandbox's page tables: one tree for each address space, and a list of the entries that have
//! lost a right without KVM having seen it.

use relog_cpu::bits::pte;
use relog_cpu::{GuestRam, PhysAddr, VirtAddr};

use super::monitor::Monitor;

/// With the accessed and dirty bits preset, a first touch costs KVM a quarter of the time.
pub(super) const READABLE: u64 = pte::PRESENT | pte::USER | pte::ACCESSED | pte::DIRTY;
const TABLE: u64 = pte::PRESENT | pte::USER | pte::ACCESSED | pte::WRITABLE;

#[derive(Default)]
pub(super) struct Tree {
    root: Option<PhysAddr>,
    /// The number of pages that it maps.
    pub(super) pages: usize,
    pub(super) stale: Vec<PhysAddr>,
}

pub(super) type Trees = [Tree; GuestRam::SPACES];

fn entry_in(table: PhysAddr, address: VirtAddr, shift: u32) -> PhysAddr {
    table + (address.0 >> shift & 511) * 8
}

impl Tree {
    pub(super) fn root(&mut self, monitor: &mut Monitor) -> PhysAddr {
        *self.root.get_or_insert_with(|| monitor.new_root())
    }

    /// The leaf entry for an address in the lower half, if its tables exist.
    pub(super) fn find(&self, monitor: &Monitor, address: VirtAddr) -> Option<PhysAddr> {
        let below = |table, shift| {
            Some(PhysAddr(monitor.read(entry_in(table, address, shift)) & pte::ADDRESS))
                .filter(|table| table.0 != 0)
        };
        let leaf = [39, 30, 21]
            .into_iter()
            .try_fold(self.root.filter(|_| address.0 >> 47 == 0)?, below)?;
        Some(entry_in(leaf, address, 12))
    }

    /// The same, making the tables that are missing.
    pub(super) fn reach(&mut self, monitor: &mut Monitor, address: VirtAddr) -> PhysAddr {
        let mut table = self.root(monitor);
        for shift in [39, 30, 21] {
            let entry = entry_in(table, address, shift);
            if monitor.read(entry) == 0 {
                let new = monitor.new_table();
                monitor.write(entry, new.0 | TABLE);
            }
            table = PhysAddr(monitor.read(entry) & pte::ADDRESS);
        }
        entry_in(table, address, 12)
    }

    /// Changes a leaf entry in a way that takes a right away.
    pub(super) fn narrow(
        &mut self,
        monitor: &Monitor,
        entry: PhysAddr,
        change: impl FnOnce(u64) -> u64,
    ) {
        monitor.write(entry, change(monitor.read(entry)));
        self.stale.push(entry);
    }
}
