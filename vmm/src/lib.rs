//! The machine: it runs a guest, records it, and replays the recording.
//!
//! ```text
//!  host (disks, network, console, time) --> live::Machine --> log --> replay::Replayer
//!                                            |       |                    |
//!                                           kvm      vm (cpu, devices) <--'
//! ```
//!
//! `vm` is deterministic. Everything else reaches it as an [`event::Action`], which the live side
//! logs and the replay side reads back.

mod accelerator;
pub mod boot;
mod error;
pub mod host;
mod kvm;
mod live;
pub mod log;

pub use accelerator::Accelerator;
pub use error::Error;
pub use live::{Accel, BreakpointHandler, Machine, ProcessNamer, Seeder, Stopper};
