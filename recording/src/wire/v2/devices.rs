//! The board and its input and output, which have more than version 1's.

#![expect(missing_docs, reason = "the live types document their fields")]

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::MOST_VCPUS;
use crate::at_most;
use crate::wire::v1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Board {
    pub processors: Processors,
    pub ioapic: v1::IoApic,
    pub serial: v1::Serial,
    pub rtc: v1::Rtc,
    pub console: v1::Mmio<v1::Console>,
    pub rng: v1::Mmio<v1::Rng>,
    pub networks: Vec<v1::Mmio<v1::Net>>,
    pub disks: Vec<v1::Mmio<v1::Block>>,
    pub volumes: Vec<v1::Mmio<Volume>>,
    pub outputs: Vec<Output>,
    pub pci: Option<PciBus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Processors {
    pub running: u8,
    #[serde(deserialize_with = "at_most::<MOST_VCPUS, _, _>")]
    pub all: Vec<Processor>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Processor {
    pub apic: v1::Apic,
    pub nmi_pending: bool,
    pub standby: Standby,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Standby {
    Ready,
    Halted,
    Stopped,
    Reset,
    Starting(u8),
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
pub struct Volume {
    pub index: u8,
    pub in_flight: BTreeMap<u8, VolumeInFlight>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeInFlight {
    pub queue: u8,
    pub chain: v1::Chain,
    pub abandoned: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeRequest {
    pub volume: u8,
    pub tag: u8,
    pub message: ByteBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeReply {
    pub volume: u8,
    pub tag: u8,
    pub head: ByteBuf,
    pub data: ByteBuf,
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
    Volume(VolumeReply),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Output {
    Serial(u8),
    SerialTerminal(u8),
    Console(v1::ConsoleOutput),
    Disk(v1::DiskRequest),
    Frame { network: u8, bytes: ByteBuf },
    EntropyRequest(u32),
    PowerOff,
    Reset,
    Volume(VolumeRequest),
}

impl From<v1::Board> for Board {
    fn from(old: v1::Board) -> Self {
        let v1::Board { apic, ioapic, serial, rtc, console, rng, networks, disks, outputs } = old;
        let (volumes, outputs) = (Vec::new(), outputs.into_iter().map(Output::from).collect());
        let only = Processor { apic, nmi_pending: false, standby: Standby::Ready };
        Self {
            processors: Processors { running: 0, all: vec![only] },
            ioapic,
            serial,
            rtc,
            console,
            rng,
            networks,
            disks,
            volumes,
            outputs,
            pci: None,
        }
    }
}

impl From<v1::Output> for Output {
    fn from(old: v1::Output) -> Self {
        match old {
            v1::Output::Serial(byte) => Self::Serial(byte),
            v1::Output::SerialTerminal(byte) => Self::SerialTerminal(byte),
            v1::Output::Console(output) => Self::Console(output),
            v1::Output::Disk(request) => Self::Disk(request),
            v1::Output::Frame { network, bytes } => Self::Frame { network, bytes },
            v1::Output::EntropyRequest(length) => Self::EntropyRequest(length),
            v1::Output::PowerOff => Self::PowerOff,
            v1::Output::Reset => Self::Reset,
        }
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
