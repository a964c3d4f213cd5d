//! The real-time clock (MC146818). It tells the time in BCD and 24-hour form; it cannot be set by
//! the guest, and has no alarm.

use relog_recording::mirror;
use relog_recording::wire::v1;

use crate::layout::RTC_CENTURY;

const SECONDS: u8 = 0;
const MINUTES: u8 = 2;
const HOURS: u8 = 4;
const WEEKDAY: u8 = 6;
const DAY: u8 = 7;
const MONTH: u8 = 8;
const YEAR: u8 = 9;
const STATUS_A: u8 = 0xa;
const STATUS_B: u8 = 0xb;
const STATUS_D: u8 = 0xd;
/// The oscillator runs, and no update is in progress.
const A_RUNNING: u8 = 0x26;
const B_24_HOURS: u8 = 0x02;
const D_BATTERY_GOOD: u8 = 0x80;
const INDEX_NMI_DISABLE: u8 = 0x80;
const SECONDS_PER_DAY: u64 = 24 * 60 * 60;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Rtc {
    index: u8,
    /// The wall-clock time at guest time zero, in nanoseconds since 1970.
    origin: u64,
}

impl Rtc {
    pub fn set(&mut self, wall_clock: u64, now: u64) {
        self.origin = wall_clock.wrapping_sub(now);
    }

    pub fn origin(&self) -> u64 {
        self.origin
    }

    pub fn select(&mut self, index: u8) {
        self.index = index & !INDEX_NMI_DISABLE;
    }

    pub fn read(&self, now: u64) -> u8 {
        let seconds = self.origin.wrapping_add(now) / 1_000_000_000;
        let days = seconds / SECONDS_PER_DAY;
        let (year, month, day) = date(days);
        match self.index {
            SECONDS => bcd(seconds % 60),
            MINUTES => bcd(seconds / 60 % 60),
            HOURS => bcd(seconds / 3600 % 24),
            // Sunday is 1, and 1970 began on a Thursday.
            WEEKDAY => bcd((days + 4) % 7 + 1),
            DAY => bcd(day),
            MONTH => bcd(month),
            YEAR => bcd(year % 100),
            RTC_CENTURY => bcd(year / 100),
            STATUS_A => A_RUNNING,
            STATUS_B => B_24_HOURS,
            STATUS_D => D_BATTERY_GOOD,
            _ => 0,
        }
    }
}

fn bcd(value: u64) -> u8 {
    (value / 10 * 16 + value % 10) as u8
}

/// The year, month and day that lie `days` after the start of 1970.
fn date(mut days: u64) -> (u64, u64, u64) {
    let (mut year, mut month) = (1970_u64, 1);
    loop {
        let length = match month {
            2 if year % 4 == 0 && (year % 100 != 0 || year % 400 == 0) => 29,
            2 => 28,
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < length {
            return (year, month, days + 1);
        }
        days -= length;
        (year, month) = (year + month / 12, month % 12 + 1);
    }
}

mirror! {
    struct Rtc = v1::Rtc { index, origin }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_runs_with_guest_time_through_a_leap_day() {
        let mut rtc = Rtc::default();
        // 2024-02-28 23:59:58, a Wednesday.
        rtc.set(1_709_164_798 * 1_000_000_000, 500);
        let mut read = |now| {
            [RTC_CENTURY, YEAR, MONTH, DAY, HOURS, MINUTES, SECONDS, WEEKDAY].map(|index| {
                rtc.select(index);
                rtc.read(now)
            })
        };
        assert_eq!(read(500), [0x20, 0x24, 0x02, 0x28, 0x23, 0x59, 0x58, 4]);
        assert_eq!(read(2_000_000_500), [0x20, 0x24, 0x02, 0x29, 0, 0, 0, 5]);
    }
}
