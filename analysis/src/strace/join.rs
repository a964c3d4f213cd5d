//! Makes lines of notes.
//!
//! A checkpoint may fall in the middle of an exec, which neither segment then sees, or of an exit,
//! which the later one may report too soon. `overview::merge` has the details.

use std::collections::BTreeSet;

use relog_introspect::abi::{self, Sysno};
use relog_introspect::strace::{Tracer, What, given_descriptors};
use relog_introspect::{Change, ProcessEvent, ProcessId, RunningThread, Tid};
use relog_recording::Reader;
use relog_replay::{Error, Moment, Position, Result, Timestamp};
use rustc_hash::FxHashMap;

use super::notes::Note;
use super::sight::Sight;
use super::{Descriptors, TraceSink, Tracing};

pub(super) struct Join<'a> {
    tracing: &'a Tracing,
    tracer: Tracer<Timestamp>,
    /// Those of the calls in progress, as they were before.
    given: FxHashMap<(Tid, Position), Descriptors>,
    /// The last exec that each process has begun, until its end is seen.
    execs: FxHashMap<ProcessId, (Timestamp, RunningThread)>,
    /// The threads that have run and have not ended, and those of them that the segment did not find.
    threads: BTreeSet<(ProcessId, Tid)>,
    leaving: BTreeSet<(ProcessId, Tid)>,
    /// The processes that have been found or started, and have not ended.
    alive: BTreeSet<ProcessId>,
    /// Where the stream ended, if that was the last note.
    end: Option<Position>,
}

impl<'a> Join<'a> {
    pub fn new(tracing: &'a Tracing, recording: &Reader) -> Self {
        let (given, execs, threads, leaving, alive, end) = Default::default();
        Self {
            tracing,
            tracer: tracing.tracer(recording),
            given,
            execs,
            threads,
            leaving,
            alive,
            end,
        }
    }

    pub fn add(&mut self, note: Note, sink: &mut dyn TraceSink) {
        self.end = None;
        match note {
            Note::Threads(found) => {
                self.alive.extend(found.iter().map(|(process, _)| process));
                self.leaving = &self.threads - &found.into_iter().collect();
            }
            Note::Started(process) => _ = self.alive.insert(process),
            Note::Entry(now, who, sight) => self.enter(now, who, &sight),
            Note::Return(who, sight) => {
                self.resume(who, &sight);
                return self.give_lines(Some(&sight), sink);
            }
            Note::Event(now, event) => self.follow(now, &event),
            Note::Skip => self.tracer.skip(),
            Note::Gap => {
                self.tracer.interrupt();
                (self.execs, self.threads, self.leaving) = Default::default();
            }
            Note::Divergence(message) => sink.divergence(&message),
            Note::End(position) => self.end = Some(position),
        }
        self.give_lines(None, sink);
    }

    /// Ends the calls in progress. It fails if the range was to start after the recording's end.
    pub fn finish(mut self, sink: &mut dyn TraceSink) -> Result<()> {
        self.tracer.interrupt();
        self.give_lines(None, sink);
        match (self.tracing.range.start, self.end) {
            (Moment::Position(position), Some(end)) if end < position => {
                Err(Error::AfterEnd { position, end })
            }
            _ => Ok(()),
        }
    }

    fn enter(&mut self, now: Timestamp, who: RunningThread, sight: &Sight) {
        let registers = sight.registers();
        let given = given_descriptors(&registers).filter_map(|number| sight.descriptor(number));
        self.given.insert((who.thread, now.position), given.collect());
        if let Some(Sysno::execve | Sysno::execveat) = abi::system_call(&registers) {
            self.execs.insert(who.process, (now, who));
        }
        self.threads.insert((who.process, who.thread));
        self.tracer.enter(now, who, &registers, &|at, bytes| sight.read(at, bytes));
    }

    fn resume(&mut self, who: RunningThread, sight: &Sight) {
        match self.execs.get(&who.process).copied() {
            Some((began, caller)) if caller.space != who.space => {
                let (name, program) = Default::default();
                let change = Change::Exec { caller: caller.thread, name, program };
                self.follow(began, &ProcessEvent { process: who.process, change });
            }
            Some((_, caller)) if caller.thread == who.thread => _ = self.execs.remove(&who.process),
            _ => {}
        }
        self.threads.insert((who.process, who.thread));
        self.tracer.resume(who, &sight.registers(), &|at, bytes| sight.read(at, bytes));
    }

    fn follow(&mut self, now: Timestamp, event: &ProcessEvent) {
        let process = event.process;
        let own = (process, Tid(0))..=(process, Tid(u32::MAX));
        match event.change {
            Change::ThreadExited(thread) => {
                self.threads.remove(&(process, thread));
                self.leaving.remove(&(process, thread));
            }
            Change::Exited(_) if self.leaving.range(own.clone()).next().is_some() => return,
            // A helper of the kernel's may end without ever having been a process.
            Change::Exited(_) if !self.alive.remove(&process) => return,
            Change::Exec { .. } | Change::Exited(_) => {
                self.execs.remove(&process);
                self.threads.extract_if(own.clone(), |_| true).for_each(drop);
                self.leaving.extract_if(own, |_| true).for_each(drop);
            }
            _ => {}
        }
        self.tracer.event(now, event);
    }

    /// Gives out the lines that are complete, perhaps by a return.
    fn give_lines(&mut self, returned: Option<&Sight>, sink: &mut dyn TraceSink) {
        let range = &self.tracing.range;
        for line in self.tracer.lines() {
            let mut descriptors = Descriptors::new();
            if let What::Call(call) = &line.what {
                let given = self.given.remove(&(line.thread, line.began.position));
                let made = call.made_descriptors().into_iter();
                descriptors = given.unwrap_or_default();
                descriptors.extend(made.filter_map(|number| returned?.descriptor(number)));
            }
            if line.began.has_reached(range.start) && !line.began.has_reached(range.end) {
                sink.line(&line, &descriptors);
            }
        }
    }
}
