//! RAM as rust-vmm's crates reach it: by pointer, through a shared reference.
//!
//! That is sound only while no Rust reference to the same bytes exists. So the guest's
//! [`DmaMemory`] is handed out by [`DeviceRam`] alone, which borrows the RAM exclusively, and neither
//! it nor its regions can be cloned.

use crate::{GuestRam, Observer, PhysAddr};
use vm_memory::{
    GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryRegion, GuestMemoryRegionBytes,
    GuestRegionMmap, MemoryRegionAddress, VolatileSlice,
};

/// The guest's RAM, lent to devices for the length of one call.
pub struct DeviceRam<'a> {
    ram: &'a mut GuestRam,
    observer: &'a mut dyn Observer,
}

impl GuestRam {
    /// Lends the RAM to devices. The observer sees the writes that they announce.
    pub fn lend_to_devices<'a>(&'a mut self, observer: &'a mut dyn Observer) -> DeviceRam<'a> {
        DeviceRam { ram: self, observer }
    }
}

impl DeviceRam<'_> {
    /// The memory itself. Announce each write to it first, with [`Self::will_write`].
    pub fn memory(&self) -> &DmaMemory {
        self.ram.ram().dma()
    }

    /// Announces a write. It stops where RAM ends.
    pub fn will_write(&mut self, at: PhysAddr, length: u64) {
        self.ram.before_device_write(at, length, self.observer);
    }

    /// Tells the observer what a disk has moved.
    pub fn note_transfer(&mut self, transfer: DiskTransfer) {
        self.observer.transferred(transfer);
    }
}

/// Which way a disk moves bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// It reads RAM.
    ToDisk,
    /// It writes RAM.
    FromDisk,
}

/// What keeps bytes outside the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Medium {
    /// The disk with this index.
    Disk(u8),
    /// A file in a volume, by a number that is the same in all volumes and for the whole run.
    File(u64),
}

/// Bytes that a disk or a volume has just taken from RAM, or put there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskTransfer {
    /// Which way they went.
    pub direction: Direction,
    /// Where they are kept.
    pub medium: Medium,
    /// Where on it the first byte is.
    pub offset: u64,
    /// Where in RAM the first byte is.
    pub phys: PhysAddr,
    /// The number of bytes.
    pub length: usize,
}

/// Ranges of guest-physical memory.
pub struct DmaMemory(Vec<DmaRegion>);

impl DmaMemory {
    pub(crate) fn new(regions: Vec<GuestRegionMmap>) -> Self {
        Self(regions.into_iter().map(DmaRegion).collect())
    }

    /// Zeroed memory that belongs to no guest, for trying a device by itself.
    pub fn from_ranges(ranges: &[(GuestAddress, usize)]) -> Option<Self> {
        let region = |&(start, length): &_| GuestRegionMmap::from_range(start, length, None).ok();
        ranges.iter().map(region).collect::<Option<_>>().map(Self::new)
    }
}

impl GuestMemoryBackend for DmaMemory {
    type R = DmaRegion;

    fn iter(&self) -> impl Iterator<Item = &DmaRegion> {
        self.0.iter()
    }
}

/// One range of a [`DmaMemory`].
pub struct DmaRegion(GuestRegionMmap);

impl GuestMemoryRegion for DmaRegion {
    type B = ();

    fn len(&self) -> u64 {
        self.0.len()
    }

    fn start_addr(&self) -> GuestAddress {
        self.0.start_addr()
    }

    fn bitmap(&self) {}

    fn get_slice(
        &self,
        offset: MemoryRegionAddress,
        count: usize,
    ) -> Result<VolatileSlice<'_>, GuestMemoryError> {
        self.0.get_slice(offset, count)
    }
}

impl GuestMemoryRegionBytes for DmaRegion {}
