//! The deterministic machine: a processor, RAM, devices and a clock, and the events that drive it.
//!
//! Nothing here touches the host. The outside world reaches a [`Vm`] only as an [`event::Action`],
//! which the recorder logs and a replay reads back through [`log`].

#![forbid(unsafe_code)]

mod chaos;
pub mod event;
pub mod log;
mod model;
mod system_check;
mod turns;
mod vm;

pub use chaos::Chaos;
pub use vm::{QuietReads, Vm};

/// Why a machine cannot be made from a saved state.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The processor cannot be made.
    #[error(transparent)]
    Cpu(#[from] relog_cpu::Error),
    /// The devices' saved state is impossible.
    #[error("the recording is damaged: {0}")]
    Devices(#[from] relog_devices::InvalidState),
}
