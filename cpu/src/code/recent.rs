//! Where returns and indirect calls have lately gone.
//!
//! A look-up through the TLB touches three pages of the host's, and a large program soon has more of
//! those than the host's TLB holds. So regions first try this small table, which the look-up fills.
//!
//! All address spaces share it. An entry names a bound page, and counts only where that page is marked.

use crate::mapping::Mapping;
use crate::{Error, VirtAddr};
use bytemuck::{Pod, Zeroable};

/// Eight times an entry's number fills 16 bits, so translated code can mask it with one `movzx`.
const ENTRIES: usize = 1 << 13;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RecentTarget {
    /// The guest's address, with every bit inverted.
    pub(crate) inverted: u64,
    /// What the page's table of blocks held for it.
    pub(crate) code: u32,
    /// The page's mark. Zero is never set.
    pub(crate) mark: u32,
}

pub(crate) struct RecentTargets(Mapping<RecentTarget>);

impl RecentTargets {
    pub(super) fn new() -> Result<Self, Error> {
        Mapping::new(ENTRIES).map(Self)
    }

    pub(super) fn host_address(&self) -> u64 {
        self.0.pointer() as u64
    }

    /// Empties the entry that an address would have. `translate::look_up` computes the same.
    pub(super) fn forget(&mut self, target: VirtAddr) {
        // Functions are aligned, so the page's number is mixed in.
        let hash = target.0.wrapping_add(target.0 >> 12);
        self.0[hash as usize % ENTRIES].mark = 0;
    }
}
