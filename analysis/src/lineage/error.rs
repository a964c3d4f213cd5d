//! Why a question has no answer.

use std::io;

use relog_introspect::{SelectError, Text};

use crate::files::RecallError;
use crate::io::IoError;

/// Why a question has no answer. The messages read well after the recording's name.
#[derive(Debug, thiserror::Error)]
pub enum LineageError {
    /// The replay failed.
    #[error(transparent)]
    Io(#[from] IoError),
    /// The file was not there.
    #[error(transparent)]
    File(#[from] RecallError),
    /// The place is one that only the kernel knows.
    #[error("{0}; these places work without the kernel: stdout, stderr, memory:P:TARGET{1}")]
    NoKernel(IoError, &'static str),
    /// No connection has the number.
    #[error("it has no connection {id}; {others}")]
    NoConnection {
        /// The number.
        id: usize,
        /// Which there are.
        others: String,
    },
    /// The process of some memory was not found.
    #[error("it {0}; `relog ps` lists the processes")]
    NoProcess(#[from] SelectError),
    /// The process does not run in the recording, or not at the time.
    #[error("{0} is not there at that time; `relog ps` says when it ran, and --at chooses a time")]
    NotRunning(String),
    /// The symbol of some memory was not found.
    #[error(
        "no program or library of {0} that was found has that symbol; give --sysroot, or an address such as 0x7ffc1000:4"
    )]
    NoSymbol(String),
    /// Some of the memory is in no frame.
    #[error(
        "{0} has no memory in RAM at {1:#x} then; `info proc mappings` in `relog debug` lists what it has"
    )]
    Unmapped(String, u64),
    /// The place has no bytes at all.
    #[error("{place} has no bytes{others}")]
    Empty {
        /// The place.
        place: Text,
        /// What has some.
        others: String,
    },
    /// The range lies past the end.
    #[error("{place} has only the bytes 0..{size}")]
    PastEnd {
        /// The place.
        place: Text,
        /// Its size.
        size: u64,
    },
    /// The text is not there.
    #[error("{place} does not have that text{known}; --bytes takes any part of 0..{size}")]
    NoMatch {
        /// The place.
        place: Text,
        /// Its size.
        size: u64,
        /// What is known of it.
        known: String,
    },
    /// The text is there more than once.
    #[error(
        "{place} has that text {times} times; give more of it, or --bytes with one of: {ranges}"
    )]
    ManyMatches {
        /// The place.
        place: Text,
        /// How often.
        times: usize,
        /// Where.
        ranges: String,
    },
    /// The labels would not fit in memory.
    #[error(
        "more than {0} MiB of the guest's memory would have to be followed; ask about fewer bytes, with a lower --linkage, or in a slice of a shorter time"
    )]
    TooMuchTaint(u64),
    /// The bytes to follow are more than there are numbers for.
    #[error("the files and streams to follow have over 16 TiB; ask about fewer bytes")]
    TooManyBytes,
    /// The temporary file failed.
    #[error("keeping bytes in a temporary file: {0}; TMPDIR chooses the folder")]
    Spill(#[from] io::Error),
}

impl From<relog_replay::Error> for LineageError {
    fn from(error: relog_replay::Error) -> Self {
        Self::Io(error.into())
    }
}

pub(super) type Result<T = ()> = std::result::Result<T, LineageError>;
