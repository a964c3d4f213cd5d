//! Reading the guest's page tables, with no side effects.

use crate::bits::{page_fault, pte};
use crate::profile::PHYSICAL_BITS;
use crate::{AccessKind, PhysAddr, Ram, VirtAddr};

/// The number of bytes that one entry maps, as a power of two; leaf tables are level 1.
pub(super) const fn entry_shift(level: u8) -> u32 {
    3 + 9 * level as u32
}

/// The control bits that decide rights.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Rules {
    pub(crate) write_protect: bool,
    pub(crate) no_execute: bool,
    pub(crate) smep: bool,
}

/// Where a virtual address leads, and with what rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Translation {
    /// The physical address.
    pub phys: PhysAddr,
    /// Whether user mode may reach the page.
    pub user: bool,
    /// Whether the page may be written.
    pub writable: bool,
    /// Whether the page may be executed.
    pub executable: bool,
}

impl Translation {
    pub(super) fn allows(&self, kind: AccessKind, user: bool, rules: Rules) -> bool {
        (self.user || !user)
            && match kind {
                AccessKind::Read => true,
                AccessKind::Write => self.writable || !(user || rules.write_protect),
                AccessKind::Fetch => self.executable && !(rules.smep && self.user && !user),
            }
    }
}

/// The entries that a walk read, from the top, and what came of it.
pub(super) struct Path {
    entries: [(PhysAddr, u64); 4],
    depth: usize,
    /// On failure, the bits that the reason adds to the page fault's error code.
    pub(super) outcome: Result<Translation, u32>,
}

impl Path {
    #[inline]
    pub(super) fn follow(ram: &Ram, root: PhysAddr, address: VirtAddr, no_execute: bool) -> Self {
        let reserved =
            pte::ADDRESS & !0 << PHYSICAL_BITS | if no_execute { 0 } else { pte::NO_EXECUTE };
        let mut path = Self { entries: Default::default(), depth: 0, outcome: Err(0) };
        let (mut table, mut all, mut any) = (root, !0, 0);
        for level in (1..=4).rev() {
            let at = table + (address.0 >> entry_shift(level) & 511) * 8;
            let Some(entry) = ram.word(at) else { break };
            path.entries[path.depth] = (at, entry);
            path.depth += 1;
            if entry & pte::PRESENT == 0 {
                break;
            }
            let large = level > 1 && entry & pte::LARGE != 0;
            if entry & reserved != 0 || large && level > 2 {
                path.outcome = Err(page_fault::PRESENT | page_fault::RESERVED);
                break;
            }
            (table, all, any) = (PhysAddr(entry & pte::ADDRESS), all & entry, any | entry);
            if level == 1 || large {
                let inside = (1 << entry_shift(level)) - 1;
                path.outcome = Ok(Translation {
                    phys: PhysAddr(table.0 & !inside | address.0 & inside),
                    user: all & pte::USER != 0,
                    writable: all & pte::WRITABLE != 0,
                    executable: any & pte::NO_EXECUTE == 0,
                });
                break;
            }
        }
        path
    }

    pub(super) fn entries(&self) -> &[(PhysAddr, u64)] {
        &self.entries[..self.depth]
    }
}

impl Ram {
    /// Translates an address through the given page tables, with no side effects.
    pub fn translate(&self, page_tables: PhysAddr, address: VirtAddr) -> Option<Translation> {
        Path::follow(self, page_tables, address, true)
            .outcome
            .ok()
            .filter(|_| address.is_canonical())
    }

    /// Where the entries are that translate an address.
    pub fn entries_for(&self, page_tables: PhysAddr, address: VirtAddr) -> Vec<PhysAddr> {
        Path::follow(self, page_tables, address, true).entries().iter().map(|&(at, _)| at).collect()
    }

    /// Fills `bytes` from virtual memory, with no side effects and whatever the rights are.
    pub fn read_virtual(
        &self,
        page_tables: PhysAddr,
        address: VirtAddr,
        bytes: &mut [u8],
    ) -> Option<()> {
        address.pieces(bytes.len()).try_for_each(|(at, range)| {
            self.read(self.translate(page_tables, at)?.phys, &mut bytes[range])
        })
    }
}
