//! Format version 1. These declarations are frozen: files exist that hold them.
//!
//! Each type is explained at the live type that it converts to. Addresses are `u64`, frames and
//! thread ids `u32`, and text from the guest is bytes.

#![expect(missing_docs, reason = "the live types explain the fields of the same names")]

mod container;
mod cpu;
mod devices;
mod excerpt;
mod kernel;
mod original;
mod process;

pub use container::*;
pub use cpu::*;
pub use devices::*;
pub use excerpt::*;
pub use kernel::*;
pub use original::*;
pub use process::*;
