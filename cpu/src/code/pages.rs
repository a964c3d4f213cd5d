//! Which frames hold translated code, and where their blocks are.
//!
//! Blocks belong to a frame, not to a virtual address, so processes share them wherever they map
//! the frame. Blocks jump straight only to blocks of the same frame, so a write drops one table.

use crate::mapping::Mapping;
use crate::translate::HostCall;
use crate::{Error, Frame, GuestRam, PAGE_SIZE, VirtAddr};

/// The number of pages that can have blocks at once.
const CAPACITY: usize = 6144;

/// For each offset in a page, where its block starts in the code buffer, or zero.
pub(crate) type Blocks = [u32; PAGE_SIZE];

/// Names a frame's translations for one privilege mode.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CodeId(u16);

#[derive(Default)]
pub(crate) struct CodePage {
    pub(crate) frame: Frame,
    starts: Vec<u16>,
    /// The host calls in these blocks. They are forgotten with them, as the guest may rewrite a call.
    pub(crate) calls: Vec<HostCall>,
    /// The addresses at which these blocks hand over to the dispatcher.
    pub(crate) probes: Vec<VirtAddr>,
    /// The stretches of code, one bit each, in which each access gets a TLB check of its own.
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
}

pub(crate) struct CodePages {
    blocks: Mapping<Blocks>,
    pages: Vec<CodePage>,
    free: Vec<CodeId>,
    /// Each frame's [`CodeId`] plus one, for kernel and user mode.
    ids: Mapping<[u16; 2]>,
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
        let (blocks, ids) = (Mapping::new(CAPACITY)?, Mapping::new(frames)?);
        Ok(Self { blocks, pages: Vec::new(), free: Vec::new(), ids })
    }

    #[inline]
    pub(super) fn id(&self, frame: Frame, user: bool) -> Option<CodeId> {
        self.ids[frame.0 as usize][usize::from(user)].checked_sub(1).map(CodeId)
    }

    #[inline]
    pub(crate) fn blocks(&self, id: CodeId) -> &Blocks {
        &self.blocks[usize::from(id.0)]
    }

    pub(crate) fn add_block(&mut self, id: CodeId, offset: usize, start: u32) {
        self.blocks[usize::from(id.0)][offset] = start;
        self[id].starts.push(offset as u16);
    }

    /// Gives a frame an empty table.
    pub(super) fn add(&mut self, frame: Frame, user: bool, memory: &mut GuestRam) -> CodeId {
        if self.free.is_empty() && self.pages.len() == CAPACITY {
            self.forget_all(memory);
        }
        let id = self.free.pop().unwrap_or_else(|| {
            self.pages.push(CodePage::default());
            CodeId(self.pages.len() as u16 - 1)
        });
        self[id] = CodePage { frame, ..CodePage::default() };
        self.ids[frame.0 as usize][usize::from(user)] = id.0 + 1;
        id
    }

    /// Forgets the blocks, so that they are translated again.
    pub(crate) fn drop_blocks(&mut self, id: CodeId, memory: &mut GuestRam) {
        let page = &mut self.pages[usize::from(id.0)];
        for start in page.starts.drain(..) {
            self.blocks[usize::from(id.0)][usize::from(start)] = 0;
        }
        page.calls.clear();
        memory.uncache_fetches(page.frame);
    }

    /// Forgets the frames that have been written since they were translated.
    pub(super) fn forget_written(&mut self, memory: &mut GuestRam) {
        while let Some(frame) = memory.take_stale_code() {
            for id in [false, true].map(|user| self.id(frame, user)).into_iter().flatten() {
                self.drop_blocks(id, memory);
                self[id].probes.clear();
                self.free.push(id);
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
