//! Notes what one segment shows.

use std::ops::Range;

use relog_cpu::{Trap, Unobserved};
use relog_introspect::{
    ArgumentArea, Change, Process, ProcessEvent, ProcessId, Program, SpaceId, Text, Tid,
};
use relog_recording::{Level, Reader, Version};
use relog_replay::{Replay, Result, Stop, Timestamp, segment};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Lines;
use crate::segments::{Analysis, Question};

#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    pub start: Timestamp,
    pub found: Vec<Found>,
    pub notes: Vec<(Timestamp, Note)>,
    pub lines: Lines,
    /// Each as it was last seen.
    pub argument_areas: FxHashMap<ProcessId, ArgumentArea>,
}

/// A process as it was found at the start of a segment.
#[derive(Serialize, Deserialize)]
pub(crate) struct Found {
    pub id: ProcessId,
    pub parent: Option<ProcessId>,
    pub name: Text,
    pub program: Program,
    pub start: u64,
    pub cpu_time: u64,
    pub threads: Vec<(Tid, Option<Text>)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Note {
    /// Any event but of mappings and CPU time. A process is only said to run when it first does so
    /// in an address space.
    Event(ProcessEvent),
    Charge(Charge),
    Gap(Range<u64>),
    Stitched,
    Divergence(String),
}

/// The CPU time of a process so far.
#[derive(Serialize, Deserialize)]
pub(crate) struct Charge {
    pub process: ProcessId,
    pub total: u64,
    /// Its thread that ran last.
    pub thread: Option<Tid>,
    /// When that last left user mode, if it did in this segment.
    pub left: Option<u64>,
    /// Whether another thread has run since then.
    pub was_switched: bool,
}

impl Part {
    fn look_at(&mut self, replay: &Replay, process: ProcessId) {
        self.argument_areas.extend(replay.argument_area(process).map(|area| (process, area)));
    }
}

impl Found {
    fn new(process: &Process) -> Self {
        let named = |&thread| (thread, process.thread_names.get(&thread).cloned());
        Self {
            id: process.id,
            parent: process.parent,
            name: process.name.clone(),
            program: process.program.clone(),
            start: process.start,
            cpu_time: process.cpu_time,
            threads: process.threads.iter().map(named).collect(),
        }
    }
}

pub(crate) struct Scan;

/// CPU time is charged in steps of a millisecond, which start over in each segment. A file of the
/// first release is to give the very answers that it gave then, so it is not split.
fn is_split(recording: &Reader) -> bool {
    recording.version() > Version::V1
}

impl Analysis for Scan {
    type Part = Part;
    type Player = Replay;

    fn question(&self) -> Option<Question> {
        Some(Question::Overview)
    }

    fn segments(&self, recording: &Reader) -> Range<usize> {
        0..if is_split(recording) { segment::count(recording) } else { 1 }
    }

    fn open(&self, recording: &Reader, segment: usize) -> Result<(Replay, usize)> {
        match is_split(recording) {
            true => Replay::open_segment(recording, segment),
            false => Ok((Replay::open(recording, 0)?, 0)),
        }
    }

    fn reopen(&self, _: &Reader, replay: &mut Replay, segment: usize) -> Option<usize> {
        replay.reopen_segment(segment)
    }

    fn play(
        &self,
        replay: &mut Replay,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Part, Option<usize>)> {
        let found = replay.processes().processes().iter().map(Found::new).collect();
        let mut part = Part {
            start: replay.now(),
            found,
            notes: Vec::new(),
            lines: Lines::default(),
            argument_areas: FxHashMap::default(),
        };
        replay.processes().processes().iter().for_each(|process| part.look_at(replay, process.id));
        let mut turns = Turns::default();
        loop {
            let note = match replay.run(u64::MAX, &mut Unobserved) {
                Ok(Stop::End) => return Ok((part, replay.next_segment())),
                Ok(Stop::Process(event)) => {
                    if let Change::Started { .. } | Change::Exec { .. } = event.change {
                        part.look_at(replay, event.process);
                    }
                    turns.note(event, replay)
                }
                Ok(Stop::Entering(trap)) => {
                    (turns.left, turns.was_switched) = (Some(replay.time()), false);
                    if let (Trap::Syscall, Some(running)) = (trap, replay.processes().running()) {
                        part.look_at(replay, running.process);
                    }
                    progress(replay.time());
                    None
                }
                Ok(Stop::Gap(gap)) => Some(Note::Gap(gap)),
                Ok(Stop::Stitched) => Some(Note::Stitched),
                Ok(Stop::Output(output)) => {
                    let running = replay.processes().running();
                    let writer = running.filter(|_| replay.level() == Level::Process);
                    let writer = writer.map(|running| running.process);
                    part.lines.print(output.stream.into(), replay.now(), writer, &output.bytes);
                    None
                }
                Ok(_) => {
                    progress(replay.time());
                    None
                }
                Err(error) => {
                    let message = error.to_string();
                    replay.recover(error)?;
                    Some(Note::Divergence(message))
                }
            };
            part.notes.extend(note.map(|note| (replay.now(), note)));
        }
    }
}

/// Who has run, and until when.
#[derive(Default)]
struct Turns {
    /// The address space in which each process last ran.
    spaces: FxHashMap<ProcessId, SpaceId>,
    /// The thread that user mode belongs to, and the rest of its next [`Charge`].
    thread: Option<Tid>,
    left: Option<u64>,
    was_switched: bool,
    /// When each other thread last left user mode.
    others: FxHashMap<Tid, u64>,
}

impl Turns {
    fn note(&mut self, event: ProcessEvent, replay: &Replay) -> Option<Note> {
        let process = event.process;
        match event.change {
            Change::Mappings { .. } => None,
            Change::CpuTime(total) => {
                let running = replay.processes().running().filter(|it| it.process == process);
                let (thread, left) = (running.map(|it| it.thread), running.and(self.left));
                let was_switched = self.was_switched;
                Some(Note::Charge(Charge { process, total, thread, left, was_switched }))
            }
            Change::Running { thread, space } => {
                if self.thread != Some(thread) {
                    self.others.extend(self.thread.zip(self.left));
                    (self.thread, self.was_switched) = (Some(thread), true);
                    self.left = self.others.remove(&thread);
                }
                let before = self.spaces.insert(process, space);
                (before != Some(space)).then_some(Note::Event(event))
            }
            _ => Some(Note::Event(event)),
        }
    }
}
