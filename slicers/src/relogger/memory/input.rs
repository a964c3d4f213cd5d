//! The memory that an output stores from.

use std::ops::Range;

use relog_cpu::{Frame, PAGE_SIZE, Page, Ram};
use relog_replay::{ByteSet, Known};

use crate::relogger::Filter;

/// The replay's memory, and what may be stored of it.
#[derive(Clone, Copy)]
pub(crate) struct InputMemory<'a> {
    pub ram: &'a Ram,
    pub known: &'a Known,
    pub filter: &'a dyn Filter,
}

impl<'a> InputMemory<'a> {
    pub(super) fn page(&self, frame: Frame) -> &'a Page {
        self.ram.page(frame).unwrap_or(&[0; PAGE_SIZE])
    }

    /// The bytes that the input has and the filter allows. It has any that are being `modified`.
    pub(super) fn usable(&self, frame: Frame, modified: Range<usize>) -> ByteSet {
        let present = if self.known.is_whole(frame) || self.known.is_hidden(frame) {
            self.known.bytes(frame)
        } else {
            // The input learns of the bytes that its instructions wrote only at its next stop.
            self.known.bytes(frame) | ByteSet::nonzero(self.page(frame)) | ByteSet::of(modified)
        };
        self.filter.secret(frame).map_or(present, |secret| present & !secret)
    }
}
