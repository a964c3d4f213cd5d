//! Linux seen from outside: processes, their mappings and their system calls.
//!
//! ```text
//! kernel image --describe--> Profile --+
//!                                      +--> Tracker --> ProcessEvent --> ProcessTable
//!      a replay's RAM and its stops ---+
//! ```
//!
//! - `image` takes offsets and symbols from the kernel's own BTF and kallsyms, when recording.
//! - `kernel` reads the running kernel's structures with them, and `tracker` reports what changes.
//! - `live` has the few looks at a guest that the recorder can afford.
//! - `process` is plain data. Slices store the events, so their processes are known without a kernel.
//! - [`io`] reads descriptors, files, the page cache and packets.
//! - [`strace`] decodes system calls from user registers and memory alone.
//! - [`scripts`] reads Python's and Perl's interpreters, from the same.
//! - [`abi`] has the conventions of user code, which other crates need too.

#![forbid(unsafe_code)]

pub mod abi;
pub mod elf;
mod image;
mod kernel;
mod live;
mod process;
pub mod scripts;
pub mod strace;
pub mod symbols;
mod tracker;

pub use image::{
    Description, KernelInfo, KernelLayout, Profile, ProfileError, SupplementError, Symbol, Symbols,
    describe,
};
pub use kernel::io;
pub use live::{Incident, IncidentKind, IncidentWatch, running_process_name};
pub use process::*;
pub use tracker::{CurrentTask, Tracker};
