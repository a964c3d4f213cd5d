//! What every virtio device has, whatever its kind: features, a status, queues and interrupts.
//!
//! [`mmio`](super::mmio) and [`pci`](super::pci) only say where the guest finds these registers.

use relog_cpu::DmaMemory;
use relog_recording::mirror;
use relog_recording::wire::{FromWire, ToWire, v1};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use super::queue::{QueueRegisters, Queues};
use super::{Broken, Bus, Device};
use crate::{Input, InvalidState, PhysRange};

const INTERRUPT_QUEUE: u32 = 1;
const INTERRUPT_CONFIG: u32 = 2;
const TRANSPORT_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// A register. Those of a queue belong to the one that `QueueSelect` names, and those of features
/// hold the half that their `Select` names.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Register {
    Status,
    DeviceFeaturesSelect,
    DeviceFeatures,
    DriverFeaturesSelect,
    DriverFeatures,
    QueueCount,
    QueueSelect,
    QueueSizeMax,
    /// Reads as the largest size until the driver has chosen one.
    QueueSize,
    QueueReady,
    Address(Ring, Half),
}

/// One of the three areas of a queue.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ring {
    Descriptors,
    Available,
    Used,
}

/// One half of a 64-bit register.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Half {
    Low = 0,
    High = 1,
}

/// A virtio device of any kind, as the board sees it.
pub(crate) trait Virtio {
    /// The number of its kind.
    fn id(&self) -> u32;
    fn get(&self, register: Register) -> u32;
    /// Does nothing to a register that only the device sets.
    fn set(&mut self, register: Register, value: u32, bus: &mut Bus);
    /// Eight bytes of its configuration space, which goes on with zeros.
    fn read_config(&self, offset: u32) -> u64;
    /// The driver added buffers to `queue`.
    fn notify(&mut self, queue: usize, bus: &mut Bus);
    /// The reasons for interrupts that the driver has not acknowledged.
    fn interrupts(&self) -> u32;
    fn acknowledge(&mut self, interrupts: u32);
    fn input(&mut self, input: &Input, bus: &mut Bus);
    /// See [`Device::drain`].
    fn drain(&mut self, bus: &mut Bus);
    /// Lists the RAM that its next call may read or write.
    fn list_reach(&self, memory: &DmaMemory, reach: &mut Vec<PhysRange>);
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
pub(crate) struct Transport<D> {
    registers: Registers,
    device: D,
}

impl<D: Device> Transport<D> {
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

    fn get_of_queue(&self, register: Register) -> Option<u32> {
        let selected = self.registers.queue_select as usize;
        let (mut queue, most) = (*self.registers.queues.get(selected)?, D::QUEUE_SIZES[selected]);
        Some(match register {
            Register::QueueSize if queue.size != 0 => queue.size.into(),
            Register::QueueSize | Register::QueueSizeMax => most.into(),
            Register::QueueReady => queue.ready.into(),
            Register::Address(ring, half) => get_half(*address(&mut queue, ring), half as u32),
            _ => return None,
        })
    }

    fn set_of_queue(&mut self, register: Register, value: u32) {
        let selected = self.registers.queue_select as usize;
        let Some(queue) = self.registers.queues.get_mut(selected) else { return };
        match register {
            Register::QueueSize => queue.size = value as u16,
            Register::QueueReady => queue.ready = value == 1,
            Register::Address(ring, half) => set_half(address(queue, ring), half as u32, value),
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
            registers.interrupt_status |= INTERRUPT_QUEUE;
            bus.interrupt = true;
        }
        if outcome.is_err() && live {
            registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
            registers.interrupt_status |= INTERRUPT_CONFIG;
            bus.interrupt = true;
        }
    }
}

impl<D: Device> Virtio for Transport<D> {
    fn id(&self) -> u32 {
        D::ID
    }

    fn get(&self, register: Register) -> u32 {
        let registers = &self.registers;
        match register {
            Register::Status => registers.status,
            Register::DeviceFeaturesSelect => registers.device_features_select,
            Register::DeviceFeatures => get_half(self.features(), registers.device_features_select),
            Register::DriverFeaturesSelect => registers.driver_features_select,
            Register::DriverFeatures => {
                get_half(registers.driver_features, registers.driver_features_select)
            }
            Register::QueueCount => D::QUEUE_SIZES.len() as u32,
            Register::QueueSelect => registers.queue_select,
            _ => self.get_of_queue(register).unwrap_or(0),
        }
    }

    fn set(&mut self, register: Register, value: u32, bus: &mut Bus) {
        let registers = &mut self.registers;
        match register {
            Register::Status => self.set_status(value, bus),
            Register::DeviceFeaturesSelect => registers.device_features_select = value,
            Register::DriverFeaturesSelect => registers.driver_features_select = value,
            Register::DriverFeatures if registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 => {
                set_half(&mut registers.driver_features, registers.driver_features_select, value);
            }
            Register::QueueSelect => registers.queue_select = value,
            _ => self.set_of_queue(register, value),
        }
    }

    fn read_config(&self, offset: u32) -> u64 {
        let config = self.device.config();
        let bytes = config.iter().skip(offset as usize).take(8);
        bytes.rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    fn notify(&mut self, queue: usize, bus: &mut Bus) {
        if queue < D::QUEUE_SIZES.len() {
            self.run(bus, |device, queues| device.notify(queue, queues));
        }
    }

    fn interrupts(&self) -> u32 {
        self.registers.interrupt_status
    }

    fn acknowledge(&mut self, interrupts: u32) {
        self.registers.interrupt_status &= !interrupts;
    }

    fn input(&mut self, input: &Input, bus: &mut Bus) {
        self.run(bus, |device, queues| device.input(input, queues));
    }

    fn drain(&mut self, bus: &mut Bus) {
        self.run(bus, D::drain);
    }

    fn list_reach(&self, memory: &DmaMemory, reach: &mut Vec<PhysRange>) {
        reach.extend(self.device.held_chains().into_iter().flat_map(|chain| chain.ranges()));
        for (queue, &max_size) in self.registers.queues.iter().zip(D::QUEUE_SIZES) {
            queue.list_reach(max_size, memory, reach);
        }
    }
}

fn address(queue: &mut QueueRegisters, ring: Ring) -> &mut u64 {
    match ring {
        Ring::Descriptors => &mut queue.descriptors,
        Ring::Available => &mut queue.available,
        Ring::Used => &mut queue.used,
    }
}

/// The low (0) or high (1) half of a 64-bit register.
fn get_half(register: u64, half: u32) -> u32 {
    if half < 2 { (register >> (32 * half)) as u32 } else { 0 }
}

/// Sets the low (0) or high (1) half of a 64-bit register.
fn set_half(register: &mut u64, half: u32, value: u32) {
    if half < 2 {
        let shift = 32 * half;
        *register = *register & !(0xffff_ffff << shift) | u64::from(value) << shift;
    }
}

impl<W, D: ToWire<W>> ToWire<v1::Mmio<W>> for Transport<D> {
    fn to_wire(&self) -> v1::Mmio<W> {
        let Self { registers, device } = self;
        v1::Mmio { registers: registers.to_wire(), device: device.to_wire() }
    }
}

impl<W, D: FromWire<W>> FromWire<v1::Mmio<W>> for Transport<D> {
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
