//! Lets the TLB hold a frame that a gap has left partly known, around its unknown bytes.
//!
//! A stack is such a frame after each cut, and few of its accesses come near what the cut left there.
//! The TLB has room for few holes, and a new one costs as much as tens of misses. So a frame gets
//! one only for a few of the misses that a hole would have saved, and frames that keep taking
//! each other's place go without most of the time.

use std::ops::Range;

use relog_cpu::{PAGE_SIZE, Verdict};
use relog_replay::ByteSet;

/// Of each `CYCLE` misses outside the hole, the last `GRANTS` renew it: reads and writes miss apart.
const CYCLE: u8 = 32;
const GRANTS: u8 = 4;
/// A hole is made of whole lines, so that it does not move with each store at its edge.
const LINE: usize = 64;

/// The part of one frame whose accesses must be seen.
#[derive(Default)]
pub(super) struct Hole {
    /// It covers every unknown byte. `None` if that has to be worked out.
    offsets: Option<Range<usize>>,
    misses: u8,
}

impl Hole {
    /// Call when bytes have become unknown.
    pub fn reset(&mut self) {
        self.offsets = None;
    }

    /// Notes an access to `range`, and says which further ones may go unseen.
    #[inline]
    pub fn verdict(&mut self, known: &ByteSet, range: Range<usize>) -> Verdict {
        let hole = self.offsets.get_or_insert_with(|| unknown_lines(known)).clone();
        if range.end <= hole.start || hole.end <= range.start {
            self.misses = (self.misses + 1) % CYCLE;
        }
        if self.misses < CYCLE - GRANTS {
            return Verdict::Once;
        }
        Verdict::CacheAround { start: hole.start as u16, end: hole.end as u16 }
    }

    /// Notes that `range` has become known, which may make the hole smaller.
    pub fn fill(&mut self, range: &Range<usize>) {
        self.offsets.take_if(|hole| range.start < hole.start + LINE || range.end > hole.end - LINE);
    }
}

/// From the first line that is not all known to the last. There must be one.
fn unknown_lines(known: &ByteSet) -> Range<usize> {
    let first = known.find(0, false) / LINE;
    let is_unknown = |line: &usize| !known.covers(line * LINE..(line + 1) * LINE);
    let last = (first..PAGE_SIZE / LINE).rfind(is_unknown).unwrap_or(first);
    first * LINE..(last + 1) * LINE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_covers_all_that_is_unknown_and_is_earned_by_misses_outside_it() {
        let (mut hole, mut known) = (Hole::default(), ByteSet::FULL);
        known.remove(100..101);
        known.remove(1000..1025);
        assert!((0..100).all(|_| hole.verdict(&known, 500..508) == Verdict::Once));
        let mut earn = |known: &ByteSet| {
            hole.reset();
            (0..CYCLE).map(|_| hole.verdict(known, 0..8)).find(|it| *it != Verdict::Once)
        };
        assert_eq!(earn(&known), Some(Verdict::CacheAround { start: 64, end: 1088 }));
        known.remove(4095..4096);
        assert_eq!(earn(&known), Some(Verdict::CacheAround { start: 64, end: 4096 }));
    }
}
