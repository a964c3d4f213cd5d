//! Parsers for TIME, RANGE, SIZE and `[ADDR:]PORT`, to use as clap's `value_parser`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    ops::Range,
};

use relog_recording::Reader;
use relog_replay::{BadPosition, Moment};

use crate::clock::{Clock, ClockTime};

const SECOND: u64 = 1_000_000_000;

/// A TIME, in nanoseconds.
pub fn time(text: &str) -> Result<u64, String> {
    let scaled = scale(text, |unit| match unit {
        "ns" => Some(1),
        "us" => Some(1_000),
        "ms" => Some(1_000_000),
        "" | "s" => Some(SECOND),
        "m" => Some(60 * SECOND),
        "h" => Some(3600 * SECOND),
        _ => None,
    });
    scaled.ok_or_else(|| "a time looks like 1.5, 1.5s, 250ms, 2m or 1h".into())
}

/// A TIME that is longer than zero.
pub fn duration(text: &str) -> Result<u64, String> {
    Some(time(text)?).filter(|&time| time > 0).ok_or_else(|| "it must be longer than 0".into())
}

/// A TIME that names an instant, and so may be a position, where there is no recording for a clock.
pub fn moment(text: &str) -> Result<Moment, String> {
    if text.starts_with('@') {
        text.parse().map(Moment::Position).map_err(|error: BadPosition| error.to_string())
    } else {
        time(text).map(Moment::Time).map_err(|hint| hint + ", or is a position such as @81234")
    }
}

/// A TIME that names an instant, and may be a clock time. Only a recording can place that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Moment(Moment),
    Clock(ClockTime),
}

impl When {
    /// The instant, which if it is a clock time must lie between the recording's ends.
    pub fn within(self, recording: &Reader) -> Result<Moment, String> {
        self.place(recording, |time, extent| (extent.start..=extent.end).contains(&time))
    }

    /// `fits` judges a clock time, as a guest time, against the recording's extent.
    fn place(
        self,
        recording: &Reader,
        fits: fn(i128, Range<i128>) -> bool,
    ) -> Result<Moment, String> {
        let time = match self {
            Self::Moment(moment) => return Ok(moment),
            Self::Clock(time) => time,
        };
        let clock = Clock::of(recording)?;
        let (time, extent) = (clock.guest_time(time)?, clock.extent());
        if !fits(time, extent.start.into()..extent.end.into()) {
            return Err(format!("that clock time is not within {} (UTC)", clock.span()));
        }
        Ok(Moment::Time(time.clamp(0, u64::MAX.into()) as u64))
    }
}

/// Offsets `A..B`, from one byte up to another. Either may be left out.
pub fn bytes(text: &str) -> Result<Range<u64>, String> {
    let offset = |text: &str, open| if text.is_empty() { Some(open) } else { text.parse().ok() };
    let range = text.split_once("..").and_then(|(a, b)| Some(offset(a, 0)?..offset(b, u64::MAX)?));
    match range.ok_or("bytes look like 0..100, 4096.. or ..100")? {
        Range { start, end } if start >= end => {
            Err(format!("that range is empty; {start}..{} is one byte", start.saturating_add(1)))
        }
        range => Ok(range),
    }
}

/// A TIME of any kind.
pub fn when(text: &str) -> Result<When, String> {
    if !text.contains(':') {
        return moment(text).map(When::Moment);
    }
    let hint = "a clock time looks like 16:37:13.476, 16:37:13+01:00 or 2026-12-25T16:37:13Z";
    Ok(When::Clock(ClockTime::parse(text).ok_or(hint)?))
}

/// A TIME in `recording` that is no position, in guest nanoseconds.
pub fn time_within(text: &str, recording: &Reader) -> Result<u64, String> {
    match when(text)?.within(recording)? {
        Moment::Time(time) => Ok(time),
        Moment::Position(_) => time(text),
    }
}

/// A RANGE. An end that is left out is [`Moment::START`] or [`Moment::END`].
pub fn range(text: &str) -> Result<Range<When>, String> {
    let hint = "a range looks like 1..2.5, 90s.., ..1m, 16:37:13..16:37:15 or @81234..@90000";
    let (start, end) = text.split_once("..").ok_or(hint)?;
    let side = |text: &str, open| if text.is_empty() { Ok(When::Moment(open)) } else { when(text) };
    let range = side(start, Moment::START)?..side(end, Moment::END)?;
    if let (When::Moment(start), When::Moment(end)) = (range.start, range.end) {
        check_order(&(start..end))?;
    }
    Ok(range)
}

/// Places a RANGE in a recording. It may reach past either end.
pub fn range_within(range: &Range<When>, recording: &Reader) -> Result<Range<Moment>, String> {
    let start = range.start.place(recording, |time, extent| time <= extent.end)?;
    let end = range.end.place(recording, |time, extent| time > extent.start)?;
    check_order(&(start..end))?;
    Ok(start..end)
}

fn check_order(range: &Range<Moment>) -> Result<(), String> {
    let is_empty = match (range.start, range.end) {
        (Moment::Time(start), Moment::Time(end)) => start >= end,
        (Moment::Position(start), Moment::Position(end)) => start >= end,
        // Only a replay can tell.
        _ => false,
    };
    if is_empty { Err("a range must end after it starts".into()) } else { Ok(()) }
}

/// A SIZE, in bytes. All units are powers of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    let scaled = scale(text, |unit| {
        let unit = unit.to_ascii_lowercase();
        let prefix = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(&unit);
        ["", "k", "m", "g", "t"].iter().position(|&known| known == prefix).map(|n| 1 << (10 * n))
    });
    scaled.ok_or_else(|| "a size looks like 512M, 1G or 1.5GiB".into())
}

/// `[ADDR:]PORT`, on the loopback address by default.
pub fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse();
    let local = port.map(|port| SocketAddr::new(Ipv4Addr::LOCALHOST.into(), port));
    local.or_else(|_| text.parse()).map_err(|_| "an address looks like 8080 or 0.0.0.0:8080".into())
}

/// A decimal number times its unit, without rounding errors.
fn scale(text: &str, unit: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = u128::from(unit(&text[number.len()..])?);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = [whole, fraction].concat();
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let scaled = digits.parse::<u128>().ok()?.checked_mul(unit)?;
    (scaled / 10u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_ranges() {
        let good = ["1.5", "1.5s", "1500ms", "0.025m", "1.500000000"];
        assert_eq!(good.map(time), [const { Ok(1_500_000_000) }; 5]);
        for bad in ["", "s", "-1", "+1", "1e3", "1.2.3", "1 s", "5d", "nan", "9999999h"] {
            assert!(time(bad).is_err(), "{bad}");
        }
        assert!(duration("0s").is_err());
        let moments = |range: Range<Moment>| Ok(When::Moment(range.start)..When::Moment(range.end));
        let times = |range| moments(relog_replay::time::moments(&range));
        assert_eq!(range("250ms..1h"), times(SECOND / 4..3600 * SECOND));
        assert_eq!(range("..2"), times(0..2 * SECOND));
        assert_eq!(range("1.5.."), times(3 * SECOND / 2..u64::MAX));
        assert_eq!(range("@7..2"), moments(moment("@7").unwrap()..Moment::Time(2 * SECOND)));
        for bad in ["2..1", "2", "@2..@2", "@..@2", "@1.5..", "16:37.."] {
            assert!(range(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn sizes() {
        let good = ["1G", "1GiB", "1024m", "1gb", "1048576K", "1073741824"];
        assert_eq!(good.map(size), [const { Ok(1 << 30) }; 6]);
        assert!(["G", "1X", "-1G", "99999999999T"].map(size).iter().all(Result::is_err));
    }

    #[test]
    fn addresses() {
        assert_eq!(socket_address("80").unwrap().to_string(), "127.0.0.1:80");
        assert_eq!(socket_address("[::1]:80").unwrap().to_string(), "[::1]:80");
        assert!(socket_address("70000").is_err());
    }
}
