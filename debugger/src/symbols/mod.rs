//! The host's copies of a guest's programs, and what they say about its addresses.

mod debuginfod;
mod elf;
mod files;
mod kernel;
mod module;
mod source;
mod tls;

pub use files::{Files, Warning};
pub use source::Location;

pub(crate) use kernel::kernel_elf;
pub(crate) use module::Module;
pub(crate) use source::Symbols;
pub(crate) use tls::tls_block;
