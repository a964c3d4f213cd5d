//! The code cache: generated code, and the tables that lead to it.
//!
//! [`GuestRam`] knows only which frames hold code. When one is written, it drops the TLB entries
//! that lead here, and queues the frame. The cache forgets such frames before it makes a new entry,
//! so stale code is never reached.

mod buffer;
mod by_offset;
mod entry_log;
mod faulty;
mod pages;
mod probes;
mod recent;
mod strays;
mod sweep;
mod tiers;

pub(crate) use buffer::CodeBuffer;
pub(crate) use by_offset::ByOffset;
pub(crate) use faulty::Exceptions;
pub(crate) use pages::{Blocks, Checks, CodeId};
pub(crate) use probes::Probes;
pub(crate) use recent::RecentTarget;
pub use tiers::Tiering;

use crate::translate::{LinkId, Translator};
use crate::{Error, Frame, GuestRam, LandmarkFilter, Profile, Ram, VirtAddr};
use pages::CodePages;
use rustc_hash::{FxHashMap, FxHashSet};
use tiers::Sampler;

/// The translations of a guest's code. The guest cannot tell what it holds.
pub struct CodeCache {
    pub(crate) translator: Translator,
    pub(crate) pages: CodePages,
    pub(crate) probes: Probes,
    pub(crate) entry_log: entry_log::EntryLog,
    /// How many blocks, as opposed to regions, have been made of user code.
    pub(crate) user_blocks: u64,
    pub(crate) sampler: Sampler,
    pub(crate) strays: strays::Strays,
    sweeper: sweep::Sweeper,
    /// The branches of regions that look their target up, until its virtual page is bound.
    pub(crate) waiting: FxHashMap<VirtAddr, Vec<LinkId>>,
}

impl CodeCache {
    pub(crate) fn new(profile: Profile, ram: &Ram) -> Result<Self, Error> {
        let pages = CodePages::new(ram.frame_limit())?;
        Ok(Self {
            translator: Translator::new(profile, pages.recent.host_address())?,
            pages,
            probes: Probes::default(),
            entry_log: Default::default(),
            user_blocks: 0,
            sampler: Sampler::default(),
            strays: Default::default(),
            sweeper: Default::default(),
            waiting: FxHashMap::default(),
        })
    }

    /// Makes the TLB lead from an address to the translations of the frame that it was fetched from.
    pub(crate) fn map_page(
        &mut self,
        at: VirtAddr,
        frame: Frame,
        user: bool,
        memory: &mut GuestRam,
    ) {
        self.pages.forget_written(memory);
        let shared = self.pages.shared(frame, user);
        let shared = shared.unwrap_or_else(|| self.pages.add_shared(frame, user, memory));
        let id = self.choose_page(shared, at.page(), user, memory);
        let known = &self.pages[id].probes;
        let wanted = self.probes.addresses().filter(|probe| probe.page() == at.page());
        let missing: Vec<VirtAddr> = wanted.filter(|probe| !known.contains(probe)).collect();
        if !missing.is_empty() {
            self.pages.drop_blocks(id, memory);
            self.pages[id].probes.extend(missing);
        }
        self.pages.dangling.drain(..).for_each(|link| self.translator.unlink(link));
        memory.cache_fetch(at, frame, user, self.pages.blocks(id).as_ptr() as u64, id.0);
        if self.pages[id].binding.is_some() {
            memory.set_mark(at, user);
        }
    }

    pub(crate) fn flush(&mut self, memory: &mut GuestRam) {
        self.pages.forget_all(memory);
        self.forget_links();
        self.translator.reset();
    }

    fn forget_links(&mut self) {
        self.pages.dangling.clear();
        self.waiting.clear();
    }

    pub(crate) fn entry_points(&self, frame: Frame, memory: &GuestRam) -> Vec<u16> {
        let Some(shared) = self.pages.shared(frame, true).filter(|_| memory.holds_code(frame))
        else {
            return Vec::new();
        };
        let pages = self.pages[shared].bound().chain([shared]);
        pages.flat_map(|id| self.pages[id].starts()).copied().collect()
    }

    pub(crate) fn set_breakpoints(
        &mut self,
        breakpoints: FxHashSet<VirtAddr>,
        memory: &mut GuestRam,
    ) {
        // A page's blocks do not note why they stop at an address, so the filter's go too.
        let filter = self.probes.filter.clone();
        self.set_probes(Probes { filter: None, ..self.probes.clone() }, memory);
        self.set_probes(Probes { breakpoints: breakpoints.clone(), filter: None }, memory);
        self.set_probes(Probes { breakpoints, filter }, memory);
    }

    pub(crate) fn set_filter(&mut self, filter: Option<LandmarkFilter>, memory: &mut GuestRam) {
        // Blocks hold the old digest, so they go even if the address stays.
        self.set_probes(Probes { filter: None, ..self.probes.clone() }, memory);
        self.set_probes(Probes { filter, ..self.probes.clone() }, memory);
    }

    /// Makes blocks stop at these addresses from now on, and at no others.
    fn set_probes(&mut self, probes: Probes, memory: &mut GuestRam) {
        let old = std::mem::replace(&mut self.probes, probes);
        for added in self.probes.addresses().filter(|&probe| !old.contains(probe)) {
            memory.uncache_page(added);
        }
        if old.addresses().any(|probe| !self.probes.contains(probe)) {
            self.pages.retain_probes(|probe| self.probes.contains(probe), memory);
        }
    }
}
