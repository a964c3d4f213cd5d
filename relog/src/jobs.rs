//! Who replays the segments of a recording, and where answers are kept.

use std::{
    fmt::Display,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    thread,
};

use relog_analysis::{
    CachedAnswer,
    segments::{Cluster, Workers},
};
use relog_recording::Reader;
use relog_replay::segment;

use crate::{
    error::{About, Result},
    helpers::Helpers,
    progress::Progress,
    sandbox::{self, Needs},
    slurm::Slurm,
};

/// The options of a verb that replays in segments.
#[derive(clap::Args, Clone)]
pub struct JobsArgs {
    #[command(flatten)]
    jobs: CountArgs,
    /// Replay the segments on a Slurm cluster, perhaps with options for sbatch
    #[arg(long, value_name = "SBATCH-OPTIONS", require_equals = true, num_args = 0..=1, default_missing_value = "")]
    slurm: Option<String>,
    /// Where the cluster's nodes leave their results [default: the recording's folder]
    #[arg(long, value_name = "DIR", requires = "slurm")]
    slurm_folder: Option<PathBuf>,
}

/// Those of a verb that keeps to this host.
#[derive(clap::Args, Clone)]
pub struct CountArgs {
    /// Replay this many segments at once, if memory allows [default: one for each core]
    #[arg(short, long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

impl CountArgs {
    /// The threads that they ask for.
    pub fn threads(&self) -> Jobs {
        Jobs { count: self.jobs.unwrap_or_else(cores), helpers: Helpers::default(), slurm: None }
    }
}

fn cores() -> NonZeroUsize {
    thread::available_parallelism().unwrap_or(NonZeroUsize::MIN)
}

/// Those who replay segments for this process.
pub struct Jobs {
    count: NonZeroUsize,
    helpers: Helpers,
    slurm: Option<Slurm>,
}

impl JobsArgs {
    /// Starts what the jobs for `file` need outside the sandbox, and then enters that.
    pub fn start_and_confine(&self, file: &Path, needs: Needs) -> Result<Jobs> {
        let start = |options| Slurm::start(file, options, self.slurm_folder.as_deref());
        let slurm = self.slurm.as_deref().map(start).transpose()?;
        let count = self.jobs.threads().count;
        // One job has this process to itself.
        let others = if slurm.is_some() { 0 } else { count.min(cores()).get() - 1 };
        let helpers = Helpers::start(others, file, &needs);
        sandbox::enter(slurm.iter().fold(needs, |needs, slurm| slurm.needs(needs)))?;
        Ok(Jobs { count, helpers, slurm })
    }
}

impl Jobs {
    /// Whether they replay a recording faster than one core does.
    pub fn split(&self, recording: &Reader) -> bool {
        segment::count(recording) > 1 && (self.count.get() > 1 || self.slurm.is_some())
    }

    /// Runs an analysis of `file` under a progress bar.
    pub fn run<T, E: Display>(
        &self,
        file: &Path,
        bar: Progress,
        analyse: impl FnOnce(Workers) -> std::result::Result<T, E>,
    ) -> Result<T> {
        analyse(self.workers(&|length| bar.add(length))).about(file)
    }

    /// The workers, who tell `progress` of each length of guest time.
    pub fn workers<'a>(&'a self, progress: &'a (dyn Fn(u64) + Sync)) -> Workers<'a> {
        let cluster = self.slurm.as_ref().map(|slurm| slurm as &dyn Cluster);
        Workers { jobs: self.count, helpers: self.helpers.lines(), cluster, progress }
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
