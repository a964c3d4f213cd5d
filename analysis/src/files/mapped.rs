//! Noticing stores to the mapped pages of files.
//!
//! No function of the kernel runs for such a store. So an observer stops the first one to each page,
//! and lets the others be cached until the processor next enters or leaves the kernel.

use relog_cpu::{Access, AccessKind, Accessor, Frame, Observer, Ram, Verdict, VirtAddr};
use relog_introspect::io::IoProfile;
use rustc_hash::FxHashSet;

#[derive(Default)]
pub(super) struct MappedStores {
    /// The frames whose first store has been stopped.
    pub allowed: FxHashSet<Frame>,
    /// The store that was stopped last.
    pub stopped: Option<(Frame, VirtAddr)>,
}

pub(super) struct StoreObserver<'a> {
    pub profile: &'a IoProfile,
    pub stores: &'a mut MappedStores,
}

impl Observer for StoreObserver<'_> {
    fn access(&mut self, ram: &Ram, access: &Access) -> Verdict {
        // The kernel stores through a process's mapping too, if that is the buffer of a read.
        let is_mapped =
            matches!(access.accessor, Accessor::User | Accessor::Kernel) && !access.virt.is_high();
        let frame = access.phys.frame();
        if access.kind != AccessKind::Write
            || !is_mapped
            || self.stores.allowed.contains(&frame)
            || self.profile.view(ram, None).file_in(frame).is_none()
        {
            return Verdict::Cache;
        }
        self.stores.stopped = Some((frame, access.virt));
        Verdict::Stop
    }
}
