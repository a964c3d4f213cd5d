//! The devices: their state, their input, and output that waits to be taken.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Board {
    pub apic: Apic,
    pub ioapic: IoApic,
    pub serial: Serial,
    pub rtc: Rtc,
    pub console: Mmio<Console>,
    pub rng: Mmio<Rng>,
    pub networks: Vec<Mmio<Net>>,
    pub disks: Vec<Mmio<Block>>,
    pub outputs: Vec<Output>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Apic {
    pub requested: [u64; 4],
    pub in_service: [u64; 4],
    pub task_priority: u8,
    pub spurious: u32,
    pub command: u64,
    pub lvt: [u32; 6],
    pub initial_count: u32,
    pub divide: u8,
    pub expiry: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IoApic {
    pub select: u8,
    pub id: u32,
    pub table: [[u32; 2]; 24],
    pub held: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Serial {
    pub baud_divisor_low: u8,
    pub baud_divisor_high: u8,
    pub interrupt_enable: u8,
    pub interrupt_identification: u8,
    pub line_control: u8,
    pub line_status: u8,
    pub modem_control: u8,
    pub modem_status: u8,
    pub scratch: u8,
    pub in_buffer: ByteBuf,
    pub is_terminal: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rtc {
    pub index: u8,
    pub origin: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mmio<D> {
    pub registers: MmioRegisters,
    pub device: D,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MmioRegisters {
    pub status: u32,
    pub interrupt_status: u32,
    pub device_features_select: u32,
    pub driver_features_select: u32,
    pub driver_features: u64,
    pub queue_select: u32,
    pub queues: Vec<Queue>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Queue {
    pub size: u16,
    pub ready: bool,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    pub next_available: u16,
    pub next_used: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Console {
    pub ports: [Port; 5],
    pub messages: Vec<ConsoleMessage>,
    pub credit: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub open_in_guest: bool,
    pub unread: ByteBuf,
    pub closed_by_host: bool,
    pub hung_up: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsoleMessage {
    pub port: u32,
    pub event: u16,
    pub value: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rng {
    pub waiting: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Net {
    pub index: u8,
    pub config: NetworkConfig,
    pub waiting: Option<ByteBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NetworkConfig {
    pub mac: [u8; 6],
    pub mtu: u16,
    pub skip_checksums: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub index: u8,
    pub config: DiskConfig,
    pub in_flight: BTreeMap<u8, InFlight>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskConfig {
    pub size: u64,
    pub read_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InFlight {
    pub chain: Chain,
    pub expected: u32,
    pub abandoned: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chain {
    pub head: u16,
    pub readable: Vec<PhysRange>,
    pub writable: Vec<PhysRange>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PhysRange {
    pub start: u64,
    pub length: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    Serial(ByteBuf),
    Console { port: ConsolePort, bytes: ByteBuf },
    ConsoleClosed(ConsolePort),
    ConsoleCredit(u32),
    Disk(DiskCompletion),
    Frame { network: u8, bytes: ByteBuf },
    Entropy(ByteBuf),
    WallClock(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Output {
    Serial(u8),
    SerialTerminal(u8),
    Console(ConsoleOutput),
    Disk(DiskRequest),
    Frame { network: u8, bytes: ByteBuf },
    EntropyRequest(u32),
    PowerOff,
    Reset,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ConsolePort {
    Terminal,
    Stdin,
    Stdout,
    Stderr,
    Control,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsoleOutput {
    pub port: ConsolePort,
    pub bytes: ByteBuf,
    pub ranges: Vec<PhysRange>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskRequest {
    pub disk: u8,
    pub tag: u8,
    pub operation: DiskOperation,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DiskOperation {
    Read { offset: u64, length: u32 },
    Write { offset: u64, data: ByteBuf },
    Flush,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskCompletion {
    pub disk: u8,
    pub tag: u8,
    pub ok: bool,
    pub data: ByteBuf,
}
