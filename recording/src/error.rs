//! What can go wrong with a file.

use std::io;

use crate::{ChunkId, Version};

/// The result of reading or writing a recording.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure to read or write a recording. The messages read well after the file's name and a colon.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The host could not read or write the file.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The path names a folder, a pipe or a device.
    #[error("not a recording: it is not a regular file")]
    NotAFile,
    /// The file does not start with the magic.
    #[error("not a recording; recordings are made by: relog record -o FILE")]
    NotARecording,
    /// The file is from a later relog.
    #[error(
        "the recording has format version {0}, and this relog reads up to version {latest}; \
         use a newer relog",
        latest = Version::LATEST
    )]
    NewerVersion(u32),
    /// The file holds a machine that this relog cannot build.
    #[error("the recording is of machine model {0}, which this relog lacks; use a newer relog")]
    UnknownModel(u32),
    /// The file ends before there is anything to use.
    #[error("the recording was cut short before the end of its {0}")]
    CutShort(&'static str),
    /// The file's bytes are not the ones that were written.
    #[error("the recording is damaged at byte {offset}: {problem}")]
    Damaged {
        /// Where the damaged chunk starts.
        offset: u64,
        /// Which check failed.
        problem: &'static str,
    },
    /// A payload has the right checksum and makes no sense.
    #[error("the recording is malformed: {0}")]
    Malformed(String),
    /// A size or count is beyond what the format allows.
    #[error("{what} is {found}, over the limit of {limit} for a recording")]
    OverLimit {
        /// What was measured.
        what: &'static str,
        /// Its value.
        found: u64,
        /// The largest value allowed.
        limit: u64,
    },
}

impl Error {
    /// An error for a payload that makes no sense.
    pub fn malformed(problem: impl ToString) -> Self {
        Self::Malformed(problem.to_string())
    }

    /// Fails with [`Error::OverLimit`] if `found` is more than `limit`.
    pub fn check_limit(what: &'static str, found: u64, limit: u64) -> Result<()> {
        if found > limit { Err(Self::OverLimit { what, found, limit }) } else { Ok(()) }
    }

    pub(crate) fn damaged(id: ChunkId, problem: &'static str) -> Self {
        Self::Damaged { offset: id.0, problem }
    }
}
