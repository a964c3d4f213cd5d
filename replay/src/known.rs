//! Which bytes of a replay's RAM are the guest's, and which were left out of the recording.

use std::ops::Range;
use std::sync::Arc;

use relog_cpu::{Frame, PAGE_SIZE, PhysAddr};
use relog_introspect::io::KnownMemory;
use rustc_hash::FxHashMap;

use crate::ByteSet;

/// The bytes of RAM that hold what the guest's did. The others must be shown as unavailable.
#[derive(Clone, Debug, Default)]
pub struct Known {
    /// An original recording leaves nothing out.
    everything: bool,
    whole: Frames,
    /// Frames that are out of date. They keep their bytes, so that a small patch can renew them.
    hidden: Frames,
    partial: FxHashMap<Frame, Arc<ByteSet>>,
}

impl KnownMemory for Known {
    fn holds(&self, at: PhysAddr, length: usize) -> bool {
        self.prefix(at, length) == length
    }
}

impl Known {
    /// All of RAM, as in an original.
    pub fn everything() -> Self {
        Self { everything: true, ..Self::default() }
    }

    /// Whether all of the frame is known.
    #[inline]
    pub fn is_whole(&self, frame: Frame) -> bool {
        self.everything || self.whole.contains(frame) && !self.hidden.contains(frame)
    }

    /// The known bytes of a frame.
    pub fn bytes(&self, frame: Frame) -> ByteSet {
        if self.hidden.contains(frame) { ByteSet::EMPTY } else { self.held(frame) }
    }

    /// How many of the `length` bytes from `at` are known before the first that is not.
    pub fn prefix(&self, at: PhysAddr, length: usize) -> usize {
        for (at, part) in at.pieces(length) {
            if !self.is_whole(at.frame()) {
                let known = self.bytes(at.frame()).find(at.offset(), false) - at.offset();
                if known < part.len() {
                    return part.start + known;
                }
            }
        }
        length
    }

    /// Whether the frame is out of date. It keeps its bytes, and none counts as known.
    pub fn is_hidden(&self, frame: Frame) -> bool {
        self.hidden.contains(frame)
    }

    /// The bytes that the frame has, up to date or not.
    pub fn held(&self, frame: Frame) -> ByteSet {
        match self.partial.get(&frame) {
            Some(bytes) => **bytes,
            None if self.everything || self.whole.contains(frame) => ByteSet::FULL,
            None => ByteSet::EMPTY,
        }
    }

    /// Makes a frame out of date, or up to date again.
    pub fn set_hidden(&mut self, frame: Frame, hidden: bool) {
        self.hidden.set(frame, hidden);
    }

    /// Makes a range of a frame known or unknown. All of a frame at once is no longer hidden.
    pub fn set(&mut self, frame: Frame, range: Range<usize>, known: bool) {
        if range.len() == PAGE_SIZE {
            self.hidden.set(frame, false);
            return self.set_whole_frame(frame, known);
        }
        let start = if self.whole.contains(frame) { &ByteSet::FULL } else { &ByteSet::EMPTY };
        let bytes = Arc::make_mut(self.partial.entry(frame).or_insert_with(|| Arc::new(*start)));
        if known {
            bytes.insert(range);
        } else {
            bytes.remove(range);
        }
        match (bytes.is_full(), bytes.is_empty()) {
            (false, false) => self.whole.set(frame, false),
            (whole, _) => self.set_whole_frame(frame, whole),
        }
    }

    fn set_whole_frame(&mut self, frame: Frame, whole: bool) {
        self.partial.remove(&frame);
        self.whole.set(frame, whole);
    }
}

/// A bit for each frame.
#[derive(Clone, Debug, Default)]
struct Frames(Vec<u64>);

impl Frames {
    #[inline]
    fn contains(&self, frame: Frame) -> bool {
        self.0.get(frame.0 as usize / 64).is_some_and(|word| word >> (frame.0 % 64) & 1 != 0)
    }

    fn set(&mut self, frame: Frame, member: bool) {
        if self.contains(frame) != member {
            let word = frame.0 as usize / 64;
            self.0.resize(self.0.len().max(word + 1), 0);
            self.0[word] ^= 1 << (frame.0 % 64);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_ends_at_the_first_unknown_or_hidden_byte() {
        let mut known = Known::default();
        known.set(Frame(1), 0..PAGE_SIZE, true);
        known.set(Frame(2), 0..10, true);
        known.set(Frame(1), 5..6, false);
        assert_eq!(known.prefix(PhysAddr(0x1000), 100), 5);
        assert_eq!(known.prefix(PhysAddr(0x1ff0), 100), 26);
        known.set_hidden(Frame(2), true);
        assert_eq!(known.prefix(PhysAddr(0x1ff0), 100), 16);
        known.set(Frame(1), 5..6, true);
        assert!(known.is_whole(Frame(1)));
    }
}
