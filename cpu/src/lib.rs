//! An x86-64 processor with its RAM. It knows no device and no file.

mod address;
pub mod bits;
mod error;
mod exit;
mod mapping;
mod observer;
mod profile;
mod ram;
mod state;

pub use address::{Frame, PAGE_SIZE, Page, PhysAddr, VirtAddr};
pub use error::Error;
pub use exit::{Exception, Exit, Shutdown, Source, Target, Trap};
pub use observer::{Access, Agent, Kind, Observer, Unobserved, Verdict};
pub use profile::{Profile, host_model, host_vendor};
pub use ram::Ram;
pub use state::{Registers, State, System, Table, X87, gpr};
