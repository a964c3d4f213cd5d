//! Appending chunks to a file.

use std::io::{self, Write};

use serde::Serialize;

use crate::chunk::{FRAME_BYTES, check_length};
use crate::index::Index;
use crate::{Chunk, ChunkId, Header, Kind, Reader, Result, Summary, Version, encoded};

/// Beyond this size a file is not passed around, and compressing it hard would take minutes.
const LARGE_FILE: u64 = 32 << 20;
const FAST_LEVEL: i32 = 1;
const SMALL_LEVEL: i32 = 6;

/// How hard a [`Writer`] compresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// Keeps up with a running guest.
    Fast,
    /// For files that are made once and passed around. Large ones go on as `Fast`.
    Small,
}

/// Writes a recording from start to end, with one unbuffered write for each chunk.
///
/// A writer that fails or is dropped before [`finish`](Self::finish) leaves a file that was cut short.
pub struct Writer<W> {
    output: W,
    version: Version,
    position: ChunkId,
    index: Index,
    compressor: zstd::bulk::Compressor<'static>,
    buffer: Vec<u8>,
    /// Set when a write failed. Part of a chunk may be in the file, so nothing can follow it.
    broken: bool,
}

impl<W: Write> Writer<W> {
    /// Starts a recording of the latest version in `output`, which must be empty.
    pub fn new(output: W, header: &Header, effort: Effort) -> Result<Self> {
        Self::start(output, Version::LATEST, &header.encode()?, effort)
    }

    /// Starts a file with the version and the header of `input`, for copies of its payloads.
    pub fn like(output: W, input: &Reader, effort: Effort) -> Result<Self> {
        Self::start(output, input.version(), &input.stored_header()?, effort)
    }

    fn start(mut output: W, version: Version, header: &[u8], effort: Effort) -> Result<Self> {
        let prelude = version.prelude();
        output.write_all(&prelude)?;
        let mut writer = Self {
            output,
            version,
            position: ChunkId(prelude.len() as u64),
            index: Index::default(),
            compressor: zstd::bulk::Compressor::new(match effort {
                Effort::Fast => FAST_LEVEL,
                Effort::Small => SMALL_LEVEL,
            })?,
            buffer: Vec::new(),
            broken: false,
        };
        writer.write(Kind::Header, 0, header)?;
        Ok(writer)
    }

    /// The id that the next chunk will have, which is also the length of the file so far.
    pub fn position(&self) -> ChunkId {
        self.position
    }

    /// The latest guest time of any state or events so far.
    pub fn time(&self) -> u64 {
        self.index.end_time
    }

    /// Where the chunks go.
    pub fn output(&self) -> &W {
        &self.output
    }

    /// Appends a chunk of at most [`CHUNK_BYTES`](crate::limits::CHUNK_BYTES) at the guest time `time`.
    ///
    /// # Panics
    ///
    /// If `kind` is one that only the container writes.
    pub fn append(&mut self, kind: Kind, time: u64, payload: &[u8]) -> Result<ChunkId> {
        assert!(kind.is_body(), "only the container writes {kind:?} chunks");
        let chunk = self.write(kind, time, payload)?;
        self.index.add(&chunk)?;
        Ok(chunk.id)
    }

    /// Like [`append`](Self::append), for a payload of one value.
    pub fn append_value<T: Serialize + ?Sized>(
        &mut self,
        kind: Kind,
        time: u64,
        value: &T,
    ) -> Result<ChunkId> {
        self.append(kind, time, &encoded(value))
    }

    /// Completes the recording and gives back its output.
    pub fn finish(mut self, summary: &Summary) -> Result<W> {
        let payload = summary.encode(self.version, &self.index)?;
        let time = self.time();
        let summary = self.write(Kind::Summary, time, &payload)?;
        // Eight bytes never compress, so the end chunk has a fixed size.
        self.write(Kind::End, time, &summary.id.0.to_le_bytes())?;
        self.output.flush()?;
        Ok(self.output)
    }

    fn write(&mut self, kind: Kind, time: u64, payload: &[u8]) -> Result<Chunk> {
        if self.position.0 > LARGE_FILE {
            self.compressor.set_compression_level(FAST_LEVEL)?;
        }
        if self.broken {
            return Err(io::Error::other("an earlier write to the recording failed").into());
        }
        check_length(payload.len() as u64)?;
        let room = FRAME_BYTES + zstd::zstd_safe::compress_bound(payload.len());
        self.buffer.resize(room.max(self.buffer.len()), 0);
        let body = &mut self.buffer[FRAME_BYTES..];
        let mut stored = self.compressor.compress_to_buffer(payload, body)?;
        if stored >= payload.len() {
            stored = payload.len();
            body[..stored].copy_from_slice(payload);
        }
        let chunk = Chunk::new(self.position, kind, time, &body[..stored], payload.len());
        self.buffer[..FRAME_BYTES].copy_from_slice(&chunk.to_bytes());
        let bytes = &self.buffer[..FRAME_BYTES + stored];
        self.output.write_all(bytes).inspect_err(|_| self.broken = true)?;
        self.position = chunk.next();
        Ok(chunk)
    }
}
