//! A set of frames that can be worked off in order, a few at a time.

use crate::Frame;

const BITS: usize = u64::BITS as usize;

/// A bit for each frame, and one for each word of those that is not zero.
pub(super) struct FrameSet {
    words: Vec<u64>,
    summary: Vec<u64>,
    count: usize,
}

impl FrameSet {
    pub(super) fn new(frame_limit: usize) -> Self {
        let words = frame_limit.div_ceil(BITS);
        Self { words: vec![0; words], summary: vec![0; words.div_ceil(BITS)], count: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    #[inline]
    pub(super) fn insert(&mut self, frame: Frame) {
        let (word, bit) = place(frame.0 as usize);
        self.count += usize::from(self.words[word] & bit == 0);
        self.words[word] |= bit;
        let (word, bit) = place(word);
        self.summary[word] |= bit;
    }

    pub(super) fn remove(&mut self, frame: Frame) {
        let (word, bit) = place(frame.0 as usize);
        self.count -= usize::from(self.words[word] & bit != 0);
        self.words[word] &= !bit;
        if self.words[word] == 0 {
            let (word, bit) = place(word);
            self.summary[word] &= !bit;
        }
    }

    /// The first member that is not below `start`.
    pub(super) fn first_from(&self, start: Frame) -> Option<Frame> {
        let (start, word) = (start.0 as usize, start.0 as usize / BITS);
        let first = first_bit(self.words.get(..=word)?, start).or_else(|| {
            let word = first_bit(&self.summary, word + 1)?;
            first_bit(&self.words, word * BITS)
        });
        first.map(|number| Frame(number as u32))
    }

    /// The members that are not below `start`, in order.
    pub(super) fn iter_from(&self, start: Frame) -> impl Iterator<Item = Frame> {
        std::iter::successors(self.first_from(start), |frame| self.first_from(Frame(frame.0 + 1)))
    }
}

/// The word that holds a bit, and its mask there.
fn place(number: usize) -> (usize, u64) {
    (number / BITS, 1 << (number % BITS))
}

/// The number of the first set bit that is not below `start`.
fn first_bit(words: &[u64], start: usize) -> Option<usize> {
    let mut mask = u64::MAX << (start % BITS);
    for (index, word) in words.iter().enumerate().skip(start / BITS) {
        if word & mask != 0 {
            return Some(index * BITS + (word & mask).trailing_zeros() as usize);
        }
        mask = u64::MAX;
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn it_agrees_with_a_tree() {
        const LIMIT: u32 = 3 * 4096;
        let (mut set, mut tree) = (FrameSet::new(LIMIT as usize), BTreeSet::new());
        let edges = [0, 1, 63, 64, 127, 4095, 4096, 8191, 8192, LIMIT - 1].map(Frame);
        for step in 0..200 {
            let frame = edges[step * step / 7 % edges.len()];
            if step % 3 == 0 {
                set.insert(frame);
                tree.insert(frame);
            } else {
                set.remove(frame);
                tree.remove(&frame);
            }
            assert_eq!(set.len(), tree.len());
            for start in edges.into_iter().chain([Frame(LIMIT), Frame(u32::MAX)]) {
                assert!(set.iter_from(start).eq(tree.range(start..).copied()));
            }
        }
    }
}
