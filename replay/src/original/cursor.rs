//! A place in the log.

use std::sync::Arc;

use relog_recording::{Error, IndexEntry, Result};

use relog_machine::event::{Batch, Event, MAX_BATCH_TICKS};
use relog_machine::log::{Batches, Entry};

/// The next event and the next kernel entry's flags. It is cheap to clone.
#[derive(Clone)]
pub(super) struct Cursor {
    /// The rest of the log, unless that has broken off or is fed in by [`Cursor::load`].
    pub(super) batches: Option<Batches>,
    pub(super) batch: Arc<Batch>,
    pub(super) event: usize,
    entry: usize,
}

/// Whether the log had another batch.
pub(super) enum NextBatch {
    Loaded,
    /// A checkpoint comes first.
    Checkpoint(IndexEntry),
    Gap,
    None,
}

impl Cursor {
    pub(super) fn new(batches: Batches) -> Self {
        Self { batches: Some(batches), batch: Arc::default(), event: 0, entry: 0 }
    }

    /// The next event of the current batch.
    #[inline]
    pub(super) fn peek(&self) -> Option<&Event> {
        self.batch.events.get(self.event)
    }

    /// Moves to the next batch, if there is one. The replay is at `ticks`.
    pub(super) fn next_batch(&mut self, ticks: u64) -> Result<NextBatch> {
        let Some(batches) = &mut self.batches else { return Ok(NextBatch::None) };
        Ok(match batches.next_entry()? {
            Some(Entry::Batch(batch)) => {
                self.load(Arc::new(batch), ticks).map(|()| NextBatch::Loaded)?
            }
            Some(Entry::Checkpoint(entry)) => NextBatch::Checkpoint(entry),
            Some(Entry::Gap) => NextBatch::Gap,
            None => NextBatch::None,
        })
    }

    /// Moves to the start of `batch`. The replay is at `ticks`.
    pub(super) fn load(&mut self, batch: Arc<Batch>, ticks: u64) -> Result<()> {
        let end = batch.events.last().map_or(ticks, |last| last.point.ticks);
        Error::check_limit(
            "the number of ticks in a batch",
            end.saturating_sub(ticks),
            MAX_BATCH_TICKS,
        )?;
        (self.batch, self.event, self.entry) = (batch, 0, 0);
        Ok(())
    }

    /// Ends the log here, and returns the rest of it.
    pub(super) fn break_off(&mut self) -> Option<Batches> {
        (self.batch, self.event, self.entry) = (Arc::default(), 0, 0);
        self.batches.take()
    }

    pub(super) fn take_entry_flags(&mut self) -> Option<u8> {
        self.entry += 1;
        self.batch.entry_flags.get(self.entry - 1).copied()
    }

    /// The flags of the batch's kernel entries that are still to come.
    pub(super) fn entry_flags(&self) -> &[u8] {
        self.batch.entry_flags.get(self.entry..).unwrap_or_default()
    }

    pub(super) fn pass_entries(&mut self, entries: usize) {
        self.entry += entries;
    }
}
