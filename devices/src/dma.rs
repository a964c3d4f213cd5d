//! The devices' way to guest RAM.

use relog_cpu::PhysAddr;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;

/// Guest RAM, lent to the board for the length of one call.
pub trait Dma {
    /// The memory itself.
    fn memory(&self) -> &GuestMemoryMmap;

    /// Called before every write, with a range that is not empty and lies within RAM.
    fn will_write(&mut self, at: PhysAddr, length: u64);
}

/// A run of bytes in guest RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PhysRange {
    /// The address of the first byte.
    pub start: PhysAddr,
    /// The number of bytes.
    pub length: u32,
}
