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
    size: usize,
    /// Which huge pages have been written.
    used: Vec<bool>,
}

impl CodeBuffer {
    /// Makes room for `size` bytes of code, and after them for `data` bytes that the code can write.
    /// Both must be whole numbers of huge pages.
    pub(crate) fn new(size: usize, data: usize) -> Result<Self, Error> {
        let writable = Mapping::shared(size + data)?;
        let executable = Reservation::inaccessible(size + data)?;
        executable.alias(0..size + data, writable.reservation(), 0)?;
        executable.protect(0..size, libc::PROT_READ | libc::PROT_EXEC)?;
        Ok(Self { writable, executable, size, used: vec![false; (size + data) / HUGE_PAGE] })
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.writable
    }

    pub(crate) fn write(&mut self, offset: u32, bytes: &[u8]) {
        let offset = offset as usize;
        self.writable[offset..][..bytes.len()].copy_from_slice(bytes);
        let page = offset / HUGE_PAGE;
        if !self.used[page] && !bytes.is_empty() {
            // Large programs overflow the host's TLB for code.
            self.used[page] = true;
            self.executable.collapse(page * HUGE_PAGE);
            // The host would count each page twice, once for each view.
            self.writable.reservation().unmap_shared_pages();
        }
    }

    /// The host addresses at which the code runs.
    pub(crate) fn bounds(&self) -> Range<usize> {
        let start = self.executable.start() as usize;
        start..start + self.size
    }
}
