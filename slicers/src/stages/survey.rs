//! Finds out which processes and times a selection means, with as little replay as will do.
//!
//! A name means a process's last name, and a slice starts at the process's creation, so the choice
//! depends on what happens later. Rather than replay everything twice, a survey may stop at the
//! first process that fits and offer a guess, which the pass that writes the slice then checks.

use std::collections::BTreeSet;
use std::ops::Range;

use relog_cpu::Unobserved;
use relog_introspect::{ProcessId, ProcessTable, Selector};
use relog_recording::{Origin, Reader};
use relog_replay::{Replay, Stop, require_processes};

use super::window::{self, Edge};
use super::{ProgressSink, Selection, Task, TimeSelection};
use crate::error::Result;

/// What to keep.
pub(crate) struct Plan {
    /// In order, and not empty. The last may be open.
    pub ranges: Vec<Range<Edge>>,
    /// The time at which to open the recording.
    pub from: u64,
    pub processes: BTreeSet<ProcessId>,
    /// The processes that were seen to exec.
    pub commands: BTreeSet<ProcessId>,
    /// The table that the processes were chosen from, unless they are a guess.
    pub certain: Option<ProcessTable>,
}

impl Plan {
    pub fn new(
        ranges: Vec<Range<Edge>>,
        processes: BTreeSet<ProcessId>,
        table: ProcessTable,
        certain: bool,
    ) -> Self {
        let births = processes.iter().filter_map(|&id| table.get(id)).map(|process| process.start);
        let from = births.min().max(ranges.first().map(|first| first.start.time)).unwrap_or(0);
        // A checkpoint at the very time of a birth may lie after it.
        let (from, commands) = (from.saturating_sub(1), commands_in(&table));
        Self { ranges, from, processes, commands, certain: certain.then_some(table) }
    }

    /// The times that a pass covers, from where `replay` is.
    pub fn times(&self, replay: &Replay) -> Range<u64> {
        replay.time()..horizon(&self.ranges).min(replay.recording().summary().extent().end)
    }
}

pub(crate) struct Survey<'a> {
    pub input: &'a Reader,
    pub selection: &'a Selection,
    pub progress: &'a mut dyn ProgressSink,
}

impl Survey<'_> {
    pub fn plan(&mut self, may_guess: bool) -> Result<Plan> {
        let Range { start, end } = self.input.summary().extent();
        let named = !self.selection.processes.is_empty();
        let ranges = match self.selection.span {
            TimeSelection::All => onward(start),
            TimeSelection::Ranges(ref ranges) => window::resolve(ranges, self.input)?,
            TimeSelection::Last(length) if named => return self.plan_last(length),
            TimeSelection::Last(length) => onward(end.saturating_sub(length).max(start)),
        };
        let from = ranges.first().map_or(start, |first| first.start.time_before());
        if !named {
            let (processes, commands) = Default::default();
            return Ok(Plan { ranges, from, processes, commands, certain: None });
        }
        // The line from an ancestor to a descendant may run through processes that ended long ago.
        let scan_from = if self.selection.children { start } else { from };
        let is_known = self.selection.known.is_some() && horizon(&ranges) == u64::MAX;
        let guess = may_guess && scan_from == from && self.is_original() && !is_known;
        let (_, mut table) = self.scan(scan_from, horizon(&ranges), guess)?;
        let found = self.selection.choose(&table).is_ok();
        if !found && (scan_from > start || horizon(&ranges) < u64::MAX) {
            table = self.scan(start, u64::MAX, false)?.1;
        }
        let processes = self.selection.choose(&table)?;
        Ok(Plan::new(ranges, processes, table, !guess || !found))
    }

    /// The processes that exec, for a plan that names none.
    pub fn commands(&mut self, plan: &Plan) -> Result<BTreeSet<ProcessId>> {
        Ok(commands_in(&self.scan(plan.from, horizon(&plan.ranges), false)?.1))
    }

    /// Looks back from the end, twice as far each time, until the processes' last moments are seen.
    fn plan_last(&mut self, length: u64) -> Result<Plan> {
        let Range { start, end } = self.input.summary().extent();
        let mut distance = if self.selection.children { u64::MAX } else { length.max(1) };
        loop {
            let (opened, table) = self.scan(end.saturating_sub(distance), u64::MAX, false)?;
            let seen_all = opened <= start || distance >= end;
            match self.selection.choose(&table) {
                Ok(processes) => {
                    let ends = processes.iter().map(|&id| table.get(id).and_then(|one| one.end));
                    let last = ends.map(|time| time.unwrap_or(end)).max().unwrap_or(end);
                    let from = last.saturating_sub(length).max(start);
                    if seen_all || opened <= from {
                        return Ok(Plan::new(onward(from), processes, table, true));
                    }
                    // Only a forged summary could keep this from being further back.
                    let further = end.checked_sub(from).filter(|&further| further > distance);
                    distance = further.unwrap_or(u64::MAX);
                }
                Err(error) if seen_all => return Err(error),
                Err(_) => distance = distance.max(end.saturating_sub(opened)).saturating_mul(2),
            }
        }
    }

    fn is_original(&self) -> bool {
        self.input.header().origin == Origin::Original
    }

    /// Replays from `from` or before until `until`, or if `hurried` until each selector fits some
    /// process. Returns the time at which it began, and the processes. An excerpt lists all of its
    /// own without a replay, and a table that is known serves for any scan up to the end.
    fn scan(&mut self, from: u64, until: u64, hurried: bool) -> Result<(u64, ProcessTable)> {
        require_processes(self.input)?;
        if !self.is_original() {
            return Ok((self.input.summary().extent().start, relog_replay::survey(self.input)?));
        }
        if let Some(known) = self.selection.known.as_ref().filter(|_| until == u64::MAX) {
            let opened = self.input.state_before(from).map_or(0, |state| state.time);
            return Ok((opened, known.without_ended_before(opened)));
        }
        let mut replay = Replay::open(self.input, from)?;
        let opened = replay.time();
        self.progress.begin(Task::Surveying, opened..until.min(self.input.summary().extent().end));
        let mut missing: Vec<&Selector> = self.selection.processes.iter().collect();
        let mut changed: Vec<_> = replay.processes().processes().iter().map(|one| one.id).collect();
        replay.stop_at_time(Some(until));
        loop {
            let table = replay.processes();
            for process in changed.into_iter().filter_map(|id| table.get(id)) {
                // The slice depends on whether a new process goes on to an exec.
                let is_undecided =
                    process.start > opened && process.end.is_none() && table.is_plain_fork(process);
                missing.retain(|selector| is_undecided || !selector.fits(process));
            }
            if hurried && missing.is_empty() {
                if self.selection.choose(table).is_ok() {
                    break;
                }
                // One has changed its name again, or a pid was used twice.
                missing = self.selection.processes.iter().collect();
            }
            changed = match replay.run(u64::MAX, &mut Unobserved)? {
                Stop::Time | Stop::End => break,
                Stop::Process(event) => vec![event.process],
                _ => Vec::new(),
            };
            self.progress.advance(replay.time());
        }
        Ok((opened, replay.processes().clone()))
    }
}

fn commands_in(table: &ProcessTable) -> BTreeSet<ProcessId> {
    let processes = table.processes().iter();
    processes.filter(|process| !table.is_plain_fork(process)).map(|process| process.id).collect()
}

fn onward(start: u64) -> Vec<Range<Edge>> {
    std::iter::once(Edge::at_time(start)..Edge::END).collect()
}

fn horizon(ranges: &[Range<Edge>]) -> u64 {
    ranges.last().map_or(u64::MAX, |last| last.end.time_after())
}
