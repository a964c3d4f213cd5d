//! Finds out which processes a recording has.

use std::{collections::BTreeSet, fmt::Display, ops::Range, path::Path};

use relog_analysis::overview::Overview;
use relog_introspect::{ProcessId, ProcessTable, Selector};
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

/// The processes that `selectors` mean, and the times from the first one's start to the last one's end.
pub fn choose(
    file: &Path,
    recording: &Reader,
    jobs: &Jobs,
    selectors: &[Selector],
) -> Result<(BTreeSet<ProcessId>, Range<u64>)> {
    let table = scan(file, recording, jobs)?.0.table();
    let chosen = table.select(selectors).map_err(|error| select_error(file, error))?;
    let lives = || chosen.iter().filter_map(|&id| table.get(id));
    let start = lives().map(|life| life.start).min().unwrap_or(0);
    let end = lives().map(|life| life.end.unwrap_or(u64::MAX)).max().unwrap_or(0);
    Ok((chosen, start..end))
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
