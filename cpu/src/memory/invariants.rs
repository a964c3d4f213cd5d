//! Tests the TLB and the apertures against what they stand for. Chaos mode and the tests run this.

use super::tlb::{Cached, Group};
use super::walk::Path;
use super::{GuestRam, Right, watch};
use crate::AccessKind;
use crate::bits::pte;

impl GuestRam {
    pub(crate) fn check_invariants(&self) {
        for group in Group::all() {
            self.tlb.entries(group).for_each(|entry| self.check_entry(group, entry));
            let pages =
                self.tlb.apertures.pages(group.set()).filter(|_| group != Group::KERNEL_LOW);
            for (address, frame, is_writable) in pages {
                let kind = if is_writable { AccessKind::Write } else { AccessKind::Read };
                let host = self.ram.host_address(frame.address());
                self.check_entry(group, Cached { address, frame, kind, host });
            }
        }
    }

    fn check_entry(&self, group: Group, entry: Cached) {
        let Cached { address, frame, kind, host } = entry;
        let require = |holds: bool, what: &str| assert!(holds, "{entry:x?} of {group:?} {what}");
        let (rules, user) = (self.tables.rules, group.space().is_some());
        let path = Path::follow(&self.ram, self.tables.root_of(group), address, rules.no_execute);
        let allowed = path.outcome.ok().filter(|page| page.allows(kind, user, rules));
        require(allowed.is_some_and(|page| page.phys == frame.address()), "is not in the tables");
        require(self.ram.contains(frame), "is not RAM");
        for &(at, value) in path.entries() {
            let watches = self.frames[at.frame().0 as usize].watch;
            require(watches & (watch::TABLE | watch::ROOT) != 0, "has a table that is not watched");
            let is_root = at.page() == self.tables.root_of(group);
            // The kernel's entries outlive the top table, and `switch_space` compares it whole.
            require(value & pte::ACCESSED != 0 || is_root && !user, "is not marked accessed");
        }

        let right = if kind == AccessKind::Write { Right::Write } else { Right::Read };
        require(!self.is_barred(frame, right), "conflicts with an enforced claim");

        let info = &self.frames[frame.0 as usize];
        if kind == AccessKind::Fetch {
            return require(info.watch & watch::CODE != 0, "holds code that is not watched");
        }
        require(host == self.ram.host_address(frame.address()), "leads out of its frame");
        if kind == AccessKind::Write {
            let leaf = path.entries().last().map_or(0, |&(_, value)| value);
            require(leaf & pte::DIRTY != 0, "is not marked dirty");
            require(info.watch & watch::WRITES == 0, "can write a watched frame");
            require(!info.dirty & self.dirty_in_use == 0, "can write behind a dirty set");
        }
    }
}
