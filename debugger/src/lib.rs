//! Debugging a recording.

#![forbid(unsafe_code)]
#![allow(dead_code, unused_imports)]

mod symbols;

pub use symbols::{Files, Location, Module, Symbols, Warning};

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
