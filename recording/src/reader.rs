//! Opening a file, complete or cut short, and finding chunks in it.

use std::fs::{self, File};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use serde::de::DeserializeOwned;

use crate::body::{Body, Search};
use crate::damage::Tolerance;
use crate::index::Index;
use crate::source::Source;
use crate::version::PRELUDE_BYTES;
use crate::{
    Chunk, ChunkId, Error, Header, Identity, IndexEntry, Kind, Result, Summary, Usage, Version,
    decode,
};

/// An open recording. Clones share the file and hold no position in it.
#[derive(Clone)]
pub struct Reader(Arc<Opened>);

struct Opened {
    source: Source,
    tolerance: Tolerance,
    version: Version,
    header: Header,
    body: Body,
}

impl Opened {
    fn new(source: Source, tolerance: Tolerance) -> Result<Self> {
        let mut prelude = vec![0; source.len().min(PRELUDE_BYTES as u64) as usize];
        source.read_at(0, &mut prelude)?;
        let version = Version::from_prelude(&prelude)?;
        let first = tolerance.whole_chunk(&source, ChunkId(PRELUDE_BYTES as u64))?;
        let first = first.ok_or(Error::CutShort("header"))?;
        if first.kind != Kind::Header {
            return Err(Error::damaged(first.id, "the header is missing"));
        }
        let header = Header::decode(version, &source.payload(&first)?)?;
        let search =
            Search { source: &source, tolerance: &tolerance, version, start: first.next() };
        let body = search.find_body()?;
        Ok(Self { source, tolerance, version, header, body })
    }
}

impl Reader {
    /// Opens the recording at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::new(open_file(path.as_ref())?, Tolerance::Strict)
    }

    /// Like [`open`](Self::open), but damage can be [forgiven](Self::forgive). `report` is told of
    /// each damaged place once, when it is first met.
    pub fn open_tolerant(
        path: impl AsRef<Path>,
        report: impl Fn(&Error) + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::new(open_file(path.as_ref())?, Tolerance::reporting_to(report))
    }

    /// Reads the recording in `file`, without using or moving the file's offset.
    pub fn from_file(file: File) -> Result<Self> {
        Self::new(Source::file(file)?, Tolerance::Strict)
    }

    /// Reads a recording in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        Self::new(Source::Memory(bytes), Tolerance::Strict)
    }

    /// Reads what a writer of this process puts in `file`, as it comes. Its [`chunks`](Self::chunks)
    /// wait for more while `may_grow` holds, and end in an error unless the writer has finished. The
    /// index and the summary know only of the start.
    pub fn follow(file: File, may_grow: Arc<AtomicBool>) -> Result<Self> {
        let source = Source::Growing(file, may_grow);
        let header = source.awaited_chunk(ChunkId(PRELUDE_BYTES as u64))?;
        source.awaited_chunk(header.ok_or(Error::CutShort("header"))?.next())?;
        let mut opened = Opened::new(source, Tolerance::Strict)?;
        opened.body.extent.end = ChunkId(u64::MAX);
        Ok(Self(Arc::new(opened)))
    }

    fn new(source: Source, tolerance: Tolerance) -> Result<Self> {
        Ok(Self(Arc::new(Opened::new(source, tolerance)?)))
    }

    /// Gives `error` back, unless it is damage and this reader is tolerant. Then the caller goes on
    /// without what it could not read.
    pub fn forgive(&self, error: Error) -> Result<()> {
        self.0.tolerance.forgive(error)
    }

    /// The damage that has been forgiven so far, in the file's order.
    pub fn damage(&self) -> Vec<Error> {
        self.0.tolerance.forgiven()
    }

    /// The version of the format that the file is in.
    pub fn version(&self) -> Version {
        self.0.version
    }

    /// What the recording is.
    pub fn header(&self) -> &Header {
        &self.0.header
    }

    /// The header, to change it for this reader and not in the file, unless the reader has clones.
    pub fn header_mut(&mut self) -> Option<&mut Header> {
        Arc::get_mut(&mut self.0).map(|opened| &mut opened.header)
    }

    /// Whether the writer finished. If not, the recording ends at its last whole chunk.
    pub fn is_complete(&self) -> bool {
        self.0.body.complete
    }

    /// The summary. A file cut short gets one interval, from its first state to its last events.
    pub fn summary(&self) -> &Summary {
        &self.0.body.summary
    }

    /// The length of the file.
    pub fn file_bytes(&self) -> u64 {
        self.0.source.len()
    }

    /// What tells this file from every other, unless it lies in memory.
    pub fn identity(&self) -> Result<Option<Identity>> {
        Identity::of(&self.0.source, self.0.body.extent.start)
    }

    /// Where the file's bytes go.
    pub fn usage(&self) -> Usage {
        self.0.body.index.usage
    }

    /// The [`Kind::State`] chunks, in order.
    pub fn states(&self) -> &[IndexEntry] {
        &self.0.body.index.states
    }

    /// The last state at or before `time`, or else the first of all.
    pub fn state_before(&self, time: u64) -> Option<IndexEntry> {
        let after = self.states().partition_point(|state| state.time <= time);
        self.states().get(after.saturating_sub(1)).copied()
    }

    /// The chunks between the header and the summary, in order.
    pub fn chunks(&self) -> Chunks {
        self.chunks_from(self.0.body.extent.start)
    }

    /// Like [`chunks`](Self::chunks), starting with `id`.
    pub fn chunks_from(&self, id: ChunkId) -> Chunks {
        Chunks { reader: self.clone(), next: id }
    }

    /// The chunk `id`, which must be between the header and the summary.
    pub fn chunk(&self, id: ChunkId) -> Result<Chunk> {
        let extent = &self.0.body.extent;
        let chunk = if extent.contains(&id) { self.whole_chunk(id)? } else { None };
        chunk
            .filter(|chunk| chunk.kind.is_body() && chunk.next() <= extent.end)
            .ok_or_else(|| Error::Malformed(format!("there is no chunk at byte {}", id.0)))
    }

    /// A chunk's payload, checked and decompressed.
    pub fn read(&self, chunk: &Chunk) -> Result<Vec<u8>> {
        self.0.source.payload(chunk)
    }

    /// Like [`read`](Self::read), but refuses a payload of over `limit` bytes before any work.
    pub fn read_at_most(&self, chunk: &Chunk, limit: usize) -> Result<Vec<u8>> {
        Error::check_limit("a chunk's size in bytes", chunk.length.into(), limit as u64)?;
        self.read(chunk)
    }

    /// The payload of a chunk that holds one value.
    pub fn read_value<T: DeserializeOwned>(&self, chunk: &Chunk) -> Result<T> {
        decode(&self.read(chunk)?)
    }

    /// Compares a chunk with its checksum, without decompressing it.
    pub fn check_chunk(&self, chunk: &Chunk) -> Result<()> {
        self.0.source.stored(chunk).map(drop)
    }

    /// Compares every chunk with its checksum, and the index with the chunks. A tolerant reader
    /// goes on, and afterwards knows all the [`damage`](Self::damage).
    pub fn check(&self) -> Result<()> {
        let (mut index, Range { start: mut next, end }) =
            (Index::default(), self.0.body.extent.clone());
        while next < end {
            match self.chunk(next) {
                Ok(chunk) => {
                    self.check_chunk(&chunk).or_else(|error| self.forgive(error))?;
                    index.add(&chunk)?;
                    next = chunk.next();
                }
                Err(error) => {
                    self.forgive(error)?;
                    next = self.0.source.next_frame(next)?;
                }
            }
        }
        if index != self.0.body.index && self.damage().is_empty() {
            return Err(Error::malformed("the index does not describe the file"));
        }
        Ok(())
    }

    /// The header's payload.
    pub(crate) fn stored_header(&self) -> Result<Vec<u8>> {
        let chunk = self.whole_chunk(ChunkId(PRELUDE_BYTES as u64))?;
        self.read(&chunk.ok_or(Error::CutShort("header"))?)
    }

    fn whole_chunk(&self, id: ChunkId) -> Result<Option<Chunk>> {
        self.0.tolerance.whole_chunk(&self.0.source, id)
    }

    /// Every payload in the file, the header's and the summary's too, and at last whatever follows
    /// the last whole chunk, as it is stored.
    pub fn payloads(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        let source = &self.0.source;
        let mut next = Some(ChunkId(PRELUDE_BYTES as u64));
        std::iter::from_fn(move || {
            let id = next.take().filter(|id| id.0 < source.len())?;
            Some(source.whole_chunk(id).and_then(|chunk| match chunk {
                Some(chunk) => source.payload(&chunk).inspect(|_| next = Some(chunk.next())),
                None => {
                    // Less than a chunk is left, so this is within the limit on chunks.
                    let mut rest = vec![0; (source.len() - id.0) as usize];
                    source.read_at(id.0, &mut rest)?;
                    Ok(rest)
                }
            }))
        })
    }
}

fn open_file(path: &Path) -> Result<Source> {
    // Opening a named pipe would wait for its writer.
    if !fs::metadata(path)?.is_file() {
        return Err(Error::NotAFile);
    }
    Source::file(File::open(path)?)
}

/// A cheap, cloneable position among the chunks of a recording. It ends after an error.
#[derive(Clone)]
pub struct Chunks {
    reader: Reader,
    next: ChunkId,
}

impl Chunks {
    /// Where the next chunk is.
    pub fn position(&self) -> ChunkId {
        self.next
    }
}

impl Iterator for Chunks {
    type Item = Result<Chunk>;

    fn next(&mut self) -> Option<Result<Chunk>> {
        let end = self.reader.0.body.extent.end;
        if self.next == end {
            return None;
        }
        if let source @ Source::Growing(..) = &self.reader.0.source
            && let Ok(Some(Chunk { kind: Kind::Summary, .. })) = source.awaited_chunk(self.next)
        {
            return None;
        }
        let chunk = self.reader.chunk(self.next);
        self.next = chunk.as_ref().map_or(end, Chunk::next);
        Some(chunk)
    }
}
