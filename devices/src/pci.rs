//! The PCI bus: its configuration space, behind ports 0xcf8 and 0xcfc, and where the guest has put
//! each device's window.
//!
//! Device 0 is the host bridge, without which Linux takes the bus for broken. Device n + 1 is the
//! virtio device in slot n. It has one function, one window and an interrupt pin of its own.

use relog_recording::mirror;
use relog_recording::wire::v2;

use crate::layout::{PCI_ADDRESS_PORT, VIRTIO_WINDOW, VirtioSlot};

const DATA_PORT: u16 = PCI_ADDRESS_PORT + 4;
/// The top of an address that is enabled and on bus 0.
const BUS_0: u32 = 0x8000;

const VENDOR: usize = 0x00;
const DEVICE: usize = 0x02;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION: usize = 0x08;
const CLASS: usize = 0x0a;
const BAR: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const SUBSYSTEM: usize = 0x2e;
const CAPABILITIES: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;
const INTERRUPT_PIN: usize = 0x3d;
const FIRST_CAPABILITY: usize = 0x40;

const COMMAND_MEMORY: u8 = 1 << 1;
/// Stored, but without effect.
const COMMAND_BUS_MASTER: u8 = 1 << 2;
const STATUS_CAPABILITIES: u8 = 1 << 4;
const PIN_A: u8 = 1;
const VENDOR_CAPABILITY: u8 = 9;

/// Red Hat's number for a virtual host bridge, which no driver or quirk claims.
const HOST_BRIDGE: Identity =
    Identity { vendor: 0x1b36, device: 0x0008, class: 0x0600, capabilities: Vec::new() };

/// The part of a function's configuration space that never changes.
pub(crate) struct Identity {
    pub vendor: u16,
    pub device: u16,
    /// The base class and the subclass.
    pub class: u16,
    /// Vendor-specific capabilities, each without its three bytes of header.
    pub capabilities: Vec<Vec<u8>>,
}

/// The part that the guest can write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Function {
    command: u8,
    bar: u32,
    interrupt_line: u8,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PciBus {
    /// What the data port shows: enable bit, bus, device, function and register.
    address: u32,
    /// By slot.
    functions: Vec<Function>,
}

/// A configuration space, which is built for each access.
struct Space([u8; 256]);

impl Space {
    fn new(identity: &Identity) -> Self {
        let mut space = Self([0; 256]);
        for (vendor, device) in [(VENDOR, DEVICE), (SUBSYSTEM_VENDOR, SUBSYSTEM)] {
            space.put(vendor, &identity.vendor.to_le_bytes());
            space.put(device, &identity.device.to_le_bytes());
        }
        space.put(REVISION, &[1]);
        space.put(CLASS, &identity.class.to_le_bytes());
        let (mut link, mut free) = (CAPABILITIES, FIRST_CAPABILITY);
        for body in &identity.capabilities {
            let length = 3 + body.len();
            space.put(STATUS, &[STATUS_CAPABILITIES]);
            space.put(link, &[free as u8]);
            space.put(free, &[VENDOR_CAPABILITY, 0, length as u8]);
            space.put(free + 3, body);
            (link, free) = (free + 1, free + length.next_multiple_of(4));
        }
        space
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn get(&self, offset: usize) -> u32 {
        self.0[offset..].iter().take(4).rev().fold(0, |value, &byte| value << 8 | u32::from(byte))
    }
}

impl Function {
    fn show(&self, space: &mut Space) {
        space.put(COMMAND, &[self.command]);
        space.put(BAR, &self.bar.to_le_bytes());
        space.put(INTERRUPT_LINE, &[self.interrupt_line]);
        space.put(INTERRUPT_PIN, &[PIN_A]);
    }

    fn write(&mut self, offset: usize, byte: u8) {
        match offset {
            COMMAND => self.command = byte & (COMMAND_MEMORY | COMMAND_BUS_MASTER),
            INTERRUPT_LINE => self.interrupt_line = byte,
            _ if offset & !3 == BAR => {
                let mut bytes = self.bar.to_le_bytes();
                bytes[offset - BAR] = byte;
                // The bits that stay zero tell the window's size.
                self.bar = u32::from_le_bytes(bytes) & !(VIRTIO_WINDOW - 1);
            }
            _ => {}
        }
    }
}

impl PciBus {
    /// A bus as firmware would leave it, with a window assigned to each slot.
    pub fn new(slots: impl Iterator<Item = VirtioSlot>) -> Self {
        let function = |slot: VirtioSlot| Function {
            command: COMMAND_MEMORY,
            bar: slot.address,
            interrupt_line: slot.pin,
        };
        Self { address: 0, functions: slots.map(function).collect() }
    }

    pub fn slots(&self) -> usize {
        self.functions.len()
    }

    /// The slot whose window holds `address`, and the offset into that window.
    pub fn decode(&self, address: u64) -> Option<(usize, u32)> {
        let address = u32::try_from(address).ok()?;
        let offset = address % VIRTIO_WINDOW;
        let answers = |function: &Function| {
            function.command & COMMAND_MEMORY != 0 && function.bar == address - offset
        };
        Some((self.functions.iter().position(answers)?, offset))
    }

    /// The slot that the data port shows.
    pub fn selected_slot(&self) -> Option<usize> {
        self.selected_device()?.checked_sub(1).filter(|&slot| slot < self.functions.len())
    }

    /// Reads a port, given the identity of the [selected slot](Self::selected_slot).
    pub fn read(&self, port: u16, size: u8, identity: Option<&Identity>) -> Option<u32> {
        if (port, size) == (PCI_ADDRESS_PORT, 4) {
            return Some(self.address);
        }
        let offset = self.selected_offset(port)?;
        if self.selected_device()? == 0 {
            return Some(Space::new(&HOST_BRIDGE).get(offset));
        }
        let mut space = Space::new(identity?);
        self.functions[self.selected_slot()?].show(&mut space);
        Some(space.get(offset))
    }

    pub fn write(&mut self, port: u16, size: u8, value: u32) {
        if (port, size) == (PCI_ADDRESS_PORT, 4) {
            self.address = value;
        } else if let Some((slot, offset)) = self.selected_slot().zip(self.selected_offset(port)) {
            for (offset, byte) in (offset..).zip(value.to_le_bytes()).take(size.into()) {
                self.functions[slot].write(offset, byte);
            }
        }
    }

    fn selected_device(&self) -> Option<usize> {
        let (device, function) = (self.address >> 11 & 0x1f, self.address >> 8 & 7);
        (self.address >> 16 == BUS_0 && function == 0).then_some(device as usize)
    }

    fn selected_offset(&self, port: u16) -> Option<usize> {
        let byte = port.checked_sub(DATA_PORT).filter(|&byte| byte < 4)?;
        Some((self.address & 0xfc) as usize + usize::from(byte))
    }
}

mirror! {
    struct PciBus = v2::PciBus { address, functions }
    struct Function = v2::PciFunction { command, bar, interrupt_line }
}
