//! What tells one file of a recording from every other, without reading all of it.

use std::os::unix::fs::MetadataExt;

use crate::source::Source;
use crate::{ChunkId, Result};

/// So many bytes are taken from each end of a file's chunks.
const SAMPLE_BYTES: u64 = 64 << 10;

/// Names a file of this host in the state that it has now.
pub struct Identity {
    /// The device and the inode, which stay as the file grows or changes.
    pub place: [u64; 2],
    /// Bytes that change whenever the file does, and that only a reader of the file can know. They
    /// hold parts of it, and are as secret as it is.
    pub contents: Vec<u8>,
}

impl Identity {
    /// `body` is the chunk after the header. A recording in memory has no identity.
    pub(crate) fn of(source: &Source, body: ChunkId) -> Result<Option<Self>> {
        let &Source::File(ref file, length) = source else { return Ok(None) };
        let file = file.metadata()?;
        // Unlike the time of modification, the time of change cannot be set back.
        let changed = [file.ctime(), file.ctime_nsec()].map(i64::cast_unsigned);
        let mut contents = [length, changed[0], changed[1]].map(u64::to_le_bytes).concat();
        for start in [body.0, length.saturating_sub(SAMPLE_BYTES)] {
            let mut sample = vec![0; length.saturating_sub(start).min(SAMPLE_BYTES) as usize];
            source.read_at(start, &mut sample)?;
            contents.append(&mut sample);
        }
        Ok(Some(Self { place: [file.dev(), file.ino()], contents }))
    }
}
