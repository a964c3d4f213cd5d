//! Guest times in messages, and against the intervals that a recording keeps.

use std::fmt;
use std::ops::Range;

use crate::{Error, Moment, Result};

const SECOND: u64 = 1_000_000_000;
/// A time this close to a kept interval counts as its edge, since listings round times.
const ROUNDING: u64 = 1_000_000;
/// A message lists at most this many intervals.
const LISTED: usize = 12;

/// Shows guest nanoseconds as the seconds that a TIME takes, exactly and without trailing zeros.
#[derive(Clone, Copy, Debug)]
pub struct Seconds(pub u64);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{}.{:09}", self.0 / SECOND, self.0 % SECOND);
        f.pad(text.trim_end_matches('0').trim_end_matches('.'))
    }
}

/// A RANGE as the command line takes it.
pub fn range_text(range: &Range<Moment>) -> String {
    match range.end {
        Moment::END => format!("{}..", range.start),
        end => format!("{}..{end}", range.start),
    }
}

/// A range of times, as one of moments.
pub fn moments(times: &Range<u64>) -> Range<Moment> {
    Moment::Time(times.start)..Moment::Time(times.end)
}

/// Several ranges, for a message.
pub fn ranges_text(ranges: &[Range<u64>]) -> String {
    let listed = ranges.iter().take(LISTED);
    let mut texts: Vec<String> = listed.map(|range| range_text(&moments(range))).collect();
    if ranges.len() > LISTED {
        texts.push(format!("and {} more", ranges.len() - LISTED));
    }
    if texts.is_empty() { "nothing".into() } else { texts.join(", ") }
}

/// `time` if it lies in one of the `kept` intervals of a summary, or the edge that it was rounded
/// from. Any other time is an error that lists the intervals.
pub fn kept_time(time: u64, kept: &[Range<u64>]) -> Result<u64> {
    kept.iter()
        .map(|interval| time.max(interval.start).min(interval.end))
        .min_by_key(|nearest| nearest.abs_diff(time))
        .filter(|nearest| nearest.abs_diff(time) <= ROUNDING)
        .ok_or_else(|| Error::NotKept { time, kept: kept.to_vec() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_in_a_gap_is_refused_with_the_kept_intervals() {
        let kept = [SECOND..2 * SECOND, 3_500_000_000..10 * SECOND];
        assert_eq!(kept_time(SECOND + 1, &kept).unwrap(), SECOND + 1);
        assert_eq!(kept_time(2 * SECOND + 400, &kept).unwrap(), 2 * SECOND);
        assert_eq!(
            kept_time(3 * SECOND, &kept).unwrap_err().to_string(),
            "time 3 is not in the recording, which keeps 1..2, 3.5..10"
        );
    }
}
