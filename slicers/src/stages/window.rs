//! The ranges that a slice keeps, and where a replay is among them.

use std::ops::Range;

use relog_recording::Reader;
use relog_replay::{Moment, Position, Replay, kept_time};

use crate::error::{Error, Result};

/// An end of a range. Unlike moments, edges have an order: a position falls after the cut for the
/// time that the replay shows there, and before the cut for the next nanosecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Edge {
    pub time: u64,
    position: Option<Position>,
}

impl Edge {
    pub const END: Self = Self::at_time(u64::MAX);

    pub const fn at_time(time: u64) -> Self {
        Self { time, position: None }
    }

    /// Replays to `position` from the nearest checkpoint, to learn its time.
    fn at_position(recording: &Reader, position: Position) -> Result<Self> {
        let replay = Replay::at(recording, Moment::Position(position))?;
        Ok(Self { time: replay.time(), position: Some(replay.position()) })
    }

    /// A time at which to open the recording so as not to miss the edge.
    pub fn time_before(self) -> u64 {
        self.time.saturating_sub(self.position.is_some().into())
    }

    /// The first time whose cut is not before the edge.
    pub fn time_after(self) -> u64 {
        self.time.saturating_add(self.position.is_some().into())
    }

    fn moment(self) -> Moment {
        self.position.map_or(Moment::Time(self.time), Moment::Position)
    }
}

/// Checks ranges against a recording, and sorts and merges them.
pub(super) fn resolve(ranges: &[Range<Moment>], recording: &Reader) -> Result<Vec<Range<Edge>>> {
    let locate = |position| Edge::at_position(recording, position);
    merge(ranges, &recording.summary().intervals, locate)
}

/// A range that reaches the last `kept` time is left open, so that it takes in what happens at
/// that instant.
fn merge(
    ranges: &[Range<Moment>],
    kept: &[Range<u64>],
    locate: impl Fn(Position) -> Result<Edge>,
) -> Result<Vec<Range<Edge>>> {
    let (first, last) = kept.first().zip(kept.last()).ok_or(Error::NothingKept)?;
    let edge = |moment| match moment {
        Moment::START => Ok(Edge::at_time(first.start)),
        Moment::END => Ok(Edge::at_time(last.end)),
        Moment::Time(time) => Ok(Edge::at_time(kept_time(time, kept)?)),
        Moment::Position(position) => locate(position),
    };
    let mut checked = Vec::new();
    for range in ranges {
        let (start, end) = (edge(range.start)?, edge(range.end)?);
        let open_end = if end == Edge::at_time(last.end) { Edge::END } else { end };
        let keeps_something = match (start.position, end.position) {
            (None, None) => kept.iter().any(|it| it.start.max(start.time) < it.end.min(end.time)),
            _ => start < open_end,
        };
        if !keeps_something {
            let (range, kept) = (range.clone(), kept.to_vec());
            return Err(relog_replay::Error::EmptyRange { range, kept }.into());
        }
        checked.push(start..open_end);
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
pub(crate) struct Window<'a> {
    /// The range that the replay is in or before, and the later ones.
    ranges: &'a [Range<Edge>],
    inside: bool,
}

impl<'a> Window<'a> {
    pub fn new(ranges: &'a [Range<Edge>], replay: &mut Replay) -> Self {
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
        let (recording, gap) = (replay.recording(), replay.time()..next.start.time);
        let mut passed = recording.states().iter().filter(|state| gap.contains(&state.time));
        if passed.nth(1).is_none() || recording.header().origin == relog_recording::Origin::Excerpt
        {
            return Ok(None);
        }
        let mut later = Replay::open(recording, next.start.time - 1)?;
        self.set_alarm(&mut later);
        Ok(Some(later))
    }

    fn set_alarm(&self, replay: &mut Replay) {
        let next = self.ranges.first();
        let edge = next.map(|range| if self.inside { range.end } else { range.start });
        replay.stop_at(edge.map(Edge::moment));
    }
}

#[cfg(test)]
mod tests {
    use relog_replay::time::range_text;

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    /// Ten positions pass in each second.
    fn merged_moments(ranges: &[Range<Moment>]) -> std::result::Result<String, String> {
        let kept = [SECOND..10 * SECOND, 20 * SECOND..30 * SECOND];
        let locate = |at: Position| Ok(Edge { time: at.count() / 10 * SECOND, position: Some(at) });
        let ranges = merge(ranges, &kept, locate).map_err(|error| error.to_string())?;
        let text = |range: &Range<Edge>| range_text(&(range.start.moment()..range.end.moment()));
        Ok(ranges.iter().map(text).collect::<Vec<_>>().join(", "))
    }

    fn time(seconds: u64) -> Moment {
        Moment::Time(seconds.saturating_mul(SECOND))
    }

    fn merged(ranges: &[(u64, u64)]) -> std::result::Result<String, String> {
        let ranges: Vec<_> = ranges.iter().map(|&(start, end)| time(start)..time(end)).collect();
        merged_moments(&ranges)
    }

    #[test]
    fn times_and_positions_merge_in_one_order() {
        let at = |count| Moment::Position(Position::from_count(count));
        let ranges = [at(53)..at(55), time(2)..at(31), at(25)..time(4), at(51)..at(52)];
        assert_eq!(merged_moments(&ranges).unwrap(), "2..4, @51..@52, @53..@55");
        assert!(merged_moments(&[at(51)..time(5)]).unwrap_err().contains("@51..5 is empty"));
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
