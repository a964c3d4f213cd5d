//! The system calls, signals and exits of a recording's processes.
//!
//! A call may begin in one segment and end hours later. So a segment only takes `notes` of what the
//! [`Tracer`](relog_introspect::strace::Tracer) would look at, and the `join` shows all notes in
//! order to one tracer.

mod join;
mod notes;
mod sight;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use relog_introspect::strace::Line;
use relog_introspect::{ProcessId, Text};
use relog_recording::{Reader, encoded, take};
use relog_replay::{Moment, Replay, Result, Stop, Timestamp, opening_time, segment};
use serde::{Deserialize, Serialize};

use crate::segments::{Analysis, Question, Workers};
use join::Join;
use notes::{Ending, NoteTaker};

/// What to trace.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tracing {
    /// `None` is all.
    pub processes: Option<BTreeSet<ProcessId>>,
    /// The times from the first one's start to the last one's end.
    pub lives: Range<u64>,
    /// Only what began in this range is wanted.
    pub range: Range<Moment>,
    /// How many bytes of each buffer to show.
    pub buffer_limit: usize,
}

/// What each descriptor of one call is.
pub type Descriptors = BTreeMap<u32, Text>;

/// Takes a trace as it comes.
pub trait TraceSink {
    /// A line is complete.
    fn line(&mut self, line: &Line<Timestamp>, descriptors: &Descriptors);

    /// The replay has diverged, and goes on at the next checkpoint.
    fn divergence(&mut self, message: &str);

    /// In [one replay](Tracing::in_one_replay), that has come to a stop in the range, after the lines
    /// that this has completed.
    fn stop(&mut self, replay: &Replay, stop: &Stop);
}

impl Tracing {
    /// Gives each line as soon as it is known.
    pub fn in_one_replay(&self, recording: &Reader, sink: &mut dyn TraceSink) -> Result<()> {
        let mut replay = Replay::open(recording, self.opening_time(recording)?)?;
        replay.require_processes()?;
        let (mut taker, mut join) = (NoteTaker::new(self, &replay), Join::new(self, recording));
        join.add(taker.begin(&replay), sink);
        loop {
            let (stop, ending) = taker.advance(&mut replay, &mut |note| join.add(note, sink))?;
            if ending.is_some() {
                return join.finish(sink);
            }
            if replay.now().has_reached(self.range.start) {
                sink.stop(&replay, &stop);
            }
        }
    }

    /// Gives the same lines, a segment at a time.
    pub fn in_segments(
        &self,
        recording: &Reader,
        workers: Workers,
        sink: &mut dyn TraceSink,
    ) -> Result<()> {
        relog_replay::require_processes(recording)?;
        let first = segment::at_time(recording, self.opening_time(recording)?);
        let (mut join, mut status) = (Join::new(self, recording), Ok(()));
        workers.replay(recording, &Segments { tracing: self.clone(), first }, |part| {
            let mut notes = &part[..];
            while !notes.is_empty() && status.is_ok() {
                status = take(&mut notes).map(|note| join.add(note, sink));
            }
        })?;
        status?;
        join.finish(sink)
    }

    fn opening_time(&self, recording: &Reader) -> Result<u64> {
        Ok(opening_time(recording, self.range.start)?.max(self.lives.start.saturating_sub(1)))
    }

    fn wants(&self, process: ProcessId) -> bool {
        self.processes.as_ref().is_none_or(|processes| processes.contains(&process))
    }
}

/// A trace as an analysis.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Segments {
    tracing: Tracing,
    first: usize,
}

impl Analysis for Segments {
    /// Encoded notes, which take far less room.
    type Part = Vec<u8>;
    type Player = Replay;
    const AHEAD: usize = 8;

    fn question(&self) -> Option<Question> {
        Some(Question::Trace(self.clone()))
    }

    fn segments(&self, recording: &Reader) -> Range<usize> {
        let end = match self.tracing.range.end {
            Moment::Time(time) => time.min(self.tracing.lives.end),
            Moment::Position(_) => self.tracing.lives.end,
        };
        self.first..self.first.max(segment::at_time(recording, end)) + 1
    }

    fn open(&self, recording: &Reader, segment: usize) -> Result<(Replay, usize)> {
        Replay::open_segment(recording, segment)
    }

    fn reopen(&self, _: &Reader, replay: &mut Replay, segment: usize) -> Option<usize> {
        replay.reopen_segment(segment)
    }

    fn play(
        &self,
        replay: &mut Replay,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Vec<u8>, Option<usize>)> {
        let (mut taker, mut part) = (NoteTaker::new(&self.tracing, replay), Vec::new());
        part.extend(encoded(&taker.begin(replay)));
        loop {
            match taker.advance(replay, &mut |note| part.extend(encoded(&note)))?.1 {
                None => progress(replay.time()),
                Some(Ending::Stream) => return Ok((part, replay.next_segment())),
                Some(Ending::Range) => return Ok((part, None)),
            }
        }
    }
}
