//! Format version 2, in which all new files are written: what differs from [`v1`](super::v1).
//! These declarations are frozen: files exist that hold them.
//!
//! An excerpt's start and edits, most devices, and the kernel's symbols are those of version 1.

mod container;
mod devices;
mod excerpt;
mod kernel;
mod optional;
mod original;
mod system_registers;

pub use container::*;
pub use devices::*;
pub use excerpt::*;
pub use kernel::*;
pub use optional::*;
pub use original::*;
pub use system_registers::*;
