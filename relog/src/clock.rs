//! Clock times, as a line of a log has them, against the guest times of a recording.
//!
//! The guest's clock is set from the host's when it boots, and the header keeps that instant. Clock
//! times are in UTC, as the guest's are, unless they give an offset.

use std::{
    ops::Range,
    time::{Duration, UNIX_EPOCH},
};

use relog_recording::Reader;

const SECOND: i128 = 1_000_000_000;
const DAY: i128 = 24 * 3600 * SECOND;
const FIRST_DAY: &str = "1970-01-02";
/// Where the time of day is in an RFC 3339 text, with its point.
const TIME_OF_DAY: Range<usize> = 11..20;

/// A clock time as the user gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClockTime {
    /// Nanoseconds since 1970.
    Dated(i128),
    /// Nanoseconds since some midnight.
    OfDay(i128),
}

impl ClockTime {
    /// Reads `16:37:13.476` or `2026-12-25T16:37:13`, either with `Z` or an offset such as `+01:00`.
    pub fn parse(text: &str) -> Option<Self> {
        let (local, offset) = split_offset(text)?;
        let since_1970 = |text: &str| {
            let time = humantime::parse_rfc3339_weak(text).ok()?.duration_since(UNIX_EPOCH).ok()?;
            Some(time.as_nanos() as i128 - offset)
        };
        let of_day =
            || Some(Self::OfDay(since_1970(&format!("{FIRST_DAY}T{local}"))?.rem_euclid(DAY)));
        since_1970(local).map(Self::Dated).or_else(of_day)
    }
}

/// The text without its offset from UTC, and that offset.
fn split_offset(text: &str) -> Option<(&str, i128)> {
    let split = text.len().checked_sub("+01:00".len()).and_then(|at| text.split_at_checked(at));
    let Some((local, offset)) = split.filter(|(_, offset)| offset.starts_with(['+', '-'])) else {
        return Some((text, 0));
    };
    let (hours, minutes) = offset[1..].split_once(':')?;
    let part = |text: &str, limit| text.parse::<u8>().ok().filter(|&n| n < limit).map(i128::from);
    let size = (60 * part(hours, 24)? + part(minutes, 60)?) * 60 * SECOND;
    Some((local, if offset.starts_with('-') { -size } else { size }))
}

/// The clock of one recording.
pub struct Clock {
    /// Nanoseconds since 1970 at guest time zero.
    started: u64,
    /// The guest times from its first kept instant to its last.
    extent: Range<u64>,
}

impl Clock {
    pub fn of(recording: &Reader) -> Result<Self, &'static str> {
        let lack = "it has no clock times, as in format version 1 or after redaction; use seconds";
        Ok(Self {
            started: recording.header().started.ok_or(lack)?,
            extent: recording.summary().extent(),
        })
    }

    /// The guest time of `time`, which is negative before the boot. A time of day means the day on
    /// which it is nearest to the recording.
    pub fn guest_time(&self, time: ClockTime) -> Result<i128, String> {
        let started = i128::from(self.started);
        let since_midnight = match time {
            ClockTime::Dated(time) => return Ok(time - started),
            ClockTime::OfDay(time) => time,
        };
        let (start, end) = (i128::from(self.extent.start), i128::from(self.extent.end));
        let first = start + (since_midnight - started - start).rem_euclid(DAY);
        if first + DAY <= end {
            return Err(format!(
                "that time of day comes more than once in {}; add the date",
                self.span()
            ));
        }
        let is_nearer_before = start - (first - DAY) < first - end;
        Ok(if is_nearer_before { first - DAY } else { first })
    }

    /// The guest times from the recording's first kept instant to its last.
    pub fn extent(&self) -> &Range<u64> {
        &self.extent
    }

    /// The same, as a RANGE of clock times.
    pub fn span(&self) -> String {
        format!("{}..{}", self.dated(self.extent.start), self.dated(self.extent.end))
    }

    /// A guest time in the form of RFC 3339.
    pub fn dated(&self, time: u64) -> String {
        let since_1970 = Duration::from_nanos(self.started) + Duration::from_nanos(time);
        humantime::format_rfc3339_nanos(UNIX_EPOCH + since_1970).to_string()
    }

    /// A guest time as a time of day, with up to nine decimals.
    pub fn time_of_day(&self, time: u64, decimals: usize) -> String {
        self.dated(time)[TIME_OF_DAY.start..TIME_OF_DAY.end + decimals].into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A clock that starts ten seconds before 2026-12-26.
    fn clock(seconds: u64) -> Clock {
        Clock { started: 1_798_243_190 * SECOND as u64, extent: 0..seconds * SECOND as u64 }
    }

    #[test]
    fn every_form_names_the_same_instant_even_across_midnight() {
        let milliseconds =
            |text| clock(60).guest_time(ClockTime::parse(text).unwrap()).unwrap() / 1_000_000;
        for text in [
            "00:00:03.476",
            "00:00:03.476Z",
            "01:30:03.476+01:30",
            "2026-12-26T00:00:03.476Z",
            "2026-12-26 00:00:03.476",
            "2026-12-25T19:00:03.476-05:00",
        ] {
            assert_eq!(milliseconds(text), 13_476, "{text}");
        }
        assert_eq!(
            ["23:59:55", "23:59:40", "00:10:00"].map(milliseconds),
            [5000, -10_000, 610_000]
        );
        assert_eq!(clock(60).time_of_day(13_476_000_001, 3), "00:00:03.476");
        assert_eq!(clock(60).dated(1), "2026-12-25T23:59:50.000000001Z");
    }

    #[test]
    fn what_is_unclear_is_refused() {
        for text in
            ["16:37", "25:00:00", "16:37:13+1", "16:37:13+25:00", "2026-12-25", "é:é:é", ":"]
        {
            assert_eq!(ClockTime::parse(text), None, "{text}");
        }
        let noon = ClockTime::parse("12:00:00").unwrap();
        assert!(clock(2 * 24 * 3600).guest_time(noon).unwrap_err().contains("add the date"));
    }
}
