//! Whatever answers a question about a recording. Each analysis is an observer in a folder.
//!
//! - `index`: who wrote what, and who called what.

#![forbid(unsafe_code)]

mod index;

pub use index::{Action, Answer, BadTarget, Index, IndexError, Target, build_index};
