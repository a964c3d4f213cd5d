//! Walks an excerpt's stream of records, past checkpoints and optional records.

use std::sync::Arc;

use relog_introspect::Text;
use relog_recording::wire::{FromWire, v2};
use relog_recording::{Chunk, ChunkId, Chunks, IndexEntry, Kind, Reader, Version, take};

use super::Record;
use crate::{Result, Sources, segment};

/// Clones share the present chunk.
#[derive(Clone)]
pub(super) struct Cursor {
    recording: Reader,
    chunks: Chunks,
    /// The chunks of a checkpoint's snapshot that come before those, the last first.
    snapshot: Vec<ChunkId>,
    /// The chunk that the payload is from.
    chunk: Option<ChunkId>,
    payload: Arc<Vec<u8>>,
    offset: usize,
    /// Whether the stream ends at a checkpoint.
    pub keeps_to_segment: bool,
    /// The segment at whose checkpoint it has ended.
    pub reached: Option<usize>,
    /// The damage at which the stream ended early.
    pub loss: Option<Arc<str>>,
    /// The scripts that have been passed, if they are wanted.
    pub sources: Option<Sources>,
}

/// A place between two records.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub chunk: ChunkId,
    /// In its payload.
    pub offset: usize,
    /// Whether that is the payload's end, and no more of a checkpoint's snapshot is to come.
    pub is_last: bool,
}

/// The record at a cursor, not yet decoded.
pub(super) struct Upcoming {
    payload: Arc<Vec<u8>>,
    offset: usize,
}

impl Cursor {
    pub fn new(recording: Reader, chunks: Chunks) -> Self {
        Self {
            recording,
            chunks,
            snapshot: Vec::new(),
            chunk: None,
            payload: Arc::default(),
            offset: 0,
            keeps_to_segment: false,
            reached: None,
            loss: None,
            sources: None,
        }
    }

    /// Puts the chunks of a checkpoint's snapshot before the stream.
    pub fn prepend(&mut self, snapshot: impl DoubleEndedIterator<Item = ChunkId>) {
        self.snapshot.extend(snapshot.rev());
    }

    pub fn place(&self) -> Option<Place> {
        let is_last = self.offset == self.payload.len() && self.snapshot.is_empty();
        Some(Place { chunk: self.chunk?, offset: self.offset, is_last })
    }

    /// The next record, unless the stream has ended.
    pub fn peek(&mut self) -> Result<Option<Upcoming>> {
        loop {
            match self.payload.get(self.offset) {
                None if self.loss.is_some() || self.reached.is_some() => return Ok(None),
                None => {
                    if let Some(id) = self.snapshot.pop() {
                        self.load(&self.recording.chunk(id)?)?;
                        continue;
                    }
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
        if !is_of_checkpoint(&self.recording, chunk) {
            return self.load(chunk);
        }
        if self.keeps_to_segment {
            let entry = IndexEntry { time: chunk.time, id: chunk.id };
            self.reached = segment::starting_at(&self.recording, entry);
        }
        self.recording.check_chunk(chunk).or_else(|error| self.recording.forgive(error))
    }

    fn load(&mut self, chunk: &Chunk) -> relog_recording::Result<()> {
        self.payload = Arc::new(self.recording.read(chunk)?);
        (self.chunk, self.offset) = (Some(chunk.id), 0);
        Ok(())
    }

    /// Moves past a record, given the length that [`Upcoming::decode`] found.
    pub fn skip(&mut self, length: usize) {
        self.offset += length;
    }
}

/// Whether a chunk after an excerpt's first is no part of its stream.
pub(crate) fn is_of_checkpoint(recording: &Reader, chunk: &Chunk) -> bool {
    recording.version() >= Version::V2 && matches!(chunk.kind, Kind::State | Kind::Data)
}

impl Upcoming {
    /// The record, and its length in the stream.
    pub fn decode(&self) -> Result<(Record<'_>, usize)> {
        let mut rest = &self.payload[self.offset..];
        let record = Record::from_wire(take::<v2::Record>(&mut rest)?);
        Ok((record, self.payload.len() - self.offset - rest.len()))
    }
}
