//! Puts the segments of an overview together.
//!
//! A checkpoint may fall in the middle of two things that one replay sees whole:
//!
//! - An exec, between loading the program and running it. The later segment finds the new program,
//!   and neither sees an exec. The merge does, when the process next runs in another address space.
//! - An exit, after the thread has given up its memory. The later segment does not find the thread,
//!   but reports its end. It takes the process for ended whenever it knows no thread of it.

use std::collections::BTreeMap;
use std::ops::Range;

use relog_introspect::{Change, ProcessEvent, ProcessId, Program, SpaceId, Text, Tid};
use relog_replay::Timestamp;
use rustc_hash::FxHashMap;

use super::scan::{Charge, Found, Note, Part};
use super::{Life, Overview, ThreadLife};

/// CPU time is summed in at most this many steps, each at least so long.
const STEPS: u64 = 4000;
const SHORTEST_STEP: u64 = 1_000_000;
/// A process keeps at least this many of its last signals.
const SIGNALS: usize = 100;

pub(super) struct Merge {
    overview: Overview,
    extent: Range<u64>,
    /// Where each process is in the overview.
    index: FxHashMap<ProcessId, usize>,
    alive: FxHashMap<ProcessId, Alive>,
}

/// What matters only while a process lives.
#[derive(Default)]
struct Alive {
    /// Where its live threads are among all its threads.
    threads: BTreeMap<Tid, usize>,
    /// Those of them that the segment did not find.
    leaving: Vec<Tid>,
    /// The address space in which it last ran.
    space: Option<SpaceId>,
    /// The name and the program that the segment found, until it runs.
    found: Option<(Text, Program)>,
    /// Whether its next CPU time includes a part that the recording lacks.
    has_unseen_time: bool,
}

/// A process that lives.
struct Living<'a> {
    life: &'a mut Life,
    alive: &'a mut Alive,
}

impl Merge {
    pub fn new(extent: Range<u64>) -> Self {
        let step = extent.end.saturating_sub(extent.start).div_ceil(STEPS).max(SHORTEST_STEP);
        let (index, alive) = Default::default();
        Self { overview: Overview { step, ..Overview::default() }, extent, index, alive }
    }

    pub fn finish(mut self) -> Overview {
        self.overview.lines.close();
        self.overview
    }

    pub fn add(&mut self, part: Part) {
        for alive in self.alive.values_mut() {
            alive.leaving = alive.threads.keys().copied().collect();
            alive.found = None;
        }
        part.found.into_iter().for_each(|found| self.find(part.start, found));
        for (now, note) in part.notes {
            match note {
                Note::Event(event) => self.apply(now, event),
                Note::Charge(charge) => self.charge(now.time, charge),
                Note::Gap(gap) => self.overview.gaps.push(gap),
                Note::Stitched => self.end_leaving(now),
                Note::Divergence(message) => self.overview.divergences.push(message),
            }
        }
        for (id, area) in part.argument_areas {
            if let Some(&index) = self.index.get(&id) {
                self.overview.processes[index].argument_area = Some(area);
            }
        }
        self.overview.lines.append(part.lines);
    }

    fn living(&mut self, id: ProcessId) -> Option<Living<'_>> {
        let alive = self.alive.get_mut(&id)?;
        Some(Living { life: &mut self.overview.processes[self.index[&id]], alive })
    }

    /// Adds a process, unless it is known.
    fn begin(
        &mut self,
        now: Timestamp,
        id: ProcessId,
        parent: Option<ProcessId>,
        program: &Program,
        start: u64,
    ) {
        let elder = parent.and_then(|parent| self.index.get(&parent));
        // A segment finds the arguments as they have been overwritten.
        let is_plain_fork = elder.is_some_and(|&elder| {
            let Program { path, auxv, .. } = &self.overview.processes[elder].program;
            (path, auxv) == (&program.path, &program.auxv)
        });
        self.index.entry(id).or_insert_with(|| {
            self.alive.insert(id, Alive::default());
            self.overview.processes.push(Life {
                id,
                parent,
                name: Text::default(),
                program: program.clone(),
                is_plain_fork,
                argument_area: None,
                start,
                position: now.position,
                end: None,
                status: None,
                cpu_time: 0,
                threads: Vec::new(),
                signals: Vec::new(),
                earlier_signals: 0,
            });
            self.overview.processes.len() - 1
        });
    }

    fn find(&mut self, now: Timestamp, found: Found) {
        let is_new = !self.index.contains_key(&found.id);
        self.begin(now, found.id, found.parent, &found.program, found.start);
        let Some(mut process) = self.living(found.id) else { return };
        for (thread, name) in &found.threads {
            let thread = process.thread(if is_new { found.start } else { now.time }, *thread);
            thread.name = name.clone().or(thread.name.take());
        }
        let was_found = |id: &Tid| found.threads.binary_search_by_key(id, |it| it.0).is_ok();
        process.alive.leaving.retain(|thread| !was_found(thread));
        if is_new {
            process.life.name = found.name;
            process.life.cpu_time = found.cpu_time;
        } else {
            process.alive.found = Some((found.name, found.program));
            // What it has used since it was last charged is in no event of this segment.
            if found.cpu_time > process.life.cpu_time {
                let (process, total) = (found.id, found.cpu_time);
                let charge =
                    Charge { process, total, thread: None, left: None, was_switched: false };
                self.charge(now.time, charge);
            }
        }
    }

    fn apply(&mut self, now: Timestamp, ProcessEvent { process: id, change }: ProcessEvent) {
        if let Change::Started { parent, ref program, since, .. } = change {
            self.begin(now, id, parent, program, since.unwrap_or(now.time).min(now.time));
        }
        let Some(mut process) = self.living(id) else { return };
        match change {
            Change::Started { name, program, threads, since, .. } => {
                process.replace(now.time, name, *program, &threads);
                process.alive.has_unseen_time = since.is_some();
            }
            Change::Exec { name, program, .. } => {
                process.replace(now.time, name, *program, &[Tid(id.pid)]);
            }
            Change::Running { space, .. } => process.run_in(now.time, space),
            Change::Renamed(name) => (process.life.name, process.alive.found) = (name, None),
            Change::ThreadStarted(thread) => _ = process.thread(now.time, thread),
            Change::ThreadNamed(thread, name) => process.thread(now.time, thread).name = Some(name),
            Change::ThreadExited(thread) => {
                if let Some((name, _)) = &process.alive.found {
                    process.life.name = name.clone();
                }
                process.end_thread(now.time, thread);
            }
            Change::Signal(signal) => {
                let Life { signals, earlier_signals, .. } = process.life;
                if signals.len() == 2 * SIGNALS {
                    *earlier_signals += signals.drain(..SIGNALS).len() as u64;
                }
                signals.push((now, signal));
            }
            Change::Exited(status) if process.alive.leaving.is_empty() => {
                process.life.status = status;
                self.end(now, id);
            }
            Change::Exited(_) | Change::Mappings { .. } | Change::CpuTime(_) => {}
        }
    }

    fn end(&mut self, now: Timestamp, id: ProcessId) {
        if let Some(mut process) = self.living(id) {
            process.keep_threads(now.time, &[]);
            process.life.end = Some(now);
        }
        self.alive.remove(&id);
    }

    /// The threads that were on their way out have ended in a gap. So has a process of only those,
    /// or one whose end has been put off for them.
    fn end_leaving(&mut self, now: Timestamp) {
        let ids = self.alive.iter().filter(|(_, alive)| !alive.leaving.is_empty());
        for id in ids.map(|(&id, _)| id).collect::<Vec<_>>() {
            let Some(mut process) = self.living(id) else { continue };
            for thread in process.alive.leaving.clone() {
                process.end_thread(now.time, thread);
            }
            if process.alive.threads.is_empty() {
                self.end(now, id);
            }
        }
    }

    fn charge(&mut self, now: u64, charge: Charge) {
        let Charge { process: id, total, thread, left, was_switched } = charge;
        let (Range { start, end }, step) = (self.extent.clone(), self.overview.step);
        let Some(Living { life, alive }) = self.living(id) else { return };
        let used = total.saturating_sub(life.cpu_time);
        life.cpu_time = total;
        if std::mem::take(&mut alive.has_unseen_time) {
            return;
        }
        let index = thread.and_then(|thread| alive.threads.get(&thread));
        if let Some(&index) = index.or(alive.threads.values().next()) {
            // A charge is seen when its thread is back. One that was away used the time before that.
            let was_away = |&left: &u64| was_switched || now.saturating_sub(left) / 2 > used;
            let to = left.filter(was_away).unwrap_or(now).min(end).saturating_sub(start);
            let from = to.saturating_sub(used).max(life.start.saturating_sub(start));
            let to = from.saturating_add(used).min(now.min(end).saturating_sub(start));
            spread(&mut life.threads[index].activity, from..to, step);
        }
    }
}

/// Adds a stretch of CPU time to the steps that it covers.
fn spread(activity: &mut Vec<(u32, u64)>, Range { mut start, end }: Range<u64>, step: u64) {
    while start < end {
        let number = (start / step) as u32;
        let length = (step - start % step).min(end - start);
        match activity.last_mut() {
            Some((last, time)) if *last >= number => *time = time.saturating_add(length),
            _ => activity.push((number, length)),
        }
        start += length;
    }
}

impl Living<'_> {
    /// A live thread, which starts now if it is new.
    fn thread(&mut self, start: u64, id: Tid) -> &mut ThreadLife {
        let threads = &mut self.life.threads;
        let index = *self.alive.threads.entry(id).or_insert_with(|| {
            threads.push(ThreadLife { id, name: None, start, end: None, activity: Vec::new() });
            threads.len() - 1
        });
        &mut threads[index]
    }

    fn end_thread(&mut self, time: u64, thread: Tid) {
        self.alive.leaving.retain(|&other| other != thread);
        if let Some(index) = self.alive.threads.remove(&thread) {
            self.life.threads[index].end = Some(time);
        }
    }

    /// Makes these the live threads.
    fn keep_threads(&mut self, time: u64, threads: &[Tid]) {
        for (_, index) in self.alive.threads.extract_if(.., |id, _| !threads.contains(id)) {
            self.life.threads[index].end = Some(time);
        }
        threads.iter().for_each(|&thread| _ = self.thread(time, thread));
        self.alive.leaving.clear();
    }

    fn replace(&mut self, time: u64, name: Text, program: Program, threads: &[Tid]) {
        self.life.is_plain_fork &= self.life.program == program;
        (self.life.name, self.life.program) = (name, program);
        self.alive.found = None;
        self.keep_threads(time, threads);
    }

    fn run_in(&mut self, time: u64, space: SpaceId) {
        let before = self.alive.space.replace(space);
        let Some((name, program)) = self.alive.found.take() else { return };
        if before.is_some_and(|before| before != space) {
            self.replace(time, name, program, &[Tid(self.life.id.pid)]);
        } else {
            self.life.name = name;
        }
    }
}

#[cfg(test)]
mod tests {
    use relog_introspect::ExitStatus;
    use relog_replay::Position;

    use super::*;
    use crate::overview::Lines;

    const ID: ProcessId = ProcessId { pid: 7, birth: 1 };
    const CRASH: Change = Change::Exited(Some(ExitStatus::Killed(11)));

    fn found(name: &str, threads: &[u32]) -> Vec<Found> {
        let program = Program { argv: vec![name.into()], ..Program::default() };
        let threads = threads.iter().map(|&thread| (Tid(thread), None)).collect();
        let name = name.into();
        vec![Found { id: ID, parent: None, name, program, start: 0, cpu_time: 0, threads }]
    }

    fn runs_in(space: u64) -> Change {
        Change::Running { thread: Tid(7), space: SpaceId(space) }
    }

    /// The process after these segments, whose changes come a nanosecond apart.
    fn merged<const N: usize>(segments: [(Vec<Found>, Vec<Change>); N]) -> Life {
        let (mut merge, mut times) = (Merge::new(0..100), 0..);
        let mut now = || Timestamp { position: Position::START, time: times.next().unwrap() };
        for (found, changes) in segments {
            let start = now();
            let note = |change| (now(), Note::Event(ProcessEvent { process: ID, change }));
            let notes = changes.into_iter().map(note).collect();
            merge.add(Part {
                argument_areas: FxHashMap::default(),
                start,
                found,
                notes,
                lines: Lines::default(),
            });
        }
        merge.finish().processes.remove(0)
    }

    #[test]
    fn other_arguments_count_only_in_another_address_space() {
        for (space, argument) in [(1, "sh"), (2, "later")] {
            let life = merged([
                (found("sh", &[7]), vec![runs_in(1)]),
                (found("later", &[7]), vec![runs_in(space)]),
            ]);
            assert_eq!((life.name, life.program.argv), ("later".into(), vec![argument.into()]));
        }
    }

    #[test]
    fn a_process_ends_with_its_last_thread_even_if_the_segment_did_not_find_that() {
        let exits = |thread| Change::ThreadExited(Tid(thread));
        let life = merged([
            (found("server", &[7, 8]), vec![]),
            (found("server", &[8]), vec![exits(8), CRASH, exits(7), CRASH]),
        ]);
        assert_eq!(life.end.map(|end| end.time), Some(5));
        assert_eq!(life.status, Some(ExitStatus::Killed(11)));
    }
}
