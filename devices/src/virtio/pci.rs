//! Where the PCI transport has a device's registers (virtio 1.2, section 4.1).
//!
//! The window of BAR 0 has four parts, which capabilities in the configuration space announce:
//!
//! ```text
//! 0x000 common registers    0x080 interrupts    0x0c0 notification    0x100 the device's own
//! ```

use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_CONSOLE, VIRTIO_ID_NET};

use super::transport::{Half, Register, Ring};
use super::{Bus, Virtio};
use crate::pci::Identity;

const VENDOR: u16 = 0x1af4;
/// A device without the legacy interface adds the number of its kind to this.
const FIRST_DEVICE_ID: u16 = 0x1040;

const COMMON: u32 = 0;
const INTERRUPTS: u32 = 0x80;
/// All queues share one address, since the driver writes the queue's number there.
const NOTIFICATION: u32 = 0xc0;
const CONFIG: u32 = 0x100;
/// Each part's type, offset and length.
const PARTS: [(u8, u32, u32); 4] =
    [(1, COMMON, 0x38), (2, NOTIFICATION, 2), (3, INTERRUPTS, 1), (4, CONFIG, 0x100)];

const CONFIG_VECTOR: u32 = 0x10;
const QUEUE_VECTOR: u32 = 0x1a;
/// There is no MSI-X.
const NO_VECTOR: u32 = 0xffff;

/// How a device shows itself in the configuration space.
pub(crate) fn identity(device: &dyn Virtio) -> Identity {
    let class = match device.id() {
        VIRTIO_ID_BLOCK => 0x0100,
        VIRTIO_ID_NET => 0x0200,
        VIRTIO_ID_CONSOLE => 0x0780,
        _ => 0x00ff,
    };
    // After the type come the number of the BAR and padding. The last word is the distance between
    // the queues' addresses in the notification's capability, and padding in the others.
    let capability = |(kind, offset, length): (u8, u32, u32)| {
        [&[kind, 0, 0, 0, 0][..], &offset.to_le_bytes(), &length.to_le_bytes(), &[0; 4]].concat()
    };
    Identity {
        vendor: VENDOR,
        device: FIRST_DEVICE_ID + device.id() as u16,
        class,
        capabilities: PARTS.map(capability).into(),
    }
}

fn common_register(offset: u32) -> Option<Register> {
    Some(match offset {
        0x00 => Register::DeviceFeaturesSelect,
        0x04 => Register::DeviceFeatures,
        0x08 => Register::DriverFeaturesSelect,
        0x0c => Register::DriverFeatures,
        0x12 => Register::QueueCount,
        0x14 => Register::Status,
        0x16 => Register::QueueSelect,
        0x18 => Register::QueueSize,
        0x1c => Register::QueueReady,
        0x20 => Register::Address(Ring::Descriptors, Half::Low),
        0x24 => Register::Address(Ring::Descriptors, Half::High),
        0x28 => Register::Address(Ring::Available, Half::Low),
        0x2c => Register::Address(Ring::Available, Half::High),
        0x30 => Register::Address(Ring::Used, Half::Low),
        0x34 => Register::Address(Ring::Used, Half::High),
        _ => return None,
    })
}

/// Reads at `offset` in the device's window. The caller keeps as many bytes as it needs.
pub(crate) fn read(device: &mut dyn Virtio, offset: u32) -> u64 {
    let value = match offset {
        CONFIG.. => return device.read_config(offset - CONFIG),
        INTERRUPTS => {
            let interrupts = device.interrupts();
            device.acknowledge(interrupts);
            interrupts
        }
        CONFIG_VECTOR | QUEUE_VECTOR => NO_VECTOR,
        _ => common_register(offset).map_or(0, |register| device.get(register)),
    };
    value.into()
}

/// Writes at `offset` in the device's window.
pub(crate) fn write(device: &mut dyn Virtio, offset: u32, value: u32, bus: &mut Bus) {
    match common_register(offset) {
        Some(Register::QueueReady) => {
            // A driver that is content with the size that it read need not write it.
            device.set(Register::QueueSize, device.get(Register::QueueSize), bus);
            device.set(Register::QueueReady, value, bus);
        }
        Some(register) => device.set(register, value, bus),
        None if offset == NOTIFICATION => device.notify(value as usize, bus),
        None => {}
    }
}
