//! In-memory checkpoints: when to take one, and which to give up.

use std::collections::BTreeMap;

use super::{Mark, Usage};
use crate::{Moment, Replay, Snapshot, Timestamp};

/// The most checkpoints, however small they are.
const MAX_COUNT: usize = 256;
/// An allowance for the rest of a checkpoint, which is mostly the chunk of the log that it lies in.
const OVERHEAD: usize = 2 << 20;
/// The least distance between the checkpoints of a run forwards, in instructions.
const SPACING: u64 = 16_000_000;
/// Copying a page takes about a tenth as long as replaying this many instructions.
const SPACING_PER_PAGE: u64 = 20_000;

struct Checkpoint<F> {
    snapshot: Snapshot,
    follower: F,
    when: Timestamp,
}

/// The states that a timeline can go back to. The first is never given up.
pub(super) struct Checkpoints<F> {
    all: BTreeMap<Mark, Checkpoint<F>>,
    /// The size of the first snapshot, which the budget does not cover.
    base: usize,
    budget: usize,
    spacing: u64,
}

impl<F: Clone> Checkpoints<F> {
    pub fn new(replay: &mut Replay, start: Mark, follower: &F, budget: usize) -> Self {
        let mut checkpoints = Self { all: BTreeMap::new(), base: 0, budget, spacing: SPACING };
        checkpoints.take(replay, start, follower);
        checkpoints.base = replay.snapshot_bytes();
        checkpoints
    }

    pub fn usage(&self, replay: &Replay) -> Usage {
        let pages = replay.snapshot_bytes().saturating_sub(self.base);
        let bytes = pages + (self.all.len() - 1) * OVERHEAD;
        Usage { checkpoints: self.all.len(), bytes, budget: self.budget }
    }

    /// The last checkpoint at or before `mark`, or else the first.
    pub fn at_or_before(&self, mark: Mark) -> Mark {
        self.all.range(..=mark).next_back().map_or_else(|| self.first(), |(&at, _)| at)
    }

    /// The last checkpoint before `mark`.
    pub fn before(&self, mark: Mark) -> Option<Mark> {
        self.all.range(..mark).next_back().map(|(&at, _)| at)
    }

    /// The last checkpoint before `moment`, or else the first.
    pub fn before_moment(&self, moment: Moment) -> Mark {
        let earlier = self.all.iter().rfind(|(_, checkpoint)| !checkpoint.when.has_reached(moment));
        earlier.map_or_else(|| self.first(), |(&at, _)| at)
    }

    fn first(&self) -> Mark {
        *self.all.keys().next().expect("the first checkpoint stays")
    }

    /// Whether a run forwards has come far enough to pay for another checkpoint.
    pub fn is_due(&self, now: Mark) -> bool {
        now.count - self.at_or_before(now).count >= self.spacing
    }

    pub fn take(&mut self, replay: &mut Replay, now: Mark, follower: &F) {
        if self.all.contains_key(&now) {
            return;
        }
        let snapshot = replay.snapshot();
        self.spacing = SPACING.max(snapshot.changed_pages() as u64 * SPACING_PER_PAGE);
        let (follower, when) = (follower.clone(), replay.now());
        self.all.insert(now, Checkpoint { snapshot, follower, when });
        while self.all.len() > MAX_COUNT || self.usage(replay).bytes > self.budget {
            let marks: Vec<_> = self.all.keys().copied().collect();
            let Some(victim) = least_useful(&marks, now) else { break };
            self.all.remove(&victim);
        }
    }

    /// Rewinds `replay`, and returns the follower as it was then.
    pub fn restore(&self, replay: &mut Replay, at: Mark) -> F {
        let checkpoint = &self.all[&at];
        replay.rewind(&checkpoint.snapshot);
        checkpoint.follower.clone()
    }
}

/// The checkpoint that leaves the smallest hole for its distance from `now`, so that holes grow in
/// proportion to that distance. It is neither the first nor the one at `now`.
fn least_useful(marks: &[Mark], now: Mark) -> Option<Mark> {
    let worth = |i: usize| {
        let next = marks.get(i + 1).unwrap_or(&marks[i]);
        let hole = next.count - marks[i - 1].count;
        hole as f64 / (marks[i].count.abs_diff(now.count) + 1) as f64
    };
    let spare = (1..marks.len()).filter(|&i| marks[i] != now);
    spare.min_by(|&a, &b| worth(a).total_cmp(&worth(b))).map(|i| marks[i])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoints_stay_denser_near_the_present() {
        let mut kept = Vec::new();
        for count in 0..=10_000 {
            kept.push(Mark::before(count));
            if kept.len() > 40 {
                let victim = least_useful(&kept, Mark::before(count));
                kept.retain(|&mark| Some(mark) != victim);
            }
        }
        assert_eq!((kept.len(), kept[0].count), (40, 0));
        for pair in kept.windows(2) {
            let (hole, distance) = (pair[1].count - pair[0].count, 10_000 - pair[1].count);
            assert!(hole <= distance + 1, "{kept:?}");
        }
    }
}
