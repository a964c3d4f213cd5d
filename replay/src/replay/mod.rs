//! One way to replay every recording: original or excerpt, machine or process.
//!
//! This file moves a replay from stop to stop, by way of the player for its kind of recording.
//! `threads` and `memory` show the state there, and `seek`, `segment` and `snapshot` go elsewhere.

mod memory;
mod seek;
mod segment;
mod snapshot;
mod threads;

use std::ops::Range;
use std::sync::Arc;

use relog_cpu::{Cpu, Interest, Observer, Trap, VirtAddr};
use relog_recording::{Level, Origin, Reader};

use crate::images::Images;
use crate::observe::{InformedObserver, Learning, Plain};
use crate::original::TrackedPlayer;
use crate::state::{ReplayState, RunLimit};
use crate::{Error, Known, Moment, Position, Result, Stop, Timestamp, excerpt};

pub use seek::{check_position, checkpoint_time, opening_time};
pub use snapshot::Snapshot;
pub use threads::require_processes;

/// A recording that is being replayed.
///
/// Its [`count`](Self::count) measures instructions, and starts at zero wherever an original was
/// opened, and at the start of an excerpt.
/// Its [`position`](Self::position) names an instant, and is the same in every replay.
pub struct Replay {
    recording: Reader,
    player: Player,
    state: ReplayState,
    reported: Reported,
    processes_wanted: Processes,
    breakpoints: Vec<VirtAddr>,
    /// The interest whose verdicts filled the TLB.
    tlb_serves: Interest,
    /// The copies of RAM, from the first snapshot on.
    images: Option<Images>,
}

enum Player {
    Original(Box<TrackedPlayer>),
    Excerpt(Box<excerpt::Player>),
}

/// Whether to spend time on the processes of an original. An excerpt lists its own.
#[derive(Clone, Copy, PartialEq)]
enum Processes {
    Followed,
    Ignored,
}

/// What the stops that were reported so far add up to.
#[derive(Clone, Default)]
struct Reported {
    time: u64,
    /// Where to report [`Stop::Time`].
    alarm: Option<Moment>,
    /// A stop that waits until [`Stop::Time`] has been reported.
    held: Option<Stop>,
    /// The count up to which the processor's registers are those of the running thread.
    user_until: Option<u64>,
    /// The last kernel entry, and the count at which it was announced.
    entry: Option<(u64, Trap)>,
    /// The gap whose stitch is still to come.
    gap: Option<Range<u64>>,
}

/// How a replay is to move, unless something happens first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    /// Until the count reaches this limit.
    RunTo(u64),
    /// To the next count, past a guard or a breakpoint.
    Step,
}

impl Replay {
    /// Opens a recording at or before the guest time `from`: an original at a checkpoint, an
    /// excerpt at its start. The processes that exist there are in the table, without events.
    pub fn open(recording: &Reader, from: u64) -> Result<Self> {
        Self::open_with(recording, from, Processes::Followed)
    }

    /// Opens a recording at its start, and spends no time on the processes of an original.
    pub fn plain(recording: &Reader) -> Result<Self> {
        Self::open_with(recording, 0, Processes::Ignored)
    }

    fn open_with(recording: &Reader, from: u64, processes_wanted: Processes) -> Result<Self> {
        let (player, state) = match recording.header().origin {
            Origin::Original => {
                let mut original = TrackedPlayer::open(recording, from)?;
                let mut state = ReplayState::new(Known::everything());
                state.starts_in_thread = original.cpu().system().is_user();
                if processes_wanted == Processes::Followed {
                    original.follow_processes(&mut state.threads);
                }
                (Player::Original(Box::new(original)), state)
            }
            Origin::Excerpt => {
                let mut state = ReplayState::new(Known::default());
                let player = excerpt::Player::open(recording, &mut state)?;
                (Player::Excerpt(Box::new(player)), state)
            }
        };
        Ok(Self::new(recording, player, state, processes_wanted))
    }

    fn new(
        recording: &Reader,
        player: Player,
        state: ReplayState,
        processes_wanted: Processes,
    ) -> Self {
        let mut replay = Self {
            recording: recording.clone(),
            reported: Reported { time: player.now().time, ..Reported::default() },
            player,
            state,
            processes_wanted,
            breakpoints: Vec::new(),
            tlb_serves: Interest::NOTHING,
            images: None,
        };
        replay.resume_if_in_thread();
        replay
    }

    /// Runs until the count reaches `limit` or something happens.
    pub fn run(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Stop> {
        self.advance(Motion::RunTo(limit), &mut Plain(observer))
    }

    /// Runs to the next stop with nothing observed, and may leave out reads of the clock.
    pub fn run_unwatched(&mut self) -> Result<Stop> {
        self.run_unwatched_to(u64::MAX)
    }

    /// The same, but it also stops at or a little after a count.
    pub fn run_unwatched_to(&mut self, limit: u64) -> Result<Stop> {
        self.next_stop(RunLimit::unwatched(limit), &mut Plain(&mut relog_cpu::Unobserved))
    }

    /// Like [`Self::run_unwatched`], but a [plain](Self::plain) replay may leave out system calls and
    /// returns as well.
    pub fn run_for_output(&mut self) -> Result<Stop> {
        match self.processes_wanted {
            Processes::Followed => self.run_unwatched(),
            Processes::Ignored => {
                self.next_stop(RunLimit::silent(), &mut Plain(&mut relog_cpu::Unobserved))
            }
        }
    }

    /// What lies before the next event.
    #[inline]
    pub fn ahead(&self) -> crate::Ahead {
        match &self.player {
            Player::Original(original) => original.ahead(),
            Player::Excerpt(_) => crate::Ahead::Counted,
        }
    }

    /// Like running to the next count, but past a guard or a breakpoint. A stop that is due first
    /// is reported without moving.
    pub fn step(&mut self, observer: &mut dyn Observer) -> Result<Stop> {
        self.advance(Motion::Step, &mut Plain(observer))
    }

    /// Runs or steps, with an observer that needs to be told which memory is known.
    pub fn advance(
        &mut self,
        motion: Motion,
        observer: &mut impl InformedObserver,
    ) -> Result<Stop> {
        let limit = match motion {
            Motion::RunTo(count) => RunLimit::count(count),
            Motion::Step => {
                RunLimit { step: true, ..RunLimit::count(self.count().saturating_add(1)) }
            }
        };
        self.next_stop(limit, observer)
    }

    /// Like [`run`](Self::run), but bytes are [`known`](Self::known) as soon as they are written,
    /// not only from the next event on. That slows stores to frames that are partly known.
    pub(crate) fn run_learning(
        &mut self,
        limit: RunLimit,
        observer: &mut dyn Observer,
    ) -> Result<Stop> {
        let mut learning = Learning { observer, stored: Default::default(), edited: None };
        let stop = self.next_stop(limit, &mut learning)?;
        for (frame, stored) in learning.stored {
            for run in (stored & !self.known().bytes(frame)).runs() {
                Arc::make_mut(&mut self.state.known).set(frame, run, true);
            }
        }
        Ok(stop)
    }

    /// Asks for one [`Stop::Time`], at `moment`. It comes at once if that has passed.
    pub fn stop_at(&mut self, moment: Option<Moment>) {
        self.reported.alarm = moment;
    }

    /// Asks for one [`Stop::Time`], before the first thing that happens at `time` or later.
    pub fn stop_at_time(&mut self, time: Option<u64>) {
        self.stop_at(time.map(Moment::Time));
    }

    /// Replaces the breakpoints. Setting them on the processor would lose the replay's own.
    pub fn set_breakpoints(&mut self, addresses: impl IntoIterator<Item = VirtAddr>) {
        self.breakpoints = addresses.into_iter().collect();
        match &mut self.player {
            Player::Original(original) => original.set_breakpoints(self.breakpoints.clone()),
            Player::Excerpt(player) => player.cpu.set_breakpoints(self.breakpoints.clone()),
        }
    }

    fn next_stop(
        &mut self,
        mut limit: RunLimit,
        observer: &mut impl InformedObserver,
    ) -> Result<Stop> {
        self.state.clear_changes();
        // No alarm rings in the middle of a gap.
        let alarm = self.reported.alarm.filter(|_| self.reported.gap.is_none());
        match alarm {
            Some(Moment::Time(time)) if time <= self.reported.time => return Ok(self.ring_alarm()),
            Some(Moment::Position(position)) => limit.position = Some(position),
            _ => {}
        }
        self.prepare_tlb(observer.interest());
        let stop = match self.reported.held.take() {
            Some(stop) => stop,
            None => self.player.next(limit, &mut self.state, observer)?,
        };
        if stop.tells_time() {
            let now = self.player.now().time;
            if let Some(Moment::Time(time)) = alarm
                && time <= now
            {
                self.reported.time = time;
                self.reported.held = Some(stop);
                return Ok(self.ring_alarm());
            }
            self.reported.time = now;
        } else if let (Stop::Limit, Some(Moment::Position(position))) = (&stop, alarm)
            && position <= self.position()
        {
            return Ok(self.ring_alarm());
        }
        self.note(&stop);
        Ok(stop)
    }

    fn ring_alarm(&mut self) -> Stop {
        self.reported.alarm = None;
        Stop::Time
    }

    /// Drops what the TLB has cached for another interest, since this one may want to see it.
    fn prepare_tlb(&mut self, interest: Interest) {
        if interest != self.tlb_serves && interest != Interest::NOTHING {
            self.cpu_mut().memory_mut().flush_tlb();
        }
        self.tlb_serves = interest;
    }

    fn note(&mut self, stop: &Stop) {
        match stop {
            Stop::Entering(trap) => {
                self.leave_user_mode();
                self.reported.entry = Some((self.count(), *trap));
            }
            Stop::Returned => self.resume(),
            Stop::Process(event) => self.state.threads.apply(self.reported.time, event),
            Stop::Gap(gap) => {
                self.leave_user_mode();
                self.reported.gap = Some(gap.clone());
            }
            Stop::Stitched => {
                self.reported.gap = None;
                self.resume_if_in_thread();
            }
            _ => {}
        }
    }

    /// The trap that [`Stop::Entering`] announced, until it is delivered.
    pub fn entering(&self) -> Option<Trap> {
        self.reported.entry.filter(|&(count, _)| count == self.count()).map(|(_, trap)| trap)
    }

    /// Whether the last kernel entry came without an attempt at the instruction that caused it.
    pub fn was_entry_imposed(&self) -> bool {
        self.state.entry_imposed
    }

    /// Like [`Self::entering`], but also if [`Stop::Time`] has come before the announcement.
    pub fn next_trap(&self) -> Option<Trap> {
        match self.reported.held {
            Some(Stop::Entering(trap)) => Some(trap),
            _ => self.entering(),
        }
    }

    /// The gap that [`Stop::Gap`] announced, until it is stitched.
    pub fn gap(&self) -> Option<Range<u64>> {
        self.reported.gap.clone()
    }

    /// Why the replay last left out a part of its recording, if it has. It does so at damage that
    /// its reader forgives, and when told to [`recover`](Self::recover).
    pub fn loss(&self) -> Option<&str> {
        match &self.player {
            Player::Original(original) => original.loss(),
            Player::Excerpt(player) => player.loss(),
        }
    }

    /// Goes on after a run has failed with `error`, or else gives that back. After a divergence in
    /// an original there comes a gap up to the next sound checkpoint, or the end.
    pub fn recover(&mut self, error: Error) -> Result<()> {
        match (&mut self.player, &error) {
            (Player::Original(original), Error::Diverged(_)) => {
                original.give_up_interval(&error.to_string())
            }
            _ => Err(error),
        }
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
        match &self.player {
            Player::Original(original) => original.cpu(),
            Player::Excerpt(player) => &player.cpu,
        }
    }

    /// The processor, for guards and evictions. Changing its state makes the replay diverge.
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        self.player.cpu_mut()
    }

    /// The instructions since the replay was opened.
    pub fn count(&self) -> u64 {
        self.cpu().count()
    }

    /// Where the replay is in its recording.
    pub fn position(&self) -> Position {
        self.player.now().position
    }

    /// The guest's time in nanoseconds. It moves only at kernel entries, returns, inputs, outputs,
    /// process events and gaps.
    pub fn time(&self) -> u64 {
        self.reported.time
    }

    /// The [`position`](Self::position) and the [`time`](Self::time).
    pub fn now(&self) -> Timestamp {
        Timestamp { position: self.position(), time: self.time() }
    }
}

impl Player {
    fn next(
        &mut self,
        limit: RunLimit,
        state: &mut ReplayState,
        observer: &mut impl InformedObserver,
    ) -> Result<Stop> {
        match self {
            Self::Original(original) => original.next(limit, state, observer),
            Self::Excerpt(player) => player.next(limit, state, observer),
        }
    }

    fn now(&self) -> Timestamp {
        match self {
            Self::Original(original) => original.now(),
            Self::Excerpt(player) => player.now(),
        }
    }

    fn cpu_mut(&mut self) -> &mut Cpu {
        match self {
            Self::Original(original) => original.cpu_mut(),
            Self::Excerpt(player) => &mut player.cpu,
        }
    }
}
