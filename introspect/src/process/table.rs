//! The process table: the state that a stream of events leads to.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Change, ExitStatus, Mapping, ProcessEvent, ProcessId, Program, SpaceId, Text, Tid};

/// What is known about a process. Times are guest nanoseconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    /// Which process this is.
    pub id: ProcessId,
    /// The process that created it, which need not be in the table.
    pub parent: Option<ProcessId>,
    /// Its last name.
    pub name: Text,
    /// Its last program.
    pub program: Program,
    /// When it was created.
    pub start: u64,
    /// When it ended.
    pub end: Option<u64>,
    /// How it ended.
    pub status: Option<ExitStatus>,
    /// The CPU time that it has used since its creation.
    pub cpu_time: u64,
    /// The threads that have not ended.
    pub threads: BTreeSet<Tid>,
    /// The names of those threads that have their own.
    pub thread_names: BTreeMap<Tid, Text>,
    /// Its mappings by start address. They are dropped when it ends.
    pub mappings: BTreeMap<u64, Mapping>,
}

impl Process {
    /// Its pid and its name, for a message.
    pub fn label(&self) -> String {
        format!("{} ({})", self.id.pid, self.name)
    }

    /// The mapping that holds `address`.
    pub fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        let (_, mapping) = self.mappings.range(..=address).next_back()?;
        mapping.range.contains(&address).then_some(mapping)
    }

    /// A thread's own name, or else the process's.
    pub fn thread_name(&self, thread: Tid) -> &Text {
        self.thread_names.get(&thread).unwrap_or(&self.name)
    }

    /// The changes that describe this process to a reader who knows nothing of it.
    fn restate(&self) -> impl Iterator<Item = Change> {
        let started = Change::Started {
            parent: self.parent,
            name: self.name.clone(),
            program: Box::new(self.program.clone()),
            threads: self.threads.iter().copied().collect(),
            since: Some(self.start),
        };
        let names =
            self.thread_names.iter().map(|(&tid, name)| Change::ThreadNamed(tid, name.clone()));
        let mappings = self.mappings.values().cloned().collect();
        [started, Change::Mappings { range: 0..u64::MAX, mappings }, Change::CpuTime(self.cpu_time)]
            .into_iter()
            .chain(names)
    }
}

/// Replaces the mappings that start in `range`.
pub(crate) fn replace_mappings(
    all: &mut BTreeMap<u64, Mapping>,
    range: &Range<u64>,
    new: &[Mapping],
) {
    if !range.is_empty() {
        all.extract_if(range.clone(), |_, _| true).for_each(drop);
    }
    all.extend(new.iter().map(|mapping| (mapping.range.start, mapping.clone())));
}

/// The thread that user mode belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RunningThread {
    /// Its process.
    pub process: ProcessId,
    /// The thread.
    pub thread: Tid,
    /// Its address space.
    pub space: SpaceId,
}

/// Every process seen so far, ended ones included.
#[derive(Clone, Debug, Default)]
pub struct ProcessTable {
    /// In the order in which they were first seen.
    processes: Vec<Process>,
    index: FxHashMap<ProcessId, usize>,
    running: Option<RunningThread>,
    plain_forks: FxHashSet<ProcessId>,
}

impl ProcessTable {
    /// Whether a process runs what its parent did when it was first seen, as it does from its fork
    /// until an exec.
    pub fn is_plain_fork(&self, process: &Process) -> bool {
        self.plain_forks.contains(&process.id)
    }

    /// Says whether a process is [one](Self::is_plain_fork), in a table that missed its past.
    pub fn set_plain_fork(&mut self, id: ProcessId, is_plain_fork: bool) {
        match is_plain_fork {
            true => self.plain_forks.insert(id),
            false => self.plain_forks.remove(&id),
        };
    }

    /// Follows whether the process of an event, which is yet to be applied, is a plain fork.
    fn note_program(&mut self, &ProcessEvent { process: id, ref change }: &ProcessEvent) {
        let runs = |id, program: &Program| self.get(id).is_some_and(|it| it.program == *program);
        let is_plain_fork = match change {
            Change::Started { program, .. } if runs(id, program) => return,
            Change::Started { parent, program, .. } => parent.is_some_and(|it| runs(it, program)),
            Change::Exec { .. } => false,
            _ => return,
        };
        self.set_plain_fork(id, is_plain_fork);
    }

    /// Takes in an event that happened at guest time `now`. Any sequence of events is safe; those
    /// of a process that never started are ignored.
    pub fn apply(&mut self, now: u64, event: &ProcessEvent) {
        let id = event.process;
        self.note_program(event);
        if let Change::Started { parent, since, .. } = event.change {
            self.insert(id, parent, since.unwrap_or(now).min(now));
        }
        let Some(&index) = self.index.get(&id) else { return };
        let process = &mut self.processes[index];
        match &event.change {
            Change::Started { name, program, threads, .. } => {
                process.name = name.clone();
                process.program = Program::clone(program);
                process.threads = threads.iter().copied().collect();
                process.thread_names.clear();
            }
            Change::ThreadStarted(thread) => drop(process.threads.insert(*thread)),
            Change::ThreadNamed(thread, name) => {
                drop(process.thread_names.insert(*thread, name.clone()))
            }
            Change::ThreadExited(thread) => {
                process.threads.remove(thread);
                process.thread_names.remove(thread);
            }
            &Change::Running { thread, space } => {
                self.running = Some(RunningThread { process: id, thread, space });
            }
            Change::Exec { name, program, .. } => {
                process.name = name.clone();
                process.program = Program::clone(program);
                process.threads = [Tid(id.pid)].into();
                process.thread_names.clear();
            }
            Change::Renamed(name) => process.name = name.clone(),
            Change::Mappings { range, mappings } => {
                replace_mappings(&mut process.mappings, range, mappings);
            }
            Change::Signal(_) => {}
            Change::CpuTime(total) => process.cpu_time = *total,
            Change::Exited(status) => {
                (process.end, process.status) = (Some(now), *status);
                process.threads.clear();
                process.mappings.clear();
            }
        }
    }

    fn insert(&mut self, id: ProcessId, parent: Option<ProcessId>, start: u64) {
        self.index.entry(id).or_insert_with(|| {
            self.processes.push(Process {
                id,
                parent,
                name: Text::default(),
                program: Program::default(),
                start,
                end: None,
                status: None,
                cpu_time: 0,
                threads: BTreeSet::new(),
                thread_names: BTreeMap::new(),
                mappings: BTreeMap::new(),
            });
            self.processes.len() - 1
        });
    }

    /// All processes, in the order in which they were first seen.
    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    /// One process.
    pub fn get(&self, id: ProcessId) -> Option<&Process> {
        self.index.get(&id).map(|&index| &self.processes[index])
    }

    /// The thread that runs in user mode, or that did last.
    pub fn running(&self) -> Option<RunningThread> {
        self.running
    }

    /// That thread's process.
    pub fn last_running(&self) -> Option<&Process> {
        self.get(self.running?.process)
    }

    /// The processes that a replay from guest time `time` on would show.
    pub fn without_ended_before(&self, time: u64) -> Self {
        let is_shown = |process: &&Process| process.end.is_none_or(|end| end >= time);
        let processes: Vec<_> = self.processes.iter().filter(is_shown).cloned().collect();
        let index = processes.iter().enumerate().map(|(index, one)| (one.id, index)).collect();
        Self { processes, index, running: None, plain_forks: self.plain_forks.clone() }
    }

    /// `roots` and every process that descends from one of them.
    pub fn with_descendants(&self, roots: &BTreeSet<ProcessId>) -> BTreeSet<ProcessId> {
        let mut by_age: Vec<&Process> = self.processes.iter().collect();
        by_age.sort_by_key(|process| process.id.birth);
        let mut family = roots.clone();
        for process in by_age {
            if process.parent.is_some_and(|parent| family.contains(&parent)) {
                family.insert(process.id);
            }
        }
        family
    }

    /// The events that bring a reader who has the table `known` up to this one, for the start of a
    /// kept interval. They say nothing of processes that lived only in between, nor how one ended.
    pub fn catch_up(&self, known: &Self) -> Vec<ProcessEvent> {
        let alive = |process: &&Process| process.end.is_none();
        let mut events = Vec::new();
        for old in known.processes.iter().filter(alive) {
            if self.get(old.id).filter(alive).is_none() {
                events.push(ProcessEvent { process: old.id, change: Change::Exited(None) });
            }
        }
        for new in self.processes.iter().filter(alive) {
            if known.get(new.id) != Some(new) {
                events.extend(new.restate().map(|change| ProcessEvent { process: new.id, change }));
            }
        }
        if let Some(RunningThread { process, thread, space }) = self.running
            && self.get(process).filter(alive).is_some()
        {
            events.push(ProcessEvent { process, change: Change::Running { thread, space } });
        }
        events
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::Rights;

    pub fn start(
        table: &mut ProcessTable,
        now: u64,
        pid: u32,
        name: &str,
        parent: Option<ProcessId>,
    ) -> ProcessId {
        let process = ProcessId { pid, birth: now };
        let (name, program, threads) = (name.into(), Box::default(), vec![Tid(pid)]);
        let change = Change::Started { parent, name, program, threads, since: None };
        table.apply(now, &ProcessEvent { process, change });
        process
    }

    pub fn exit(table: &mut ProcessTable, now: u64, process: ProcessId) {
        table.apply(
            now,
            &ProcessEvent { process, change: Change::Exited(Some(ExitStatus::Code(3))) },
        );
    }

    fn map(table: &mut ProcessTable, process: ProcessId, range: Range<u64>, parts: &[(u64, u64)]) {
        let mapping = |&(start, end): &(u64, u64)| Mapping {
            range: start..end,
            rights: Rights::default(),
            path: Text::default(),
            offset: 0,
            build_id: Vec::new(),
        };
        let change = Change::Mappings { range, mappings: parts.iter().map(mapping).collect() };
        table.apply(0, &ProcessEvent { process, change });
    }

    #[test]
    fn mappings_are_replaced_by_range() {
        let mut table = ProcessTable::default();
        let id = start(&mut table, 0, 1, "init", None);
        map(&mut table, id, 0..u64::MAX, &[(10, 20), (20, 40), (50, 60)]);
        map(&mut table, id, 20..40, &[(20, 25), (30, 40)]);
        map(&mut table, id, Range { start: 60, end: 0 }, &[]);
        let at = |address| table.get(id).unwrap().mapping_at(address).map(|m| m.range.start);
        assert_eq!(
            [at(19), at(24), at(25), at(39), at(55)],
            [Some(10), Some(20), None, Some(30), Some(50)]
        );
    }

    #[test]
    fn a_fork_stays_plain_when_its_parent_execs() {
        let mut table = ProcessTable::default();
        let parent = start(&mut table, 1, 7, "sh", None);
        let child = start(&mut table, 2, 8, "sh", Some(parent));
        for (process, is_plain) in [(parent, true), (child, false)] {
            let change =
                Change::Exec { caller: Tid(7), name: "ls".into(), program: Box::default() };
            table.apply(3, &ProcessEvent { process, change });
            assert_eq!(table.is_plain_fork(table.get(child).unwrap()), is_plain);
        }
    }

    #[test]
    fn descendants_follow_processes_not_pids() {
        let mut table = ProcessTable::default();
        let first = start(&mut table, 1, 7, "sh", None);
        let child = start(&mut table, 2, 8, "make", Some(first));
        let grandchild = start(&mut table, 3, 9, "cc", Some(child));
        exit(&mut table, 4, first);
        let second = start(&mut table, 5, 7, "sh", None);
        start(&mut table, 6, 10, "other", Some(second));
        assert_eq!(table.with_descendants(&[first].into()), [first, child, grandchild].into());
    }

    #[test]
    fn catching_up_hides_what_happened_only_in_the_gap() {
        let mut table = ProcessTable::default();
        let steady = start(&mut table, 1, 1, "init", None);
        let ends = start(&mut table, 2, 2, "ends", Some(steady));
        let mut reader = table.clone();
        let hidden = start(&mut table, 3, 3, "hidden", Some(steady));
        exit(&mut table, 4, hidden);
        exit(&mut table, 5, ends);
        let new = start(&mut table, 6, 4, "new", Some(steady));
        map(&mut table, new, 0..u64::MAX, &[(10, 20)]);

        let events = table.catch_up(&reader);
        assert!(events.iter().all(|event| [ends, new].contains(&event.process)));
        events.iter().for_each(|event| reader.apply(9, event));
        assert_eq!(reader.get(new), table.get(new));
        assert_eq!(reader.get(ends).map(|p| (p.end, p.status)), Some((Some(9), None)));
    }
}
