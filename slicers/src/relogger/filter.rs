//! What a stage can keep out of its output, apart from instructions.

use relog_cpu::{Frame, Observer, RegisterSet, Source, Unobserved, VirtAddr};
use relog_introspect::ProcessEvent;
use relog_replay::ByteSet;

/// How much of a frame is stored when a kept instruction needs some of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Granularity {
    /// All of it, so that a debugger sees the data nearby.
    Page,
    /// The bytes that are read. Every access to a partly known frame misses the TLB, so this is
    /// slow for frames in heavy use. Fetches and page walks still take the whole page.
    Bytes,
    /// Like `Bytes`, but all of a frame that holds only zeros, or whose known bytes are used
    /// thousands of times with no foreign write in between, as those of a stack or a table are and
    /// those of a buffer are not.
    BytesUnlessBusy,
}

/// Decides what a [`Relogger`](crate::relogger::Relogger) may store. [`Unobserved`] hides nothing.
///
/// A filter also observes the replay. It sees each access before the relogger does, and the
/// stricter verdict holds. The relogger takes no note of an access that the filter stops.
pub trait Filter: Observer {
    /// The bytes of a frame that must not be stored. They are unknown and zero in the output, and
    /// no fingerprint covers them. Kept instructions may overwrite them, but must not read them.
    ///
    /// This is asked whenever bytes are about to be stored or hashed. What was stored before it was
    /// called secret stays stored.
    fn secret(&self, _: Frame) -> Option<ByteSet> {
        None
    }

    /// How much of a frame to store. `written_in_gap` says that it may hold the results of
    /// instructions that were cut, or of a parent's that is not kept. After changing an answer,
    /// evict the frame.
    fn granularity(&self, _: Frame, _written_in_gap: bool) -> Granularity {
        Granularity::Page
    }

    /// The processor's registers that must not be stored. They are as after a reset in the output,
    /// so kept instructions must not read them. For one to stop being secret without being
    /// overwritten, skip and keep again.
    fn secret_registers(&self) -> RegisterSet {
        RegisterSet::EMPTY
    }

    /// Whether it would give a secret away that the kernel now reaches this address of a program.
    fn is_secret_address(&self, _: VirtAddr) -> bool {
        false
    }

    /// Edits a process event before it is stored.
    fn scrub_event(&self, _: &mut ProcessEvent) {}

    /// What to store for the value of the last [`Stop::Supplied`](relog_replay::Stop::Supplied).
    fn scrub_value(&self, _: Source, value: u64) -> u64 {
        value
    }
}

impl Filter for Unobserved {}
