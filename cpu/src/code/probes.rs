//! The addresses at which translated code hands over to the dispatcher.

use crate::{LandmarkFilter, VirtAddr};

#[derive(Clone, Default)]
pub(crate) struct Probes {
    /// Sorted.
    pub(crate) breakpoints: Vec<VirtAddr>,
    pub(crate) filter: Option<LandmarkFilter>,
}

impl Probes {
    #[inline]
    pub(crate) fn has_breakpoint(&self, address: VirtAddr) -> bool {
        self.breakpoints.binary_search(&address).is_ok()
    }

    pub(super) fn contains(&self, address: VirtAddr) -> bool {
        self.has_breakpoint(address) || self.filter.as_ref().is_some_and(|it| it.rip == address)
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = VirtAddr> {
        self.breakpoints.iter().copied().chain(self.filter.as_ref().map(|filter| filter.rip))
    }
}
