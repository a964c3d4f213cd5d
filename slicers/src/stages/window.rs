//! The ranges of time that a slice keeps, and where a replay is among them.

use std::ops::Range;

use relog_replay::{Replay, kept_time};

use crate::error::{Error, Result};

/// Checks ranges against a recording's `kept` intervals, and sorts and merges them. A range that
/// reaches the recording's end is left open, so that it takes in what happens at that instant.
pub(super) fn merge(ranges: &[Range<u64>], kept: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
    let (first, last) = kept.first().zip(kept.last()).ok_or(Error::NothingKept)?;
    let mut checked = Vec::new();
    for range in ranges {
        let empty =
            || relog_replay::Error::EmptyRange { range: range.clone(), kept: kept.to_vec() };
        if range.is_empty() {
            return Err(empty().into());
        }
        let start = if range.start == 0 { first.start } else { kept_time(range.start, kept)? };
        let end = if range.end == u64::MAX { last.end } else { kept_time(range.end, kept)? };
        if !kept.iter().any(|interval| interval.start.max(start) < interval.end.min(end)) {
            return Err(empty().into());
        }
        checked.push(start..if end == last.end { u64::MAX } else { end });
    }
    checked.sort_by_key(|range| range.start);
    checked.dedup_by(|next, earlier| {
        let touches = next.start <= earlier.end;
        if touches {
            earlier.end = earlier.end.max(next.end);
        }
        touches
    });
    Ok(checked)
}

/// Has a replay stop at each edge of some ranges.
pub(super) struct Window<'a> {
    /// The range that the replay is in or before, and the later ones.
    ranges: &'a [Range<u64>],
    inside: bool,
}

impl<'a> Window<'a> {
    pub fn new(ranges: &'a [Range<u64>], replay: &mut Replay) -> Self {
        let window = Self { ranges, inside: false };
        window.set_alarm(replay);
        window
    }

    pub fn is_inside(&self) -> bool {
        self.inside
    }

    pub fn is_over(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Crosses the edge that the replay has stopped at.
    pub fn cross(&mut self, replay: &mut Replay) {
        self.ranges = &self.ranges[usize::from(self.inside)..];
        self.inside = !self.inside;
        self.set_alarm(replay);
    }

    /// Opens the recording anew if that spares replaying at least the time between two checkpoints
    /// on the way to the next range.
    pub fn leap(&self, replay: &Replay) -> Result<Option<Replay>> {
        let Some(next) = self.ranges.first().filter(|_| !self.inside) else { return Ok(None) };
        let (recording, gap) = (replay.recording(), replay.time()..next.start);
        if recording.states().iter().filter(|state| gap.contains(&state.time)).nth(1).is_none() {
            return Ok(None);
        }
        let mut later = Replay::open(recording, next.start - 1)?;
        self.set_alarm(&mut later);
        Ok(Some(later))
    }

    fn set_alarm(&self, replay: &mut Replay) {
        let next = self.ranges.first();
        replay.stop_at_time(next.map(|range| if self.inside { range.end } else { range.start }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    fn merged(ranges: &[(u64, u64)]) -> std::result::Result<String, String> {
        let range = |&(start, end): &(u64, u64)| start * SECOND..end.saturating_mul(SECOND);
        let kept = [(1, 10), (20, 30)].each_ref().map(range);
        let ranges = merge(&ranges.iter().map(range).collect::<Vec<_>>(), &kept);
        ranges
            .map(|ranges| relog_replay::time::ranges_text(&ranges))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn overlapping_ranges_merge_and_open_ends_are_clipped() {
        assert_eq!(merged(&[(5, 7), (0, 3), (6, 21), (3, 4)]).unwrap(), "1..4, 5..21");
        assert_eq!(merged(&[(25, u64::MAX), (22, 30)]).unwrap(), "22..");
    }

    #[test]
    fn a_range_without_kept_time_is_refused() {
        for range in [(3, 3), (4, 2), (10, 20)] {
            assert!(merged(&[range]).unwrap_err().ends_with("within 1..10, 20..30"));
        }
        for range in [(15, 25), (2, 31)] {
            assert!(merged(&[range]).unwrap_err().ends_with("which keeps 1..10, 20..30"));
        }
    }
}
