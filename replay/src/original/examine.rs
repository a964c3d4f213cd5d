//! Replays an original one batch at a time, compares its checkpoints, and goes on after a failure.

use std::sync::Arc;

use relog_cpu::Unobserved;
use relog_machine::event::Batch;
use relog_machine::log::{Batches, Checkpoint, Comparison, Entry};
use relog_recording::{IndexEntry, Reader};

use super::cursor::Cursor;
use super::stale_calls::StaleCalls;
use super::{TrackedPlayer, timestamp};
use crate::divergence::difference_in;
use crate::examine::{Finding, Listener, Loss};
use crate::state::RunLimit;
use crate::thread_table::ThreadTable;
use crate::{Error, Result, Stop, Timestamp, segment};

/// Examines one segment after another.
pub(crate) struct Examiner {
    recording: Reader,
    tracked: TrackedPlayer,
    comparison: Comparison,
    stale_calls: Option<StaleCalls>,
    has_started: bool,
}

/// Whether a checkpoint is the state that the replay has reached.
#[derive(PartialEq)]
enum Compared {
    Equal,
    Faulty,
}

impl Examiner {
    /// Starts at the last sound checkpoint at or before `time`, or else at the first.
    pub fn open(recording: &Reader, time: u64) -> Result<Self> {
        let mut tracked = TrackedPlayer::open(recording, time)?;
        let comparison = Comparison::new(tracked.cpu_mut().memory_mut());
        let recording = recording.clone();
        Ok(Self { recording, tracked, comparison, stale_calls: None, has_started: false })
    }

    /// Adds to each batch, before it is examined, the [stale calls](StaleCalls) that make it replay.
    pub fn mend_stale_calls(&mut self) {
        self.stale_calls = Some(StaleCalls::new(&mut self.tracked.player));
    }

    /// Goes to where [`open`](Self::open) would start.
    pub fn reopen(&mut self, time: u64) -> Result<()> {
        self.has_started = false;
        self.tracked.reopen(time)
    }

    /// The guest's time.
    pub fn time(&self) -> u64 {
        self.tracked.now().time
    }

    /// The instructions that were replayed so far.
    pub fn count(&self) -> u64 {
        self.tracked.cpu().count()
    }

    /// Tells `listener` all that a replay finds, up to a checkpoint that matches it and starts a
    /// segment. Returns the number of that segment, unless the log has ended.
    pub fn play_segment(&mut self, listener: &mut Listener) -> Result<Option<usize>> {
        let Self { recording, tracked, comparison, stale_calls, has_started } = self;
        let mut examination = Examination { recording, tracked, comparison, stale_calls, listener };
        if !*has_started {
            *has_started = true;
            examination.start()?;
        }
        while let Some(batches) = examination.tracked.player.playback.cursor.break_off() {
            if let Some(next) = examination.play_interval(batches)? {
                return Ok(Some(next));
            }
        }
        Ok(None)
    }
}

struct Examination<'a, 'b> {
    recording: &'a Reader,
    tracked: &'a mut TrackedPlayer,
    comparison: &'a mut Comparison,
    stale_calls: &'a mut Option<StaleCalls>,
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

    /// Plays to the next segment and returns its number. Or else plays to the log's end, or to
    /// where it breaks off and then jumps to a checkpoint.
    fn play_interval(&mut self, mut batches: Batches) -> Result<Option<usize>> {
        loop {
            let good = self.tracked.now();
            let failure = match batches.next_entry() {
                Ok(None) => return Ok(None),
                Ok(Some(Entry::Gap)) => return self.resume(&batches, good, None).map(|()| None),
                Ok(Some(Entry::Checkpoint(entry))) => {
                    if self.compare(entry)? == Compared::Equal
                        && let Some(next) = segment::starting_at(self.recording, entry)
                    {
                        let playback = &mut self.tracked.player.playback;
                        (playback.cursor, playback.matched) = (Cursor::new(batches), good);
                        return Ok(Some(next));
                    }
                    None
                }
                Ok(Some(Entry::Batch(batch))) => self.play(Arc::new(batch))?,
                Err(error) => Some(error.into()),
            };
            if let Some(error) = failure {
                let cause = error.to_string();
                (self.listener)(Finding::Fault(error))?;
                return self.resume(&batches, good, Some(cause)).map(|()| None);
            }
        }
    }

    /// Returns why the batch does not replay, if it does not. An error is the listener's.
    fn play(&mut self, mut batch: Arc<Batch>) -> Result<Option<Error>> {
        let player = &mut self.tracked.player;
        if let Some(stale_calls) = self.stale_calls {
            batch = stale_calls.mend(player, batch);
        }
        if let Err(error) = player.playback.cursor.load(batch.clone(), player.vm.ticks()) {
            return Ok(Some(error.into()));
        }
        loop {
            match player.next(RunLimit::silent(), &mut Unobserved) {
                Ok(Stop::End) => return (self.listener)(Finding::Batch(&batch)).map(|()| None),
                Ok(_) => {}
                Err(error) => {
                    return Ok(Some(self.tracked.name_process(error, &ThreadTable::default())));
                }
            }
        }
    }

    fn compare(&mut self, entry: IndexEntry) -> Result<Compared> {
        let vm = &mut self.tracked.player.vm;
        let checkpoint = Checkpoint::at(self.recording, entry);
        let fault = match checkpoint.and_then(|found| self.comparison.differences(&found, vm)) {
            Ok(parts) if parts.is_empty() => None,
            Ok(parts) => {
                let (at, difference) = (timestamp(vm), difference_in(&parts));
                Some(Error::WrongCheckpoint { at, difference })
            }
            Err(error) => Some(error.into()),
        };
        let compared = match fault {
            Some(fault) => (self.listener)(Finding::Fault(fault)).map(|()| Compared::Faulty)?,
            None => Compared::Equal,
        };
        (self.listener)(Finding::Checkpoint(vm)).map(|()| compared)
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
