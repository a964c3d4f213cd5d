//! What the code cache needs of RAM: TLB entries that lead to it, and word of frames that change.

use super::tlb::{Group, Lane};
use super::{GuestRam, watch};
use crate::{Frame, VirtAddr};

impl GuestRam {
    /// The frame that the TLB holds for a fetch.
    #[inline]
    pub(crate) fn cached_fetch(&self, address: VirtAddr, user: bool) -> Option<Frame> {
        self.tlb.fetch(self.group(user, address), address)
    }

    /// Caches a fetch that may be, and watches its frame. `blocks` is the host's address of the
    /// frame's table of blocks.
    pub(crate) fn cache_fetch(&mut self, address: VirtAddr, frame: Frame, user: bool, blocks: u64) {
        self.watch(frame, watch::CODE);
        self.tlb.fill_fetch(self.group(user, address), address, frame, blocks);
    }

    /// Makes the next access to a virtual page miss, in every address space.
    pub(crate) fn uncache_page(&mut self, address: VirtAddr) {
        Group::all().for_each(|group| self.tlb.drop_page(group, address));
    }

    /// Makes the next fetch from a frame miss.
    pub(crate) fn uncache_fetches(&mut self, frame: Frame) {
        self.tlb.drop_frame(frame, Lane::Fetch);
    }

    /// Whether the frame has been fetched from, and not written since.
    pub(crate) fn holds_code(&self, frame: Frame) -> bool {
        self.frames[frame.0 as usize].watch & watch::CODE != 0
    }

    /// Makes the frame's translations unreachable, and queues it for [`Self::take_stale_code`].
    pub(crate) fn release_code(&mut self, frame: Frame) {
        if self.holds_code(frame) {
            self.frames[frame.0 as usize].watch &= !watch::CODE;
            self.uncache_fetches(frame);
            self.stale_code.push(frame);
        }
    }

    pub(crate) fn take_stale_code(&mut self) -> Option<Frame> {
        self.stale_code.pop()
    }
}
