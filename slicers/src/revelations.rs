//! Gathers the bytes that kept instructions read, a few at a time, between two other records.
//!
//! They are all stored at the same instant, so their order is free. Sorted and joined, they take far
//! fewer records, which also compress better.

use std::collections::BTreeMap;
use std::ops::Range;

use relog_cpu::{Frame, PAGE_SIZE, Page};
use relog_replay::ByteSet;
use relog_replay::excerpt::Edit;

/// The most frames that wait at once.
const MOST_FRAMES: usize = 1024;

/// Bytes that the player does not know yet, by frame.
#[derive(Default)]
pub(crate) struct Revelations {
    frames: BTreeMap<Frame, Revelation>,
    /// The pages of earlier ones, to be used again.
    spare: Vec<Box<Page>>,
}

/// Some bytes of one frame.
pub(crate) struct Revelation {
    frame: Frame,
    bytes: ByteSet,
    /// Only those bytes mean anything.
    page: Box<Page>,
}

impl Revelations {
    pub fn add(&mut self, frame: Frame, page: &Page, range: Range<usize>) {
        let waiting = self.frames.entry(frame).or_insert_with(|| {
            let page = self.spare.pop().unwrap_or_else(|| Box::new([0; PAGE_SIZE]));
            Revelation { frame, bytes: ByteSet::EMPTY, page }
        });
        waiting.page[range.clone()].copy_from_slice(&page[range.clone()]);
        waiting.bytes.insert(range);
    }

    pub fn is_full(&self) -> bool {
        self.frames.len() >= MOST_FRAMES
    }

    pub fn take(&mut self, frame: Frame) -> Option<Revelation> {
        self.frames.remove(&frame)
    }

    pub fn take_first(&mut self) -> Option<Revelation> {
        self.frames.pop_first().map(|(_, first)| first)
    }

    pub fn recycle(&mut self, written: Revelation) {
        self.spare.push(written.page);
    }
}

impl Revelation {
    pub fn patches(&self) -> impl Iterator<Item = Edit<'_>> {
        let frame = self.frame;
        let patch = move |run: Range<usize>| Edit::Patch {
            frame,
            offset: run.start as u16,
            bytes: &self.page[run],
        };
        self.bytes.runs().map(patch)
    }
}

/// The frames whose bytes an edit reads or writes, and which must have been revealed by then.
pub(crate) fn frames_of(edit: &Edit) -> [Option<Frame>; 2] {
    match *edit {
        Edit::Page { frame, .. }
        | Edit::Patch { frame, .. }
        | Edit::Learn { frame, .. }
        | Edit::Forget { frame, .. }
        | Edit::Hide(frame)
        | Edit::Show(frame) => [Some(frame), None],
        Edit::Copy { from, to } => [Some(from), Some(to)],
        Edit::Address { .. } | Edit::Map { .. } | Edit::Drop(_) => [None; 2],
    }
}
