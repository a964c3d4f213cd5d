//! The addresses at which translated code hands over to the dispatcher.

use crate::{LandmarkFilter, VirtAddr};
use rustc_hash::FxHashSet;

#[derive(Clone, Default)]
pub(crate) struct Probes {
    pub(crate) breakpoints: FxHashSet<VirtAddr>,
    pub(crate) filter: Option<LandmarkFilter>,
}

impl Probes {
    #[inline]
    pub(crate) fn has_breakpoint(&self, address: VirtAddr) -> bool {
        self.breakpoints.contains(&address)
    }

    pub(super) fn contains(&self, address: VirtAddr) -> bool {
        self.has_breakpoint(address) || self.filter.as_ref().is_some_and(|it| it.rip == address)
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = VirtAddr> {
        self.breakpoints.iter().copied().chain(self.filter.as_ref().map(|filter| filter.rip))
    }
}
