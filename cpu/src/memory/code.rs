//! Which frames hold translated code, and where their blocks are.
//!
//! Blocks belong to a frame, not to a virtual address, so processes share them wherever they map
//! the frame. Blocks jump straight only to blocks of the same frame, so a write drops one table.

use super::tlb::Lane;
use super::{GuestRam, watch};
use crate::mapping::Mapping;
use crate::{Error, Frame, PAGE_SIZE, VirtAddr};

/// The number of pages that can have blocks at once.
const CAPACITY: usize = 6144;

/// For each offset in a page, where its block starts in the code buffer, or zero.
pub(crate) type Blocks = [u32; PAGE_SIZE];

/// Names a frame's translations for one privilege mode.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CodeId(u16);

#[derive(Default)]
pub(crate) struct CodePage {
    frame: Frame,
    starts: Vec<u16>,
    /// The addresses at which these blocks hand over to the dispatcher.
    pub(crate) probes: Vec<VirtAddr>,
    /// The stretches of code, one bit each, in which each access gets a TLB check of its own.
    pub(crate) unmerged: u64,
    /// Where and how often merged checks have failed since the instruction count `failures_since`.
    pub(crate) failing: u64,
    pub(crate) failures: u32,
    pub(crate) failures_since: u64,
}

pub(super) struct CodePages {
    blocks: Mapping<Blocks>,
    pages: Vec<CodePage>,
    free: Vec<CodeId>,
    /// Breakpoints and the landmark being sought.
    probes: Vec<VirtAddr>,
}

impl CodePages {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            blocks: Mapping::new(CAPACITY)?,
            pages: Vec::new(),
            free: Vec::new(),
            probes: Vec::new(),
        })
    }
}

impl GuestRam {
    #[inline]
    pub(crate) fn code_id(&self, frame: Frame, user: bool) -> Option<CodeId> {
        self.frames[frame.0 as usize].code[usize::from(user)].checked_sub(1).map(CodeId)
    }

    pub(crate) fn code_page(&self, id: CodeId) -> &CodePage {
        &self.code.pages[usize::from(id.0)]
    }

    pub(crate) fn code_page_mut(&mut self, id: CodeId) -> &mut CodePage {
        &mut self.code.pages[usize::from(id.0)]
    }

    #[inline]
    pub(crate) fn blocks(&self, id: CodeId) -> &Blocks {
        &self.code.blocks[usize::from(id.0)]
    }

    pub(crate) fn add_block(&mut self, id: CodeId, offset: usize, start: u32) {
        self.code.blocks[usize::from(id.0)][offset] = start;
        self.code_page_mut(id).starts.push(offset as u16);
    }

    /// The offsets at which user-mode execution is known to have entered the frame.
    pub fn entry_points(&self, frame: Frame) -> &[u16] {
        self.code_id(frame, true).map_or(&[], |id| &self.code_page(id).starts)
    }

    /// The frame's translations, made ready to run at `address`.
    pub(super) fn prepare_code(&mut self, address: VirtAddr, frame: Frame, user: bool) -> CodeId {
        let wanted = self.code.probes.iter().filter(|probe| probe.page() == address.page());
        let id = self.code_id(frame, user);
        let known = id.map_or(&[][..], |id| &self.code_page(id).probes);
        let missing: Vec<VirtAddr> =
            wanted.filter(|probe| !known.contains(probe)).copied().collect();
        let id = id.unwrap_or_else(|| self.allocate_code(frame, user));
        if !missing.is_empty() {
            self.drop_blocks(id);
            self.code_page_mut(id).probes.extend(missing);
        }
        id
    }

    fn allocate_code(&mut self, frame: Frame, user: bool) -> CodeId {
        if self.code.free.is_empty() && self.code.pages.len() == CAPACITY {
            self.drop_all_code();
        }
        let id = self.code.free.pop().unwrap_or_else(|| {
            self.code.pages.push(CodePage::default());
            CodeId(self.code.pages.len() as u16 - 1)
        });
        *self.code_page_mut(id) = CodePage { frame, ..CodePage::default() };
        self.frames[frame.0 as usize].code[usize::from(user)] = id.0 + 1;
        self.watch(frame, watch::CODE);
        id
    }

    /// Forgets the blocks, so that they are translated again.
    pub(crate) fn drop_blocks(&mut self, id: CodeId) {
        let page = &mut self.code.pages[usize::from(id.0)];
        for start in page.starts.drain(..) {
            self.code.blocks[usize::from(id.0)][usize::from(start)] = 0;
        }
        self.tlb.drop_frame(page.frame, Lane::Fetch);
    }

    /// Forgets that the frame holds code.
    pub(super) fn drop_code(&mut self, frame: Frame) {
        for id in [false, true].map(|user| self.code_id(frame, user)).into_iter().flatten() {
            self.drop_blocks(id);
            self.code_page_mut(id).probes.clear();
            self.code.free.push(id);
        }
        let info = &mut self.frames[frame.0 as usize];
        info.code = [0; 2];
        info.watch &= !watch::CODE;
    }

    pub(crate) fn drop_all_code(&mut self) {
        for index in 0..self.code.pages.len() {
            self.drop_code(self.code.pages[index].frame);
        }
    }

    /// Makes blocks stop at these addresses from now on, and at no others.
    pub(crate) fn set_probes(&mut self, probes: Vec<VirtAddr>) {
        let old = std::mem::replace(&mut self.code.probes, probes);
        for index in 0..self.code.probes.len() {
            let probe = self.code.probes[index];
            if !old.contains(&probe) {
                super::Group::all().for_each(|group| self.tlb.drop_page(group, probe));
            }
        }
        if old.iter().all(|probe| self.code.probes.contains(probe)) {
            return;
        }
        for id in (0..self.code.pages.len() as u16).map(CodeId) {
            let page = &mut self.code.pages[usize::from(id.0)];
            let before = page.probes.len();
            page.probes.retain(|probe| self.code.probes.contains(probe));
            if page.probes.len() != before {
                self.drop_blocks(id);
            }
        }
    }
}
