//! Who replays the segments of a recording, and where answers are kept.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    thread,
};

use relog_analysis::{CachedAnswer, segments::Workers};
use relog_recording::Reader;

use crate::{
    error::{About, Result},
    progress::Progress,
};

/// The options of a verb that replays in segments.
#[derive(clap::Args, Clone)]
pub struct JobsArgs {
    /// Replay this many segments at once, if memory allows [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

impl JobsArgs {
    /// The most segments to replay at once.
    pub fn count(&self) -> NonZeroUsize {
        self.jobs.or_else(|| thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN)
    }

    /// Runs an analysis of `file` under a progress bar.
    pub fn run<T>(
        &self,
        file: &Path,
        bar: Progress,
        analyse: impl FnOnce(Workers) -> relog_replay::Result<T>,
    ) -> Result<T> {
        analyse(Workers::new(self.count(), &|length| bar.add(length))).about(file)
    }
}

/// The place in the user's cache of the answer to `question`.
pub fn cached_answer(recording: &Reader, question: &str) -> Option<CachedAnswer> {
    CachedAnswer::new(answers_folder()?, recording, &question)
}

/// The folder of all answers, if the user has a cache.
pub fn answers_folder() -> Option<PathBuf> {
    Some(relog_images::Cache::from_environment().ok()?.path().join("answers"))
}
