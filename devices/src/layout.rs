//! Where the devices are: what the board decodes and the firmware tables announce.

use std::ops::RangeInclusive;

use crate::BoardConfig;

/// The local APIC's address as the firmware reports it. Its registers are reached through MSRs.
pub const APIC_ADDRESS: u32 = 0xfee0_0000;
/// The I/O APIC's registers.
pub const IOAPIC_ADDRESS: u32 = 0xfec0_0000;
/// The number of interrupt pins on the I/O APIC.
pub(crate) const IOAPIC_PINS: usize = 24;

/// The first port of the serial port (COM1).
pub const SERIAL_PORT: u16 = 0x3f8;
/// The number of ports that the serial port decodes.
pub const SERIAL_PORTS: u8 = 8;
/// The serial port's interrupt pin.
pub const SERIAL_PIN: u8 = 4;

/// The real-time clock's index port. Its data port follows.
pub const RTC_PORT: u16 = 0x70;
/// The register of the real-time clock that holds the century.
pub const RTC_CENTURY: u8 = 0x32;

/// The ACPI sleep control and sleep status register.
pub const SLEEP_PORT: u16 = 0x600;
/// The sleep type that turns the machine off.
pub const SLEEP_TYPE_OFF: u8 = 5;
/// The ACPI reset register.
pub const RESET_PORT: u16 = 0x601;
/// The value that resets the machine when written to [`RESET_PORT`].
pub const RESET_VALUE: u8 = 1;
/// The pin that signals a press of the power button.
pub const POWER_BUTTON_PIN: u8 = 1;

/// The PCI configuration address port. The data port follows it.
pub const PCI_ADDRESS_PORT: u16 = 0xcf8;
/// The number of ports of both.
pub const PCI_PORTS: u8 = 8;
/// The addresses at which the guest may put the windows of PCI devices.
pub const PCI_MEMORY: RangeInclusive<u32> = VIRTIO_ADDRESS..=0xdfff_ffff;

/// The size of one virtio device's register window.
pub const VIRTIO_WINDOW: u32 = 0x1000;
const VIRTIO_ADDRESS: u32 = 0xd000_0000;
const VIRTIO_FIRST_PIN: u8 = 5;
pub(crate) const CONSOLE_SLOT: usize = 0;
pub(crate) const RNG_SLOT: usize = 1;
pub(crate) const FIRST_NETWORK_SLOT: usize = 2;

/// The place of one virtio device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtioSlot {
    /// The start of its register window. On PCI, the guest may move that.
    pub address: u32,
    /// Its edge-triggered interrupt pin.
    pub pin: u8,
}

impl VirtioSlot {
    pub(crate) fn nth(index: usize) -> Self {
        Self {
            address: VIRTIO_ADDRESS + index as u32 * VIRTIO_WINDOW,
            pin: VIRTIO_FIRST_PIN + index as u8,
        }
    }

    /// The index of the slot that would hold `address`, and the offset into its window.
    pub(crate) fn decode(address: u64) -> Option<(usize, u32)> {
        let offset = u32::try_from(address).ok()?.checked_sub(VIRTIO_ADDRESS)?;
        Some(((offset / VIRTIO_WINDOW) as usize, offset % VIRTIO_WINDOW))
    }
}

/// The slots in use, in order: console, entropy source, network cards, disks, volumes.
pub fn virtio_slots(config: &BoardConfig) -> impl Iterator<Item = VirtioSlot> + use<> {
    let optional = config.networks.len() + config.disks.len() + usize::from(config.volumes);
    (0..FIRST_NETWORK_SLOT + optional).map(VirtioSlot::nth)
}
