//! Choosing processes by what the user typed.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use super::{Process, ProcessId, ProcessTable, Text};

/// The kernel keeps this many bytes of a name.
const NAME_LENGTH: usize = 15;
/// An error lists at most this many processes.
const LISTED: usize = 10;
const NANOSECONDS: f64 = 1e9;

/// A way to name processes on the command line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// `412`: the one process with this pid.
    Pid(u32),
    /// `412@1.5`: of the processes with this pid, the one that started nearest to this guest time.
    PidAt(u32, u64),
    /// Every process whose last name this is.
    Name(Text),
}

impl FromStr for Selector {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let pid_at = || {
            let (pid, time) = text.split_once('@')?;
            let seconds: f64 = time.strip_suffix('s').unwrap_or(time).parse().ok()?;
            Some(Self::PidAt(pid.parse().ok()?, (seconds * NANOSECONDS).round() as u64))
        };
        Ok(text
            .parse()
            .ok()
            .map(Self::Pid)
            .or_else(pid_at)
            .unwrap_or_else(|| Self::Name(text.into())))
    }
}

impl Selector {
    /// Whether `process` has the pid or, at present, the name.
    pub fn fits(&self, process: &Process) -> bool {
        self.fits_pid_or_name(process.id.pid, &process.name)
    }

    /// Like [`fits`](Self::fits), for a process of which only these are at hand.
    pub fn fits_pid_or_name(&self, pid: u32, name: &Text) -> bool {
        match self {
            Self::Pid(wanted) | Self::PidAt(wanted, _) => pid == *wanted,
            Self::Name(Text(wanted)) => name.0 == wanted[..wanted.len().min(NAME_LENGTH)],
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pid(pid) => write!(f, "{pid}"),
            Self::PidAt(pid, time) => write!(f, "{pid}@{:.6}", *time as f64 / NANOSECONDS),
            Self::Name(name) => write!(f, "{name}"),
        }
    }
}

/// Why a selector chose nothing. The messages read well after a file's name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SelectError {
    /// Nothing matched.
    #[error("has no process {0}")]
    Unknown(Selector),
    /// Several matched where one was needed.
    #[error("has more than one process {selector}; choose one of: {choices}")]
    Ambiguous {
        /// What the user asked for.
        selector: Selector,
        /// For each match, a selector that chooses it, and its name.
        choices: String,
    },
}

impl ProcessTable {
    /// The processes that any of `selectors` names. Each must name at least one.
    pub fn select(&self, selectors: &[Selector]) -> Result<BTreeSet<ProcessId>, SelectError> {
        let mut selected = BTreeSet::new();
        for selector in selectors {
            match selector {
                Selector::Name(_) => selected.extend(self.matching(selector)?.iter().map(|p| p.id)),
                _ => selected.extend([self.select_one(selector)?.id]),
            }
        }
        Ok(selected)
    }

    /// The one process that `selector` names.
    pub fn select_one(&self, selector: &Selector) -> Result<&Process, SelectError> {
        match self.matching(selector)?[..] {
            [process] => Ok(process),
            ref several => Err(SelectError::Ambiguous {
                selector: selector.clone(),
                choices: self.choices(several),
            }),
        }
    }

    /// The shortest selector that names `process` and nothing else.
    pub fn selector_for(&self, process: &Process) -> Selector {
        let pid = process.id.pid;
        match self.with_pid(pid).nth(1) {
            None => Selector::Pid(pid),
            Some(_) => Selector::PidAt(pid, process.start),
        }
    }

    fn choices(&self, processes: &[&Process]) -> String {
        let choice =
            |process: &&Process| format!("{} ({})", self.selector_for(process), process.name);
        let mut choices: Vec<String> = processes.iter().take(LISTED).map(choice).collect();
        if processes.len() > LISTED {
            choices.push(format!("and {} more", processes.len() - LISTED));
        }
        choices.join(", ")
    }

    fn with_pid(&self, pid: u32) -> impl Iterator<Item = &Process> {
        self.processes().iter().filter(move |process| process.id.pid == pid)
    }

    fn matching(&self, selector: &Selector) -> Result<Vec<&Process>, SelectError> {
        let found: Vec<&Process> = match *selector {
            Selector::Pid(pid) => self.with_pid(pid).collect(),
            Selector::PidAt(pid, time) => self
                .with_pid(pid)
                .min_by_key(|process| process.start.abs_diff(time))
                .into_iter()
                .collect(),
            Selector::Name(_) => self.processes().iter().filter(|one| selector.fits(one)).collect(),
        };
        if found.is_empty() { Err(SelectError::Unknown(selector.clone())) } else { Ok(found) }
    }
}

#[cfg(test)]
mod tests {
    use super::super::table::tests::{exit, start};
    use super::*;

    #[test]
    fn selects_by_name_by_pid_and_among_reused_pids() {
        let mut table = ProcessTable::default();
        let first = start(&mut table, 1_000_000_400, 7, "sh", None);
        exit(&mut table, 2_000_000_000, first);
        let second = start(&mut table, 2_500_000_000, 7, "a-very-long-nam", None);
        let third = start(&mut table, 3_000_000_000, 8, "sh", None);
        let select = |text: &str| table.select(&[text.parse().unwrap()]).map_err(|e| e.to_string());

        assert_eq!(select("sh"), Ok([first, third].into()));
        assert_eq!(select("a-very-long-name"), Ok([second].into()));
        assert_eq!(select("8"), Ok([third].into()));
        assert_eq!(select("9"), Err("has no process 9".into()));
        assert_eq!(
            select("7").unwrap_err(),
            "has more than one process 7; choose one of: 7@1.000000 (sh), 7@2.500000 (a-very-long-nam)"
        );
        assert_eq!(select("7@1.000000"), Ok([first].into()));
        assert_eq!(select("7@2.5s"), Ok([second].into()));
    }
}
