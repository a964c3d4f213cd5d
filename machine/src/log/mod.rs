//! How [events](crate::event) and checkpoints lie in an original recording. docs/format.md is the
//! specification.

pub mod batch;
pub mod content;
pub mod page_map;
mod reader;

pub use reader::{Batches, Checkpoint};

/// The most bytes of registers, device state and list of leaves in a checkpoint.
pub const STATE_BYTES: usize = 1 << 20;
