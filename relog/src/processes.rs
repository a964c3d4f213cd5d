//! Finds out which processes a recording has.

use std::{fmt::Display, path::Path};

use relog_cpu::Unobserved;
use relog_introspect::ProcessTable;
use relog_recording::Reader;
use relog_replay::{Replay, Stop};

use crate::{
    error::{About, Error, Result},
    progress::Progress,
};

/// Replays the whole recording, and returns every process that it had.
pub fn scan(file: &Path, recording: &Reader) -> Result<ProcessTable> {
    let mut replay = Replay::open(recording, 0).about(file)?;
    replay.require_processes().about(file)?;
    let progress = Progress::over("finding processes", recording);
    while !matches!(replay.run(u64::MAX, &mut Unobserved).about(file)?, Stop::End) {
        progress.set(replay.time());
    }
    Ok(replay.processes().clone())
}

/// Says that `--process` was wrong, and where to look.
pub fn select_error(file: &Path, error: impl Display) -> Error {
    let file = file.display();
    Error::failure(format_args!("{file} {error}; the processes are listed by: relog ps {file}"))
}
