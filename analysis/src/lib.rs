//! Whatever answers a question about a recording. Each analysis is an observer in a folder.
//!
//! - `audit`: whether it is free of some secrets.
//! - [`check`]: memory errors, leaks and data races.
//! - [`files`] and [`network`]: what happened to files and connections. [`io`] watches for both.
//! - `index`: who wrote what, and who called what.
//! - [`lineage`]: where some bytes came from, and where they went.
//! - [`overview`]: the processes, their CPU time and the output.
//! - [`profile`]: where the CPU time went.
//! - [`strace`]: the system calls.
//! - [`verify()`]: whether all of it replays.
//! - [`view`]: a page that shows what the others found.
//!
//! [`segments`] runs an analysis on many cores, and [`CachedAnswer`] keeps what it found.

#![forbid(unsafe_code)]

mod audit;
mod cache;
pub mod check;
pub mod files;
mod index;
pub mod io;
pub mod lineage;
pub mod network;
pub mod overview;
pub mod profile;
pub mod segments;
pub mod strace;
mod verify;
pub mod view;

pub use audit::is_clean;
pub use cache::{CachedAnswer, digest};
pub use index::{Action, Answer, BadTarget, Index, IndexError, Target, build_index};
pub use verify::verify;
