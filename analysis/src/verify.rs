//! Checks all of a recording, on many cores.

use relog_recording::Reader;
use relog_replay::{Examiner, Report, Result};

use crate::segments::{Analysis, Question, Workers};

pub(crate) struct Verification;

impl Analysis for Verification {
    type Part = Report;
    type Player = Examiner;

    fn question(&self) -> Option<Question> {
        Some(Question::Verify)
    }

    fn open(&self, recording: &Reader, segment: usize) -> Result<(Examiner, usize)> {
        Examiner::open(recording, segment)
    }

    fn reopen(&self, recording: &Reader, examiner: &mut Examiner, segment: usize) -> Option<usize> {
        examiner.reopen(recording, segment)
    }

    fn play(
        &self,
        examiner: &mut Examiner,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Report, Option<usize>)> {
        examiner.examine(progress)
    }
}

/// Checks every checksum, replays everything, and compares each checkpoint with the replay. It fails
/// only if the replay cannot start at all. The reader should be [tolerant](Reader::open_tolerant).
pub fn verify(recording: &Reader, workers: Workers) -> Result<Report> {
    let mut report = Report::of_chunks(recording);
    workers.replay(recording, &Verification, |part| report.append(part))?;
    Ok(report)
}
