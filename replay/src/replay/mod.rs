//! One way to replay every recording: original or excerpt, machine or process.
//!
//! This file moves a replay from `stop` to stop, by way of `original` or an excerpt's player.
//! `threads` and `memory` show the state there, and `saved` returns to it.

mod memory;
mod saved;
pub mod scene;
mod threads;

use std::ops::Range;
use std::sync::Arc;

use relog_cpu::{Cpu, Observer, Trap, Unobserved, VirtAddr};
use relog_recording::{Level, Origin, Reader};

use crate::excerpt::Player;
use crate::original::TrackedPlayer;
use crate::time::kept_time;
use crate::{Known, Position, Result, Stop, Timestamp};
pub use saved::Saved;
use scene::{Learning, Pace, Plain, ReplayState, Watcher};
pub use threads::require_processes;

/// A recording that is being replayed.
///
/// Counts start at zero where the replay was opened. An excerpt always opens at its start, so its
/// counts are the same in every replay.
pub struct Replay {
    recording: Reader,
    source: Source,
    status: Status,
}

enum Source {
    Original(Box<TrackedPlayer>),
    Excerpt(Box<Player>),
}

/// What the stops that were reported so far add up to.
#[derive(Clone)]
struct Status {
    scene: ReplayState,
    time: u64,
    /// The time at which to stop.
    alarm: Option<u64>,
    /// A stop that waits until [`Stop::Time`] has been reported.
    held: Option<Stop>,
    /// The count up to which the processor's registers are those of the running thread.
    user_until: Option<u64>,
    /// The last kernel entry, and the count at which it was announced.
    entry: Option<(u64, Trap)>,
    /// The gap whose stitch is still to come.
    gap: Option<Range<u64>>,
}

impl Replay {
    /// Opens a recording at or before the guest time `from`: an original at a checkpoint, an
    /// excerpt at its start. The processes that exist there are in the table, without events.
    pub fn open(recording: &Reader, from: u64) -> Result<Self> {
        let mut replay = Self::without_tracking(recording, from)?;
        if let Source::Original(original) = &mut replay.source {
            original.follow_processes(&mut replay.status.scene.threads);
        }
        replay.resume_if_in_thread();
        Ok(replay)
    }

    /// Opens a recording at its start, and spends no time on the processes of an original.
    pub fn plain(recording: &Reader) -> Result<Self> {
        let mut replay = Self::without_tracking(recording, 0)?;
        replay.resume_if_in_thread();
        Ok(replay)
    }

    /// Opens a recording and runs to `time`, which must lie in a kept interval.
    pub fn at(recording: &Reader, time: u64) -> Result<Self> {
        let time = kept_time(time, &recording.summary().intervals)?;
        let mut replay = Self::open(recording, time)?;
        replay.stop_at_time(Some(time));
        while !matches!(replay.run(u64::MAX, &mut Unobserved)?, Stop::Time | Stop::End) {}
        Ok(replay)
    }

    fn without_tracking(recording: &Reader, from: u64) -> Result<Self> {
        let (source, scene) = match recording.header().origin {
            Origin::Original => {
                let original = TrackedPlayer::open(recording, from)?;
                let starts_in_thread = original.cpu().system().is_user();
                let scene =
                    ReplayState { starts_in_thread, ..ReplayState::new(Known::everything()) };
                (Source::Original(Box::new(original)), scene)
            }
            Origin::Excerpt => {
                let mut scene = ReplayState::new(Known::default());
                (Source::Excerpt(Box::new(Player::open(recording, &mut scene)?)), scene)
            }
        };
        let time = source.now().time;
        let status = Status {
            scene,
            time,
            alarm: None,
            held: None,
            user_until: None,
            entry: None,
            gap: None,
        };
        Ok(Self { recording: recording.clone(), source, status })
    }

    /// Runs until the count reaches `limit` or something happens.
    pub fn run(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Stop> {
        self.advance(Pace { limit, step: false }, &mut Plain(observer))
    }

    /// Like [`run`](Self::run), but bytes are [`known`](Self::known) as soon as they are written,
    /// not only from the next event on. That slows stores to frames that are partly known.
    pub fn run_learning(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Stop> {
        let mut learning = Learning { observer, stored: Default::default(), edited: None };
        let stop = self.advance(Pace { limit, step: false }, &mut learning)?;
        for (frame, stored) in learning.stored {
            for run in (stored & !self.known().bytes(frame)).runs() {
                Arc::make_mut(&mut self.status.scene.known).set(frame, run, true);
            }
        }
        Ok(stop)
    }

    /// Like running to the next count, but past a guard or a breakpoint. A stop that is due first
    /// is reported without moving.
    pub fn step(&mut self, observer: &mut dyn Observer) -> Result<Stop> {
        self.advance(self.one_step(), &mut Plain(observer))
    }

    /// Asks for one [`Stop::Time`], before the first thing that happens at `time` or later.
    pub fn stop_at_time(&mut self, time: Option<u64>) {
        self.status.alarm = time;
    }

    /// Replaces the breakpoints. Setting them on the processor would lose the replay's own.
    pub fn set_breakpoints(&mut self, addresses: impl IntoIterator<Item = VirtAddr>) {
        match &mut self.source {
            Source::Original(original) => original.set_breakpoints(addresses.into_iter().collect()),
            Source::Excerpt(player) => player.cpu.set_breakpoints(addresses),
        }
    }

    pub fn one_step(&self) -> Pace {
        Pace { limit: self.count().saturating_add(1), step: true }
    }

    pub fn advance(&mut self, pace: Pace, watcher: &mut impl Watcher) -> Result<Stop> {
        let status = &mut self.status;
        status.scene.clear_changes();
        if status.gap.is_none() && status.alarm.take_if(|alarm| *alarm <= status.time).is_some() {
            return Ok(Stop::Time);
        }
        let stop = match (status.held.take(), &mut self.source) {
            (Some(stop), _) => stop,
            (None, Source::Original(original)) => {
                original.next(pace, None, &mut status.scene, watcher)?
            }
            (None, Source::Excerpt(player)) => player.next(pace, &mut status.scene, watcher)?,
        };
        if stop.tells_time() {
            let now = self.source.now().time;
            if let Some(alarm) = status.alarm.take_if(|alarm| status.gap.is_none() && *alarm <= now)
            {
                (status.time, status.held) = (alarm, Some(stop));
                return Ok(Stop::Time);
            }
            status.time = now;
        }
        self.note(&stop);
        Ok(stop)
    }

    fn note(&mut self, stop: &Stop) {
        match stop {
            Stop::Entering(trap) => {
                self.leave_user_mode();
                self.status.entry = Some((self.count(), *trap));
            }
            Stop::Returned => self.resume(),
            Stop::Process(event) => self.status.scene.threads.apply(self.status.time, event),
            Stop::Gap(gap) => {
                self.leave_user_mode();
                self.status.gap = Some(gap.clone());
            }
            Stop::Stitched => {
                self.status.gap = None;
                self.resume_if_in_thread();
            }
            _ => {}
        }
    }

    /// The trap that [`Stop::Entering`] announced, until it is delivered.
    pub fn entering(&self) -> Option<Trap> {
        self.status.entry.filter(|&(count, _)| count == self.count()).map(|(_, trap)| trap)
    }

    /// Whether the last kernel entry came without an attempt at the instruction that caused it.
    pub fn was_entry_imposed(&self) -> bool {
        self.status.scene.entry_imposed
    }

    /// Like [`Self::entering`], but also if [`Stop::Time`] has come before the announcement.
    pub fn next_trap(&self) -> Option<Trap> {
        match self.status.held {
            Some(Stop::Entering(trap)) => Some(trap),
            _ => self.entering(),
        }
    }

    /// The gap that [`Stop::Gap`] announced, until it is stitched.
    pub fn gap(&self) -> Option<Range<u64>> {
        self.status.gap.clone()
    }

    /// The recording.
    pub fn recording(&self) -> &Reader {
        &self.recording
    }

    /// What the recording replays.
    pub fn level(&self) -> Level {
        self.recording.header().level
    }

    /// The processor and its RAM. A process slice has a RAM of its own, with page tables that map
    /// every page with all rights.
    pub fn cpu(&self) -> &Cpu {
        match &self.source {
            Source::Original(original) => original.cpu(),
            Source::Excerpt(player) => &player.cpu,
        }
    }

    /// The processor, for guards, evictions and restoring RAM.
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        match &mut self.source {
            Source::Original(original) => original.cpu_mut(),
            Source::Excerpt(player) => &mut player.cpu,
        }
    }

    /// The instructions since the replay was opened.
    pub fn count(&self) -> u64 {
        self.cpu().count()
    }

    /// Where the replay is in its recording.
    pub fn position(&self) -> Position {
        self.source.now().position
    }

    /// The guest's time in nanoseconds. It moves only at kernel entries, returns, inputs, outputs,
    /// process events and gaps.
    pub fn time(&self) -> u64 {
        self.status.time
    }
}

impl Source {
    fn now(&self) -> Timestamp {
        match self {
            Self::Original(original) => original.now(),
            Self::Excerpt(player) => player.now(),
        }
    }
}

/// Checks every checksum of a recording, replays it, and returns the number of instructions.
/// `progress` is told the guest's time as it passes.
pub fn verify(recording: &Reader, progress: &mut dyn FnMut(u64)) -> Result<u64> {
    recording.check()?;
    let mut replay = Replay::plain(recording)?;
    while replay.run(u64::MAX, &mut Unobserved)? != Stop::End {
        progress(replay.time());
    }
    Ok(replay.count())
}
