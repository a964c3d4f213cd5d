//! Debugging a recording.

#![forbid(unsafe_code)]
#![allow(dead_code, unused_imports)]

mod core_file;
mod index;
mod symbols;

pub use core_file::{Core, CoreError};
pub use index::{Action, Answer, BadTarget, Before, Index, IndexError, Target, build_index};
pub use symbols::{Files, Location, Module, Symbols, Warning};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
