//! Walks an excerpt's stream of records, past checkpoints and optional records.

use std::sync::Arc;

use relog_introspect::Text;
use relog_recording::wire::{FromWire, v1, v2};
use relog_recording::{Chunk, Chunks, Kind, Reader, Version, take};

use super::Record;
use crate::{Result, Sources};

/// Clones share the present chunk.
#[derive(Clone)]
pub(super) struct Cursor {
    recording: Reader,
    chunks: Chunks,
    payload: Arc<Vec<u8>>,
    offset: usize,
    /// The damage at which the stream ended early.
    pub loss: Option<Arc<str>>,
    /// The scripts that have been passed, if they are wanted.
    pub sources: Option<Sources>,
}

/// The record at a cursor, not yet decoded.
pub(super) struct Upcoming {
    payload: Arc<Vec<u8>>,
    offset: usize,
}

impl Cursor {
    pub fn new(recording: Reader, chunks: Chunks) -> Self {
        Self { recording, chunks, payload: Arc::default(), offset: 0, loss: None, sources: None }
    }

    /// The next record, unless the stream has ended.
    pub fn peek(&mut self) -> Result<Option<Upcoming>> {
        loop {
            match self.payload.get(self.offset) {
                None if self.loss.is_some() => return Ok(None),
                None => {
                    let Some(chunk) = self.chunks.next() else { return Ok(None) };
                    if let Err(error) = chunk.and_then(|chunk| self.enter(&chunk)) {
                        let cause = error.to_string();
                        self.recording.forgive(error)?;
                        self.loss = Some(cause.into());
                    }
                }
                Some(&v2::OPTIONAL) if self.recording.version() >= Version::V2 => {
                    let mut rest = &self.payload[self.offset + 1..];
                    let mut field = take::<v2::Field>(&mut rest)?;
                    if let (v2::ScriptSource::TAG, Some(sources)) = (field.tag, &mut self.sources) {
                        let v2::ScriptSource { path, text } = take(&mut field.value)?;
                        sources.insert(Text(path.into()), text.into());
                    }
                    self.offset = self.payload.len() - rest.len();
                }
                Some(_) => {
                    return Ok(Some(Upcoming {
                        payload: self.payload.clone(),
                        offset: self.offset,
                    }));
                }
            }
        }
    }

    /// Goes on in `chunk`. If it is part of a checkpoint, it is only checked for damage.
    fn enter(&mut self, chunk: &Chunk) -> relog_recording::Result<()> {
        let has_checkpoints = self.recording.version() >= Version::V2;
        if has_checkpoints && matches!(chunk.kind, Kind::State | Kind::Data) {
            self.recording.check_chunk(chunk).or_else(|error| self.recording.forgive(error))?;
        } else {
            (self.payload, self.offset) = (Arc::new(self.recording.read(chunk)?), 0);
        }
        Ok(())
    }

    /// Moves past a record, given the length that [`Upcoming::decode`] found.
    pub fn skip(&mut self, length: usize) {
        self.offset += length;
    }
}

impl Upcoming {
    /// The record, and its length in the stream.
    pub fn decode(&self) -> Result<(Record<'_>, usize)> {
        let mut rest = &self.payload[self.offset..];
        let record = Record::from_wire(take::<v1::Record>(&mut rest)?);
        Ok((record, self.payload.len() - self.offset - rest.len()))
    }
}
