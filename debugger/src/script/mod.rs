//! Debugging a script instead of its interpreter.
//!
//! A [`ScriptSession`] is a timeline that pauses where a line is about to run. `travel` moves it in
//! both directions, `inspect` reads its frames and variables, and `console` is its command line.

mod console;
mod inspect;
mod travel;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;

use relog_introspect::scripts::{Event, EventKind};
use relog_introspect::{RunningThread, Selector, Text};
use relog_recording::{Level, Reader};
use relog_replay::{Mark, Replay, ScriptFollower, Sources, Timeline, script_sources};

use crate::{Error, Result};
pub use console::Console;
pub use inspect::Scope;
pub use travel::{Direction, Pause, Stride};

/// Something to pause at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Breakpoint {
    /// A line of the files whose paths end like this one.
    Line(String, u32),
    /// The first line of each call of a function, with or without its package.
    Function(String),
    /// Any exception, where it is raised.
    Exception,
}

impl Breakpoint {
    fn fits(&self, Event { kind, place }: &Event) -> bool {
        match (self, kind) {
            (Self::Line(wanted, line), EventKind::FirstLine | EventKind::Line) => {
                // The interpreter's path may be relative too.
                let is_same = |a: &Path, b: &Path| a.ends_with(b) || b.ends_with(a);
                place.line == Some(*line)
                    && place
                        .file
                        .iter()
                        .any(|file| is_same(Path::new(&*file.lossy()), Path::new(wanted)))
            }
            (Self::Function(wanted), EventKind::FirstLine) => place.function.iter().any(|name| {
                let name = name.lossy();
                name == *wanted || name.rsplit("::").next() == Some(wanted)
            }),
            (Self::Exception, EventKind::Exception(_)) => true,
            _ => false,
        }
    }
}

/// A process slice under a script's debugger.
pub struct ScriptSession {
    /// Where to pause, by the numbers that the user knows.
    pub breakpoints: BTreeMap<usize, Breakpoint>,
    timeline: Timeline,
    follower: ScriptFollower,
    /// The thread that is paused.
    thread: RunningThread,
    /// The first line of the main script, or of the slice.
    start: Mark,
    sources: OnceCell<Sources>,
}

impl ScriptSession {
    /// Opens a process slice at its script's first line, with `budget` bytes for checkpoints.
    /// Without a `process`, the scripts of all are debugged.
    pub fn open(recording: &Reader, process: Option<&Selector>, budget: usize) -> Result<Self> {
        if recording.header().level == Level::Machine {
            return Err(Error::NotASlice);
        }
        let all = relog_replay::survey(recording)?;
        let wanted = process.map(|selector| all.select_one(selector)).transpose()?;
        let mut timeline = Timeline::new(Replay::open(recording, 0)?, (), budget);
        let mut follower = ScriptFollower::new(timeline.replay(), wanted.map(|it| [it.id].into()));
        let (start, thread) = travel::find_start(&mut timeline, &mut follower)?;
        let (breakpoints, sources) = Default::default();
        Ok(Self { breakpoints, timeline, follower, thread, start, sources })
    }

    /// The present state.
    pub fn replay(&self) -> &Replay {
        self.timeline.replay()
    }

    /// The text of a script, if the slice has it. The first call replays the slice.
    pub fn source(&self, file: &Text) -> Result<Option<&[u8]>> {
        if self.sources.get().is_none() {
            _ = self.sources.set(script_sources(self.replay().recording(), 0..u64::MAX)?);
        }
        Ok(self.sources.get().and_then(|sources| sources.get(file)).map(Vec::as_slice))
    }
}
