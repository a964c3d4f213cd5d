//! Positions, which name the instants of a recording, and the ways to ask for one.

use std::fmt;
use std::str::FromStr;

use relog_machine::event::MAX_BURST;
use serde::{Deserialize, Serialize};

use crate::Seconds;

/// An instant of a recording: the same in every replay of the file, from whichever checkpoint.
///
/// In an excerpt it is the count of instructions since the start. An original has no such count,
/// because KVM counts nothing. Its positions are decimal numbers of two parts:
///
/// ```text
/// 81234567 0000001500
/// ticks    user instructions since the last tick, in ten digits; zero in kernel mode
/// ```
///
/// Positions never fall during a replay, and every instruction raises them. In an original they
/// also rise without one, when the guest idles or an event interrupts user mode.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Position(u128);

impl Position {
    /// Not after any instant.
    pub const START: Self = Self(0);
    /// After every instant.
    pub const END: Self = Self(u128::MAX);

    /// What a tick adds to the position of an original.
    const TICK: u64 = 10_000_000_000;

    /// The position of an excerpt after this many instructions.
    pub fn from_count(count: u64) -> Self {
        Self(count.into())
    }

    /// The instructions that an excerpt has run here, or `u64::MAX` if none has that many.
    pub fn count(self) -> u64 {
        self.0.try_into().unwrap_or(u64::MAX)
    }

    /// The position of an original, `burst` user instructions after a tick.
    pub(crate) fn from_ticks(ticks: u64, burst: u64) -> Self {
        const { assert!(MAX_BURST < Self::TICK) };
        Self(u128::from(ticks) * u128::from(Self::TICK) + u128::from(burst))
    }

    /// Of a position in an original: its ticks, and the instructions since the last.
    pub fn ticks_and_burst(self) -> (u64, u64) {
        let tick = u128::from(Self::TICK);
        ((self.0 / tick).try_into().unwrap_or(u64::MAX), (self.0 % tick) as u64)
    }

    /// Whether an original can have this position. It boots in kernel mode, so it has none between
    /// its start and its first tick, which is where most positions of excerpts would fall.
    pub fn suits_original(self) -> bool {
        self == Self::START || self.0 >= Self::TICK.into()
    }
}

/// As the command line takes it: `@N`.
impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("@{}", self.0))
    }
}

/// The text is not `@` and a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a position looks like @81234")]
pub struct BadPosition;

impl FromStr for Position {
    type Err = BadPosition;

    fn from_str(text: &str) -> Result<Self, BadPosition> {
        let digits = text.strip_prefix('@').ok_or(BadPosition)?;
        digits.parse().map(Self).or(Err(BadPosition))
    }
}

/// An instant as a user names it. Only a replay can put a time and a position in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Moment {
    /// Before the first thing that happens at this guest time, in nanoseconds, or later.
    Time(u64),
    /// Before the first instruction at this position or a later one.
    Position(Position),
}

impl Moment {
    /// The open start of a range.
    pub const START: Self = Self::Time(0);
    /// The open end of a range.
    pub const END: Self = Self::Time(u64::MAX);
}

/// As the command line takes it.
impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time(time) => Seconds(*time).fmt(f),
            Self::Position(position) => position.fmt(f),
        }
    }
}

/// When something happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timestamp {
    /// The position.
    pub position: Position,
    /// The guest's time, in nanoseconds.
    pub time: u64,
}

impl Timestamp {
    /// Whether this is at `moment` or after it.
    pub fn has_reached(self, moment: Moment) -> bool {
        match moment {
            Moment::Time(time) => self.time >= time,
            Moment::Position(position) => self.position >= position,
        }
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "position {} (time {})", self.position.0, Seconds(self.time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_sort_by_tick_and_survive_printing() {
        let parts = [(0, 0), (1, 0), (1, MAX_BURST), (2, 0), (u64::MAX, MAX_BURST)];
        let positions = parts.map(|(ticks, burst)| Position::from_ticks(ticks, burst));
        assert!(positions.is_sorted_by(|a, b| a < b));
        assert_eq!(positions.map(Position::ticks_and_burst), parts);
        assert_eq!(positions.map(|it| it.to_string().parse::<Position>().unwrap()), positions);
        assert_eq!(Position::from_ticks(7, 15).to_string(), "@70000000015");
        for bad in ["", "@", "12", "@-1", "@1.5", "@1s", &format!("@{}0", u128::MAX)] {
            assert_eq!(bad.parse::<Position>(), Err(BadPosition), "{bad}");
        }
    }
}
