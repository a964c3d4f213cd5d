//! The devices' way to guest RAM.

use relog_cpu::{DeviceRam, DiskTransfer, DmaMemory, PhysAddr};
use relog_recording::mirror;
use relog_recording::wire::v1;

/// Guest RAM, lent to the board for the length of one call.
pub trait Dma {
    /// The memory itself.
    fn memory(&self) -> &DmaMemory;

    /// Called before every write, with a range that is not empty and lies within RAM.
    fn will_write(&mut self, at: PhysAddr, length: u64);

    /// Called after a disk has moved bytes.
    fn note_transfer(&mut self, _: DiskTransfer) {}
}

impl Dma for DeviceRam<'_> {
    fn memory(&self) -> &DmaMemory {
        DeviceRam::memory(self)
    }

    fn will_write(&mut self, at: PhysAddr, length: u64) {
        DeviceRam::will_write(self, at, length);
    }

    fn note_transfer(&mut self, transfer: DiskTransfer) {
        DeviceRam::note_transfer(self, transfer);
    }
}

/// A run of bytes in guest RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PhysRange {
    /// The address of the first byte.
    pub start: PhysAddr,
    /// The number of bytes.
    pub length: u32,
}

mirror! {
    struct PhysRange = v1::PhysRange { start, length }
}
