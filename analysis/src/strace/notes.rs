//! Notes the stops that a trace is made of.

use std::collections::BTreeSet;

use relog_cpu::Trap;
use relog_introspect::io::IoProfile;
use relog_introspect::strace::{Call, Tracer, What, given_descriptors};
use relog_introspect::{Change, ProcessEvent, ProcessId, RunningThread, Tid};
use relog_recording::{Reader, Version};
use relog_replay::{Moment, Position, Replay, Result, Stop, Timestamp};
use serde::{Deserialize, Serialize};

use super::Tracing;
use super::sight::Sight;

#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    /// A replay or a segment begins, and has found these threads.
    Threads(Vec<(ProcessId, Tid)>),
    Started(ProcessId),
    Entry(Timestamp, RunningThread, Sight),
    Return(RunningThread, Sight),
    Event(Timestamp, ProcessEvent),
    /// A gap that leaves out no time.
    Skip,
    Gap,
    Divergence(String),
    /// The recording or a segment ends here.
    End(Position),
}

/// Why there is no more to note.
pub(super) enum Ending {
    /// That of the recording, or of a segment.
    Stream,
    Range,
}

pub(super) struct NoteTaker<'a> {
    tracing: &'a Tracing,
    /// It shows what to look at.
    tracer: Tracer<()>,
    /// There is none for a recording that does not show its kernel.
    profile: Option<IoProfile>,
    /// The threads that may be in a call of an earlier segment.
    strangers: BTreeSet<(ProcessId, Tid)>,
}

impl Tracing {
    pub(super) fn tracer<T>(&self, recording: &Reader) -> Tracer<T> {
        let mut tracer = Tracer::new(self.buffer_limit);
        let is_redacted = recording.header().stages.iter().any(|it| it.starts_with("redact "));
        // Redaction kept no calls in its cuts before format version 2.
        if is_redacted && recording.version() != Version::V1 {
            tracer.expect_redaction();
        }
        tracer
    }

    fn is_over(&self, now: Timestamp) -> bool {
        now.time > self.lives.end
            || match self.range.end {
                Moment::Time(time) => now.time > time,
                Moment::Position(position) => now.position > position,
            }
    }
}

impl<'a> NoteTaker<'a> {
    pub fn new(tracing: &'a Tracing, replay: &Replay) -> Self {
        let (recording, ram) = (replay.recording(), replay.cpu().ram());
        let profile = IoProfile::new(recording.header(), ram, replay.known());
        let profile = profile.inspect_err(|why| tracing::debug!("no descriptors are shown: {why}"));
        let tracer = tracing.tracer(recording);
        Self { tracing, tracer, profile: profile.ok(), strangers: BTreeSet::new() }
    }

    /// The first note.
    pub fn begin(&mut self, replay: &Replay) -> Note {
        let wanted = replay.processes().processes().iter().filter(|it| self.tracing.wants(it.id));
        let threads = wanted.flat_map(|it| it.threads.iter().map(|&thread| (it.id, thread)));
        self.strangers = threads.collect();
        Note::Threads(self.strangers.iter().copied().collect())
    }

    /// Goes to the next stop.
    pub fn advance(
        &mut self,
        replay: &mut Replay,
        add: &mut dyn FnMut(Note),
    ) -> Result<(Stop, Option<Ending>)> {
        let stop = loop {
            match replay.run_unwatched() {
                Ok(stop) => break stop,
                Err(error) => {
                    let message = error.to_string();
                    replay.recover(error)?;
                    add(Note::Divergence(message));
                }
            }
        };
        let ending = match stop {
            Stop::End => Some(Ending::Stream),
            _ => self.tracing.is_over(replay.now()).then_some(Ending::Range),
        };
        match ending {
            Some(Ending::Stream) => add(Note::End(replay.position())),
            Some(Ending::Range) => {}
            None => self.note(replay, &stop).into_iter().for_each(add),
        }
        // The join makes the lines.
        self.tracer.lines().for_each(drop);
        Ok((stop, ending))
    }

    fn note(&mut self, replay: &Replay, stop: &Stop) -> Option<Note> {
        let running = || replay.running().filter(|it| self.tracing.wants(it.process));
        match stop {
            Stop::Entering(Trap::Syscall) => Some(self.enter(replay, running()?)),
            Stop::Returned | Stop::Stitched => Some(self.resume(replay, running()?)),
            Stop::Process(event) if self.tracing.wants(event.process) => self.follow(replay, event),
            Stop::Gap(times) if times.is_empty() => {
                self.tracer.skip();
                Some(Note::Skip)
            }
            Stop::Gap(_) => {
                self.tracer.interrupt();
                Some(Note::Gap)
            }
            _ => None,
        }
    }

    fn enter(&mut self, replay: &Replay, who: RunningThread) -> Note {
        self.strangers.remove(&(who.process, who.thread));
        let sight = Sight::of(replay, who.process, self.profile.as_ref(), |registers, memory| {
            self.tracer.enter((), who, registers, memory);
            given_descriptors(registers).collect()
        });
        Note::Entry(replay.now(), who, sight)
    }

    fn resume(&mut self, replay: &Replay, who: RunningThread) -> Note {
        let is_stranger = self.strangers.remove(&(who.process, who.thread));
        let sight = Sight::of(replay, who.process, self.profile.as_ref(), |registers, memory| {
            let guesses =
                if is_stranger { self.tracer.guess(registers, memory) } else { Vec::new() };
            self.tracer.resume(who, registers, memory);
            let seen = self.tracer.lines().filter_map(|line| match line.what {
                What::Call(call) => Some(call),
                _ => None,
            });
            seen.chain(guesses).flat_map(|call: Call| call.made_descriptors()).collect()
        });
        Note::Return(who, sight)
    }

    fn follow(&mut self, replay: &Replay, event: &ProcessEvent) -> Option<Note> {
        self.tracer.event((), event);
        use Change::{Exec, Exited, Signal, Started, ThreadExited};
        match event.change {
            Started { .. } => Some(Note::Started(event.process)),
            Exec { .. } | ThreadExited(_) | Signal(_) | Exited(_) => {
                Some(Note::Event(replay.now(), event.clone()))
            }
            _ => None,
        }
    }
}
