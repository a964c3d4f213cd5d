//! Where the memory-mapped transport has a device's registers (virtio 1.2, section 4.2).

use virtio_bindings::virtio_mmio as at;

use super::transport::{Half, Register, Ring};
use super::{Bus, Virtio};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"rlog");

/// Reads at `offset` in the device's window. The caller keeps as many bytes as it needs.
pub(crate) fn read(device: &dyn Virtio, offset: u32) -> u64 {
    let value = match offset {
        at::VIRTIO_MMIO_CONFIG.. => return device.read_config(offset - at::VIRTIO_MMIO_CONFIG),
        at::VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
        at::VIRTIO_MMIO_VERSION => VERSION,
        at::VIRTIO_MMIO_DEVICE_ID => device.id(),
        at::VIRTIO_MMIO_VENDOR_ID => VENDOR,
        at::VIRTIO_MMIO_DEVICE_FEATURES => device.get(Register::DeviceFeatures),
        at::VIRTIO_MMIO_QUEUE_NUM_MAX => device.get(Register::QueueSizeMax),
        at::VIRTIO_MMIO_QUEUE_READY => device.get(Register::QueueReady),
        at::VIRTIO_MMIO_INTERRUPT_STATUS => device.interrupts(),
        at::VIRTIO_MMIO_STATUS => device.get(Register::Status),
        // A length of all ones says that there is no shared memory region.
        at::VIRTIO_MMIO_SHM_LEN_LOW | at::VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
        _ => 0,
    };
    value.into()
}

/// Writes at `offset` in the device's window.
pub(crate) fn write(device: &mut dyn Virtio, offset: u32, value: u32, bus: &mut Bus) {
    let register = match offset {
        at::VIRTIO_MMIO_QUEUE_NOTIFY => return device.notify(value as usize, bus),
        at::VIRTIO_MMIO_INTERRUPT_ACK => return device.acknowledge(value),
        at::VIRTIO_MMIO_STATUS => Register::Status,
        at::VIRTIO_MMIO_DEVICE_FEATURES_SEL => Register::DeviceFeaturesSelect,
        at::VIRTIO_MMIO_DRIVER_FEATURES_SEL => Register::DriverFeaturesSelect,
        at::VIRTIO_MMIO_DRIVER_FEATURES => Register::DriverFeatures,
        at::VIRTIO_MMIO_QUEUE_SEL => Register::QueueSelect,
        at::VIRTIO_MMIO_QUEUE_NUM => Register::QueueSize,
        at::VIRTIO_MMIO_QUEUE_READY => Register::QueueReady,
        at::VIRTIO_MMIO_QUEUE_DESC_LOW => Register::Address(Ring::Descriptors, Half::Low),
        at::VIRTIO_MMIO_QUEUE_DESC_HIGH => Register::Address(Ring::Descriptors, Half::High),
        at::VIRTIO_MMIO_QUEUE_AVAIL_LOW => Register::Address(Ring::Available, Half::Low),
        at::VIRTIO_MMIO_QUEUE_AVAIL_HIGH => Register::Address(Ring::Available, Half::High),
        at::VIRTIO_MMIO_QUEUE_USED_LOW => Register::Address(Ring::Used, Half::Low),
        at::VIRTIO_MMIO_QUEUE_USED_HIGH => Register::Address(Ring::Used, Half::High),
        _ => return,
    };
    device.set(register, value, bus);
}
