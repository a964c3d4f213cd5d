//! What can go wrong in a replay.

use std::fmt;
use std::ops::Range;

use crate::Seconds;
use crate::time::{range_text, ranges_text};

/// The result of a replay.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a replay failed. The messages read well after the input's name and a colon.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input cannot be read.
    #[error(transparent)]
    Recording(#[from] relog_recording::Error),
    /// The host cannot provide the recording's processor.
    #[error(transparent)]
    Cpu(#[from] relog_cpu::Error),
    /// The replay of an original recording failed.
    #[error("{source}{}", InProcess(process))]
    Machine {
        /// The machine's account.
        source: Box<crate::original::Error>,
        /// The pid and name of the process that ran.
        process: Option<String>,
    },
    /// The replay of an excerpt did not do what was recorded.
    #[error("{0}")]
    Diverged(Box<Divergence>),
    /// The guest's kernel does not describe itself.
    #[error("its processes cannot be seen: {0}")]
    NoProcesses(String),
    /// A time lies in a gap, or outside the recording.
    #[error("time {} is not in the recording, which keeps {}", Seconds(*time), ranges_text(kept))]
    NotKept {
        /// The time that was asked for.
        time: u64,
        /// The recording's intervals.
        kept: Vec<Range<u64>>,
    },
    /// A range holds none of the recording's time.
    #[error(
        "the range {} is empty; a range is START..END with START first, within {}",
        range_text(range),
        ranges_text(kept)
    )]
    EmptyRange {
        /// The range that was asked for.
        range: Range<u64>,
        /// The recording's intervals.
        kept: Vec<Range<u64>>,
    },
}

impl Error {
    /// The recording breaks a rule of its format.
    pub fn malformed(problem: &str) -> Self {
        relog_recording::Error::malformed(problem).into()
    }
}

/// An instant in the replay of an excerpt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Instant {
    /// The instructions since its start.
    pub count: u64,
    /// The guest's time.
    pub time: u64,
}

impl fmt::Display for Instant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "position {} (time {})", self.count, Seconds(self.time))
    }
}

/// Where and how a replay left its recording.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Divergence {
    /// The last instant at which the fingerprints matched.
    pub matched: Instant,
    /// The first instant at which something did not.
    pub failed: Instant,
    /// What differs.
    pub difference: String,
    /// The pid and name of the process that ran.
    pub process: Option<String>,
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { matched, failed, difference, process } = self;
        write!(f, "the replay diverged at {failed}: {difference}; it last matched at {matched}")?;
        InProcess(process).fmt(f)
    }
}

struct InProcess<'a>(&'a Option<String>);

impl fmt::Display for InProcess<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|process| write!(f, "; the process was {process}"))
    }
}
