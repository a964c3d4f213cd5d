//! What can go wrong in a stage.

use std::io;
use std::ops::Range;

use relog_introspect::{SelectError, Selector};
use relog_replay::time::ranges_text;

/// The result of a stage.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a stage failed. The messages read well after the input's name and a colon, or after the
/// output's if [`Error::is_about_output`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input cannot be read or replayed.
    #[error(transparent)]
    Replay(#[from] relog_replay::Error),
    /// A selector names no process, or too many.
    #[error("it {0}")]
    Select(#[from] SelectError),
    /// A selected process ran no instruction in the time that was to be kept.
    #[error(
        "process {selector} never ran in {}; it existed during {}, so keep more of that time",
        ranges_text(ranges),
        ranges_text(lifetimes)
    )]
    NeverRan {
        /// What named the process.
        selector: Selector,
        /// The time that was to be kept.
        ranges: Vec<Range<u64>>,
        /// When the processes that it names existed.
        lifetimes: Vec<Range<u64>>,
    },
    /// A stage kept no time at all.
    #[error("nothing ran that could be kept; choose other times or processes")]
    NothingKept,
    /// A process slice was to become a recording of the machine.
    #[error("a process slice holds no machine; use the recording that it was made from")]
    NoMachine,
    /// A stage's output failed its verification.
    #[error("it does not replay, and was not kept; please report this: {0}")]
    Unverified(Box<relog_replay::Error>),
    /// The output cannot be written.
    #[error(transparent)]
    Output(relog_recording::Error),
}

impl Error {
    /// Whether the message is about a stage's output rather than its input.
    pub fn is_about_output(&self) -> bool {
        matches!(self, Self::Output(_) | Self::Unverified(_))
    }

    pub(crate) fn output(error: io::Error) -> Self {
        Self::Output(error.into())
    }
}

impl From<relog_recording::Error> for Error {
    fn from(error: relog_recording::Error) -> Self {
        Self::Replay(error.into())
    }
}
