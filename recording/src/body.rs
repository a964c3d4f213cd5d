//! Finding the extent and the index of a file's body: from its summary, or else by a scan.

use std::ops::Range;

use crate::chunk::FRAME_BYTES;
use crate::damage::Tolerance;
use crate::index::Index;
use crate::source::Source;
use crate::{Chunk, ChunkId, Error, Kind, Result, Summary, Version};

const END_BYTES: u64 = (FRAME_BYTES + size_of::<u64>()) as u64;

/// The chunks between the header and the summary.
pub(crate) struct Body {
    pub extent: Range<ChunkId>,
    pub index: Index,
    pub summary: Summary,
    pub complete: bool,
}

/// A file whose body is being looked for.
pub(crate) struct Search<'a> {
    pub source: &'a Source,
    pub tolerance: &'a Tolerance,
    pub version: Version,
    /// The chunk after the header.
    pub start: ChunkId,
}

impl Search<'_> {
    pub fn find_body(&self) -> Result<Body> {
        // If the end is there and damaged, the scan comes upon it.
        let last = self.whole_chunk(ChunkId(self.source.len().saturating_sub(END_BYTES)));
        if let Some(end) = last.ok().flatten().filter(|last| last.kind == Kind::End) {
            match self.follow(&end) {
                Ok(body) => return Ok(body),
                Err(error) => self.tolerance.forgive(error)?,
            }
        }
        self.scan()
    }

    fn whole_chunk(&self, id: ChunkId) -> Result<Option<Chunk>> {
        self.tolerance.whole_chunk(self.source, id)
    }

    /// Reads the summary that `end` points to.
    fn follow(&self, end: &Chunk) -> Result<Body> {
        let misplaced = || Error::damaged(end.id, "the end does not point to the summary");
        let pointer = self.source.payload(end)?.try_into().map_err(|_| misplaced())?;
        let chunk = self
            .whole_chunk(ChunkId(u64::from_le_bytes(pointer)))?
            .filter(|chunk| chunk.kind == Kind::Summary)
            .filter(|chunk| chunk.id >= self.start && chunk.next() == end.id)
            .ok_or_else(misplaced)?;
        let (summary, index) = Summary::decode(self.version, &self.source.payload(&chunk)?)?;
        index.validate(chunk.id.0 - self.start.0)?;
        Ok(Body { extent: self.start..chunk.id, index, summary, complete: true })
    }

    fn scan(&self) -> Result<Body> {
        let mut index = Index::default();
        let (mut next, mut end) = (self.start, self.start);
        loop {
            match self.whole_chunk(next) {
                Ok(None) => break,
                Ok(Some(chunk)) if chunk.kind == Kind::Summary => {
                    self.check_tail(&chunk).or_else(|error| self.tolerance.forgive(error))?;
                    break;
                }
                // The summary before it was damaged.
                Ok(Some(chunk)) if chunk.kind == Kind::End && next != end => break,
                Ok(Some(chunk)) => {
                    index.add(&chunk)?;
                    (next, end) = (chunk.next(), chunk.next());
                }
                Err(error) => {
                    self.tolerance.forgive(error)?;
                    next = self.source.next_frame(next)?;
                }
            }
        }
        let kept = index.states.first().map(|first| first.time..index.end_time);
        let summary = Summary { intervals: kept.into_iter().collect(), ..Summary::default() };
        Ok(Body { extent: self.start..end, index, summary, complete: false })
    }

    /// A scan may reach a summary only in a file that was cut short within its last chunk.
    fn check_tail(&self, summary: &Chunk) -> Result<()> {
        self.source.stored(summary)?;
        match self.whole_chunk(summary.next())? {
            Some(end) => {
                self.source.stored(&end)?;
                Err(Error::damaged(end.id, "stray bytes follow the end"))
            }
            None => Ok(()),
        }
    }
}
