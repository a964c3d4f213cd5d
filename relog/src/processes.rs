//! Finds out which processes a recording has.

use std::{fmt::Display, path::Path};

use relog_analysis::overview::Overview;
use relog_introspect::ProcessTable;
use relog_recording::Reader;
use relog_replay::require_processes;

use crate::{
    error::{About, Error, Result},
    input::Course,
    jobs::{Jobs, cached_answer},
    progress::Progress,
};

const QUESTION: &str = "overview";

/// Every process that a recording had, and whether a divergence hid some. It reports those.
pub fn scan(file: &Path, recording: &Reader, jobs: &Jobs) -> Result<(Overview, Course)> {
    require_processes(recording).about(file)?;
    let overview = overview(file, recording, jobs)?;
    let course = Course::after(file, &overview.divergences);
    Ok((overview, course))
}

/// What happened in a recording, from the cache or else from a replay.
pub fn overview(file: &Path, recording: &Reader, jobs: &Jobs) -> Result<Overview> {
    let answer = cached_answer(recording, QUESTION);
    if let Some(overview) = answer.as_ref().and_then(|answer| answer.load()) {
        return Ok(overview);
    }
    let bar = Progress::over("finding processes", recording);
    let overview = jobs.run(file, bar, |workers| Overview::of(recording, workers))?;
    // Whatever is wrong with a file is to be said each time.
    if let Some(answer) = answer.filter(|_| is_sound(&overview, recording)) {
        answer.store(&overview);
    }
    Ok(overview)
}

fn is_sound(overview: &Overview, recording: &Reader) -> bool {
    overview.divergences.is_empty() && recording.damage().is_empty()
}

/// The processes, if the cache has them.
pub fn cached(recording: &Reader) -> Option<ProcessTable> {
    cached_answer(recording, QUESTION)?.load::<Overview>().as_ref().map(Overview::table)
}

/// The processes, unless something is wrong with the recording.
pub fn table(file: &Path, recording: &Reader, jobs: &Jobs) -> Result<Option<ProcessTable>> {
    require_processes(recording).about(file)?;
    let overview = overview(file, recording, jobs)?;
    Ok(is_sound(&overview, recording).then(|| overview.table()))
}

/// Says that `--process` was wrong, and where to look.
pub fn select_error(file: &Path, error: impl Display) -> Error {
    let file = file.display();
    Error::failure(format_args!("{file} {error}; the processes are listed by: relog ps {file}"))
}
