//! How [events](crate::event) and checkpoints lie in an original recording. docs/format.md is the
//! specification.

mod batch;
mod compare;
mod content;
mod page_map;
mod reader;
mod wire;
mod writer;

pub use batch::memory_bytes;
pub use compare::Comparison;
pub use content::is_zero;
pub use reader::{Batches, Checkpoint, Entry};
pub use writer::LogWriter;

/// The most bytes of registers, device state and list of leaves in a checkpoint.
const STATE_BYTES: usize = 1 << 20;
