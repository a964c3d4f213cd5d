//! The host's copies of a guest's programs, and what they say about its addresses.

mod debuginfod;
mod elf;
mod epilogue;
mod files;
mod functions;
mod kernel;
mod module;
mod native;
mod source;
mod tls;
mod unwind;

pub use files::{Files, Warning};
pub use functions::Functions;
pub use kernel::kernel_elf;
pub use module::Module;
pub use native::NativeCode;
pub use source::{Definition, Location, Symbols};
pub use tls::tls_block;
pub use unwind::{Frame, ReadWord, Unwinder};
