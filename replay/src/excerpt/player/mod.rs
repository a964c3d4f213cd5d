//! Replays an excerpt: runs the processor from one record to the next.

mod apply;
mod checkpoint;
mod divergence;

use std::sync::Arc;

use relog_cpu::{Cpu, Exit, Frame, PhysAddr, State, System, Trap, Unobserved};
use relog_introspect::SpaceId;
use relog_recording::{Level, Reader};

use super::cursor::Cursor;
use super::inject::Address;
use super::tables::Tables;
use super::{FIRST_DATA_FRAME, MemorySum, Record, Start};
use crate::observe::{InformedObserver, Informing, Plain};
use crate::state::{ReplayState, RunLimit};
use crate::{Error, Position, Result, Stop, Timestamp};
pub(crate) use checkpoint::Pieces;

/// A longer run of injections is reported in parts.
const CHANGES_AT_ONCE: usize = 1 << 16;

/// An instant of an excerpt, in the units that its records advance by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Instant {
    /// The instructions since its start.
    pub count: u64,
    /// The guest's time.
    pub time: u64,
}

impl From<Instant> for Timestamp {
    fn from(Instant { count, time }: Instant) -> Self {
        Self { position: Position::from_count(count), time }
    }
}

pub(crate) struct Player {
    pub cpu: Cpu,
    level: Level,
    playback: Playback,
}

#[derive(Clone)]
struct Playback {
    cursor: Cursor,
    /// Where the next record applies.
    target: Instant,
    /// Whether the processor will stop there by itself.
    stops_at_target: bool,
    /// The time as of the last stop that told it.
    time: u64,
    /// What the last stop announced, and the next count does.
    due: Option<Due>,
    matched: Instant,
    bias: MemorySum,
    tables: Arc<Tables>,
    address: Option<Address>,
}

#[derive(Clone, Copy)]
enum Due {
    Entry(Trap),
    Gap { nanos: u64 },
}

/// A player without its RAM.
pub(crate) struct Saved {
    state: State,
    count: u64,
    playback: Playback,
}

/// What came of running the processor.
enum Ran {
    /// Nothing that the caller has to know.
    On,
    Stopped(Stop),
    /// The instruction at the target cannot complete by itself.
    Blocked(Exit),
}

impl Player {
    /// Opens an excerpt and applies its snapshot.
    pub fn open(recording: &Reader, state: &mut ReplayState) -> Result<Self> {
        let (start, chunks) = Start::of(recording)?;
        let cursor = Cursor::new(recording.clone(), chunks);
        Self::start(recording, start, Instant { count: 0, time: start.time }, cursor, state)
    }

    /// Applies the snapshot at `cursor` to a fresh processor, which is then at the instant `at`.
    fn start(
        recording: &Reader,
        Start { profile, ram_size, .. }: Start,
        at: Instant,
        cursor: Cursor,
        state: &mut ReplayState,
    ) -> Result<Self> {
        let (level, time) = (recording.header().level, at.time);
        let mut cpu = Cpu::new(profile, ram_size)?;
        cpu.set_count(at.count);
        if level == Level::Process {
            if !cpu.ram().contains(FIRST_DATA_FRAME) {
                return Err(Error::malformed("it has no memory for its processes"));
            }
            cpu.set_system(System::user(PhysAddr(0)));
        }
        let playback = Playback {
            cursor,
            target: at,
            stops_at_target: false,
            time,
            due: None,
            matched: at,
            bias: MemorySum::default(),
            tables: Arc::default(),
            address: None,
        };
        let mut player = Self { cpu, level, playback };
        loop {
            let limit = RunLimit::count(0);
            let stop = player.next(limit, state, &mut Plain(&mut Unobserved))?;
            state.clear_changes();
            match stop {
                Stop::Stitched => return Ok(player),
                Stop::Process(event) => state.threads.apply(time, &event),
                Stop::Input => {}
                Stop::End => return Err(relog_recording::Error::CutShort("snapshot").into()),
                _ => return Err(Error::malformed("an event comes before its snapshot")),
            }
        }
    }

    /// The position, and the time as of the last stop that told it.
    pub fn now(&self) -> Timestamp {
        Instant { count: self.cpu.count(), time: self.playback.time }.into()
    }

    /// The damage at which the stream ended early.
    pub fn loss(&self) -> Option<&str> {
        self.playback.cursor.loss.as_deref()
    }

    pub fn page_tables(&self, space: SpaceId) -> Option<PhysAddr> {
        self.playback.tables.root(space)
    }

    /// Whether a frame is the guest's, and not for the page tables of a process slice.
    fn is_data(&self, frame: Frame) -> bool {
        self.level == Level::Machine || frame >= FIRST_DATA_FRAME
    }

    pub fn save(&self) -> Saved {
        let (state, count) = (self.cpu.state().clone(), self.cpu.count());
        Saved { state, count, playback: self.playback.clone() }
    }

    pub fn restore(&mut self, saved: &Saved) {
        self.cpu.set_state(saved.state.clone());
        self.cpu.set_count(saved.count);
        self.playback.clone_from(&saved.playback);
    }

    pub fn next(
        &mut self,
        limit: RunLimit,
        state: &mut ReplayState,
        observer: &mut impl InformedObserver,
    ) -> Result<Stop> {
        let count = limit.position.map_or(limit.count, |at| limit.count.min(at.count()));
        let limit = RunLimit { count, ..limit };
        let stop = self.play(limit, state, observer)?;
        if stop.tells_time() {
            self.playback.time = self.playback.target.time;
        }
        Ok(stop)
    }

    fn play(
        &mut self,
        limit: RunLimit,
        state: &mut ReplayState,
        observer: &mut impl InformedObserver,
    ) -> Result<Stop> {
        let mut blocked = None;
        loop {
            let at_limit = self.cpu.count() >= limit.count;
            if self.playback.due.is_some() || self.cpu.count() < self.playback.target.count {
                if at_limit {
                    return Ok(Stop::Limit);
                }
                match self.proceed(limit, state, observer)? {
                    Ran::On => {}
                    Ran::Stopped(stop) => return Ok(stop),
                    Ran::Blocked(exit) => blocked = Some(exit),
                }
                continue;
            }

            let Some(upcoming) = self.playback.cursor.peek()? else { return Ok(Stop::End) };
            let (record, length) = upcoming.decode()?;
            if self.has_news_before(&record, state) {
                return Ok(Stop::Input);
            }
            if at_limit && record.counts() {
                return Ok(Stop::Limit);
            }
            if blocked.is_none() && record.blocks() {
                match self.execute(limit, true, state, observer)? {
                    Ran::On => continue,
                    Ran::Stopped(stop) => return Ok(stop),
                    Ran::Blocked(exit) => blocked = Some(exit),
                }
            }
            self.playback.cursor.skip(length);
            if let Some(stop) = self.apply(record, blocked.take(), state, observer)? {
                return Ok(stop);
            }
        }
    }

    /// Whether changes from outside must be reported before `record`, as they always are before
    /// an instruction runs.
    fn has_news_before(&self, record: &Record, state: &ReplayState) -> bool {
        match record {
            Record::Advance { .. } => {
                state.changes() > 0 || self.playback.time != self.playback.target.time
            }
            _ if record.counts() => state.changes() > 0,
            _ => state.changes() >= CHANGES_AT_ONCE,
        }
    }

    /// Moves the count on towards the target.
    fn proceed(
        &mut self,
        limit: RunLimit,
        state: &mut ReplayState,
        observer: &mut impl InformedObserver,
    ) -> Result<Ran> {
        let Some(due) = self.playback.due.take() else {
            return self.execute(limit, self.playback.stops_at_target, state, observer);
        };
        match due {
            Due::Entry(trap) if self.level == Level::Machine => {
                let observer = &mut Informing { observer, known: &state.known, devices: None };
                // A triple fault ended the recorded machine too, so only the last check follows.
                _ = self.cpu.deliver(trap, observer);
            }
            Due::Entry(_) => self.cpu.dismiss_trap(),
            Due::Gap { nanos } => {
                self.cpu.dismiss_trap();
                self.playback.target.time = self.playback.target.time.saturating_add(nanos);
                if nanos > 0 {
                    state.threads.cross_gap();
                }
            }
        }
        self.playback.target.count += 1;
        Ok(Ran::On)
    }

    fn execute(
        &mut self,
        limit: RunLimit,
        stops_by_itself: bool,
        state: &ReplayState,
        observer: &mut impl InformedObserver,
    ) -> Result<Ran> {
        let target = self.playback.target.count;
        let observer = &mut Informing { observer, known: &state.known, devices: None };
        let exit = if limit.step {
            self.cpu.step(observer)
        } else {
            let slack = if stops_by_itself { Cpu::SLACK } else { 0 };
            self.cpu.run(limit.count.min(target + slack), observer)
        };
        let count = self.cpu.count();
        match exit {
            _ if count > target => {
                Err(self.diverged(state, format!("it ran past an event at position {target}")))
            }
            Exit::Trap(_) | Exit::Read(_) if count == target => Ok(Ran::Blocked(exit)),
            Exit::Trap(_) | Exit::Read(_) => Err(self.unexpected(state, exit)),
            Exit::Breakpoint => Ok(Ran::Stopped(Stop::Breakpoint)),
            Exit::Stopped => Ok(Ran::Stopped(Stop::Stopped)),
            Exit::Guarded => Ok(Ran::Stopped(Stop::Guarded)),
            // An excerpt has no devices to write to, and no reason to wait.
            _ => Ok(Ran::On),
        }
    }
}
