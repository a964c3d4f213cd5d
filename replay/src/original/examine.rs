//! Replays an original one batch at a time, compares its checkpoints, and goes on after a failure.

use std::sync::Arc;

use relog_cpu::Unobserved;
use relog_machine::event::Batch;
use relog_machine::log::{Batches, Checkpoint, Comparison, Entry};
use relog_recording::{IndexEntry, Reader};

use super::{TrackedPlayer, timestamp};
use crate::divergence::difference_in;
use crate::examine::{Finding, Listener, Loss};
use crate::state::RunLimit;
use crate::thread_table::ThreadTable;
use crate::{Error, Result, Stop, Timestamp};

/// Tells `listener` all that a replay of the whole file finds, and returns its count.
pub(crate) fn examine(recording: &Reader, listener: &mut Listener) -> Result<u64> {
    let mut tracked = TrackedPlayer::open(recording, 0)?;
    let comparison = Comparison::new(tracked.cpu_mut().memory_mut());
    let mut examination = Examination { recording, tracked, comparison, listener };
    examination.start()?;
    while let Some(batches) = examination.tracked.player.playback.cursor.break_off() {
        examination.play_interval(batches)?;
    }
    Ok(examination.tracked.cpu().count())
}

struct Examination<'a, 'b> {
    recording: &'a Reader,
    tracked: TrackedPlayer,
    comparison: Comparison,
    listener: &'a mut Listener<'b>,
}

impl Examination<'_, '_> {
    fn start(&mut self) -> Result<()> {
        if let Some(cause) = &self.tracked.player.playback.loss {
            let loss = Loss::new(self.recording, None, Some(self.tracked.now()), cause);
            (self.listener)(Finding::Lost(loss))?;
        }
        (self.listener)(Finding::Start(&mut self.tracked.player.vm))
    }

    /// Plays to the log's end, or else to where it breaks off, and then jumps to a checkpoint.
    fn play_interval(&mut self, mut batches: Batches) -> Result<()> {
        loop {
            let good = self.tracked.now();
            let failure = match batches.next_entry() {
                Ok(None) => return Ok(()),
                Ok(Some(Entry::Gap)) => return self.resume(&batches, good, None),
                Ok(Some(Entry::Checkpoint(entry))) => self.compare(entry).map(|()| None)?,
                Ok(Some(Entry::Batch(batch))) => self.play(Arc::new(batch))?,
                Err(error) => Some(error.into()),
            };
            if let Some(error) = failure {
                let cause = error.to_string();
                (self.listener)(Finding::Fault(error))?;
                return self.resume(&batches, good, Some(cause));
            }
        }
    }

    /// Returns why the batch does not replay, if it does not. An error is the listener's.
    fn play(&mut self, batch: Arc<Batch>) -> Result<Option<Error>> {
        let player = &mut self.tracked.player;
        if let Err(error) = player.playback.cursor.load(batch.clone(), player.vm.ticks()) {
            return Ok(Some(error.into()));
        }
        loop {
            match player.next(RunLimit::count(u64::MAX), &mut Unobserved) {
                Ok(Stop::End) => return (self.listener)(Finding::Batch(&batch)).map(|()| None),
                Ok(_) => {}
                Err(error) => {
                    return Ok(Some(self.tracked.name_process(error, &ThreadTable::default())));
                }
            }
        }
    }

    fn compare(&mut self, entry: IndexEntry) -> Result<()> {
        let vm = &mut self.tracked.player.vm;
        let checkpoint = Checkpoint::at(self.recording, entry);
        match checkpoint.and_then(|checkpoint| self.comparison.differences(&checkpoint, vm)) {
            Ok(parts) if parts.is_empty() => {}
            Ok(parts) => {
                let (at, difference) = (timestamp(vm), difference_in(&parts));
                (self.listener)(Finding::Fault(Error::WrongCheckpoint { at, difference }))?;
            }
            Err(error) => (self.listener)(Finding::Fault(error.into()))?,
        }
        (self.listener)(Finding::Checkpoint(vm))
    }

    /// Goes on at the next checkpoint that serves. The log was sound up to `good`, and if there is
    /// no `cause`, it said that it breaks off there.
    fn resume(&mut self, rest: &Batches, good: Timestamp, cause: Option<String>) -> Result<()> {
        let player = &mut self.tracked.player;
        player.playback.cursor.break_off();
        let jumped = rest.next_sound_checkpoint().map_err(Error::from).and_then(|found| {
            found.map(|checkpoint| player.jump(&checkpoint, &mut Unobserved)).transpose()
        });
        let resumed = match jumped {
            Ok(jumped) => jumped.map(|()| timestamp(&player.vm)),
            Err(error) => (self.listener)(Finding::Fault(error)).map(|()| None)?,
        };
        if resumed == Some(good) {
            // What could not be read held no events.
            return (self.listener)(Finding::Checkpoint(&mut player.vm));
        }
        let unbridged = || resumed.is_none().then(|| "no checkpoint after a gap is sound".into());
        if let Some(cause) = cause.or_else(unbridged) {
            (self.listener)(Finding::Lost(Loss::new(self.recording, Some(good), resumed, cause)))?;
        }
        match resumed {
            Some(_) => (self.listener)(Finding::Start(&mut player.vm)),
            None => Ok(()),
        }
    }
}
