//! In-memory checkpoints: when to take one, and which to give up.

use std::collections::BTreeMap;

use crate::{Replay, Saved};

use super::images::{Image, Images};
use super::{Position, Visits};

/// The most checkpoints, however small they are.
const MAX_COUNT: usize = 256;
/// An allowance for the rest of a checkpoint, which is mostly the chunk of the log that it lies in.
const OVERHEAD: usize = 2 << 20;
/// The least distance between the checkpoints of a run forwards, in instructions.
const SPACING: u64 = 16_000_000;
/// Copying a page takes about a tenth as long as replaying this many instructions.
const SPACING_PER_PAGE: u64 = 20_000;

struct Checkpoint {
    image: Image,
    replay: Saved,
    visits: Visits,
    time: u64,
}

/// The states that a timeline can go back to. The first is never given up.
pub(super) struct Checkpoints {
    all: BTreeMap<Position, Checkpoint>,
    images: Images,
    /// The size of the first image, which the budget does not cover.
    base: usize,
    budget: usize,
    spacing: u64,
}

impl Checkpoints {
    pub fn new(replay: &mut Replay, start: Position, budget: usize) -> Self {
        let images = Images::new(replay.cpu_mut().memory_mut());
        let base = images.bytes();
        let mut checkpoints = Self { all: BTreeMap::new(), images, base, budget, spacing: SPACING };
        checkpoints.take(replay, start, &Visits::default());
        checkpoints
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// The memory that counts against the budget.
    pub fn bytes(&self) -> usize {
        self.images.bytes().saturating_sub(self.base) + (self.all.len() - 1) * OVERHEAD
    }

    pub fn budget(&self) -> usize {
        self.budget
    }

    /// The last checkpoint at or before `position`, or else the first.
    pub fn at_or_before(&self, position: Position) -> Position {
        self.all.range(..=position).next_back().map_or_else(|| self.first(), |(&at, _)| at)
    }

    /// The last checkpoint before `position`.
    pub fn before(&self, position: Position) -> Option<Position> {
        self.all.range(..position).next_back().map(|(&at, _)| at)
    }

    /// The last checkpoint before guest time `time`, or else the first.
    pub fn before_time(&self, time: u64) -> Position {
        let earlier = self.all.iter().rfind(|(_, checkpoint)| checkpoint.time < time);
        earlier.map_or_else(|| self.first(), |(&at, _)| at)
    }

    fn first(&self) -> Position {
        *self.all.keys().next().expect("the first checkpoint stays")
    }

    /// Whether a run forwards has come far enough to pay for another checkpoint.
    pub fn is_due(&self, now: Position) -> bool {
        now.count - self.at_or_before(now).count >= self.spacing
    }

    pub fn take(&mut self, replay: &mut Replay, now: Position, visits: &Visits) {
        if self.all.contains_key(&now) {
            return;
        }
        let (image, pages) = self.images.take(replay.cpu_mut().memory_mut());
        self.spacing = SPACING.max(pages as u64 * SPACING_PER_PAGE);
        let (visits, time) = (visits.clone(), replay.time());
        self.all.insert(now, Checkpoint { image, replay: replay.save(), visits, time });
        while self.all.len() > MAX_COUNT || self.bytes() > self.budget {
            let positions: Vec<_> = self.all.keys().copied().collect();
            let Some(victim) = least_useful(&positions, now) else { break };
            self.all.remove(&victim);
        }
    }

    pub fn restore(&mut self, replay: &mut Replay, at: Position) -> Visits {
        let checkpoint = &self.all[&at];
        self.images.restore(replay.cpu_mut().memory_mut(), &checkpoint.image);
        replay.restore(&checkpoint.replay);
        checkpoint.visits.clone()
    }
}

/// The checkpoint that leaves the smallest hole for its distance from `now`, so that holes grow in
/// proportion to that distance. It is neither the first nor the one at `now`.
fn least_useful(positions: &[Position], now: Position) -> Option<Position> {
    let worth = |i: usize| {
        let next = positions.get(i + 1).unwrap_or(&positions[i]);
        let hole = next.count - positions[i - 1].count;
        hole as f64 / (positions[i].count.abs_diff(now.count) + 1) as f64
    };
    let spare = (1..positions.len()).filter(|&i| positions[i] != now);
    spare.min_by(|&a, &b| worth(a).total_cmp(&worth(b))).map(|i| positions[i])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoints_stay_denser_near_the_present() {
        let mut kept = Vec::new();
        for count in 0..=10_000 {
            kept.push(Position::before(count));
            if kept.len() > 40 {
                let victim = least_useful(&kept, Position::before(count));
                kept.retain(|&position| Some(position) != victim);
            }
        }
        assert_eq!((kept.len(), kept[0].count), (40, 0));
        for pair in kept.windows(2) {
            let (hole, distance) = (pair[1].count - pair[0].count, 10_000 - pair[1].count);
            assert!(hole <= distance + 1, "{kept:?}");
        }
    }
}
