//! Telling processes apart.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use relog_introspect as inner;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// A process. Pids are reused, so two ids with the same pid may differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    /// The thread group id in the guest's root pid namespace.
    pub pid: u32,
    birth: u64,
}

impl ProcessId {
    fn new(id: inner::ProcessId) -> Self {
        Self { pid: id.pid, birth: id.birth }
    }

    pub(super) fn inner(self) -> inner::ProcessId {
        inner::ProcessId { pid: self.pid, birth: self.birth }
    }
}

/// What is known about a process. Times are guest nanoseconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    /// Which process this is.
    pub id: ProcessId,
    /// The process that created it, which need not be in the table.
    pub parent: Option<ProcessId>,
    /// When it was created.
    pub start: u64,
    /// When it ended.
    pub end: Option<u64>,
    name: inner::Text,
}

/// Every process seen so far, ended ones included.
#[derive(Clone, Debug, Default)]
pub struct ProcessTable {
    processes: Vec<Process>,
    index: FxHashMap<ProcessId, usize>,
}

impl ProcessTable {
    /// All processes, in the order in which they were first seen.
    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    /// One process.
    pub fn get(&self, id: ProcessId) -> Option<&Process> {
        self.index.get(&id).map(|&index| &self.processes[index])
    }

    /// Adds a process, or replaces what is known of it.
    pub(super) fn update(&mut self, process: &inner::Process) {
        let process = Process {
            id: ProcessId::new(process.id),
            parent: process.parent.map(ProcessId::new),
            start: process.start,
            end: process.end,
            name: process.name.clone(),
        };
        let index = *self.index.entry(process.id).or_insert(self.processes.len());
        match self.processes.get_mut(index) {
            Some(known) => *known = process,
            None => self.processes.push(process),
        }
    }
}

/// The thread that user mode belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunningThread {
    /// Its process.
    pub process: ProcessId,
    /// Makes two threads of one process unequal.
    thread: inner::RunningThread,
}

impl RunningThread {
    pub(super) fn new(thread: inner::RunningThread) -> Self {
        Self { process: ProcessId::new(thread.process), thread }
    }
}

/// Names processes as `--process` does. Parse it from a pid, `PID@TIME` or a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector(inner::Selector);

impl Selector {
    /// Whether `process` has the pid or, at present, the name.
    pub fn fits(&self, process: &Process) -> bool {
        self.0.fits_pid_or_name(process.id.pid, &process.name)
    }
}

impl FromStr for Selector {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        text.parse().map(Self)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
