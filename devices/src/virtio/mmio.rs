//! The memory-mapped transport (virtio 1.2, section 4.2).

use relog_recording::mirror;
use relog_recording::wire::{FromWire, ToWire, v1};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio as register;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::queue::{QueueRegisters, Queues};
use super::{Broken, Bus, Device};
use crate::{Input, InvalidState};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"rlog");
const TRANSPORT_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// A virtio device of any kind, as the board sees it.
pub(crate) trait Virtio {
    /// Reads at `offset` in the device's window. The caller keeps as many bytes as it needs.
    fn read(&self, offset: u32) -> u64;
    fn write(&mut self, offset: u32, value: u32, bus: &mut Bus);
    fn input(&mut self, input: &Input, bus: &mut Bus);
    /// See [`Device::drain`].
    fn drain(&mut self, bus: &mut Bus);
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Registers {
    status: u32,
    interrupt_status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    queues: Vec<QueueRegisters>,
}

impl Registers {
    fn new(queues: usize) -> Self {
        Self { queues: vec![QueueRegisters::default(); queues], ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Mmio<D> {
    registers: Registers,
    device: D,
}

impl<D: Device> Mmio<D> {
    pub fn new(device: D) -> Self {
        Self { registers: Registers::new(D::QUEUE_SIZES.len()), device }
    }

    pub fn device(&self) -> &D {
        &self.device
    }

    pub fn validate(&self) -> Result<(), InvalidState> {
        let complete = self.registers.queues.len() == D::QUEUE_SIZES.len();
        InvalidState::unless(complete, "a virtio device has the wrong number of queues")?;
        self.device.validate()
    }

    fn features(&self) -> u64 {
        TRANSPORT_FEATURES | self.device.features()
    }

    fn read_register(&self, offset: u32) -> u32 {
        let registers = &self.registers;
        let queue = registers.queue_select as usize;
        match offset {
            register::VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            register::VIRTIO_MMIO_VERSION => VERSION,
            register::VIRTIO_MMIO_DEVICE_ID => D::ID,
            register::VIRTIO_MMIO_VENDOR_ID => VENDOR,
            register::VIRTIO_MMIO_DEVICE_FEATURES => match registers.device_features_select {
                half @ 0..2 => (self.features() >> (32 * half)) as u32,
                _ => 0,
            },
            register::VIRTIO_MMIO_QUEUE_NUM_MAX => {
                D::QUEUE_SIZES.get(queue).map_or(0, |&size| size.into())
            }
            register::VIRTIO_MMIO_QUEUE_READY => {
                registers.queues.get(queue).is_some_and(|queue| queue.ready).into()
            }
            register::VIRTIO_MMIO_INTERRUPT_STATUS => registers.interrupt_status,
            register::VIRTIO_MMIO_STATUS => registers.status,
            // A length of all ones says that there is no shared memory region.
            register::VIRTIO_MMIO_SHM_LEN_LOW | register::VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    fn write_queue_register(&mut self, offset: u32, value: u32) {
        let selected = self.registers.queue_select as usize;
        let Some(queue) = self.registers.queues.get_mut(selected) else { return };
        match offset {
            register::VIRTIO_MMIO_QUEUE_NUM => queue.size = value as u16,
            register::VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
            register::VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut queue.descriptors, 0, value),
            register::VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut queue.descriptors, 1, value),
            register::VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut queue.available, 0, value),
            register::VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut queue.available, 1, value),
            register::VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut queue.used, 0, value),
            register::VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut queue.used, 1, value),
            _ => {}
        }
    }

    fn set_status(&mut self, mut status: u32, bus: &mut Bus) {
        if status == 0 {
            self.drain(bus);
            self.device.reset();
            self.registers = Registers::new(D::QUEUE_SIZES.len());
            return;
        }
        let accepted = self.registers.driver_features;
        if accepted & !self.features() != 0 || accepted >> VIRTIO_F_VERSION_1 & 1 == 0 {
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        let was_live = self.is_live();
        self.registers.status = status | self.registers.status & VIRTIO_CONFIG_S_NEEDS_RESET;
        if self.is_live() && !was_live {
            // Linux fills and notifies some queues before it says that it is ready.
            self.run(bus, |device, queues| {
                (0..D::QUEUE_SIZES.len()).try_for_each(|queue| device.notify(queue, queues))
            });
        }
    }

    fn is_live(&self) -> bool {
        let ready = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
        self.registers.status & (ready | VIRTIO_CONFIG_S_NEEDS_RESET) == ready
    }

    /// Lets the device work on its queues, which look empty unless it is live.
    fn run(&mut self, bus: &mut Bus, work: impl FnOnce(&mut D, &mut Queues) -> Result<(), Broken>) {
        let live = self.is_live();
        let registers = &mut self.registers;
        let usable = if live { &mut registers.queues[..] } else { &mut [] };
        let mut queues = Queues::new(usable, D::QUEUE_SIZES, registers.driver_features, bus);
        let outcome = work(&mut self.device, &mut queues);
        if queues.close() {
            registers.interrupt_status |= register::VIRTIO_MMIO_INT_VRING;
            bus.interrupt = true;
        }
        if outcome.is_err() && live {
            registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
            registers.interrupt_status |= register::VIRTIO_MMIO_INT_CONFIG;
            bus.interrupt = true;
        }
    }
}

impl<D: Device> Virtio for Mmio<D> {
    fn read(&self, offset: u32) -> u64 {
        let Some(start) = offset.checked_sub(register::VIRTIO_MMIO_CONFIG) else {
            return self.read_register(offset).into();
        };
        let config = self.device.config();
        let bytes = config.iter().skip(start as usize).take(8);
        bytes.rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    fn write(&mut self, offset: u32, value: u32, bus: &mut Bus) {
        let registers = &mut self.registers;
        match offset {
            register::VIRTIO_MMIO_QUEUE_NOTIFY => {
                if (value as usize) < D::QUEUE_SIZES.len() {
                    self.run(bus, |device, queues| device.notify(value as usize, queues));
                }
            }
            register::VIRTIO_MMIO_INTERRUPT_ACK => registers.interrupt_status &= !value,
            register::VIRTIO_MMIO_STATUS => self.set_status(value, bus),
            register::VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_select = value,
            register::VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_select = value,
            register::VIRTIO_MMIO_DRIVER_FEATURES => {
                if registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 {
                    set_half(
                        &mut registers.driver_features,
                        registers.driver_features_select,
                        value,
                    );
                }
            }
            register::VIRTIO_MMIO_QUEUE_SEL => registers.queue_select = value,
            _ => self.write_queue_register(offset, value),
        }
    }

    fn input(&mut self, input: &Input, bus: &mut Bus) {
        self.run(bus, |device, queues| device.input(input, queues));
    }

    fn drain(&mut self, bus: &mut Bus) {
        self.run(bus, D::drain);
    }
}

/// Sets the low (0) or high (1) half of a 64-bit register.
fn set_half(register: &mut u64, half: u32, value: u32) {
    if half < 2 {
        let shift = 32 * half;
        *register = *register & !(0xffff_ffff << shift) | u64::from(value) << shift;
    }
}

impl<W, D: ToWire<W>> ToWire<v1::Mmio<W>> for Mmio<D> {
    fn to_wire(&self) -> v1::Mmio<W> {
        let Self { registers, device } = self;
        v1::Mmio { registers: registers.to_wire(), device: device.to_wire() }
    }
}

impl<W, D: FromWire<W>> FromWire<v1::Mmio<W>> for Mmio<D> {
    fn from_wire(v1::Mmio { registers, device }: v1::Mmio<W>) -> Self {
        Self { registers: Registers::from_wire(registers), device: D::from_wire(device) }
    }
}

mirror! {
    struct Registers = v1::MmioRegisters {
        status, interrupt_status, device_features_select, driver_features_select, driver_features,
        queue_select, queues,
    }
}
