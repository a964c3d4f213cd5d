//! The guest's RAM.

use crate::mapping::{HUGE_PAGE, Mapping, Reservation};
use crate::{DmaMemory, Error, Frame, PAGE_SIZE, Page, PhysAddr};
use std::ops::Range;
use std::sync::Arc;
use vm_memory::{GuestAddress, GuestRegionMmap, MmapRegion};

/// The physical addresses that are left to devices.
const DEVICE_HOLE: Range<u64> = 3 << 30..4 << 30;

/// The guest's RAM: up to 3 GiB from address zero, and the rest from 4 GiB.
///
/// This view only reads. Writes go through [`GuestRam`](crate::GuestRam), which keeps the caches right.
pub struct Ram {
    /// Points into `pages`, and touches nothing when it is dropped.
    dma: DmaMemory,
    /// Spans the hole too, so that a physical address is an offset. It is shared memory, so that
    /// apertures can show its pages again.
    pages: Mapping<Page>,
    /// Which of the host's huge pages have been written.
    in_use: Vec<bool>,
    size: u64,
}

impl Ram {
    /// The most RAM that a guest can have.
    pub const MAX_SIZE: u64 = 64 << 30;

    pub(crate) fn new(size: u64) -> Result<Self, Error> {
        if size == 0 || size > Self::MAX_SIZE || !size.is_multiple_of(PAGE_SIZE as u64) {
            return Err(Error::RamSize(size));
        }
        let span = Self::ranges_of(size).last().map_or(0, |range| range.end.0);
        let pages = Mapping::<Page>::shared(span as usize / PAGE_SIZE)?;
        let in_use = vec![false; (span as usize).div_ceil(HUGE_PAGE)];
        let region = |range: Range<PhysAddr>| {
            let start = pages.pointer().cast::<u8>().wrapping_add(range.start.0 as usize);
            let (protection, flags) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
            // SAFETY: the range lies inside `pages`, and the region is reached only by
            // borrowing the `Ram` that owns both.
            let raw = unsafe {
                MmapRegion::build_raw(
                    start,
                    (range.end.0 - range.start.0) as usize,
                    protection,
                    flags,
                )
            };
            GuestRegionMmap::new(raw.ok()?, GuestAddress(range.start.0))
        };
        let regions = Self::ranges_of(size).map(region).collect::<Option<_>>();
        Ok(Self { dma: DmaMemory::new(regions.ok_or(Error::RamSize(size))?), pages, in_use, size })
    }

    fn ranges_of(size: u64) -> impl Iterator<Item = Range<PhysAddr>> {
        let low = size.min(DEVICE_HOLE.start);
        [
            PhysAddr(0)..PhysAddr(low),
            PhysAddr(DEVICE_HOLE.end)..PhysAddr(DEVICE_HOLE.end + size - low),
        ]
        .into_iter()
        .filter(|range| !range.is_empty())
    }

    /// The amount of RAM, in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The one or two ranges of addresses that are RAM.
    pub fn ranges(&self) -> impl Iterator<Item = Range<PhysAddr>> + use<> {
        Self::ranges_of(self.size)
    }

    /// One more than the highest frame's number.
    pub fn frame_limit(&self) -> usize {
        self.pages.len()
    }

    /// Whether the frame is RAM.
    pub fn contains(&self, frame: Frame) -> bool {
        (frame.0 as usize) < self.pages.len() && !DEVICE_HOLE.contains(&frame.address().0)
    }

    /// The frame's contents, if it is RAM.
    pub fn page(&self, frame: Frame) -> Option<&Page> {
        self.contains(frame).then(|| &self.pages[frame.0 as usize])
    }

    pub(crate) fn page_mut(&mut self, frame: Frame) -> Option<&mut Page> {
        self.contains(frame).then(|| &mut self.pages[frame.0 as usize])
    }

    /// Asks the host for a huge page before the first write in or around a frame.
    pub(crate) fn begin_to_use(&mut self, frame: Frame) {
        let huge_page = frame.address().0 as usize / HUGE_PAGE;
        if !std::mem::replace(&mut self.in_use[huge_page], true) {
            self.pages.reservation().collapse(huge_page * HUGE_PAGE);
        }
    }

    pub(crate) fn reservation(&self) -> &Reservation {
        self.pages.reservation()
    }

    pub(crate) fn copy_within(&mut self, from: PhysAddr, to: PhysAddr, length: usize) {
        self.pages
            .as_flattened_mut()
            .copy_within(from.0 as usize..from.0 as usize + length, to.0 as usize);
    }

    /// Fills `bytes` from `at`, or returns `None` if some of the range is not RAM.
    pub fn read(&self, at: PhysAddr, bytes: &mut [u8]) -> Option<()> {
        at.pieces(bytes.len()).try_for_each(|(at, range)| {
            let length = range.len();
            bytes[range].copy_from_slice(&self.page(at.frame())?[at.offset()..][..length]);
            Some(())
        })
    }

    /// Reads the 64-bit word at `at`, which must not cross a page.
    pub fn word(&self, at: PhysAddr) -> Option<u64> {
        Some(u64::from_le_bytes(*self.page(at.frame())?[at.offset()..].first_chunk()?))
    }

    /// Only [`DeviceRam`](crate::DeviceRam) may pass this on.
    pub(crate) fn dma(&self) -> &DmaMemory {
        &self.dma
    }

    /// Keeps the host's memory in place for another engine, even if the RAM is dropped.
    pub fn pin(&self) -> PinnedRam {
        PinnedRam(self.pages.reservation().clone())
    }

    /// Where the host has physical address `at`.
    pub fn host_address(&self, at: PhysAddr) -> u64 {
        (self.pages.pointer() as u64).wrapping_add(at.0)
    }
}

/// Keeps the host's memory behind a [`Ram`] mapped. It gives no access to it.
pub struct PinnedRam(Arc<Reservation>);

impl PinnedRam {
    /// Whether this is the memory of `ram`.
    pub fn is(&self, ram: &Ram) -> bool {
        self.0.contains(ram.host_address(PhysAddr(0)))
    }
}
