//! The recordings that stages write, and their player. docs/excerpts.md is the specification.
//!
//! ```text
//! State: Start | Memory ...: the snapshot | Events ... Gap | Memory ...: a stitch | Events ... End
//! ```
//!
//! After the first chunk, the payloads in file order are one stream of [`Record`]s.

mod check;
mod checkpoints;
mod cursor;
mod inject;
mod player;
mod record;
mod survey;
mod tables;
#[cfg(test)]
mod tests;

pub use check::{Check, MemorySum, RegisterCheck};
pub use checkpoints::add_checkpoints;
pub(crate) use cursor::{Place, is_of_checkpoint};
pub use player::Instant;
pub(crate) use player::{Pieces, Player, Saved};
pub use record::{Edit, OUTPUT_RANGES, Record, Start, user_system};
pub(crate) use survey::stored_sources;
pub use survey::survey;
pub use tables::FIRST_DATA_FRAME;
