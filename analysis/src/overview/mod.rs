//! What happened in a recording, in brief: processes, threads, their CPU time, signals and output.
//!
//! `scan` notes what one segment shows, and `merge` puts the segments together. A segment knows
//! nothing of those before it, and finds its processes anew in the kernel's memory. Where that
//! differs from what was seen earlier, as after a process has overwritten its arguments or lost its
//! parent, the merge keeps what a single replay would have shown.

mod lines;
mod merge;
mod scan;

use std::ops::Range;

use relog_introspect::{
    ArgumentArea, Change, ExitStatus, ProcessEvent, ProcessId, ProcessTable, Program, Signal, Text,
    Tid,
};
use relog_recording::Reader;
use relog_replay::{Position, Result, Timestamp};
use serde::{Deserialize, Serialize};

use crate::segments::Workers;
pub use lines::{Line, Lines, Stream};
pub(crate) use scan::Scan;

/// What happened in a recording. Times are guest nanoseconds.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// Every process, in the order in which they were first seen.
    pub processes: Vec<Life>,
    /// What the guest printed.
    pub lines: Lines,
    /// Where the recording lacks something. A range is empty where only instructions are missing,
    /// as after redaction.
    pub gaps: Vec<Range<u64>>,
    /// The message of each divergence. The replay went on at the next checkpoint.
    pub divergences: Vec<String>,
    /// The length of the steps in which CPU time is summed, which count from the recording's start.
    pub step: u64,
}

/// A process, from its start to its end.
#[derive(Debug, Serialize, Deserialize)]
pub struct Life {
    /// Which process this is.
    pub id: ProcessId,
    /// The process that created it, which need not be in the recording.
    pub parent: Option<ProcessId>,
    /// Its last name.
    pub name: Text,
    /// Its last program.
    pub program: Program,
    /// Whether it still ran the program that it had from its parent.
    pub is_plain_fork: bool,
    /// What it had last made of its arguments. Only an original shows that.
    pub argument_area: Option<ArgumentArea>,
    /// When it was created.
    pub start: u64,
    /// Where it first appears in the recording.
    pub position: Position,
    /// When it ended.
    pub end: Option<Timestamp>,
    /// How it ended.
    pub status: Option<ExitStatus>,
    /// The CPU time that it has used since its creation.
    pub cpu_time: u64,
    /// Its threads, oldest first.
    pub threads: Vec<ThreadLife>,
    /// The last signals that it was delivered.
    pub signals: Vec<(Timestamp, Signal)>,
    /// How many came before those.
    pub earlier_signals: u64,
}

impl Life {
    /// The last title that it gave itself.
    pub fn title(&self) -> Option<Text> {
        self.program.title(self.argument_area.as_ref())
    }
}

/// A thread, from its start to its end.
#[derive(Debug, Serialize, Deserialize)]
pub struct ThreadLife {
    /// Its id.
    pub id: Tid,
    /// Its last name, if it has one of its own.
    pub name: Option<Text>,
    /// When it was first seen.
    pub start: u64,
    /// When it ended.
    pub end: Option<u64>,
    /// The [steps](Overview::step) in which it ran, in order, each with its CPU time.
    pub activity: Vec<(u32, u64)>,
}

impl Overview {
    /// Replays a recording. If its kernel does not show its processes, there are none.
    pub fn of(recording: &Reader, workers: Workers) -> Result<Self> {
        let mut merge = merge::Merge::new(recording.summary().extent());
        workers.replay(recording, &Scan, |part| merge.add(part))?;
        Ok(merge.finish())
    }

    /// The processes as a table to select from, without threads and mappings.
    pub fn table(&self) -> ProcessTable {
        let mut table = ProcessTable::default();
        for life in &self.processes {
            let event = |change| ProcessEvent { process: life.id, change };
            let started = Change::Started {
                parent: life.parent,
                name: life.name.clone(),
                program: Box::new(life.program.clone()),
                threads: Vec::new(),
                since: None,
            };
            table.apply(life.start, &event(started));
            table.set_plain_fork(life.id, life.is_plain_fork);
            table.apply(life.start, &event(Change::CpuTime(life.cpu_time)));
            if let Some(end) = life.end {
                table.apply(end.time, &event(Change::Exited(life.status)));
            }
        }
        table
    }
}
