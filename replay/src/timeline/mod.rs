//! A replay that goes backwards quickly, because it takes snapshots as it runs.
//!
//! Going back is a rewind to the last snapshot before the target, and a run from there.
//! `checkpoints` keeps the snapshots dense near the present and sparse far from it.

mod checkpoints;
mod mark;

use relog_cpu::{Frame, Observer, Unobserved, VirtAddr};

use crate::state::RunLimit;
use crate::{Moment, Replay, Result, Stop};
use checkpoints::Checkpoints;
pub use mark::Mark;

/// The most instructions between two chances to take a checkpoint or to be interrupted.
const STRIDE: u64 = 4_000_000;
/// A seek leaves a checkpoint at most this many instructions before its target.
const NEAR: u64 = 50_000;

/// What a client learns from the stops so far. It goes back and forth with the timeline, so it
/// should be cheap to clone. `()` learns nothing.
pub trait Follower: Clone {
    /// Is told of each stop, also while the timeline seeks.
    fn note(&mut self, replay: &Replay, stop: &Stop, at: Mark);
}

impl Follower for () {
    fn note(&mut self, _: &Replay, _: &Stop, _: Mark) {}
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

/// A replay that can go to any stop since the one at which it was handed over.
pub struct Timeline<F = ()> {
    replay: Replay,
    mark: Mark,
    follower: F,
    checkpoints: Checkpoints<F>,
}

impl<F: Follower> Timeline<F> {
    /// Starts where `replay` is, with `budget` bytes for checkpoints.
    pub fn new(mut replay: Replay, follower: F, budget: usize) -> Self {
        replay.stop_at(None);
        let mark = Mark::opening(replay.count());
        let checkpoints = Checkpoints::new(&mut replay, mark, &follower, budget);
        Self { replay, mark, follower, checkpoints }
    }

    /// The present state.
    pub fn replay(&self) -> &Replay {
        &self.replay
    }

    /// The present stop.
    pub fn mark(&self) -> Mark {
        self.mark
    }

    /// The follower, as of the present stop.
    pub fn follower(&self) -> &F {
        &self.follower
    }

    /// How much the checkpoints hold.
    pub fn usage(&self) -> Usage {
        self.checkpoints.usage(&self.replay)
    }

    /// Sets the breakpoints, until the next seek.
    pub fn set_breakpoints(&mut self, addresses: impl IntoIterator<Item = VirtAddr>) {
        self.replay.set_breakpoints(addresses);
    }

    /// Has the next accesses to a frame shown to the observer.
    pub fn evict(&mut self, frame: Frame) {
        self.replay.cpu_mut().memory_mut().evict(frame);
    }

    /// Replays to the next stop, like [`Replay::run`]. [`Stop::Limit`] also comes early, every few
    /// milliseconds, and bytes are [known](Replay::known) as soon as they are written.
    pub fn advance(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Stop> {
        self.next_stop(RunLimit::count(limit), observer)
    }

    fn next_stop(&mut self, mut limit: RunLimit, observer: &mut dyn Observer) -> Result<Stop> {
        let count = self.mark.count;
        // A stride must end with `Limit` even if another stop falls on its last count.
        let stride_end = if count.is_multiple_of(STRIDE) && self.mark.is_among_events() {
            count
        } else {
            (count / STRIDE + 1).saturating_mul(STRIDE)
        };
        limit.count = limit.count.min(stride_end);
        let stop = self.replay.run_learning(limit, observer)?;
        self.mark = self.mark.after(&stop, self.replay.count());
        self.follower.note(&self.replay, &stop, self.mark);
        if matches!(stop, Stop::Limit) && self.checkpoints.is_due(self.mark) {
            self.checkpoint();
        }
        Ok(stop)
    }

    /// Goes to the state with this count, or to the end if there is none.
    pub fn seek_count(&mut self, count: u64) -> Result<()> {
        self.go_to(Mark::before(count.min(u64::MAX - 1)))
    }

    /// Goes to the first state at or after `moment`, or to the end if there is none.
    pub fn seek(&mut self, moment: Moment) -> Result<()> {
        let checkpoint = self.checkpoints.before_moment(moment);
        if self.replay.now().has_reached(moment) || self.mark < checkpoint {
            self.restore(checkpoint);
        }
        self.set_breakpoints([]);
        let position = match moment {
            Moment::Time(_) => None,
            Moment::Position(position) => Some(position),
        };
        let limit = RunLimit { position, ..RunLimit::count(u64::MAX) };
        while !self.replay.now().has_reached(moment) {
            let stop = self.next_stop(limit, &mut Unobserved)?;
            if stop == Stop::End {
                break;
            }
        }
        self.go_to(self.mark.max(Mark::before(self.mark.count)))
    }

    /// Goes to `target`, or to the end if that comes first. It leaves checkpoints ever closer to
    /// the target, since a step back is likely next.
    pub fn go_to(&mut self, target: Mark) -> Result<()> {
        let checkpoint = self.checkpoints.at_or_before(target);
        if !(checkpoint..=target).contains(&self.mark) {
            self.restore(checkpoint);
        }
        self.set_breakpoints([]);
        while let distance @ NEAR.. = target.count.saturating_sub(self.mark.count) {
            match self.run_to(Mark::before(target.count - distance / 8))? {
                Arrival::AtTarget => self.checkpoint(),
                Arrival::AtEnd => return Ok(()),
            }
        }
        self.run_to(target).map(drop)
    }

    /// The last checkpoint before `mark`, if there is one. Going there replays nothing.
    pub fn checkpoint_before(&self, mark: Mark) -> Option<Mark> {
        self.checkpoints.before(mark)
    }

    fn run_to(&mut self, target: Mark) -> Result<Arrival> {
        while self.mark < target {
            let stop = self.advance(target.limit_from(self.mark), &mut Unobserved)?;
            if stop == Stop::End {
                return Ok(Arrival::AtEnd);
            }
        }
        Ok(Arrival::AtTarget)
    }

    fn checkpoint(&mut self) {
        self.checkpoints.take(&mut self.replay, self.mark, &self.follower);
    }

    fn restore(&mut self, checkpoint: Mark) {
        self.follower = self.checkpoints.restore(&mut self.replay, checkpoint);
        self.mark = checkpoint;
    }
}

/// Where a run to a mark has ended.
enum Arrival {
    AtTarget,
    AtEnd,
}
