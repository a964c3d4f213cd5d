//! Original recordings on disk: how [events](relog_machine::event) and checkpoints get into a file.
//!
//! ```text
//!  vCPU's thread            log thread
//!  writer, schedule --queue--> encoder --> file
//!                         `--> spool (flight recorder) --> window --> encoder --> file
//! ```
//!
//! The vCPU's thread only copies. Compressing and writing happen on the log thread, behind
//! a queue of bounded size. docs/format.md specifies what ends up in the file.

mod encoder;
mod flight;
mod folder;
mod queue;
mod room;
mod schedule;
mod spool;
#[cfg(test)]
mod tests;
mod window;
mod writer;

use std::time::Duration;

use relog_cpu::{Frame, Page};
use relog_machine::event::{Batch, MachineState};
use relog_recording::Costs;

pub use flight::{Hold, KeepLast, Saver, WindowEnd};
pub use folder::holds_window;
pub use window::{RecoveryError, recover};
pub use writer::{Copying, Options, Writer};

/// What the vCPU's thread hands to the log thread, in the order of the recording.
enum Message {
    /// Pages for the next checkpoint. A later copy of a frame replaces an earlier one.
    Pages(Vec<(Frame, Page)>),
    /// Completes a checkpoint. Its RAM is the last copy of each frame.
    Checkpoint(Box<MachineState>),
    Batch(Batch, Costs),
}

/// Saturates after 584 years.
fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
