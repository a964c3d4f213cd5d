//! Finds out which processes a recording has.

use std::{collections::HashMap, fmt::Display, path::Path};

use relog_introspect::{Change, ProcessId, ProcessTable};
use relog_recording::Reader;
use relog_replay::{Position, Replay, Stop};

use crate::{
    error::{About, Error, Result},
    input::Course,
    progress::Progress,
};

/// Every process that a recording had.
pub struct Scan {
    pub table: ProcessTable,
    /// Where each first appears in the recording.
    pub starts: HashMap<ProcessId, Position>,
    /// Where each ends, if it does.
    pub ends: HashMap<ProcessId, Position>,
    /// Whether a divergence hid some of them.
    pub course: Course,
}

/// Replays the whole recording.
pub fn scan(file: &Path, recording: &Reader) -> Result<Scan> {
    let mut replay = Replay::open(recording, 0).about(file)?;
    replay.require_processes().about(file)?;
    let progress = Progress::over("finding processes", recording);
    let existing = replay.processes().processes().iter();
    let mut starts: HashMap<_, _> = existing.map(|one| (one.id, replay.position())).collect();
    let mut ends = HashMap::new();
    let mut course = Course::default();
    loop {
        match course.run(&mut replay, file)? {
            Stop::End => {
                return Ok(Scan { table: replay.processes().clone(), starts, ends, course });
            }
            Stop::Process(event) => {
                starts.entry(event.process).or_insert(replay.position());
                if let Change::Exited(_) = event.change {
                    ends.entry(event.process).or_insert(replay.position());
                }
            }
            _ => progress.set(replay.time()),
        }
    }
}

/// Says that `--process` was wrong, and where to look.
pub fn select_error(file: &Path, error: impl Display) -> Error {
    let file = file.display();
    Error::failure(format_args!("{file} {error}; the processes are listed by: relog ps {file}"))
}
