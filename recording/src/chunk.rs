//! The frame around each payload.
//!
//! ```text
//! 0      1      9        13       17                 25               29
//! | kind | time | stored | length | payload checksum | frame checksum | payload ...
//! ```
//!
//! The frame has a checksum of its own, so a damaged length is never taken for the end of a file
//! that was cut short. That checksum is seeded with the chunk's offset, so chunks cannot be moved.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{Error, Result, limits};

/// The length of a frame.
pub(crate) const FRAME_BYTES: usize = 29;
const FRAME_CHECKSUM_AT: usize = FRAME_BYTES - size_of::<u32>();

/// Names a chunk by its offset in the file. Payloads may use it to refer to earlier chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChunkId(pub u64);

/// What a chunk is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The [`Header`](crate::Header). Only the container writes it.
    Header = 1,
    /// A place where replay can start. These are the chunks in the index; their times never fall.
    State = 2,
    /// Contents of memory, for a snapshot, checkpoint or stitch.
    Memory = 3,
    /// Where those contents belong.
    Map = 4,
    /// What happened. The chunk's time is that of the end of what it describes.
    Events = 5,
    /// Bulk data that events refer to, such as disk blocks.
    Data = 6,
    /// The [`Summary`](crate::Summary) and the index. Only the container writes it.
    Summary = 7,
    /// The last chunk, which points to the summary. Only the container writes it.
    End = 8,
}

impl Kind {
    fn from_byte(byte: u8) -> Option<Self> {
        use Kind::*;
        let kinds = [Header, State, Memory, Map, Events, Data, Summary, End];
        kinds.into_iter().find(|&kind| kind as u8 == byte)
    }

    /// Whether chunks of this kind lie between the header and the summary.
    pub(crate) fn is_body(self) -> bool {
        !matches!(self, Self::Header | Self::Summary | Self::End)
    }
}

/// A chunk's frame. Its payload comes from [`Reader::read`](crate::Reader::read).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// Where it is.
    pub id: ChunkId,
    /// What it is for.
    pub kind: Kind,
    /// Its guest time in nanoseconds.
    pub time: u64,
    /// The payload's length in the file. It is compressed exactly if this is less than `length`.
    pub(crate) stored: u32,
    pub(crate) length: u32,
    pub(crate) checksum: u64,
}

impl Chunk {
    /// The frame for a payload of `length` bytes, within the limit, that is kept as `stored`.
    pub(crate) fn new(id: ChunkId, kind: Kind, time: u64, stored: &[u8], length: usize) -> Self {
        let checksum = xxh3_64(stored);
        Self { id, kind, time, stored: stored.len() as u32, length: length as u32, checksum }
    }

    /// The chunk that follows this one.
    pub fn next(&self) -> ChunkId {
        ChunkId(self.id.0.saturating_add(self.file_bytes()))
    }

    /// Whether the chunk has no payload.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The room that the chunk takes in the file.
    pub fn file_bytes(&self) -> u64 {
        FRAME_BYTES as u64 + u64::from(self.stored)
    }

    pub(crate) fn to_bytes(self) -> [u8; FRAME_BYTES] {
        let mut frame = [0; FRAME_BYTES];
        frame[0] = self.kind as u8;
        frame[1..9].copy_from_slice(&self.time.to_le_bytes());
        frame[9..13].copy_from_slice(&self.stored.to_le_bytes());
        frame[13..17].copy_from_slice(&self.length.to_le_bytes());
        frame[17..25].copy_from_slice(&self.checksum.to_le_bytes());
        let checksum = frame_checksum(self.id, &frame);
        frame[FRAME_CHECKSUM_AT..].copy_from_slice(&checksum);
        frame
    }

    pub(crate) fn parse(id: ChunkId, frame: &[u8; FRAME_BYTES]) -> Result<Self> {
        if frame[FRAME_CHECKSUM_AT..] != frame_checksum(id, frame) {
            return Err(Error::damaged(id, "a chunk's frame does not match its checksum"));
        }
        let chunk = Self {
            id,
            kind: Kind::from_byte(frame[0]).ok_or(Error::damaged(id, "unknown kind of chunk"))?,
            time: u64::from_le_bytes(field(frame, 1)),
            stored: u32::from_le_bytes(field(frame, 9)),
            length: u32::from_le_bytes(field(frame, 13)),
            checksum: u64::from_le_bytes(field(frame, 17)),
        };
        check_length(chunk.length.into())?;
        if chunk.stored > chunk.length {
            return Err(Error::damaged(id, "a chunk is larger than its contents"));
        }
        Ok(chunk)
    }
}

/// The chunk of a frame in which one bit is flipped.
pub(crate) fn mend(id: ChunkId, frame: &[u8; FRAME_BYTES]) -> Option<Chunk> {
    (0..8 * FRAME_BYTES).find_map(|bit| {
        let mut mended = *frame;
        mended[bit / 8] ^= 1 << (bit % 8);
        Chunk::parse(id, &mended).ok()
    })
}

/// Whether these bytes are a frame that was written at `id`.
pub(crate) fn is_frame(id: ChunkId, bytes: &[u8; FRAME_BYTES]) -> bool {
    Kind::from_byte(bytes[0]).is_some() && Chunk::parse(id, bytes).is_ok()
}

/// Refuses a payload that is too long.
pub(crate) fn check_length(length: u64) -> Result<()> {
    Error::check_limit("a chunk's size in bytes", length, limits::CHUNK_BYTES as u64)
}

fn frame_checksum(id: ChunkId, frame: &[u8; FRAME_BYTES]) -> [u8; 4] {
    (xxh3_64_with_seed(&frame[..FRAME_CHECKSUM_AT], id.0) as u32).to_le_bytes()
}

fn field<const N: usize>(frame: &[u8; FRAME_BYTES], at: usize) -> [u8; N] {
    std::array::from_fn(|index| frame[at + index])
}
