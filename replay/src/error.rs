//! What can go wrong in a replay.

use std::ops::Range;

use crate::time::{range_text, ranges_text};
use crate::{Divergence, Moment, Position, Seconds, Timestamp};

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
    /// The recording's machine cannot be made.
    #[error(transparent)]
    Machine(#[from] relog_machine::Error),
    /// The replay did not do what was recorded.
    #[error("{0}")]
    Diverged(Box<Divergence>),
    /// A checkpoint is not the state that the replay has reached.
    #[error("the checkpoint at {at} does not match the replay: {difference}")]
    WrongCheckpoint {
        /// Where the replay is.
        at: Timestamp,
        /// What differs.
        difference: String,
    },
    /// A repair has nothing to keep, for this reason.
    #[error("no part of it replays: {0}")]
    NothingReplays(String),
    /// The output of a repair cannot be written.
    #[error(transparent)]
    Output(relog_recording::Error),
    /// The guest's kernel does not describe itself.
    #[error("its processes cannot be seen: {0}")]
    NoProcesses(String),
    /// A position lies before the recording's first.
    #[error("position {position} is not in the recording, which starts at {start}")]
    BeforeStart {
        /// The position that was asked for.
        position: Position,
        /// The recording's first.
        start: Position,
    },
    /// A position lies after the recording's last.
    #[error("position {position} is not in the recording, which ends at {end}")]
    AfterEnd {
        /// The position that was asked for.
        position: Position,
        /// The recording's last.
        end: Position,
    },
    /// A position cannot be one of an original.
    #[error(
        "position {0} is too small for an original recording; each file has its own positions, \
         which `relog strace --positions` prints"
    )]
    ForeignPosition(Position),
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
        range: Range<Moment>,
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
