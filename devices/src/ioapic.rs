//! The I/O APIC (Intel 82093AA). Every device signals edges, so trigger modes are stored but have
//! no effect. Of several destinations the first gets the interrupt.

use relog_recording::mirror;
use relog_recording::wire::v1;

use crate::Processors;
use crate::layout::IOAPIC_PINS;

const OFFSET_SELECT: u64 = 0x00;
const OFFSET_WINDOW: u64 = 0x10;
const REGISTER_ID: u8 = 0;
const REGISTER_VERSION: u8 = 1;
const REGISTER_TABLE: u8 = 0x10;
const VERSION: u32 = 0x11 | (IOAPIC_PINS as u32 - 1) << 16;
const ID_WRITABLE: u32 = 0x0f00_0000;
const ENTRY_LOGICAL: u32 = 1 << 11;
const ENTRY_MASKED: u32 = 1 << 16;
const ENTRY_WRITABLE: [u32; 2] = [0x1_afff, 0xfffe_0000];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct IoApic {
    select: u8,
    id: u32,
    /// The low and high half of each pin's redirection entry.
    table: [[u32; 2]; IOAPIC_PINS],
    /// The pins whose edge came while they were masked. The real chip drops such edges, but a
    /// device that waits for its driver would then wait for ever.
    held: u32,
}

impl Default for IoApic {
    fn default() -> Self {
        Self { select: 0, id: 0, table: [[ENTRY_MASKED, 0]; IOAPIC_PINS], held: 0 }
    }
}

impl IoApic {
    pub fn read(&self, offset: u64) -> u32 {
        match (offset, self.select) {
            (OFFSET_SELECT, select) => select.into(),
            (OFFSET_WINDOW, REGISTER_ID) => self.id,
            (OFFSET_WINDOW, REGISTER_VERSION) => VERSION,
            (OFFSET_WINDOW, _) => self.selected().map_or(0, |(pin, half)| self.table[pin][half]),
            _ => 0,
        }
    }

    pub fn write(&mut self, offset: u64, value: u32, processors: &mut Processors) {
        match (offset, self.selected()) {
            (OFFSET_SELECT, _) => self.select = value as u8,
            (OFFSET_WINDOW, Some((pin, half))) => {
                self.table[pin][half] = value & ENTRY_WRITABLE[half];
                if self.held & 1 << pin != 0 {
                    self.pulse(pin as u8, processors);
                }
            }
            (OFFSET_WINDOW, None) if self.select == REGISTER_ID => self.id = value & ID_WRITABLE,
            _ => {}
        }
    }

    /// Signals an edge on `pin`.
    pub fn pulse(&mut self, pin: u8, processors: &mut Processors) {
        let [entry, high] = self.table[usize::from(pin)];
        if entry & ENTRY_MASKED == 0 {
            self.held &= !(1 << pin);
            let named = high >> 24;
            let vcpu = if entry & ENTRY_LOGICAL == 0 { named } else { named.trailing_zeros() };
            processors.request(vcpu, entry as u8);
        } else {
            self.held |= 1 << pin;
        }
    }

    /// The pin and the half of its entry that the window shows.
    fn selected(&self) -> Option<(usize, usize)> {
        let index = usize::from(self.select.checked_sub(REGISTER_TABLE)?);
        (index < 2 * IOAPIC_PINS).then_some((index / 2, index % 2))
    }
}

mirror! {
    struct IoApic = v1::IoApic { select, id, table, held }
}
