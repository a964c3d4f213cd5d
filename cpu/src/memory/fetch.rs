//! What the code cache needs of RAM: TLB entries that lead to it, and word of frames that change.

use super::tlb::{Group, Lane};
use super::{GuestRam, watch};
use crate::{Frame, PAGE_SIZE, PhysAddr, VirtAddr};
use std::ops::Range;

/// Each write beside code misses the TLB, so a frame that gets this many is given up as data.
const MOST_WRITES_BESIDE_CODE: u32 = 2048;

/// One bit for each *stretch*, or 64th part of a page, that some of the offsets lie in.
pub(crate) fn stretches_of(offsets: Range<usize>) -> u64 {
    const STRETCH: usize = PAGE_SIZE / u64::BITS as usize;
    let last = offsets.end.clamp(1, PAGE_SIZE) - 1;
    u64::MAX << (offsets.start / STRETCH) & u64::MAX >> (63 - last / STRETCH)
}

impl GuestRam {
    /// The frame that the TLB holds for a fetch.
    #[inline]
    pub(crate) fn cached_fetch(&self, address: VirtAddr, user: bool) -> Option<Frame> {
        self.tlb.fetch(self.group(user, address), address)
    }

    /// The mark that a fetch was cached with.
    #[inline]
    pub(crate) fn cached_mark(&self, address: VirtAddr, user: bool) -> Option<u16> {
        self.tlb.fetch_mark(self.group(user, address), address)
    }

    /// A number that rises whenever a check that has passed in this mode could now fail.
    #[inline]
    pub(crate) fn tlb_losses(&self, user: bool) -> u64 {
        self.tlb.losses(self.group(user, VirtAddr(0)))
    }

    /// Caches a fetch that may be, and watches its frame. `blocks` is the host's address of the
    /// frame's table of blocks, and `mark` names that table.
    pub(crate) fn cache_fetch(
        &mut self,
        address: VirtAddr,
        frame: Frame,
        user: bool,
        blocks: u64,
        mark: u16,
    ) {
        self.watch(frame, watch::CODE);
        self.tlb.fill_fetch(self.group(user, address), address, frame, blocks, mark);
    }

    /// Lets branches come to a page that has just been cached without looking it up.
    pub(crate) fn set_mark(&mut self, address: VirtAddr, user: bool) {
        self.tlb.set_mark(self.group(user, address), address);
    }

    /// Makes the next access to a virtual page miss, in every address space.
    pub(crate) fn uncache_page(&mut self, address: VirtAddr) {
        Group::all().for_each(|group| self.tlb.drop_page(group, address));
    }

    /// Makes the next fetch from a frame miss.
    pub(crate) fn uncache_fetches(&mut self, frame: Frame) {
        self.tlb.drop_frame(frame, Lane::Fetch);
    }

    /// Whether the frame has been fetched from, and its code not written since.
    pub(crate) fn holds_code(&self, frame: Frame) -> bool {
        self.frames[frame.0 as usize].watch & watch::CODE != 0
    }

    /// Notes the stretches of a frame that a translation depends on.
    pub(crate) fn add_code(&mut self, frame: Frame, stretches: u64) {
        self.frames[frame.0 as usize].code |= stretches;
    }

    /// Releases a frame's code if a write changes it. A JIT often writes beside code that runs.
    pub(super) fn before_code_write(&mut self, at: PhysAddr, length: usize) {
        let info = &mut self.frames[at.frame().0 as usize];
        info.writes_beside_code += 1;
        let changes_code = info.code & stretches_of(at.offset()..at.offset() + length) != 0;
        if changes_code || info.writes_beside_code == MOST_WRITES_BESIDE_CODE {
            self.release_code(at.frame());
        }
    }

    /// Makes the frame's translations unreachable, and queues it for [`Self::take_stale_code`].
    pub(crate) fn release_code(&mut self, frame: Frame) {
        if self.holds_code(frame) {
            let info = &mut self.frames[frame.0 as usize];
            info.watch &= !watch::CODE;
            (info.code, info.writes_beside_code) = (0, 0);
            self.uncache_fetches(frame);
            self.stale_code.push(frame);
        }
    }

    pub(crate) fn take_stale_code(&mut self) -> Option<Frame> {
        self.stale_code.pop()
    }
}
