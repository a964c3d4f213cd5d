//! The memory that holds generated code.
//!
//! No mapping of it is both writable and executable. It is shared memory, mapped twice at
//! unrelated addresses: the translator writes through one view, and the host runs the other.
//! Generated code holds no address of the writable view.

use crate::Error;
use crate::mapping::{HUGE_PAGE, Mapping, Reservation};

use std::ops::Range;

pub(crate) struct CodeBuffer {
    writable: Mapping<u8>,
    executable: Reservation,
    /// Which huge pages have been written.
    used: Vec<bool>,
}

impl CodeBuffer {
    /// `size` must be a whole number of huge pages.
    pub(crate) fn new(size: usize) -> Result<Self, Error> {
        let writable = Mapping::shared(size)?;
        Ok(Self {
            executable: writable.reservation().executable_view()?,
            writable,
            used: vec![false; size / HUGE_PAGE],
        })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.writable
    }

    pub(crate) fn write(&mut self, offset: u32, bytes: &[u8]) {
        let offset = offset as usize;
        self.writable[offset..][..bytes.len()].copy_from_slice(bytes);
        let page = offset / HUGE_PAGE;
        if !self.used[page] && !bytes.is_empty() {
            // Large programs overflow the host's TLB for code, and shared memory gets no huge pages unasked.
            self.used[page] = true;
            self.executable.collapse(page * HUGE_PAGE);
            // The host would count each page twice, once for each view.
            self.writable.reservation().unmap_shared_pages();
        }
    }

    /// The host addresses at which the code runs.
    pub(crate) fn bounds(&self) -> Range<usize> {
        let start = self.executable.start() as usize;
        start..start + self.writable.len()
    }
}
