//! Checking all of a recording, and finding out which parts of it still replay.

use relog_cpu::Unobserved;
use relog_machine::Vm;
use relog_machine::event::Batch;
use relog_recording::{Origin, Reader};

use crate::{Error, Position, Replay, Result, Stop, Timestamp, original};

/// A part of a recording that does not replay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// The guest time up to which all was well.
    pub start: u64,
    /// The guest time from which the recording replays again, or its end.
    pub end: u64,
    /// The position at `start`, unless the loss takes in the recording's start.
    pub start_position: Option<Position>,
    /// The position at `end`, unless the loss takes in the recording's end.
    pub end_position: Option<Position>,
    /// The message of the error that caused it.
    pub reason: String,
}

impl Loss {
    pub(crate) fn new(
        recording: &Reader,
        after: Option<Timestamp>,
        before: Option<Timestamp>,
        reason: impl ToString,
    ) -> Self {
        let extent = recording.summary().extent();
        let start = after.map_or(extent.start, |after| after.time);
        Self {
            start,
            end: before.map_or(extent.end, |before| before.time).max(start),
            start_position: after.map(|after| after.position),
            end_position: before.map(|before| before.position),
            reason: reason.to_string(),
        }
    }
}

/// What is wrong with a recording.
#[derive(Debug, Default)]
pub struct Report {
    /// The instructions that were replayed.
    pub instructions: u64,
    /// The message of each fault, once. Some cost nothing, such as a damaged checkpoint.
    pub faults: Vec<String>,
    /// What the faults cost, in order.
    pub lost: Vec<Loss>,
}

/// What an examination comes upon, in the recording's order.
pub(crate) enum Finding<'a> {
    /// An interval of an original begins, with the machine in this state.
    Start(&'a mut Vm),
    /// A batch of an original has replayed and matched.
    Batch(&'a Batch),
    /// The file has a checkpoint here, sound or not. This is the replayed machine.
    Checkpoint(&'a mut Vm),
    /// An excerpt has replayed to this guest time.
    Reached(u64),
    Fault(Error),
    Lost(Loss),
}

/// Is told each finding, and ends the examination by failing.
pub(crate) type Listener<'a> = dyn FnMut(Finding) -> Result<()> + 'a;

impl Finding<'_> {
    fn time(&self) -> Option<u64> {
        match self {
            Self::Batch(batch) => Some(batch.time),
            Self::Reached(time) => Some(*time),
            _ => None,
        }
    }
}

/// Checks every checksum of a recording, replays it, compares its checkpoints with the replay, and
/// returns the number of instructions. `progress` is told the guest's time as it passes.
pub fn verify(recording: &Reader, progress: &mut dyn FnMut(u64)) -> Result<u64> {
    recording.check()?;
    if let Some(damage) = recording.damage().into_iter().next() {
        return Err(damage.into());
    }
    replay_all(recording, &mut |finding| {
        finding.time().into_iter().for_each(&mut *progress);
        match finding {
            Finding::Fault(error) => Err(error),
            Finding::Lost(loss) => Err(Error::malformed(&loss.reason)),
            _ => Ok(()),
        }
    })
}

/// Like [`verify`], but goes on after a failure. It fails only if the replay cannot start at all.
/// The reader should be [tolerant](Reader::open_tolerant).
pub fn examine(recording: &Reader, progress: &mut dyn FnMut(u64)) -> Result<Report> {
    examine_with(recording, progress, &mut |_| Ok(()))
}

/// Like [`examine`], and passes on to `listener` what is not a fault or a loss.
pub(crate) fn examine_with(
    recording: &Reader,
    progress: &mut dyn FnMut(u64),
    listener: &mut Listener,
) -> Result<Report> {
    let mut report = Report::default();
    let checked = recording.check();
    recording.damage().iter().chain(checked.as_ref().err()).for_each(|it| report.add_fault(it));
    report.instructions = replay_all(recording, &mut |finding| {
        finding.time().into_iter().for_each(&mut *progress);
        match finding {
            Finding::Fault(error) => report.add_fault(error),
            Finding::Lost(loss) => {
                report.add_fault(&loss.reason);
                report.lost.push(loss);
            }
            other => listener(other)?,
        }
        Ok(())
    })?;
    Ok(report)
}

impl Report {
    fn add_fault(&mut self, fault: impl ToString) {
        let fault = fault.to_string();
        if !self.faults.contains(&fault) {
            self.faults.push(fault);
        }
    }
}

fn replay_all(recording: &Reader, listener: &mut Listener) -> Result<u64> {
    match recording.header().origin {
        Origin::Original => original::examine(recording, listener),
        Origin::Excerpt => examine_excerpt(recording, listener),
    }
}

/// An excerpt has no later place to start from, so its first failure costs the rest.
fn examine_excerpt(recording: &Reader, listener: &mut Listener) -> Result<u64> {
    let mut replay = Replay::plain(recording)?;
    loop {
        let (good, reason) = match replay.run(u64::MAX, &mut Unobserved) {
            Ok(Stop::End) => match replay.loss() {
                Some(damage) => (replay.now(), damage.to_owned()),
                None => return Ok(replay.count()),
            },
            Ok(_) => {
                listener(Finding::Reached(replay.time()))?;
                continue;
            }
            Err(error) => {
                let good = if let Error::Diverged(it) = &error { it.matched } else { replay.now() };
                let reason = error.to_string();
                listener(Finding::Fault(error))?;
                (good, reason)
            }
        };
        listener(Finding::Lost(Loss::new(recording, Some(good), None, reason)))?;
        return Ok(replay.count());
    }
}
