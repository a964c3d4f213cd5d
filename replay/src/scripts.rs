//! Follows the scripts of a replay from line to line.
//!
//! A [`ScriptFollower`] is an observer that stops each instruction which is about to write a word
//! that the running thread's interpreter names. That instruction then runs by itself, and the
//! interpreter says what the change means. A step within a line is let through. Whoever drives the replay does this:
//!
//! ```text
//! loop:  evict its frames;  run to its limit, with it as the observer;  show it the stop
//! ```

use std::collections::BTreeSet;
use std::ops::Range;

use relog_cpu::{Access, AccessKind, Accessor, Frame, Observer, Ram, Verdict, VirtAddr};
use relog_introspect::scripts::{
    Event, Interpreter, Memory, Role, Runtimes, StackFrame, Stacks, Thread,
};
use relog_introspect::{ProcessId, RunningThread, Tid};

use crate::state::RunLimit;
use crate::{Replay, Result, Stop};

const WORD: u64 = 8;

impl Replay {
    /// A thread's native and script frames, innermost first. There are none if the recording lacks
    /// its registers.
    pub fn stack(&self, stacks: &mut Stacks, process: ProcessId, thread: Tid) -> Vec<StackFrame> {
        let known = self.processes().get(process).zip(self.registers(thread));
        let Some((owner, registers)) = known else { return Vec::new() };
        self.with_memory(process, |memory| stacks.read(owner, registers, memory))
    }

    /// Lends `read` the memory of a process.
    pub fn with_memory<T>(&self, process: ProcessId, read: impl FnOnce(Memory) -> T) -> T {
        let tables = match self.running() {
            Some(running) if running.process == process => Some(self.cpu().system().page_tables()),
            _ => self.page_tables(process),
        };
        read(Memory(&|at, bytes| tables.map_or(0, |tables| self.read(tables, at, bytes))))
    }
}

/// Learns of every [`Event`] of some processes' scripts.
#[derive(Default)]
pub struct ScriptFollower {
    /// `None` is all.
    processes: Option<BTreeSet<ProcessId>>,
    runtimes: Runtimes,
    /// The thread that is watched, and its interpreter.
    thread: Option<(RunningThread, Box<dyn Interpreter>)>,
    watched: Vec<(Role, u64)>,
    /// The address of the instruction's word, and the values that it may [quietly](Interpreter::quiet) take.
    quiet: (u64, Range<u64>),
    /// Where a new thread's interpreter will appear.
    keys: Range<u64>,
    evictions: Vec<Frame>,
    /// The watched bytes that the last access was about to write.
    touched: Range<u64>,
    /// While the stopped instruction runs, its count and the old values of what it writes.
    passing: Option<(u64, Vec<(Role, u64)>)>,
    events: Vec<Event>,
    /// The runtimes that have been seen, and those of them in which an interpreter was found.
    seen: BTreeSet<String>,
    found: BTreeSet<String>,
    unsupported: BTreeSet<String>,
}

impl ScriptFollower {
    /// Follows these processes, or else all, from where `replay` is.
    pub fn new(replay: &Replay, processes: Option<BTreeSet<ProcessId>>) -> Self {
        let mut follower = Self { processes, ..Self::default() };
        follower.restart(replay);
        follower
    }

    /// Goes on from where `replay` is, after that has moved without this.
    pub fn restart(&mut self, replay: &Replay) {
        (self.thread, self.passing) = (None, None);
        self.quiet = (0, 0..0);
        self.events.clear();
        self.find_interpreter(replay);
    }

    /// Runs a replay to its next stop.
    pub fn run(&mut self, replay: &mut Replay) -> Result<Stop> {
        self.evictions().for_each(|frame| replay.cpu_mut().memory_mut().evict(frame));
        let stop = replay.run_learning(RunLimit::count(self.limit()), self)?;
        self.note(replay, &stop);
        Ok(stop)
    }

    /// The frames to evict before the next run.
    pub fn evictions(&mut self) -> impl Iterator<Item = Frame> {
        self.evictions.drain(..)
    }

    /// The count that the next run must not pass.
    pub fn limit(&self) -> u64 {
        self.passing.as_ref().map_or(u64::MAX, |(count, _)| count + 1)
    }

    /// Takes in the stop at which a run has ended.
    pub fn note(&mut self, replay: &Replay, stop: &Stop) {
        self.events.clear();
        self.quiet = (0, 0..0);
        match (stop, self.passing.take()) {
            (_, Some((count, old))) if replay.count() > count => self.finish_write(replay, &old),
            (Stop::Stopped, _) => self.begin_write(replay),
            (Stop::Returned | Stop::Stitched, _) => self.find_interpreter(replay),
            // An instruction that did not run is stopped again.
            _ => {}
        }
    }

    /// What the running thread's script is about to do at the last stop.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The interpreter of the thread that the events are about.
    pub fn interpreter(&self) -> Option<&dyn Interpreter> {
        self.thread.as_ref().map(|(_, interpreter)| &**interpreter)
    }

    /// Why scripts may have been missed so far.
    pub fn warnings(&self) -> Vec<String> {
        let lost = self.seen.difference(&self.found).map(|path| {
            format!(
                "found no interpreter's state in {path}; a Perl without threads has none to find"
            )
        });
        self.unsupported.iter().cloned().chain(lost).collect()
    }

    fn begin_write(&mut self, replay: &Replay) {
        let Some(running) = replay.running() else { return };
        let written = self.watched.iter().filter(|(_, at)| overlap(&self.touched, &word(*at)));
        let old = replay.with_memory(running.process, |memory| {
            written.map(|&(role, at)| (role, memory.u64(at, 0).unwrap_or(0))).collect()
        });
        self.passing = Some((replay.count(), old));
    }

    fn finish_write(&mut self, replay: &Replay, old: &[(Role, u64)]) {
        if overlap(&self.touched, &self.keys) {
            self.thread = None;
            return self.find_interpreter(replay);
        }
        let Some((running, interpreter)) = &mut self.thread else { return };
        replay.with_memory(running.process, |memory| {
            for &(role, old) in old {
                interpreter.written(memory, role, old, &mut self.events);
            }
        });
        if let [(Role::Instruction, _)] = old {
            self.quiet = (self.touched.start, interpreter.quiet());
        } else if old.iter().any(|(role, _)| *role == Role::Link) {
            self.aim(replay);
        }
    }

    fn find_interpreter(&mut self, replay: &Replay) {
        let wanted = |it: &RunningThread| {
            self.processes.as_ref().is_none_or(|all| all.contains(&it.process))
        };
        let running = replay.running().filter(wanted);
        let process = running.and_then(|running| replay.processes().get(running.process));
        let runtime = process.and_then(|process| self.runtimes.of(process));
        self.watched.clear();
        self.keys = 0..0;
        let (Some(running), Some(runtime)) = (running, runtime) else { return };
        let control_block = replay.cpu().registers().fs_base;
        replay.with_memory(running.process, |memory| {
            let thread = Thread { memory, control_block };
            self.keys = thread.keys();
            if self.thread.as_ref().is_some_and(|(last, _)| *last == running) {
                return;
            }
            let (found, path) = (runtime.find(thread), runtime.path.to_string());
            if !matches!(found, Ok(None)) {
                self.found.insert(path.clone());
            }
            self.seen.insert(path);
            let found = found.map_err(|version| self.unsupported.insert(version.to_string()));
            self.thread = found.ok().flatten().map(|interpreter| (running, interpreter));
        });
        self.evict(replay, self.keys.start);
        self.evict(replay, self.keys.end - 1);
        self.aim(replay);
    }

    /// Watches the words that the interpreter names now.
    fn aim(&mut self, replay: &Replay) {
        let Some((running, interpreter)) = &self.thread else { return };
        let new = replay.with_memory(running.process, |memory| interpreter.watched(memory));
        for &(role, at) in &new {
            if !self.watched.contains(&(role, at)) {
                self.evict(replay, at);
            }
        }
        self.watched = new;
    }

    fn evict(&mut self, replay: &Replay, at: u64) {
        let cpu = replay.cpu();
        let place = cpu.ram().translate(cpu.system().page_tables(), VirtAddr(at));
        self.evictions.extend(place.map(|it| it.phys.frame()).filter(|&it| cpu.ram().contains(it)));
    }
}

fn word(at: u64) -> Range<u64> {
    at..at.saturating_add(WORD)
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Observer for ScriptFollower {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        if access.kind != AccessKind::Write || access.accessor != Accessor::User {
            return Verdict::Cache;
        }
        let written = access.virt.0..access.virt.0.saturating_add(access.length as u64);
        let ranges = || self.watched.iter().map(|&(_, at)| word(at)).chain([self.keys.clone()]);
        if !ranges().any(|range| overlap(&range, &written)) {
            return Verdict::around(access.virt, ranges());
        } else if self.passing.is_some() {
            return Verdict::Once;
        }
        if let (Some(value), (at, quiet)) = (access.value, &mut self.quiet)
            && written.start == *at
            && quiet.contains(&value)
        {
            quiet.start = value + 1;
            return Verdict::Once;
        }
        self.touched = written;
        Verdict::Stop
    }
}
