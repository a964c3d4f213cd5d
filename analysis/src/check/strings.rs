//! The bytes that a string function's result depends on.

use std::ops::Range;

use super::functions::span;

/// Fills a buffer from an address, and returns how many leading bytes there are.
pub type Read<'a> = &'a dyn Fn(u64, &mut [u8]) -> usize;

/// How far a function goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scan {
    /// The size of a character.
    pub unit: usize,
    pub until: Until,
    /// The argument that says how many characters it takes at most.
    pub limit: Option<usize>,
}

/// The last character that is needed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Until {
    /// None is certain to be.
    Unknown,
    /// The null of the first argument.
    End,
    /// The null of the second.
    EndOfSource,
    /// The same, and the start of the first argument is needed too.
    EndOfPattern,
    /// The one in the first argument that equals the second.
    Wanted,
    WantedOrEnd,
    /// The one in which the first two arguments differ.
    Difference,
    DifferenceOrEnd,
    /// The same, whatever the case.
    OtherLetterOrEnd,
}

impl Scan {
    /// What a short comparison can need at most, which takes no reading.
    pub fn bounds(self, arguments: [u64; 3]) -> Option<[Range<u64>; 2]> {
        const SHORT: u64 = 4096;
        let length = Some(arguments[self.limit?]).filter(|&it| it <= SHORT)? * self.unit as u64;
        (self.until == Until::Difference).then(|| [0, 1].map(|it| span(arguments[it], length)))
    }

    /// What a call needs of its first argument, and of its second.
    pub fn needs(self, arguments: [u64; 3], read: Read) -> [Range<u64>; 2] {
        let [first, second, _] = arguments;
        let limit = self.limit.map_or(usize::MAX, |index| arguments[index] as usize);
        let text = |at| characters(at, self.unit, read).take(limit);
        let wanted = if self.unit == 1 { u32::from(second as u8) } else { second as u32 };
        let lower = |character: u32| (character as u8).to_ascii_lowercase();
        let pairs = || text(first).zip(text(second));
        let lengths = match self.until {
            Until::Unknown => [0, 0],
            Until::End => [count_to(text(first), |it| it == 0), 0],
            Until::EndOfSource => [0, count_to(text(second), |it| it == 0)],
            Until::EndOfPattern => [1, count_to(text(second), |it| it == 0)],
            Until::Wanted => [count_to(text(first), |it| it == wanted), 0],
            Until::WantedOrEnd => [count_to(text(first), |it| it == wanted || it == 0), 0],
            Until::Difference => [count_to(pairs(), |(a, b)| a != b); 2],
            Until::DifferenceOrEnd => [count_to(pairs(), |(a, b)| a != b || a == 0); 2],
            Until::OtherLetterOrEnd => {
                [count_to(pairs(), |(a, b)| lower(a) != lower(b) || a == 0); 2]
            }
        };
        [0, 1].map(|index| span(arguments[index], lengths[index] * self.unit as u64))
    }
}

/// How many items there are up to and including the last.
fn count_to<T>(items: impl Iterator<Item = T>, is_last: impl Fn(T) -> bool) -> u64 {
    let mut count = 0;
    for item in items {
        count += 1;
        if is_last(item) {
            break;
        }
    }
    count
}

/// The characters from an address on, as far as there is memory.
fn characters(mut at: u64, unit: usize, read: Read) -> impl Iterator<Item = u32> {
    let (mut buffer, mut unread) = ([0; 64], 0..0);
    std::iter::from_fn(move || {
        if unread.len() < unit {
            unread = 0..read(at, &mut buffer);
        }
        let bytes = buffer[unread.clone()].get(..unit)?;
        unread.start += unit;
        at = at.wrapping_add(unit as u64);
        Some(bytes.iter().rfold(0, |character, &byte| character << 8 | u32::from(byte)))
    })
}
