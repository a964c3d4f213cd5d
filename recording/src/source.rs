//! Fetching and checking single chunks. Once a file is open, the only system call is `pread`.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use crate::chunk::{FRAME_BYTES, is_frame, mend};
use crate::{Chunk, ChunkId, Error, Result};

/// How much is read at once in the search for a frame.
const SEARCH_BYTES: u64 = 1 << 16;
/// How long to wait before another look at a file that grows.
const PAUSE: Duration = Duration::from_millis(2);

/// The bytes of a recording.
pub(crate) enum Source {
    /// A file, and its length when it was opened: a recorder may still be adding to it.
    File(File, u64),
    /// A file, and whether a writer of this process may still add to it.
    Growing(File, Arc<AtomicBool>),
    Memory(Vec<u8>),
}

impl Source {
    pub fn file(file: File) -> Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self::File(file, length))
    }

    pub fn len(&self) -> u64 {
        match self {
            Self::File(_, length) => *length,
            Self::Growing(file, _) => file.metadata().map_or(0, |metadata| metadata.len()),
            Self::Memory(bytes) => bytes.len() as u64,
        }
    }

    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        match self {
            Self::File(file, _) | Self::Growing(file, _) => file.read_exact_at(buffer, offset),
            Self::Memory(bytes) => bytes.get(offset as usize..).unwrap_or(&[]).read_exact(buffer),
        }
    }

    /// The chunk at `id`, or `None` if the file ends before the chunk does.
    pub fn whole_chunk(&self, id: ChunkId) -> Result<Option<Chunk>> {
        if self.len().saturating_sub(id.0) < FRAME_BYTES as u64 {
            return Ok(None);
        }
        let mut frame = [0; FRAME_BYTES];
        self.read_at(id.0, &mut frame)?;
        let chunk = Chunk::parse(id, &frame)?;
        Ok((chunk.next().0 <= self.len()).then_some(chunk))
    }

    /// The same, but it waits for as long as a writer may bring the chunk.
    pub fn awaited_chunk(&self, id: ChunkId) -> Result<Option<Chunk>> {
        loop {
            let may_grow = matches!(self, Self::Growing(_, may) if may.load(Ordering::Acquire));
            match self.whole_chunk(id)? {
                None if may_grow => std::thread::sleep(PAUSE),
                chunk => return Ok(chunk),
            }
        }
    }

    /// The whole chunk at `id`, if its frame is right but for one bit.
    pub fn mended_chunk(&self, id: ChunkId) -> Result<Option<Chunk>> {
        let mut frame = [0; FRAME_BYTES];
        self.read_at(id.0, &mut frame)?;
        Ok(mend(id, &frame).filter(|chunk| chunk.next().0 <= self.len()))
    }

    /// The first sound frame after the damaged one at `id`, or else the end of the file. A frame's
    /// checksum depends on its offset, so a recording that the guest holds does not mislead this.
    pub fn next_frame(&self, id: ChunkId) -> Result<ChunkId> {
        for start in (id.0 + 1..self.len()).step_by(SEARCH_BYTES as usize) {
            let length = (self.len() - start).min(SEARCH_BYTES + FRAME_BYTES as u64);
            let mut bytes = vec![0; length as usize];
            self.read_at(start, &mut bytes)?;
            let starts_frame = |&(id, at): &(ChunkId, usize)| {
                bytes[at..].first_chunk().is_some_and(|frame| is_frame(id, frame))
            };
            if let Some((id, _)) = (start..).map(ChunkId).zip(0..bytes.len()).find(starts_frame) {
                return Ok(id);
            }
        }
        Ok(ChunkId(self.len()))
    }

    /// A chunk's payload as stored, checked against its checksum.
    pub fn stored(&self, chunk: &Chunk) -> Result<Vec<u8>> {
        let mut stored = vec![0; chunk.stored as usize];
        self.read_at(chunk.id.0 + FRAME_BYTES as u64, &mut stored)?;
        if xxh3_64(&stored) != chunk.checksum {
            return Err(Error::damaged(chunk.id, "a chunk does not match its checksum"));
        }
        Ok(stored)
    }

    /// A chunk's payload, checked and decompressed into no more than its stated length.
    pub fn payload(&self, chunk: &Chunk) -> Result<Vec<u8>> {
        let stored = self.stored(chunk)?;
        if chunk.stored == chunk.length {
            return Ok(stored);
        }
        let mut payload = Vec::with_capacity(chunk.length as usize);
        match zstd::bulk::Decompressor::new()?.decompress_to_buffer(&stored, &mut payload) {
            Ok(length) if length == chunk.length as usize => Ok(payload),
            _ => Err(Error::damaged(chunk.id, "a chunk does not decompress to its stated size")),
        }
    }
}
