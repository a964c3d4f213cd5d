//! What a redaction cut.

use std::ops::Range;

use relog_introspect::Text;
use relog_replay::Replay;

use super::Presence;
use super::find::Matcher;

/// A process that had to do with a secret.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Culprit {
    /// Its pid.
    pub pid: u32,
    /// Its name then, less any secret.
    pub name: Text,
}

impl Culprit {
    pub(super) fn of(replay: &Replay) -> Option<Self> {
        let process = replay.processes().last_running()?;
        Some(Self { pid: process.id.pid, name: process.name.clone() })
    }
}

/// Cuts that follow each other closely in one process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cut {
    /// The guest time from the first to the last. It moves only when the kernel is entered or left.
    pub time: Range<u64>,
    /// How many instructions they took out.
    pub instructions: u64,
    /// The process, if one had started.
    pub process: Option<Culprit>,
}

/// What a redaction cut.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The name of each secret, and how much of it the input had.
    pub secrets: Vec<(String, Presence)>,
    /// The secrets that were there when the input began, and so have a past that it does not show.
    pub in_snapshot: Vec<String>,
    /// The secrets with too few letters and digits to be recognised in disguise.
    pub only_plain: Vec<String>,
    /// How many instructions the input had, of the processes and times that were selected.
    pub instructions: u64,
    /// The cuts, in order.
    pub cuts: Vec<Cut>,
}

impl Report {
    /// How many instructions were cut.
    pub fn instructions_cut(&self) -> u64 {
        self.cuts.iter().map(|cut| cut.instructions).sum()
    }

    /// The fraction of the instructions that remain.
    pub fn kept(&self) -> f64 {
        1.0 - self.instructions_cut() as f64 / self.instructions.max(1) as f64
    }
}

/// What stands for a secret byte in names and arguments.
pub(super) const MASK: u8 = b'*';

/// The text with every secret and fragment in it masked.
pub(super) fn masked(matcher: &Matcher, text: &Text) -> Text {
    let mut masked = text.clone();
    matcher.peek(&text.0).into_iter().for_each(|hit| masked.0[hit.range].fill(MASK));
    masked
}
