//! The recordings that stages write, and their player. docs/excerpts.md is the specification.
//!
//! ```text
//! State: Start | Memory ...: the snapshot | Events ... Gap | Memory ...: a stitch | Events ... End
//! ```
//!
//! After the first chunk, the payloads in file order are one stream of [`Record`]s.

mod check;
mod cursor;
mod inject;
mod player;
mod record;
mod survey;
mod tables;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use check::{Check, MemorySum, RegisterCheck};
pub(crate) use player::{Player, Saved};
pub(crate) use record::{Edit, OUTPUT_RANGES, Record, Start, user_system};
pub use survey::survey;
pub(crate) use tables::FIRST_DATA_FRAME;
pub(crate) use writer::{ExcerptWriter, When};
