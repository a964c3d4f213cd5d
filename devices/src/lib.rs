//! The emulated hardware around the CPU, as one deterministic state machine.
//!
//! A [`Board`] sees no host clock, file or socket. The outside world reaches it only as an
//! [`Input`] and hears from it only as an [`Output`], so a replay that makes the same calls gets
//! the same interrupts and the same writes to memory.
//!
//! ```text
//!            ports, MMIO, MSRs                              Input
//!   CPU  <---------------------->  Board  <------------------------------  host or recording
//!        <-- apic <-- ioapic <--+-- serial, virtio (console, rng, net, block, volume)
//!                               +-- pci, rtc, power   ----- Output ----->  host, Transcript
//! ```
//!
//! The guest is untrusted, and so are inputs and saved states, which come from recordings. None of
//! them can cause a panic, an unbounded loop or an access outside guest RAM.

#![forbid(unsafe_code)]

mod apic;
mod board;
mod config;
mod dma;
mod ioapic;
pub mod layout;
mod message;
mod pci;
mod processors;
mod rtc;
mod serial;
mod transcript;
mod virtio;

pub use board::{Board, BoardState};
pub use config::{BoardConfig, DiskConfig, InvalidState, NetworkConfig, VirtioBus};
pub use dma::{Dma, PhysRange};
pub use message::{
    ConsoleOutput, ConsolePort, DiskCompletion, DiskOperation, DiskRequest, Input, Output,
    VolumeReply, VolumeRequest,
};
pub use processors::{Processors, Standby};
pub use transcript::{Ending, Stream, Transcript};
