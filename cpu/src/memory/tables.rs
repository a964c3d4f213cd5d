//! Keeps cached translations equal to the guest's page tables.
//!
//! Every table that a cached entry came from is watched for writes. So the guest never sees a stale
//! entry, accessed and dirty bits do not depend on what is cached, and `invlpg` has nothing to do.
//!
//! The kernel's entries for the lower half last only until the next switch, so the tables that they came
//! from count as used by the address space.

use super::tlb::{Group, SPACES};
use super::walk::{Path, Rules, entry_shift};
use super::{GuestRam, watch};
use crate::bits::{cr0, cr4, efer, pte};
use crate::{Frame, PAGE_SIZE, PhysAddr, System, VirtAddr};
use rustc_hash::FxHashMap;

const DIRECTORY_ENTRY_SHIFT: u32 = entry_shift(2);

/// One way in which a frame serves as a page table.
#[derive(Clone, Copy, PartialEq)]
struct Use {
    group: Group,
    /// The use lapses when the group is flushed.
    epoch: u64,
    level: u8,
    /// The first address that the table maps.
    base: u64,
}

#[derive(Clone, Copy, Default)]
struct Space {
    root: Option<PhysAddr>,
    last_used: u64,
}

pub(super) struct Tables {
    pub(super) root: PhysAddr,
    pub(super) rules: Rules,
    /// The user-mode entries of the current address space.
    pub(super) space: usize,
    /// Rises whenever a use is dropped.
    pub(super) generation: u64,
    spaces: [Space; SPACES],
    switches: u64,
    uses: FxHashMap<Frame, Vec<Use>>,
    /// An empty list that is kept for its memory.
    spare_uses: Vec<Use>,
    epochs: [u64; Group::COUNT],
    /// Recent 2 MiB regions whose tables are known to be watched, each plus one.
    watched_regions: [[u64; 64]; Group::COUNT],
    /// The entries of the top table that the kernel's upper half has gone through.
    kernel_slots: Vec<u64>,
}

impl Default for Tables {
    fn default() -> Self {
        let mut spaces = [Space::default(); SPACES];
        spaces[0].root = Some(PhysAddr(0));
        Self {
            root: PhysAddr(0),
            rules: Rules::default(),
            space: 0,
            generation: 0,
            spaces,
            switches: 0,
            uses: FxHashMap::default(),
            spare_uses: Vec::new(),
            epochs: [0; Group::COUNT],
            watched_regions: [[0; 64]; Group::COUNT],
            kernel_slots: Vec::new(),
        }
    }
}

impl Tables {
    /// The top table that a group's entries came through.
    pub(super) fn root_of(&self, group: Group) -> PhysAddr {
        group.space().and_then(|space| self.spaces[space].root).unwrap_or(self.root)
    }

    fn region(&mut self, group: Group, address: u64) -> &mut u64 {
        &mut self.watched_regions[group.index()][(address >> DIRECTORY_ENTRY_SHIFT) as usize % 64]
    }
}

impl GuestRam {
    /// Follows a change of the control registers.
    pub(crate) fn configure(&mut self, system: &System) {
        let rules = Rules {
            write_protect: system.cr0 & cr0::WP != 0,
            no_execute: system.efer & efer::NXE != 0,
            smep: system.cr4 & cr4::SMEP != 0,
        };
        if std::mem::replace(&mut self.tables.rules, rules) != rules {
            self.flush_tlb();
        }
        if system.page_tables() != self.tables.root {
            self.switch_space(system.page_tables());
        }
    }

    fn switch_space(&mut self, root: PhysAddr) {
        let old = std::mem::replace(&mut self.tables.root, root);
        let differs = |slot: &u64| self.ram.word(old + slot * 8) != self.ram.word(root + slot * 8);
        if self.tables.kernel_slots.iter().any(differs) {
            self.flush_group(Group::KERNEL_HIGH);
        }
        self.tlb.flush(Group::KERNEL_LOW);
        if let Some(info) = self.frames.get_mut(old.frame().0 as usize) {
            info.watch &= !watch::ROOT;
        }
        if self.ram.contains(root.frame()) {
            self.watch(root.frame(), watch::ROOT);
        }

        let spaces = &self.tables.spaces;
        let space = spaces.iter().position(|space| space.root == Some(root)).unwrap_or_else(|| {
            let worth =
                |&space: &usize| (self.mirror.holds(space), self.tables.spaces[space].last_used);
            let victim = (0..SPACES).min_by_key(worth).unwrap_or(0);
            self.flush_group(Group::user(victim));
            victim
        });
        self.tables.switches += 1;
        self.tables.spaces[space] = Space { root: Some(root), last_used: self.tables.switches };
        self.tables.space = space;
    }

    pub(super) fn flush_group(&mut self, group: Group) {
        self.tlb.flush(group);
        self.tables.generation += 1;
        self.tables.epochs[group.index()] += 1;
        self.tables.watched_regions[group.index()].fill(0);
        if group == Group::KERNEL_HIGH {
            self.tables.kernel_slots.clear();
        }
        if group.space() == Some(self.tables.space) {
            self.tlb.flush(Group::KERNEL_LOW);
        }
        if let Some(space) = group.space() {
            self.mirror.revoke_space(space);
        }
    }

    /// Watches the tables on a successful walk's path.
    #[inline]
    pub(super) fn watch_path(&mut self, group: Group, address: VirtAddr, path: &Path) {
        let region = (address.0 >> DIRECTORY_ENTRY_SHIFT) + 1;
        if std::mem::replace(self.tables.region(group, address.0), region) == region {
            return;
        }
        for (&(at, _), level) in path.entries().iter().zip((1..=4).rev()) {
            if level == 4 && group == Group::KERNEL_HIGH {
                // The kernel's entries outlive the top table, so `switch_space` looks after them.
                let slot = at.offset() as u64 / 8;
                if !self.tables.kernel_slots.contains(&slot) {
                    self.tables.kernel_slots.push(slot);
                }
                self.watch(at.frame(), watch::ROOT);
                continue;
            }
            let base = address.0 & !0 << (entry_shift(level) + 9);
            let epochs = &self.tables.epochs;
            let new = Use { group, epoch: epochs[group.index()], level, base };
            let uses = self.tables.uses.entry(at.frame()).or_default();
            uses.retain(|old| *old != new && old.epoch == epochs[old.group.index()]);
            uses.push(new);
            self.watch(at.frame(), watch::TABLE);
        }
    }

    /// Drops what depends on the entries that a write is about to change.
    pub(super) fn before_table_write(&mut self, at: PhysAddr, length: usize) {
        let frame = at.frame();
        for slot in at.offset() as u64 / 8..(at.offset() + length).div_ceil(8) as u64 {
            let entry = self.ram.word(frame.address() + slot * 8).unwrap_or(0);
            if entry & pte::PRESENT == 0 {
                continue;
            }
            if frame == self.tables.root.frame() && slot >= 256 {
                self.flush_group(Group::KERNEL_HIGH);
            }
            // A table that maps itself loses uses on the way.
            let mut uses = std::mem::take(&mut self.tables.spare_uses);
            uses.extend(self.tables.uses.get(&frame).into_iter().flatten());
            for table in uses.drain(..) {
                match table {
                    _ if table.epoch != self.tables.epochs[table.group.index()] => {}
                    // The address space is ending, and the next in this frame starts afresh.
                    Use { level: 4, .. } if self.is_last_entry(frame, slot) => {
                        self.flush_group(table.group)
                    }
                    _ => self.drop_entry(table, slot, entry),
                }
            }
            self.tables.spare_uses = uses;
        }
        let epochs = &self.tables.epochs;
        let live = |table: &Use| table.epoch == epochs[table.group.index()];
        if !self.tables.uses.get(&frame).is_some_and(|uses| uses.iter().any(live)) {
            self.tables.uses.remove(&frame);
            self.frames[frame.0 as usize].watch &= !watch::TABLE;
        }
    }

    fn drop_entry(&mut self, table: Use, slot: u64, entry: u64) {
        let group = table.group;
        // The top table also maps the upper half, whose addresses are sign-extended.
        let start = table.base | slot << entry_shift(table.level);
        let start = VirtAddr(((start << 16) as i64 >> 16) as u64);
        if table.level > 2 {
            return self.drop_table(Use { level: table.level - 1, base: start.0, ..table }, entry);
        }
        let pages = if table.level == 2 { 512 } else { 1 };
        for page in 0..pages {
            let page = start + page * PAGE_SIZE as u64;
            self.tlb.drop_page(group, page);
            if group.space() == Some(self.tables.space) {
                self.tlb.drop_page(Group::KERNEL_LOW, page);
            }
        }
        if let Some(space) = group.space() {
            self.mirror.revoke_pages(space, start, pages);
        }
        self.tables.generation += 1;
        if table.level == 2 {
            *self.tables.region(group, start.0) = 0;
            if let Some(uses) = self.tables.uses.get_mut(&PhysAddr(entry & pte::ADDRESS).frame()) {
                uses.retain(|leaf| *leaf != Use { level: 1, base: start.0, ..table });
            }
        }
    }

    /// Drops what came through an upper table, which `entry` points at.
    fn drop_table(&mut self, table: Use, entry: u64) {
        let frame = PhysAddr(entry & pte::ADDRESS).frame();
        let Some(uses) = self.tables.uses.get_mut(&frame).filter(|it| it.contains(&table)) else {
            return;
        };
        uses.retain(|other| *other != table);
        self.tables.generation += 1;
        for slot in 0..512 {
            let below = self.ram.word(frame.address() + slot * 8).unwrap_or(0);
            if below & pte::PRESENT != 0 {
                self.drop_entry(table, slot, below);
            }
        }
    }

    /// Whether a top table maps nothing in the lower half but through this entry.
    fn is_last_entry(&self, root: Frame, slot: u64) -> bool {
        let is_present = |other: u64| {
            self.ram.word(root.address() + other * 8).is_some_and(|it| it & pte::PRESENT != 0)
        };
        !(0..256).any(|other| other != slot && is_present(other))
    }

    /// Drops every entry that came through the frame, if it is a page table.
    pub(super) fn evict_table(&mut self, frame: Frame) {
        if frame == self.tables.root.frame() {
            self.flush_group(Group::KERNEL_HIGH);
        }
        for table in self.tables.uses.remove(&frame).unwrap_or_default() {
            if table.epoch == self.tables.epochs[table.group.index()] {
                self.flush_group(table.group);
            }
        }
    }
}
