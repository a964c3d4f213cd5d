//! Which frames hold translated code, and where their blocks are.
//!
//! Each frame has a *shared* page of blocks, which runs wherever a process maps the frame. Where it
//! is hot it also gets a *bound* page of regions, which runs only at one virtual address. Only bound
//! pages are reached by direct branches from other pages, so those branches are kept track of.

use super::faulty::FaultySites;
use super::recent::RecentTargets;
use crate::mapping::Mapping;
use crate::memory::MARKS;
use crate::translate::{Branches, HostCall, LinkId};

use crate::{Error, Frame, GuestRam, PAGE_SIZE, VirtAddr};

/// The number of pages that can have blocks at once.
const CAPACITY: usize = 10_240;
const _: () = assert!(CAPACITY < MARKS);

/// For each offset in a page, where its block starts in the code buffer, or zero.
pub(crate) type Blocks = [u32; PAGE_SIZE];

/// Names a page of translations. Its number is never zero, and is the page's mark in the TLB.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CodeId(pub(crate) u16);

/// How the regions of a bound page reach memory.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Checks {
    #[default]
    Tlb,
    /// Only an address space whose host map is open may run these.
    Apertures,
}

/// A virtual address at which a shared page has run.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub(super) address: VirtAddr,
    pub(super) samples: u8,
    /// Its bound pages there, by their [`Checks`].
    pub(super) bound: [Option<CodeId>; 2],
}

#[derive(Default)]
pub(crate) struct CodePage {
    pub(crate) frame: Frame,
    starts: Vec<u16>,
    /// The host calls in these blocks. They are forgotten with them, as the guest may rewrite a call.
    pub(crate) calls: Vec<HostCall>,
    /// Of a bound page: its address, and its shared page.
    pub(crate) binding: Option<(VirtAddr, CodeId)>,
    pub(crate) checks: Checks,
    /// Of a shared page: the instructions that fault in apertures.
    pub(crate) faults: FaultySites,
    /// Of a shared page: the counters of its branches.
    pub(crate) branches: Branches,
    /// Of a bound page: whether it has young regions, the samples since it got them, and how often it
    /// has been translated again for that.
    pub(crate) is_counting: bool,
    pub(super) samples: u32,
    pub(super) generation: u32,
    /// Of a bound page: the branches from other pages that lead to its regions.
    pub(crate) incoming: Vec<LinkId>,
    /// Of a shared page: where it was last seen to run.
    pub(super) uses: Vec<Use>,
    /// The addresses at which these blocks hand over to the dispatcher.
    pub(crate) probes: Vec<VirtAddr>,
    /// Of a shared page: the stretches of code, one bit each, in which each access gets a TLB check of its own.
    pub(crate) unmerged: u64,
    /// Where and how often merged checks have failed since the instruction count `failures_since`.
    pub(crate) failing: u64,
    pub(crate) failures: u32,
    pub(crate) failures_since: u64,
}

impl CodePage {
    /// The offsets that have a block.
    pub(super) fn starts(&self) -> &[u16] {
        &self.starts
    }

    /// A shared page's bound pages.
    pub(crate) fn bound(&self) -> impl Iterator<Item = CodeId> {
        self.uses.iter().flat_map(|it| it.bound).flatten()
    }
}

pub(crate) struct CodePages {
    blocks: Mapping<Blocks>,
    /// The first is not used.
    pages: Vec<CodePage>,
    free: Vec<CodeId>,
    /// Each frame's shared page for kernel and user mode, or zero.
    ids: Mapping<[u16; 2]>,
    /// Branches to regions that have been dropped. They must be unlinked before the TLB is filled.
    pub(super) dangling: Vec<LinkId>,
    pub(super) recent: RecentTargets,
}

impl std::ops::Index<CodeId> for CodePages {
    type Output = CodePage;
    fn index(&self, id: CodeId) -> &CodePage {
        &self.pages[usize::from(id.0)]
    }
}

impl std::ops::IndexMut<CodeId> for CodePages {
    fn index_mut(&mut self, id: CodeId) -> &mut CodePage {
        &mut self.pages[usize::from(id.0)]
    }
}

impl CodePages {
    pub(super) fn new(frames: usize) -> Result<Self, Error> {
        let (blocks, ids) = (Mapping::<Blocks>::new(CAPACITY)?, Mapping::new(frames)?);
        blocks.prefer_huge_pages();
        let (pages, recent) = (vec![CodePage::default()], RecentTargets::new()?);
        Ok(Self { blocks, pages, free: Vec::new(), ids, dangling: Vec::new(), recent })
    }

    /// A frame's shared page.
    #[inline]
    pub(super) fn shared(&self, frame: Frame, user: bool) -> Option<CodeId> {
        Some(CodeId(self.ids[frame.0 as usize][usize::from(user)])).filter(|id| id.0 != 0)
    }

    #[inline]
    pub(crate) fn blocks(&self, id: CodeId) -> &Blocks {
        &self.blocks[usize::from(id.0)]
    }

    pub(crate) fn add_block(&mut self, id: CodeId, offset: u16, start: u32) {
        self.blocks[usize::from(id.0)][usize::from(offset)] = start;
        self[id].starts.push(offset);
    }

    pub(super) fn is_full(&self) -> bool {
        self.free.is_empty() && self.pages.len() == CAPACITY
    }

    /// Gives a frame an empty shared page.
    pub(super) fn add_shared(&mut self, frame: Frame, user: bool, memory: &mut GuestRam) -> CodeId {
        if self.is_full() {
            self.forget_all(memory);
        }
        let id = self.add(CodePage { frame, ..CodePage::default() });
        self.ids[frame.0 as usize][usize::from(user)] = id.0;
        id
    }

    /// Makes an empty bound page. There must be room for it.
    pub(super) fn add_bound(
        &mut self,
        shared: CodeId,
        address: VirtAddr,
        checks: Checks,
    ) -> CodeId {
        let (frame, binding) = (self[shared].frame, Some((address, shared)));
        self.add(CodePage { frame, binding, checks, ..CodePage::default() })
    }

    fn add(&mut self, page: CodePage) -> CodeId {
        let id = self.free.pop().unwrap_or_else(|| {
            self.pages.push(CodePage::default());
            CodeId(self.pages.len() as u16 - 1)
        });
        self[id] = page;
        id
    }

    /// Forgets the blocks, so that they are translated again.
    pub(crate) fn drop_blocks(&mut self, id: CodeId, memory: &mut GuestRam) {
        let page = &mut self.pages[usize::from(id.0)];
        for start in page.starts.drain(..) {
            self.blocks[usize::from(id.0)][usize::from(start)] = 0;
            if let Some((address, _)) = page.binding {
                self.recent.forget(address + start.into());
            }
        }
        self.dangling.append(&mut page.incoming);
        page.calls.clear();
        (page.is_counting, page.samples) = (false, 0);
        memory.uncache_fetches(page.frame);
    }

    pub(super) fn drop_all_blocks(&mut self, memory: &mut GuestRam) {
        (1..self.pages.len() as u16).for_each(|id| self.drop_blocks(CodeId(id), memory));
    }

    /// Forgets a page, and its bound pages.
    pub(super) fn remove(&mut self, id: CodeId, memory: &mut GuestRam) {
        for bound in
            std::mem::take(&mut self[id].uses).into_iter().flat_map(|it| it.bound).flatten()
        {
            self.remove(bound, memory);
        }
        self.drop_blocks(id, memory);
        self[id].probes.clear();
        self.free.push(id);
    }

    /// Forgets the frames that have been written since they were translated.
    pub(super) fn forget_written(&mut self, memory: &mut GuestRam) {
        while let Some(frame) = memory.take_stale_code() {
            for id in [false, true].map(|user| self.shared(frame, user)).into_iter().flatten() {
                self.remove(id, memory);
            }
            self.ids[frame.0 as usize] = [0; 2];
        }
    }

    pub(super) fn forget_all(&mut self, memory: &mut GuestRam) {
        self.pages.iter().for_each(|page| memory.release_code(page.frame));
        self.forget_written(memory);
    }

    /// Drops the blocks that stop at an address that is no longer `wanted`.
    pub(super) fn retain_probes(
        &mut self,
        wanted: impl Fn(VirtAddr) -> bool,
        memory: &mut GuestRam,
    ) {
        for id in (0..self.pages.len() as u16).map(CodeId) {
            if !self[id].probes.iter().all(|&probe| wanted(probe)) {
                self[id].probes.retain(|&probe| wanted(probe));
                self.drop_blocks(id, memory);
            }
        }
    }
}
