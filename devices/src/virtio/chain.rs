//! A checked copy of one descriptor chain: the buffers of one request.

use std::ops::Range;

use relog_cpu::{Direction, DiskTransfer, DmaMemory, Medium, PhysAddr};
use relog_recording::wire::v1;
use relog_recording::{mirror, mirror_newtypes};
use virtio_queue::DescriptorChain;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::Broken;
use crate::{Dma, PhysRange};

/// The most buffers in a chain.
const MAX_BUFFERS: usize = 256;
/// The most bytes in a chain.
pub(super) const MAX_BYTES: usize = 8 << 20;

/// Ranges of guest RAM that together hold one run of bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Buffers(pub Vec<PhysRange>);

impl Buffers {
    pub fn len(&self) -> usize {
        self.0.iter().map(|range| range.length as usize).sum()
    }

    /// Copies out everything from `offset` on.
    pub fn read_from(&self, offset: usize, dma: &dyn Dma) -> Result<Vec<u8>, Broken> {
        let mut bytes = vec![0; self.len().checked_sub(offset).ok_or(Broken)?];
        self.read(offset, &mut bytes, dma)?;
        Ok(bytes)
    }

    /// Fills `bytes` from `offset` on.
    pub fn read(&self, offset: usize, mut bytes: &mut [u8], dma: &dyn Dma) -> Result<(), Broken> {
        for (address, length) in self.pieces(offset, bytes.len()) {
            let piece = bytes.split_off_mut(..length).ok_or(Broken)?;
            dma.memory().read_slice(piece, address).map_err(|_| Broken)?;
        }
        if bytes.is_empty() { Ok(()) } else { Err(Broken) }
    }

    /// Stores `bytes` from `offset` on.
    pub fn write(&self, offset: usize, mut bytes: &[u8], dma: &mut dyn Dma) -> Result<(), Broken> {
        for (address, length) in self.pieces(offset, bytes.len()) {
            let piece = bytes.split_off(..length).ok_or(Broken)?;
            // A chain from a saved state has not been checked against this memory.
            check_range(dma.memory(), address, length)?;
            dma.will_write(PhysAddr(address.0), length as u64);
            dma.memory().write_slice(piece, address).map_err(|_| Broken)?;
        }
        if bytes.is_empty() { Ok(()) } else { Err(Broken) }
    }

    /// The parts of the ranges that hold up to `length` bytes from `offset` on.
    fn pieces(
        &self,
        mut offset: usize,
        mut length: usize,
    ) -> impl Iterator<Item = (GuestAddress, usize)> {
        self.0.iter().filter_map(move |range| {
            let skipped = offset.min(range.length as usize);
            let taken = length.min(range.length as usize - skipped);
            offset -= skipped;
            length -= taken;
            (taken > 0).then(|| (GuestAddress(range.start.0.saturating_add(skipped as u64)), taken))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Chain {
    /// The index of its first descriptor, by which the driver knows it.
    pub head: u16,
    /// What the device may read.
    pub readable: Buffers,
    /// What the device may write.
    pub writable: Buffers,
}

impl Chain {
    /// Follows `descriptors` to their end. Fails unless they have one, and all lie within RAM.
    pub fn collect(descriptors: DescriptorChain<&DmaMemory>) -> Result<Self, Broken> {
        let memory = descriptors.memory();
        let mut chain = Self {
            head: descriptors.head_index(),
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        for descriptor in descriptors.clone().take(MAX_BUFFERS) {
            let length = descriptor.len();
            check_range(memory, descriptor.addr(), length as usize)?;
            let buffers =
                if descriptor.is_write_only() { &mut chain.writable } else { &mut chain.readable };
            if length > 0 {
                buffers.0.push(PhysRange { start: PhysAddr(descriptor.addr().0), length });
            }
            if !descriptor.has_next() {
                return if chain.within_limits() { Ok(chain) } else { Err(Broken) };
            }
        }
        Err(Broken)
    }

    /// Tells whoever follows data that `part` of the buffers went to or came from an offset of a
    /// medium.
    pub fn note_transfer(
        &self,
        direction: Direction,
        part: Range<usize>,
        (medium, mut offset): (Medium, u64),
        dma: &mut dyn Dma,
    ) {
        let buffers = match direction {
            Direction::ToDisk => &self.readable,
            Direction::FromDisk => &self.writable,
        };
        for (at, length) in buffers.pieces(part.start, part.len()) {
            let phys = PhysAddr(at.0);
            dma.note_transfer(DiskTransfer { direction, medium, offset, phys, length });
            offset += length as u64;
        }
    }

    pub fn ranges(&self) -> impl Iterator<Item = PhysRange> {
        self.readable.0.iter().chain(&self.writable.0).copied()
    }

    pub fn within_limits(&self) -> bool {
        self.readable.0.len() + self.writable.0.len() <= MAX_BUFFERS && self.len() <= MAX_BYTES
    }

    pub fn len(&self) -> usize {
        self.readable.len() + self.writable.len()
    }
}

fn check_range(memory: &DmaMemory, at: GuestAddress, length: usize) -> Result<(), Broken> {
    if length <= MAX_BYTES && memory.check_range(at, length) { Ok(()) } else { Err(Broken) }
}

mirror_newtypes!(Buffers = Vec<v1::PhysRange>);

mirror! {
    struct Chain = v1::Chain { head, readable, writable }
}
