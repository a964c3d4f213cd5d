//! Decides which pages are hot.
//!
//! The dispatcher looks at where the guest is every few thousand instructions. A page that it finds
//! often enough at one address is bound there, and its code is translated again as regions.

use super::pages::Use;
use super::{Checks, CodeCache, CodeId};
use crate::{GuestRam, VirtAddr};

/// The instructions between two samples, while they find shared pages and once they do not.
const SHORTEST_INTERVAL: u64 = 32_749;
const LONGEST_INTERVAL: u64 = 131_071;
/// The samples that make a page hot. Regions cost as much to make as they save on two million
/// instructions, but the kernel and an address space with apertures are likely to run that long.
const HOT_IN_LASTING_CODE: u8 = 5;
const HOT: u8 = 48;
/// The samples after which a page's young regions have counted enough. Each time it takes twice as many.
const COUNTED: u32 = 4;
const MOST_DOUBLINGS: u32 = 12;
/// The most addresses that are remembered for a frame.
const MOST_USES: usize = 8;

/// When code is translated again as regions. The guest cannot tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tiering {
    /// Never.
    BlocksOnly,
    /// Once it has run for a while.
    #[default]
    WhenHot,
    /// The same without apertures, for an observer that keeps taking rights away.
    WhenHotWithoutApertures,
    /// Before it first runs, which is for tests.
    AtOnce,
    /// The same, and every address space gets apertures at once.
    AtOnceWithApertures,
}

impl Tiering {
    pub(crate) fn is_at_once(self) -> bool {
        matches!(self, Self::AtOnce | Self::AtOnceWithApertures)
    }
}

pub(crate) struct Sampler {
    pub(crate) tiering: Tiering,
    /// The instructions that may run before the next sample.
    pub(crate) remaining: u64,
    interval: u64,
}

impl Default for Sampler {
    fn default() -> Self {
        let interval = SHORTEST_INTERVAL;
        Self { tiering: Tiering::default(), remaining: interval, interval }
    }
}

impl CodeCache {
    /// Notes that the guest was found in a page.
    pub(crate) fn sample(&mut self, id: CodeId, at: VirtAddr, user: bool, memory: &mut GuestRam) {
        self.sweep_if_due(self.sampler.interval, memory);
        let is_shared = self.pages[id].binding.is_none() && self.can_bind();

        let sampler = &mut self.sampler;
        if self.pages[id].binding.is_some() && sampler.tiering != Tiering::WhenHotWithoutApertures {
            memory.note_running(user, sampler.interval);
        }
        let weight = sampler.interval / SHORTEST_INTERVAL;
        let is_counting = self.pages[id].is_counting;
        let is_new = is_shared || is_counting && self.pages[id].generation == 0;
        let interval = if is_new { sampler.interval / 4 } else { sampler.interval * 9 / 8 };
        sampler.interval = interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        sampler.remaining = sampler.interval;
        if is_counting {
            let page = &mut self.pages[id];
            page.samples += (weight as u32).min(COUNTED - 1);
            if page.samples >= COUNTED << page.generation {
                page.generation = MOST_DOUBLINGS.min(page.generation + 1);
                self.pages.drop_blocks(id, memory);
            }
        }
        if is_shared {
            let hot =
                if !user || memory.has_apertures(user, at) { HOT_IN_LASTING_CODE } else { HOT };
            let found = self.use_of(id, at.page(), memory);
            // One sample is never enough, however long the interval was.
            found.samples = found.samples.saturating_add((weight as u8).min(hot - 1));
            if found.samples >= hot {
                self.bind(id, at.page(), checks_for(at, user, memory), memory);
            }
        }
    }

    /// The page that runs a shared page's code at an address, in this mode and address space.
    pub(super) fn choose_page(
        &mut self,
        shared: CodeId,
        address: VirtAddr,
        user: bool,
        memory: &mut GuestRam,
    ) -> CodeId {
        let tiering = self.sampler.tiering;
        if tiering == Tiering::AtOnceWithApertures {
            memory.open_apertures(user);
        }
        let checks = checks_for(address, user, memory);
        let known = self.pages[shared].uses.iter().find(|it| it.address == address);
        let bound = known.map_or([None; 2], |it| it.bound);
        let is_hot = bound != [None; 2] || tiering.is_at_once();
        match bound[checks as usize] {
            Some(bound) => bound,
            None if is_hot && self.can_bind() => self.bind(shared, address, checks, memory),
            None => shared,
        }
    }

    /// Guards and the log of writes need blocks.
    pub(super) fn can_bind(&self) -> bool {
        let is_watched = self.translator.guards || self.translator.logs_writes;
        self.sampler.tiering != Tiering::BlocksOnly && !is_watched && !self.pages.is_full()
    }

    /// What is known about a shared page at an address. The oldest use may have to make room.
    fn use_of(&mut self, shared: CodeId, address: VirtAddr, memory: &mut GuestRam) -> &mut Use {
        let uses = &mut self.pages[shared].uses;
        if let Some(index) = uses.iter().position(|it| it.address == address) {
            return &mut self.pages[shared].uses[index];
        }
        let unbound = uses.iter().position(|it| it.bound == [None; 2]);
        let victim = (uses.len() == MOST_USES).then(|| uses.remove(unbound.unwrap_or(0)));
        for bound in victim.into_iter().flat_map(|it| it.bound).flatten() {
            self.pages.remove(bound, memory);
        }
        self.pages[shared].uses.push_mut(Use { address, samples: 0, bound: [None; 2] })
    }

    /// Gives a shared page a bound one, which the next fetch from `address` finds.
    fn bind(
        &mut self,
        shared: CodeId,
        address: VirtAddr,
        checks: Checks,
        memory: &mut GuestRam,
    ) -> CodeId {
        let bound = self.pages.add_bound(shared, address, checks);
        self.use_of(shared, address, memory).bound[checks as usize] = Some(bound);
        memory.uncache_fetches(self.pages[shared].frame);
        self.pages.dangling.extend(self.waiting.remove(&address).unwrap_or_default());
        bound
    }
}

fn checks_for(code: VirtAddr, user: bool, memory: &GuestRam) -> Checks {
    if memory.has_apertures(user, code) { Checks::Apertures } else { Checks::Tlb }
}
