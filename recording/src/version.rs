//! The first bytes of a file: the magic and the version.

use std::fmt;

use crate::{ChunkId, Error, Result};

/// The high first byte and the line ending show up transfers that treated the file as text.
const MAGIC: [u8; 8] = *b"\x89RELOG\r\n";

/// The length of the magic and the version.
pub(crate) const PRELUDE_BYTES: usize = MAGIC.len() + size_of::<u32>();

/// A version of the format. It says how a file is encoded, and not what machine it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    /// See [`wire::v1`](crate::wire::v1).
    V1 = 1,
    /// See [`wire::v2`](crate::wire::v2).
    V2 = 2,
}

impl Version {
    /// The version of new files, and the newest that can be read.
    pub const LATEST: Self = Self::V2;

    /// The first bytes of every file of this version.
    pub(crate) fn prelude(self) -> Vec<u8> {
        [&MAGIC[..], &(self as u32).to_le_bytes()].concat()
    }

    /// Reads as much of the prelude as the file has.
    pub(crate) fn from_prelude(bytes: &[u8]) -> Result<Self> {
        let version = bytes.strip_prefix(&MAGIC).ok_or(Error::NotARecording)?;
        match u32::from_le_bytes(version.try_into().map_err(|_| Error::CutShort("header"))?) {
            0 => Err(Error::damaged(ChunkId(MAGIC.len() as u64), "there is no format version 0")),
            1 => Ok(Self::V1),
            2 => Ok(Self::V2),
            newer => Err(Error::NewerVersion(newer)),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        (*self as u32).fmt(formatter)
    }
}
