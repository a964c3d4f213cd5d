//! Anonymous host memory that costs nothing until it is touched.

use crate::{Error, PAGE_SIZE};
use bytemuck::Pod;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

const HUGE_PAGE: usize = 2 << 20;
const MARGINS: usize = HUGE_PAGE + PAGE_SIZE;

/// A zeroed slice in a mapping of its own, aligned for huge pages and between two guard pages.
pub(crate) struct Mapping<T> {
    outer: NonNull<libc::c_void>,
    start: NonNull<T>,
    length: usize,
}

// SAFETY: the mapping is owned, like a `Box<[T]>`.
unsafe impl<T: Send> Send for Mapping<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Mapping<T> {}

impl<T: Pod> Mapping<T> {
    pub(crate) fn new(length: usize) -> Result<Self, Error> {
        Self::with_protection(length, libc::PROT_READ | libc::PROT_WRITE)
    }

    pub(crate) fn executable(length: usize) -> Result<Self, Error> {
        Self::with_protection(length, libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC)
    }

    fn with_protection(length: usize, protection: i32) -> Result<Self, Error> {
        let bytes = Self::bytes(length);
        let failed = || Error::HostMemory { bytes, source: std::io::Error::last_os_error() };
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping aliases nothing.
        let outer = unsafe {
            libc::mmap(std::ptr::null_mut(), bytes + MARGINS, libc::PROT_NONE, flags, -1, 0)
        };
        let outer = NonNull::new(outer).filter(|_| outer != libc::MAP_FAILED).ok_or_else(failed)?;
        let skipped =
            (outer.addr().get() + PAGE_SIZE).next_multiple_of(HUGE_PAGE) - outer.addr().get();
        // SAFETY: the margins leave room for this.
        let mapping = Self { outer, start: unsafe { outer.byte_add(skipped) }.cast(), length };
        // SAFETY: the range lies inside the new mapping.
        match unsafe { libc::mprotect(mapping.start.as_ptr().cast(), bytes, protection) } {
            0 => Ok(mapping),
            _ => Err(failed()),
        }
    }

    /// Asks for huge pages, which spare the host's TLB.
    pub(crate) fn prefer_huge_pages(&self) {
        // SAFETY: the advice covers this mapping alone and does not change its contents.
        unsafe {
            libc::madvise(self.start.as_ptr().cast(), Self::bytes(self.length), libc::MADV_HUGEPAGE)
        };
    }

    /// The first element, for code that reaches the memory without a reference.
    pub(crate) fn pointer(&self) -> *mut T {
        self.start.as_ptr()
    }
}

impl<T> Mapping<T> {
    fn bytes(length: usize) -> usize {
        (length * size_of::<T>()).next_multiple_of(PAGE_SIZE)
    }
}

impl<T> Deref for Mapping<T> {
    type Target = [T];
    fn deref(&self) -> &[T] {
        // SAFETY: the memory is mapped and zeroed, and `T` is plain data.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length) }
    }
}

impl<T> DerefMut for Mapping<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}

impl<T> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: this is the range that `with_protection` mapped, and no borrow of it is left.
        unsafe { libc::munmap(self.outer.as_ptr(), Self::bytes(self.length) + MARGINS) };
    }
}

/// Zeroes part of a [`Mapping`], and gives the whole pages in it back to the host.
pub(crate) fn discard(bytes: &mut [u8]) {
    let (head, rest) = bytes.split_at_mut(bytes.as_ptr().align_offset(PAGE_SIZE).min(bytes.len()));
    let (pages, tail) = rest.as_chunks_mut::<PAGE_SIZE>();
    let pages = pages.as_flattened_mut();
    // SAFETY: the pages are borrowed exclusively, and any contents are valid for bytes.
    if unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_DONTNEED) } != 0 {
        pages.fill(0);
    }
    head.fill(0);
    tail.fill(0);
}
