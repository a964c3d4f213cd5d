//! Segments as tasks for other processes, perhaps on other hosts, that read the same file.

use std::io;
use std::ops::Range;

use relog_recording::{Reader, decode, encode, encoded, take};
use relog_replay::{Error, Result};
use serde::{Deserialize, Serialize};

use super::question::{Answerer, Question};
use super::{Analysis, Played, Work};

/// Slurm's default limit on a job array is one more.
const MOST_TASKS: usize = 1000;

/// Has tasks carried out elsewhere.
pub trait Cluster: Sync {
    /// Returns what [`Order::carry_out`] did for each task, in order. It calls `done` for each task
    /// as that finishes.
    fn run<'a>(
        &'a self,
        recording: &Reader,
        order: &Order,
        done: &dyn Fn(),
    ) -> io::Result<Results<'a>>;
}

/// The result of each task.
pub type Results<'a> = Box<dyn Iterator<Item = io::Result<Vec<u8>>> + 'a>;

/// A question, cut into tasks.
#[derive(Serialize, Deserialize)]
pub struct Order {
    question: Question,
    runs: Vec<Range<usize>>,
    /// The time and the offset of each run's checkpoint, by which a task knows the file.
    starts: Vec<Option<(u64, u64)>>,
}

fn start_of(recording: &Reader, run: &Range<usize>) -> Option<(u64, u64)> {
    recording.states().get(run.start).map(|state| (state.time, state.id.0))
}

impl Order {
    /// The number of tasks.
    pub fn tasks(&self) -> usize {
        self.runs.len()
    }

    /// Plays the segments of one task. It fails only if another host or attempt could do better.
    pub fn carry_out(&self, recording: &Reader, task: usize) -> Result<Vec<u8>> {
        let is_known = |run: &&_| self.starts.get(task) == Some(&start_of(recording, run));
        let run = self.runs.get(task).filter(is_known).cloned();
        let run =
            run.ok_or_else(|| io_error(io::Error::other("it is not the file that was meant")))?;
        let parts = self.question.put_to(Task { recording, run })?;
        let has_met_damage = !recording.damage().is_empty();
        Ok([encoded(&has_met_damage), parts].concat())
    }
}

fn io_error(error: io::Error) -> Error {
    relog_recording::Error::Io(error).into()
}

struct Task<'a> {
    recording: &'a Reader,
    run: Range<usize>,
}

impl Answerer for Task<'_> {
    type Output = Result<Vec<u8>>;

    fn answer<A: Analysis>(self, analysis: &A) -> Result<Vec<u8>> {
        let Self { recording, run } = self;
        let (work, mut parts) = (Work { recording, analysis, progress: &|_| {} }, Vec::new());
        let played = work.seek(None, run.start).and_then(|mut cursor| {
            while cursor.segment.is_some_and(|segment| run.contains(&segment)) {
                work.play(&mut cursor)?.iter().try_for_each(|played| encode(played, &mut parts))?;
            }
            Ok(())
        });
        match played {
            Err(error) if is_of_this_host(&error) => Err(error),
            // The merge comes upon a fault of the file itself, if it matters.
            _ => Ok(parts),
        }
    }
}

fn is_of_this_host(error: &Error) -> bool {
    let is_memory = matches!(cpu_error(error), Some(relog_cpu::Error::HostMemory { .. }));
    is_memory
        || lacks_features(error)
        || matches!(error, Error::Recording(relog_recording::Error::Io(_)))
}

/// Whether a replay has failed because this host's CPU lacks something that the guest's had.
pub fn lacks_features(error: &Error) -> bool {
    matches!(cpu_error(error), Some(relog_cpu::Error::MissingFeatures(_)))
}

fn cpu_error(error: &Error) -> Option<&relog_cpu::Error> {
    match error {
        Error::Cpu(error) | Error::Machine(relog_machine::Error::Cpu(error)) => Some(error),
        _ => None,
    }
}

/// Gives `merge` whatever parts the cluster delivers, in order.
pub(super) fn delegate<A: Analysis>(
    work: Work<A>,
    question: Question,
    mut segments: Range<usize>,
    cluster: &dyn Cluster,
    mut merge: impl FnMut(Played<A::Part>) -> Result<()>,
) -> Result<()> {
    let Work { recording, progress, .. } = work;
    if !recording.is_complete() {
        // A task would see more of the last segment than this process does.
        segments.end = segments.end.min(recording.states().len().saturating_sub(1));
    }
    if segments.is_empty() {
        return Ok(());
    }
    let length = segments.len().div_ceil(MOST_TASKS);
    let run = |start: usize| start..segments.end.min(start + length);
    let runs: Vec<_> = segments.clone().step_by(length).map(run).collect();
    let starts = runs.iter().map(|run| start_of(recording, run)).collect();
    let order = Order { question, runs, starts };

    let share = recording.summary().duration() / order.tasks() as u64;
    let mut is_checked = false;
    for result in cluster.run(recording, &order, &|| progress(share)).map_err(io_error)? {
        let result = result.map_err(io_error)?;
        let (has_met_damage, mut parts) = result.split_at(result.len().min(1));
        if decode(has_met_damage)? && !is_checked {
            // This makes the reader report the damage.
            is_checked = true;
            _ = recording.check();
        }
        while !parts.is_empty() {
            merge(take(&mut parts)?)?;
        }
    }
    Ok(())
}
