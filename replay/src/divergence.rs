//! The report of a replay that has left its recording.

use std::fmt;

use crate::Timestamp;

/// Where and how a replay left its recording, be that an original or an excerpt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Divergence {
    /// The last instant at which the fingerprints matched.
    pub matched: Timestamp,
    /// The first instant at which something did not.
    pub failed: Timestamp,
    /// The address of the next instruction there.
    pub rip: u64,
    /// What differs.
    pub difference: String,
    /// The pid and name of the process that ran.
    pub process: Option<String>,
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { matched, failed, rip, difference, process } = self;
        write!(f, "the replay diverged at {failed}, with rip {rip:#x}: {difference}")?;
        write!(f, "; it last matched at {matched}")?;
        process.iter().try_for_each(|process| write!(f, "; the process was {process}"))
    }
}

/// The [`Divergence::difference`] of a check in which these parts of the state differ.
pub(crate) fn difference_in(parts: &[impl AsRef<str>]) -> String {
    let parts: Vec<&str> = parts.iter().map(AsRef::as_ref).collect();
    format!("there is a difference in {}", parts.join(", "))
}
