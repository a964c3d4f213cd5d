//! The devices' way to guest RAM.

use relog_cpu::{DeviceRam, DmaMemory, PhysAddr};
use relog_recording::mirror;
use relog_recording::wire::v1;

/// Guest RAM, lent to the board for the length of one call.
pub trait Dma {
    /// The memory itself.
    fn memory(&self) -> &DmaMemory;

    /// Called before every write, with a range that is not empty and lies within RAM.
    fn will_write(&mut self, at: PhysAddr, length: u64);
}

impl Dma for DeviceRam<'_> {
    fn memory(&self) -> &DmaMemory {
        DeviceRam::memory(self)
    }

    fn will_write(&mut self, at: PhysAddr, length: u64) {
        DeviceRam::will_write(self, at, length);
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
