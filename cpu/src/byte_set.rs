//! Sets of the bytes of one page.

use std::ops::{BitAnd, BitOr, Not, Range};
use std::{array, fmt, iter};

use bytemuck::{Pod, Zeroable};

use crate::{PAGE_SIZE, Page, PageBits};

const BITS: usize = u64::BITS as usize;
const WORDS: usize = PAGE_SIZE / BITS;

/// Some of the offsets in a page. Offsets beyond the page are never members.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct ByteSet([u64; WORDS]);

impl ByteSet {
    /// No byte.
    pub const EMPTY: Self = Self([0; WORDS]);
    /// Every byte.
    pub const FULL: Self = Self([u64::MAX; WORDS]);

    /// The bytes of one range.
    pub fn of(range: Range<usize>) -> Self {
        let mut set = Self::EMPTY;
        set.insert(range);
        set
    }

    /// The offsets for which `member` holds.
    pub fn from_fn(mut member: impl FnMut(usize) -> bool) -> Self {
        Self(array::from_fn(|word| {
            (0..BITS).fold(0, |bits, bit| bits | u64::from(member(word * BITS + bit)) << bit)
        }))
    }

    /// The offsets at which two pages differ.
    pub fn differences(one: &Page, other: &Page) -> Self {
        let (one, other) = (one.as_chunks::<BITS>().0, other.as_chunks::<BITS>().0);
        Self(array::from_fn(|word| {
            let (one, other) = (&one[word], &other[word]);
            if one == other {
                return 0;
            }
            let words = one.as_chunks().0.iter().zip(other.as_chunks().0).rev();
            words.fold(0, |bits, (&one, &other)| {
                bits << 8 | nonzero_bytes(u64::from_le_bytes(one) ^ u64::from_le_bytes(other))
            })
        }))
    }

    /// The offsets at which a page is not zero.
    pub fn nonzero(page: &Page) -> Self {
        Self::differences(page, &[0; PAGE_SIZE])
    }

    /// Whether there is no member.
    pub fn is_empty(&self) -> bool {
        *self == Self::EMPTY
    }

    /// Whether every byte is a member.
    pub fn is_full(&self) -> bool {
        *self == Self::FULL
    }

    /// Whether the byte at `offset` is a member.
    #[inline]
    pub fn contains(&self, offset: usize) -> bool {
        self.0.get(offset / BITS).is_some_and(|word| word >> (offset % BITS) & 1 != 0)
    }

    /// Whether every byte of `range` that lies in the page is a member.
    #[inline]
    pub fn covers(&self, range: Range<usize>) -> bool {
        masks(range).all(|(word, mask)| self.0[word] & mask == mask)
    }

    /// Whether any byte of `range` is a member.
    #[inline]
    pub fn intersects(&self, range: Range<usize>) -> bool {
        masks(range).any(|(word, mask)| self.0[word] & mask != 0)
    }

    /// Adds a range.
    #[inline]
    pub fn insert(&mut self, range: Range<usize>) {
        masks(range).for_each(|(word, mask)| self.0[word] |= mask);
    }

    /// Takes a range out.
    #[inline]
    pub fn remove(&mut self, range: Range<usize>) {
        masks(range).for_each(|(word, mask)| self.0[word] &= !mask);
    }

    /// Whether every member of `other` is one.
    pub fn includes(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).fold(0, |missing, (ours, theirs)| missing | theirs & !ours) == 0
    }

    /// The first offset from `start` on that is a member, or that is none. The page's size if
    /// there is no such offset.
    pub fn find(&self, start: usize, member: bool) -> usize {
        let (first, flip) = (start / BITS, if member { 0 } else { u64::MAX });
        let mut mask = u64::MAX << (start % BITS);
        for (index, word) in self.0.iter().enumerate().skip(first) {
            let bits = (word ^ flip) & mask;
            if bits != 0 {
                return index * BITS + bits.trailing_zeros() as usize;
            }
            mask = u64::MAX;
        }
        PAGE_SIZE
    }

    /// The longest ranges of members, in order.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        iter::from_fn(move || {
            let start = self.find(end, true);
            end = self.find(start, false);
            (start < end).then_some(start..end)
        })
    }
}

/// One bit for each byte of `word` that is not zero.
fn nonzero_bytes(word: u64) -> u64 {
    const LOW_SEVEN: u64 = 0x7f7f_7f7f_7f7f_7f7f;
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let high_bits = (((word & LOW_SEVEN) + LOW_SEVEN) | word) & !LOW_SEVEN;
    (high_bits >> 7).wrapping_mul(GATHER) >> 56
}

/// The words that `range` touches, and its bits in each.
#[inline]
fn masks(range: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let Range { mut start, end } = range;
    let end = end.min(PAGE_SIZE);
    iter::from_fn(move || {
        let (word, bit) = (start / BITS, start % BITS);
        let count = end.checked_sub(start).filter(|&left| left > 0)?.min(BITS - bit);
        start += count;
        Some((word, u64::MAX >> (BITS - count) << bit))
    })
}

impl From<PageBits> for ByteSet {
    fn from(bits: PageBits) -> Self {
        Self(bits)
    }
}

impl Default for ByteSet {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl BitAnd for ByteSet {
    type Output = Self;
    #[inline]
    fn bitand(self, other: Self) -> Self {
        Self(array::from_fn(|word| self.0[word] & other.0[word]))
    }
}

impl BitOr for ByteSet {
    type Output = Self;
    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(array::from_fn(|word| self.0[word] | other.0[word]))
    }
}

impl Not for ByteSet {
    type Output = Self;
    #[inline]
    fn not(self) -> Self {
        Self(self.0.map(Not::not))
    }
}

impl fmt::Debug for ByteSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.runs()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_byte_by_byte_model() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut set, mut page) = (ByteSet::EMPTY, [0; PAGE_SIZE]);
            for _ in 0..random.usize(..12) {
                let start = random.usize(..PAGE_SIZE);
                let longest = if random.bool() { 9 } else { 3000 };
                let range = start..start + random.usize(..longest);
                let value = if random.bool() { 1 << random.u8(..8) } else { 0 };
                page[start..range.end.min(PAGE_SIZE)].fill(value);
                if value == 0 { set.remove(range) } else { set.insert(range) }
            }
            assert_eq!(set, ByteSet::nonzero(&page));
            assert_eq!(set, ByteSet::from_fn(|offset| page[offset] != 0));
            assert!(set.runs().flatten().eq((0..PAGE_SIZE).filter(|&at| set.contains(at))));
            assert!(set.runs().all(|run| set.covers(run.clone()) && !set.contains(run.end)));
            assert!((!set).runs().all(|run| !set.covers(run)));
        }
    }
}
