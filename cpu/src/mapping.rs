//! Host memory that costs nothing until it is touched.

use crate::{Error, PAGE_SIZE};
use bytemuck::Pod;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

pub(crate) const HUGE_PAGE: usize = 2 << 20;
const MARGINS: usize = HUGE_PAGE + PAGE_SIZE;
const ANONYMOUS: i32 = libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// A range of host addresses, aligned for huge pages and between two guard pages.
pub(crate) struct Reservation {
    outer: NonNull<libc::c_void>,
    start: NonNull<u8>,
    bytes: usize,
    is_shared: bool,
}

// SAFETY: it only owns addresses, and reads or writes nothing there.
unsafe impl Send for Reservation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Reservation {}

impl Reservation {
    /// Takes addresses at which every access faults.
    pub(crate) fn inaccessible(bytes: usize) -> Result<Self, Error> {
        let bytes = bytes.next_multiple_of(PAGE_SIZE);
        let failed = || refused(bytes);
        // SAFETY: a new anonymous mapping aliases nothing.
        let outer = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                bytes + MARGINS,
                libc::PROT_NONE,
                ANONYMOUS | libc::MAP_PRIVATE,
                -1,
                0,
            )
        };
        let outer = NonNull::new(outer).filter(|_| outer != libc::MAP_FAILED).ok_or_else(failed)?;
        let skipped =
            (outer.addr().get() + PAGE_SIZE).next_multiple_of(HUGE_PAGE) - outer.addr().get();
        // SAFETY: the margins leave room for this.
        let start = unsafe { outer.byte_add(skipped) }.cast();
        Ok(Self { outer, start, bytes, is_shared: false })
    }

    /// Maps zeroed memory. `sharing` is `MAP_PRIVATE`, or `MAP_SHARED` if it will get a second view.
    fn new(bytes: usize, sharing: i32) -> Result<Self, Error> {
        let mut reserved = Self::inaccessible(bytes)?;
        reserved.is_shared = sharing == libc::MAP_SHARED;
        let bytes = reserved.bytes;

        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = ANONYMOUS | sharing | libc::MAP_FIXED;
        // SAFETY: this replaces only addresses that were reserved above.
        let inner = unsafe { libc::mmap(reserved.start().cast(), bytes, protection, flags, -1, 0) };
        if inner == libc::MAP_FAILED { Err(refused(bytes)) } else { Ok(reserved) }
    }

    /// Makes part of an [inaccessible](Self::inaccessible) reservation a second view of `shared`,
    /// from `offset` on. It can be read and written.
    pub(crate) fn alias(
        &self,
        part: Range<usize>,
        shared: &Self,
        offset: usize,
    ) -> Result<(), Error> {
        assert!(shared.is_shared && part.end <= self.bytes && offset + part.len() <= shared.bytes);
        let from = shared.start().wrapping_add(offset).cast();
        let to = self.start().wrapping_add(part.start).cast::<libc::c_void>();
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: an old size of zero leaves `shared` mapped. Only addresses of this reservation are
        // replaced, and no reference points into one that was made inaccessible.
        let mapped = unsafe { libc::mremap(from, 0, part.len(), flags, to) };
        if mapped == to { Ok(()) } else { Err(refused(part.len())) }
    }

    /// Changes the rights to part of such a view.
    pub(crate) fn protect(&self, part: Range<usize>, protection: i32) -> Result<(), Error> {
        assert!(part.end <= self.bytes);
        let start = self.start().wrapping_add(part.start).cast();
        // SAFETY: as in `alias`.
        let result = unsafe { libc::mprotect(start, part.len(), protection) };
        if result == 0 { Ok(()) } else { Err(refused(part.len())) }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub(crate) fn contains(&self, host: u64) -> bool {
        host.wrapping_sub(self.start() as u64) < self.bytes as u64
    }

    /// Stops counting shared memory against this view, until it is touched again.
    pub(crate) fn unmap_shared_pages(&self) {
        assert!(self.is_shared);
        // SAFETY: shared memory keeps its contents under this advice.
        unsafe { libc::madvise(self.start().cast(), self.bytes, libc::MADV_DONTNEED) };
    }

    /// Turns the huge page at `offset` into one at once, where the host can. Shared memory gets
    /// none unasked.
    pub(crate) fn collapse(&self, offset: usize) {
        if offset + HUGE_PAGE > self.bytes {
            return;
        }
        // SAFETY: the byte is mapped. The host collapses only a range that has a page.
        unsafe { self.start().add(offset).read_volatile() };
        // SAFETY: the advice covers part of this mapping and does not change its contents.
        unsafe { libc::madvise(self.start().add(offset).cast(), HUGE_PAGE, libc::MADV_COLLAPSE) };
    }
}

fn refused(bytes: usize) -> Error {
    Error::HostMemory { bytes, source: std::io::Error::last_os_error() }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` reserved, and whoever points into it owns `self`.
        unsafe { libc::munmap(self.outer.as_ptr(), self.bytes + MARGINS) };
    }
}

/// A zeroed slice in a [`Reservation`] of its own.
pub(crate) struct Mapping<T> {
    reservation: Arc<Reservation>,
    start: NonNull<T>,
    length: usize,
}

// SAFETY: the contents are owned, like those of a `Box<[T]>`.
unsafe impl<T: Send> Send for Mapping<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Mapping<T> {}

impl<T: Pod> Mapping<T> {
    pub(crate) fn new(length: usize) -> Result<Self, Error> {
        Self::with_sharing(length, libc::MAP_PRIVATE)
    }

    /// Memory that can have [other views](Reservation::alias).
    pub(crate) fn shared(length: usize) -> Result<Self, Error> {
        Self::with_sharing(length, libc::MAP_SHARED)
    }

    fn with_sharing(length: usize, sharing: i32) -> Result<Self, Error> {
        let reservation = Arc::new(Reservation::new(length * size_of::<T>(), sharing)?);
        Ok(Self { start: reservation.start.cast(), reservation, length })
    }

    /// Asks for huge pages, which spare the host's TLB.
    pub(crate) fn prefer_huge_pages(&self) {
        // SAFETY: the advice covers this mapping alone and does not change its contents.
        unsafe {
            libc::madvise(self.pointer().cast(), self.reservation.bytes, libc::MADV_HUGEPAGE)
        };
    }

    /// The first element, for code that reaches the memory without a reference.
    pub(crate) fn pointer(&self) -> *mut T {
        self.start.as_ptr()
    }

    /// What keeps the memory mapped.
    pub(crate) fn reservation(&self) -> &Arc<Reservation> {
        &self.reservation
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
