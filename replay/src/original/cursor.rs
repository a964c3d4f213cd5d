//! A place in the log.

use std::sync::Arc;

use relog_recording::{Error, Result};

use relog_machine::event::{Batch, Event, MAX_BATCH_TICKS};
use relog_machine::log::Batches;

/// The next event and the next kernel entry's flags. It is cheap to clone.
#[derive(Clone)]
pub(super) struct Cursor {
    batches: Batches,
    pub(super) batch: Arc<Batch>,
    pub(super) event: usize,
    entry: usize,
}

/// Whether the log had another batch.
pub(super) enum NextBatch {
    Loaded,
    None,
}

impl Cursor {
    pub(super) fn new(batches: Batches) -> Self {
        Self { batches, batch: Arc::default(), event: 0, entry: 0 }
    }

    /// The next event of the current batch.
    #[inline]
    pub(super) fn peek(&self) -> Option<&Event> {
        self.batch.events.get(self.event)
    }

    /// Moves to the next batch, if there is one. The replay is at `ticks`.
    pub(super) fn next_batch(&mut self, ticks: u64) -> Result<NextBatch> {
        let Some(batch) = self.batches.next().transpose()? else { return Ok(NextBatch::None) };
        let end = batch.events.last().map_or(ticks, |last| last.point.ticks);
        Error::check_limit(
            "the number of ticks in a batch",
            end.saturating_sub(ticks),
            MAX_BATCH_TICKS,
        )?;
        (self.batch, self.event, self.entry) = (Arc::new(batch), 0, 0);
        Ok(NextBatch::Loaded)
    }

    pub(super) fn take_entry_flags(&mut self) -> Option<u8> {
        self.entry += 1;
        self.batch.entry_flags.get(self.entry - 1).copied()
    }

    pub(super) fn has_entry_flags(&self) -> bool {
        self.entry < self.batch.entry_flags.len()
    }
}
