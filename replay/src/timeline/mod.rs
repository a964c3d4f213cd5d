//! A replay that can go to any position, by way of checkpoints.

mod checkpoints;
mod images;
mod visits;

use crate::{Replay, Stop};
use relog_cpu::{Observer, Unobserved, VirtAddr};
use relog_recording::Reader;

use crate::Result;
use checkpoints::Checkpoints;
pub use visits::Visits;

/// The most instructions between two chances to take a checkpoint or to be interrupted.
const STRIDE: u64 = 4_000_000;
/// A seek leaves a checkpoint at most this many instructions before its target.
const NEAR: u64 = 50_000;

/// An instant of a replay. A count of instructions names a state, and the phase tells apart the
/// events that lead up to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub count: u64,
    phase: u32,
}

impl Position {
    /// All events have been applied, and the next instruction is about to run.
    const READY: u32 = u32::MAX - 1;
    /// What comes next has turned out to be a trap, a gap or the end.
    const LEAVING: u32 = u32::MAX;

    /// Just before the instruction with this count.
    pub fn before(count: u64) -> Self {
        Self { count, phase: Self::READY }
    }

    /// The position after a replay that was here has made `stop` at `count`.
    fn after(self, stop: &Stop, count: u64) -> Self {
        let phase = if count == self.count { self.phase } else { 0 };
        let next = match stop {
            Stop::Limit | Stop::Breakpoint | Stop::Stopped | Stop::Guarded => Self::READY,
            Stop::Entering(_) | Stop::Gap(_) | Stop::End => Self::LEAVING,
            _ => phase.saturating_add(1).min(Self::READY),
        };
        Self { count, phase: phase.max(next) }
    }

    /// The limit for a run from `now` that must not pass this position.
    pub fn limit_from(self, now: Self) -> u64 {
        self.count + u64::from(now.count == self.count && self.phase == Self::LEAVING)
    }
}

/// How much the checkpoints hold.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Their number.
    pub checkpoints: usize,
    /// Their memory, apart from one copy of the starting state.
    pub bytes: usize,
    /// The most that `bytes` may be, unless the present state alone differs by more from the start.
    pub budget: usize,
}

/// A replay that can go backwards.
pub struct Timeline {
    replay: Replay,
    position: Position,
    visits: Visits,
    checkpoints: Checkpoints,
}

impl Timeline {
    /// Starts at or before guest time `from`, with `budget` bytes for checkpoints.
    pub fn open(recording: &Reader, from: u64, budget: usize) -> Result<Self> {
        let mut replay = Replay::open(recording, from)?;
        let position = Position { count: replay.count(), phase: 0 };
        let checkpoints = Checkpoints::new(&mut replay, position, budget);
        Ok(Self { replay, position, visits: Visits::default(), checkpoints })
    }

    /// The present state.
    pub fn replay(&self) -> &Replay {
        &self.replay
    }

    /// How much the checkpoints hold.
    pub fn usage(&self) -> Usage {
        let all = &self.checkpoints;
        Usage { checkpoints: all.count(), bytes: all.bytes(), budget: all.budget() }
    }

    /// Goes to the state with this count, or to the end if there is none.
    pub fn seek(&mut self, count: u64) -> Result<()> {
        self.go_to(Position::before(count.min(u64::MAX - 1)))
    }

    /// Goes to the first state at or after guest time `time`, or to the end if there is none.
    pub fn seek_time(&mut self, time: u64) -> Result<()> {
        let checkpoint = self.checkpoints.before_time(time);
        if self.replay.time() >= time || self.position < checkpoint {
            self.restore(checkpoint);
        }
        self.set_breakpoints([]);
        while self.replay.time() < time {
            if let Stop::End = self.advance(u64::MAX, &mut Unobserved)? {
                break;
            }
        }
        self.go_to(self.position.max(Position::before(self.position.count)))
    }

    /// Replays to the next stop, like [`Replay::run`]. [`Stop::Limit`] also comes early, every few
    /// milliseconds.
    pub fn advance(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Stop> {
        let stride = (self.position.count / STRIDE + 1).saturating_mul(STRIDE);
        // A stride must end with `Limit` even if another stop falls on its last count.
        let unfinished =
            self.position.count.is_multiple_of(STRIDE) && self.position.phase < Position::READY;
        let stride = if unfinished { self.position.count } else { stride };
        let stop = self.replay.run_learning(limit.min(stride), observer)?;
        self.position = self.position.after(&stop, self.replay.count());
        self.visits.note(&self.replay, &stop, self.position);
        if matches!(stop, Stop::Limit) && self.checkpoints.is_due(self.position) {
            self.checkpoint();
        }
        Ok(stop)
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn visits(&self) -> &Visits {
        &self.visits
    }

    /// Sets the breakpoints, until the next seek.
    pub fn set_breakpoints(&mut self, addresses: impl IntoIterator<Item = VirtAddr>) {
        self.replay.set_breakpoints(addresses);
    }

    /// Has the observer asked again about every page.
    pub fn flush_tlb(&mut self) {
        self.replay.cpu_mut().memory_mut().flush_tlb();
    }

    /// Goes to `target`, leaving checkpoints ever closer to it, since a step back is likely next.
    pub fn go_to(&mut self, target: Position) -> Result<()> {
        let checkpoint = self.checkpoints.at_or_before(target);
        if !(checkpoint..=target).contains(&self.position) {
            self.restore(checkpoint);
        }
        self.set_breakpoints([]);
        while let distance @ NEAR.. = target.count.saturating_sub(self.position.count) {
            if !self.run_to(Position::before(target.count - distance / 8))? {
                return Ok(());
            }
            self.checkpoint();
        }
        self.run_to(target).map(drop)
    }

    /// Goes to the last checkpoint before `position`, if there is one.
    pub fn go_back_from(&mut self, position: Position) -> bool {
        self.checkpoints.before(position).map(|checkpoint| self.restore(checkpoint)).is_some()
    }

    /// Returns whether the recording reaches that far.
    fn run_to(&mut self, target: Position) -> Result<bool> {
        while self.position < target {
            if let Stop::End = self.advance(target.limit_from(self.position), &mut Unobserved)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn checkpoint(&mut self) {
        self.checkpoints.take(&mut self.replay, self.position, &self.visits);
    }

    fn restore(&mut self, checkpoint: Position) {
        self.visits = self.checkpoints.restore(&mut self.replay, checkpoint);
        self.position = checkpoint;
        // Frames that were wholly known may not be so here, and stores to those must be seen.
        self.flush_tlb();
    }
}
