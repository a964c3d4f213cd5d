//! What can go wrong in a replay or a stage.

use std::fmt;
use std::ops::Range;

use relog_introspect::{SelectError, Selector};

use crate::Seconds;
use crate::time::{range_text, ranges_text};

/// The result of a replay or a stage.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a replay or a stage failed. The messages read well after the input's name and a colon, or
/// after the output's if [`Error::is_about_output`].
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
    Unverified(Box<Self>),
    /// The output cannot be written.
    #[error(transparent)]
    Output(relog_recording::Error),
}

impl Error {
    /// Whether the message is about a stage's output rather than its input.
    pub fn is_about_output(&self) -> bool {
        matches!(self, Self::Output(_) | Self::Unverified(_))
    }

    pub fn output(error: std::io::Error) -> Self {
        Self::Output(error.into())
    }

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
