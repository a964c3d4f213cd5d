//! Finds out which files a recording changed, and which connections it had.

use std::path::Path;

use relog_analysis::{
    io::{IoError, IoHistory, Topic},
    segments::Workers,
};
use relog_recording::Reader;

use crate::{
    error::{About, Result},
    jobs::{Jobs, cached_answer},
    progress::Progress,
    unseen,
};

/// What a recording shows of a topic. This warns of what it does not show.
pub fn list(file: &Path, recording: &Reader, jobs: &Jobs, topic: Topic) -> Result<IoHistory> {
    let history = find(file, recording, jobs, topic)?.about(file)?;
    unseen::warn(file, &history.unseen);
    Ok(history)
}

/// The same without warnings, from the cache or else from a replay. The inner error says that this
/// recording can give no answer.
pub fn find(
    file: &Path,
    recording: &Reader,
    jobs: &Jobs,
    topic: Topic,
) -> Result<std::result::Result<IoHistory, IoError>> {
    let [own, wider] = [topic, Topic::Both].map(|it| cached_answer(recording, &format!("{it:?}")));
    if let Some(history) = own.iter().chain(&wider).find_map(|answer| answer.load()) {
        return Ok(Ok(history));
    }
    let label = match topic {
        Topic::Files => "following files",
        Topic::Connections => "following connections",
        Topic::Both => "following files and connections",
    };
    let replay = |workers: Workers| match IoHistory::of(recording, topic, workers) {
        Err(IoError::Replay(error)) if !matches!(error, relog_replay::Error::Diverged(_)) => {
            Err(error)
        }
        found => Ok(found),
    };
    let found = jobs.run(file, Progress::over(label, recording), replay)?;
    // Whatever is wrong with a file is to be said each time.
    if let (Ok(history), Some(answer), []) = (&found, own, &recording.damage()[..]) {
        answer.store(history);
    }
    Ok(found)
}
