//! Checking all of a recording, and finding out which parts of it still replay.

use relog_machine::Vm;
use relog_machine::event::Batch;
use relog_recording::{Origin, Reader, Version};
use serde::{Deserialize, Serialize};

use crate::{Error, Position, Replay, Result, Stop, Timestamp, original, segment};

/// A part of a recording that does not replay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Debug, Default, Serialize, Deserialize)]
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
    replay_all(Examiner::open(recording, 0)?.0, &mut |finding| {
        finding.time().into_iter().for_each(&mut *progress);
        match finding {
            Finding::Fault(error) => Err(error),
            Finding::Lost(loss) => Err(Error::malformed(&loss.reason)),
            _ => Ok(()),
        }
    })
}

/// Like [`verify`], but goes on after a failure, and passes on to `listener` what is not a fault or
/// a loss. It fails only if the replay cannot start at all, or if the listener does. The reader
/// should be [tolerant](Reader::open_tolerant). Batches of format version 1 are mended if need be.
pub(crate) fn examine_with(
    recording: &Reader,
    progress: &mut dyn FnMut(u64),
    listener: &mut Listener,
) -> Result<Report> {
    let mut report = Report::of_chunks(recording);
    let (mut examiner, _) = Examiner::open(recording, 0)?;
    if let Subject::Original(original) = &mut examiner.0
        && recording.version() == Version::V1
    {
        original.mend_stale_calls();
    }
    report.instructions = replay_all(examiner, &mut |finding| {
        finding.time().into_iter().for_each(&mut *progress);
        report.note(finding).map_or(Ok(()), &mut *listener)
    })?;
    Ok(report)
}

impl Report {
    /// What is wrong with the checksums and the index of a recording, which replays nothing.
    pub fn of_chunks(recording: &Reader) -> Self {
        let mut report = Self::default();
        let checked = recording.check();
        recording.damage().iter().chain(checked.as_ref().err()).for_each(|it| report.add_fault(it));
        report
    }

    /// Adds the report of a later segment.
    pub fn append(&mut self, later: Self) {
        self.instructions = self.instructions.saturating_add(later.instructions);
        later.faults.into_iter().for_each(|fault| self.add_fault(fault));
        self.lost.extend(later.lost);
    }

    /// Takes in a fault or a loss, and gives any other finding back.
    fn note<'a>(&mut self, finding: Finding<'a>) -> Option<Finding<'a>> {
        match finding {
            Finding::Fault(error) => self.add_fault(error),
            Finding::Lost(loss) => {
                self.add_fault(&loss.reason);
                self.lost.push(loss);
            }
            other => return Some(other),
        }
        None
    }

    fn add_fault(&mut self, fault: impl ToString) {
        let fault = fault.to_string();
        if !self.faults.contains(&fault) {
            self.faults.push(fault);
        }
    }
}

/// Replays one [segment] after another, compares their checkpoints, and goes on after a failure.
/// The reader should be [tolerant](Reader::open_tolerant).
pub struct Examiner(Subject);

enum Subject {
    Original(Box<original::Examiner>),
    Excerpt(Box<Replay>),
}

impl Examiner {
    /// Starts at a segment, and returns its number, which is another if that checkpoint is damaged.
    pub fn open(recording: &Reader, wanted: usize) -> Result<(Self, usize)> {
        if recording.header().origin == Origin::Excerpt {
            let (replay, opened) = Replay::open_segment(recording, wanted)?;
            return Ok((Self(Subject::Excerpt(Box::new(replay))), opened));
        }
        let original = original::Examiner::open(recording, segment::start_time(recording, wanted))?;
        let opened = segment::opened(recording, wanted, original.time());
        Ok((Self(Subject::Original(Box::new(original))), opened))
    }

    /// Like [`Replay::reopen_segment`].
    pub fn reopen(&mut self, recording: &Reader, wanted: usize) -> Option<usize> {
        let Subject::Original(original) = &mut self.0 else { return None };
        original.reopen(segment::start_time(recording, wanted)).ok()?;
        Some(segment::opened(recording, wanted, original.time()))
    }

    /// Examines a segment, and returns the number of the next too, if there is one. A segment ends
    /// only at a checkpoint that matches its replay.
    pub fn examine(&mut self, progress: &mut dyn FnMut(u64)) -> Result<(Report, Option<usize>)> {
        let mut report = Report::default();
        let (instructions, next) = self.play_segment(&mut |finding| {
            finding.time().into_iter().for_each(&mut *progress);
            report.note(finding);
            Ok(())
        })?;
        Ok((Report { instructions, ..report }, next))
    }

    /// Returns the number of instructions, and the next segment.
    fn play_segment(&mut self, listener: &mut Listener) -> Result<(u64, Option<usize>)> {
        match &mut self.0 {
            Subject::Original(original) => {
                let before = original.count();
                let next = original.play_segment(listener)?;
                Ok((original.count() - before, next))
            }
            Subject::Excerpt(replay) => {
                let before = replay.count();
                let next = examine_excerpt(replay, listener)?;
                Ok((replay.count() - before, next))
            }
        }
    }
}

fn replay_all(mut examiner: Examiner, listener: &mut Listener) -> Result<u64> {
    let mut total = 0;
    loop {
        let (instructions, next) = examiner.play_segment(listener)?;
        total += instructions;
        if next.is_none() {
            return Ok(total);
        }
    }
}

/// Examines a segment, and returns the next. The first failure of an excerpt costs the rest.
fn examine_excerpt(replay: &mut Replay, listener: &mut Listener) -> Result<Option<usize>> {
    loop {
        let (good, reason) = match replay.run_unwatched() {
            Ok(Stop::End) => match (replay.compare_checkpoint(), replay.loss()) {
                (Some((next, Ok(()))), _) => return Ok(Some(next)),
                (Some((_, Err(error))), _) => {
                    listener(Finding::Fault(error))?;
                    continue;
                }
                (None, Some(damage)) => (replay.now(), damage.to_owned()),
                (None, None) => return Ok(None),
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
        listener(Finding::Lost(Loss::new(replay.recording(), Some(good), None, reason)))?;
        return Ok(None);
    }
}
