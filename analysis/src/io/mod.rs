//! Watching a replayed kernel's input and output, for the analyses of files and connections.

mod driver;
mod history;
mod watch;

use std::ops::Range;

pub use relog_introspect::io::Actor;
use relog_introspect::io::IoProfileError;
use serde::{Deserialize, Serialize};

pub(crate) use driver::Driver;
pub(crate) use history::IoScan;
pub use history::{IoHistory, Topic};
pub(crate) use watch::{Seen, Watch};

/// Is told the guest time that a replay has reached.
pub type Progress<'a> = &'a mut dyn FnMut(u64);

/// Why files or connections could not be followed. The messages read well after a file's name.
#[derive(Debug, thiserror::Error)]
pub enum IoError {
    /// The replay failed.
    #[error(transparent)]
    Replay(#[from] relog_replay::Error),
    /// The recording does not show its kernel.
    #[error("its files and connections cannot be seen: {0}")]
    Unseen(#[from] IoProfileError),
}

/// What a replay could not see. Anything may have happened there.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unseen {
    /// The guest times of the recording's gaps.
    pub gaps: Vec<Range<u64>>,
    /// Whether the recording lacks some of the kernel's memory that was looked at.
    pub memory: bool,
}

/// Ranges of bytes for a message, as `--bytes` takes them. Only the first few are spelt out.
pub fn ranges_text(ranges: &[Range<u64>]) -> String {
    const LISTED: usize = 10;
    let listed: Vec<_> = ranges.iter().take(LISTED).map(|range| format!("{range:?}")).collect();
    match ranges.len().saturating_sub(LISTED) {
        0 => listed.join(", "),
        more => format!("{} and {more} more ranges", listed.join(", ")),
    }
}
