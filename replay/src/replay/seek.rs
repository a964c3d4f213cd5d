//! Going to a time or a position, by way of the checkpoints in the file.

use relog_cpu::Unobserved;
use relog_recording::{Origin, Reader};

use super::Replay;
use crate::time::kept_time;
use crate::{Error, Moment, Position, Result, Stop, original};

impl Replay {
    /// Opens a recording and runs to `moment`, which must lie in it.
    pub fn at(recording: &Reader, moment: Moment) -> Result<Self> {
        let moment = checked(recording, moment)?;
        let mut replay = Self::open(recording, opening_time(recording, moment)?)?;
        replay.run_to(moment)?;
        Ok(replay)
    }

    /// Goes to `moment`, which must lie in the recording, and cancels any [`stop_at`](Self::stop_at).
    ///
    /// Going back, or ahead past a checkpoint, opens the recording anew. That restarts the count
    /// and the process table and drops the guards, but keeps breakpoints and snapshots. To go back
    /// often, use a [`Timeline`](crate::Timeline).
    pub fn seek(&mut self, moment: Moment) -> Result<()> {
        let moment = checked(&self.recording, moment)?;
        let from = opening_time(&self.recording, moment)?;
        let checkpoint = checkpoint_time(&self.recording, from);
        if self.now().has_reached(moment) || checkpoint > self.time() {
            let mut reopened = Self::open_with(&self.recording, from, self.processes_wanted)?;
            reopened.set_breakpoints(self.breakpoints.iter().copied());
            *self = reopened;
        }
        self.run_to(moment)
    }

    fn run_to(&mut self, moment: Moment) -> Result<()> {
        self.stop_at(Some(moment));
        let mut stop = Stop::Limit;
        while !matches!(stop, Stop::Time | Stop::End) {
            stop = match stop {
                Stop::Guarded => self.step(&mut Unobserved)?,
                _ => self.run(u64::MAX, &mut Unobserved)?,
            };
        }
        self.stop_at(None);
        match moment {
            Moment::Position(position) if self.position() < position => {
                Err(Error::AfterEnd { position, end: self.position() })
            }
            _ => Ok(()),
        }
    }
}

/// The time of the checkpoint at which [`Replay::open`] starts for `from`. For an excerpt it is zero.
pub fn checkpoint_time(recording: &Reader, from: u64) -> u64 {
    let state = recording.state_before(from);
    state.filter(|_| recording.header().origin == Origin::Original).map_or(0, |state| state.time)
}

/// The time to give [`Replay::open`] so that it starts from the nearest checkpoint before `moment`.
pub fn opening_time(recording: &Reader, moment: Moment) -> Result<u64> {
    match (moment, recording.header().origin) {
        (Moment::Time(time), _) => Ok(time),
        (Moment::Position(at), Origin::Original) => original::checkpoint_time_before(recording, at),
        (Moment::Position(_), Origin::Excerpt) => Ok(0),
    }
}

/// Fails if `position` comes before the recording, or must be meant for another. Only a replay
/// finds out that one comes after it. [`Position::START`] stands for the start of any recording.
pub fn check_position(recording: &Reader, position: Position) -> Result<()> {
    if recording.header().origin == Origin::Excerpt || position == Position::START {
        return Ok(());
    }
    if !position.suits_original() {
        return Err(Error::ForeignPosition(position));
    }
    let start = original::checkpoint_position(recording, 0)?;
    if position < start { Err(Error::BeforeStart { position, start }) } else { Ok(()) }
}

/// `moment`, or the edge of a kept interval that it was rounded from.
fn checked(recording: &Reader, moment: Moment) -> Result<Moment> {
    match moment {
        Moment::Time(time) => kept_time(time, &recording.summary().intervals).map(Moment::Time),
        Moment::Position(position) => check_position(recording, position).map(|()| moment),
    }
}
