//! A place in an excerpt's stream of records.

use std::sync::Arc;

use relog_recording::{Chunks, Reader, take};

use super::Record;
use crate::Result;

/// Clones share the present chunk.
#[derive(Clone)]
pub(super) struct Cursor {
    recording: Reader,
    chunks: Chunks,
    payload: Arc<Vec<u8>>,
    offset: usize,
}

/// The record at a cursor, not yet decoded.
pub(super) struct Upcoming {
    payload: Arc<Vec<u8>>,
    offset: usize,
}

impl Cursor {
    pub fn new(recording: Reader, chunks: Chunks) -> Self {
        Self { recording, chunks, payload: Arc::default(), offset: 0 }
    }

    pub fn peek(&mut self) -> Result<Option<Upcoming>> {
        while self.offset == self.payload.len() {
            let Some(chunk) = self.chunks.next() else { return Ok(None) };
            (self.payload, self.offset) = (Arc::new(self.recording.read(&chunk?)?), 0);
        }
        Ok(Some(Upcoming { payload: self.payload.clone(), offset: self.offset }))
    }

    /// Moves past a record, given the length that [`Upcoming::decode`] found.
    pub fn skip(&mut self, length: usize) {
        self.offset += length;
    }
}

impl Upcoming {
    pub fn decode(&self) -> Result<(Record<'_>, usize)> {
        let mut rest = &self.payload[self.offset..];
        let record = take(&mut rest)?;
        Ok((record, self.payload.len() - self.offset - rest.len()))
    }
}
