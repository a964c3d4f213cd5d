//! Virtqueues, on virtio-queue.
//!
//! Between calls a queue is only its [`QueueRegisters`], so saving it loses nothing. With event
//! indexes the driver notifies a queue only after the device has found it empty, and is
//! interrupted at most once a call.

use relog_cpu::{DmaMemory, PhysAddr};
use relog_recording::mirror;
use relog_recording::wire::v1;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueOwnedT, QueueState, QueueT};

use super::chain::Chain;
use super::{Broken, Bus};
use crate::{Dma, Output, PhysRange};

const DESCRIPTOR_SIZE: u32 = 16;
const USED_INDEX_OFFSET: u64 = 2;
const USED_ELEMENTS_OFFSET: u64 = 4;
const USED_ELEMENT_SIZE: u64 = 8;

/// What the driver set, and how far the device has got. Checked whenever the queue is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct QueueRegisters {
    pub size: u16,
    pub ready: bool,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    next_available: u16,
    next_used: u16,
}

/// A queue that the current call has used.
struct OpenQueue {
    index: usize,
    queue: Queue,
    taken: u16,
}

/// A device's queues and its bus, for the length of one call.
pub(crate) struct Queues<'a, 'bus> {
    /// Empty unless the driver is ready.
    registers: &'a mut [QueueRegisters],
    max_sizes: &'static [u16],
    features: u64,
    open: Vec<OpenQueue>,
    bus: &'a mut Bus<'bus>,
}

impl<'a, 'bus> Queues<'a, 'bus> {
    pub(super) fn new(
        registers: &'a mut [QueueRegisters],
        max_sizes: &'static [u16],
        features: u64,
        bus: &'a mut Bus<'bus>,
    ) -> Self {
        Self { registers, max_sizes, features, open: Vec::new(), bus }
    }

    /// Whether the driver accepted the feature with this bit number.
    pub fn has_feature(&self, bit: u32) -> bool {
        self.features >> bit & 1 != 0
    }

    pub fn dma(&mut self) -> &mut dyn Dma {
        self.bus.dma
    }

    pub fn emit(&mut self, output: Output) {
        self.bus.outputs.push_back(output);
    }

    /// Takes the next chain from queue `index`. If there is none, the driver will notify.
    pub fn take(&mut self, index: usize) -> Result<Option<Chain>, Broken> {
        let Some((open, dma)) = self.open(index)? else { return Ok(None) };
        let queue = &mut open.queue;
        let Some(descriptors) = queue.iter(dma.memory()).map_err(|_| Broken)?.next() else {
            if queue.event_idx_enabled() {
                dma.will_write(used_element(queue, queue.size()), 2);
                queue.enable_notification(dma.memory()).map_err(|_| Broken)?;
            }
            return Ok(None);
        };
        // The driver is not running, so more chains than fit can only come from buffers that
        // overlap the ring and would feed it for ever.
        open.taken += 1;
        if open.taken > queue.size() {
            return Err(Broken);
        }
        Chain::collect(descriptors).map(Some)
    }

    /// Leaves the last `count` chains that were taken from queue `index` for a later call.
    pub fn put_back(&mut self, index: usize, count: usize) -> Result<(), Broken> {
        if let Some((open, _)) = self.open(index)? {
            open.queue.set_next_avail(open.queue.next_avail().wrapping_sub(count as u16));
        }
        Ok(())
    }

    /// Returns `chain` to the driver, with the number of bytes that were written to it.
    pub fn give_back(&mut self, index: usize, chain: &Chain, written: usize) -> Result<(), Broken> {
        let (OpenQueue { queue, .. }, dma) = self.open(index)?.ok_or(Broken)?;
        dma.will_write(used_element(queue, queue.next_used() % queue.size()), USED_ELEMENT_SIZE);
        dma.will_write(PhysAddr(queue.used_ring() + USED_INDEX_OFFSET), 2);
        queue.add_used(dma.memory(), chain.head, written as u32).map_err(|_| Broken)
    }

    /// Writes as much of `bytes` as fits into `chain`, returns it, and tells how much that was.
    pub fn fill(&mut self, index: usize, chain: &Chain, bytes: &[u8]) -> Result<usize, Broken> {
        let length = bytes.len().min(chain.writable.len());
        chain.writable.write(0, &bytes[..length], self.dma())?;
        self.give_back(index, chain, length)?;
        Ok(length)
    }

    /// Ends the call, and tells whether the driver wants an interrupt for what it got back.
    pub(super) fn close(self) -> bool {
        let mut interrupt = false;
        for OpenQueue { index, mut queue, .. } in self.open {
            let registers = &mut self.registers[index];
            if registers.next_used != queue.next_used() {
                interrupt |= queue.needs_notification(self.bus.dma.memory()).unwrap_or(true);
            }
            registers.next_available = queue.next_avail();
            registers.next_used = queue.next_used();
        }
        interrupt
    }

    /// Queue `index`, or nothing if the driver has not set it up.
    fn open(&mut self, index: usize) -> Result<Option<(&mut OpenQueue, &mut dyn Dma)>, Broken> {
        let position = match self.open.iter().position(|open| open.index == index) {
            Some(position) => position,
            None => {
                let Some(queue) = self.load(index)? else { return Ok(None) };
                self.open.push(OpenQueue { index, queue, taken: 0 });
                self.open.len() - 1
            }
        };
        Ok(Some((&mut self.open[position], self.bus.dma)))
    }

    fn load(&self, index: usize) -> Result<Option<Queue>, Broken> {
        let Some(registers) = self.registers.get(index).filter(|queue| queue.ready) else {
            return Ok(None);
        };
        let has_event_index = self.has_feature(VIRTIO_RING_F_EVENT_IDX);
        registers.load(self.max_sizes[index], has_event_index, self.bus.dma.memory()).map(Some)
    }
}

impl QueueRegisters {
    fn load(
        &self,
        max_size: u16,
        event_idx_enabled: bool,
        memory: &DmaMemory,
    ) -> Result<Queue, Broken> {
        let queue = Queue::try_from(QueueState {
            max_size,
            next_avail: self.next_available,
            next_used: self.next_used,
            event_idx_enabled,
            size: self.size,
            ready: true,
            desc_table: self.descriptors,
            avail_ring: self.available,
            used_ring: self.used,
        });
        queue.ok().filter(|queue| queue.is_valid(memory)).ok_or(Broken)
    }

    /// Lists the queue's rings, and the buffers that wait in it.
    pub(super) fn list_reach(&self, max_size: u16, memory: &DmaMemory, reach: &mut Vec<PhysRange>) {
        let Some(mut queue) = self.load(max_size, false, memory).ok().filter(|_| self.ready) else {
            return;
        };
        // No ring is longer than the table of descriptors.
        let length = DESCRIPTOR_SIZE * u32::from(self.size);
        let rings = [self.descriptors, self.available, self.used];
        reach.extend(rings.map(|start| PhysRange { start: PhysAddr(start), length }));
        for chain in queue.iter(memory).into_iter().flatten().flat_map(Chain::collect) {
            reach.extend(chain.ranges());
        }
    }
}

/// The address of an element of the used ring. The event index follows the last one.
fn used_element(queue: &Queue, element: u16) -> PhysAddr {
    PhysAddr(queue.used_ring() + USED_ELEMENTS_OFFSET + u64::from(element) * USED_ELEMENT_SIZE)
}

mirror! {
    struct QueueRegisters = v1::Queue {
        size, ready, descriptors, available, used, next_available, next_used,
    }
}
