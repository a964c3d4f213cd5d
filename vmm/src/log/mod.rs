//! Original recordings on disk: how [events](relog_machine::event) and checkpoints get into a file.
//!
//! ```text
//!  vCPU's thread            log thread
//!  writer, schedule --queue--> encoder --> file
//!                         `--> spool (flight recorder) --> window --> encoder --> file
//! ```
//!
//! The vCPU's thread only copies. Hashing, compressing and writing happen on the log thread, behind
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

pub use flight::{KeepLast, Saver};
pub use folder::holds_window;
pub use window::{RecoveryError, recover};
pub use writer::{Options, Writer};

/// How long the guest has run in each engine since boot, by the host's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineTime {
    /// In KVM.
    pub kvm: Duration,
    /// In the translator.
    pub translator: Duration,
    /// How often it has entered KVM.
    pub kvm_entries: u64,
}

impl EngineTime {
    fn since(self, earlier: Self) -> Self {
        Self {
            kvm: self.kvm.saturating_sub(earlier.kvm),
            translator: self.translator.saturating_sub(earlier.translator),
            kvm_entries: self.kvm_entries.saturating_sub(earlier.kvm_entries),
        }
    }
}

/// What the vCPU's thread hands to the log thread, in the order of the recording.
enum Message {
    /// Pages for the next checkpoint. A later copy of a frame replaces an earlier one.
    Pages(Vec<(Frame, Page)>),
    /// Completes a checkpoint. Its RAM is the last copy of each frame.
    Checkpoint(Box<MachineState>),
    Batch(Batch, EngineTime),
}

/// Saturates after 584 years.
fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
