//! The board and its input, which have more than version 1's.

#![expect(missing_docs, reason = "the live types document their fields")]

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::wire::v1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Board {
    pub apic: v1::Apic,
    pub ioapic: v1::IoApic,
    pub serial: v1::Serial,
    pub rtc: v1::Rtc,
    pub console: v1::Mmio<v1::Console>,
    pub rng: v1::Mmio<v1::Rng>,
    pub networks: Vec<v1::Mmio<v1::Net>>,
    pub disks: Vec<v1::Mmio<v1::Block>>,
    pub outputs: Vec<v1::Output>,
    pub pci: Option<PciBus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PciBus {
    pub address: u32,
    pub functions: Vec<PciFunction>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PciFunction {
    pub command: u8,
    pub bar: u32,
    pub interrupt_line: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    Serial(ByteBuf),
    Console { port: v1::ConsolePort, bytes: ByteBuf },
    ConsoleClosed(v1::ConsolePort),
    ConsoleCredit(u32),
    Disk(v1::DiskCompletion),
    Frame { network: u8, bytes: ByteBuf },
    Entropy(ByteBuf),
    WallClock(u64),
    PowerButton,
}

impl From<v1::Board> for Board {
    fn from(old: v1::Board) -> Self {
        let v1::Board { apic, ioapic, serial, rtc, console, rng, networks, disks, outputs } = old;
        Self { apic, ioapic, serial, rtc, console, rng, networks, disks, outputs, pci: None }
    }
}

impl From<v1::Input> for Input {
    #[inline]
    fn from(old: v1::Input) -> Self {
        match old {
            v1::Input::Serial(bytes) => Self::Serial(bytes),
            v1::Input::Console { port, bytes } => Self::Console { port, bytes },
            v1::Input::ConsoleClosed(port) => Self::ConsoleClosed(port),
            v1::Input::ConsoleCredit(bytes) => Self::ConsoleCredit(bytes),
            v1::Input::Disk(completion) => Self::Disk(completion),
            v1::Input::Frame { network, bytes } => Self::Frame { network, bytes },
            v1::Input::Entropy(bytes) => Self::Entropy(bytes),
            v1::Input::WallClock(time) => Self::WallClock(time),
        }
    }
}
