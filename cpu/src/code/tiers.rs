//! Decides which pages are hot.
//!
//! The dispatcher looks at where the guest is every few thousand instructions. A page that it finds
//! often enough at one address is bound there, and its code is translated again as regions.

use super::pages::Use;
use super::{CodeCache, CodeId};
use crate::{GuestRam, VirtAddr};

/// The instructions between two samples, while they find shared pages and once they do not.
const SHORTEST_INTERVAL: u64 = 8_191;
const LONGEST_INTERVAL: u64 = 131_071;
/// The samples that make a page hot. A process's address may never be seen again, unlike the kernel's.
const HOT_IN_KERNEL: u8 = 3;
const HOT_IN_USER_MODE: u8 = 12;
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
    /// Before it first runs, which is for tests.
    AtOnce,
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
        let is_shared = self.pages[id].binding.is_none() && self.can_bind();
        let sampler = &mut self.sampler;
        let weight = sampler.interval / SHORTEST_INTERVAL;
        let interval = if is_shared { sampler.interval / 4 } else { sampler.interval * 9 / 8 };
        sampler.interval = interval.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
        sampler.remaining = sampler.interval;
        if is_shared {
            let hot = if user { HOT_IN_USER_MODE } else { HOT_IN_KERNEL };
            let found = self.use_of(id, at.page(), memory);
            // One sample is never enough, however long the interval was.
            found.samples = found.samples.saturating_add((weight as u8).min(hot - 1));
            if found.samples >= hot {
                self.bind(id, at.page(), memory);
            }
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
        let unbound = uses.iter().position(|it| it.bound.is_none());
        let victim = (uses.len() == MOST_USES).then(|| uses.remove(unbound.unwrap_or(0)));
        if let Some(bound) = victim.and_then(|it| it.bound) {
            self.pages.remove(bound, memory);
        }
        self.pages[shared].uses.push_mut(Use { address, samples: 0, bound: None })
    }

    /// Gives a shared page a bound one, which the next fetch from `address` finds.
    pub(super) fn bind(
        &mut self,
        shared: CodeId,
        address: VirtAddr,
        memory: &mut GuestRam,
    ) -> CodeId {
        let bound = self.pages.add_bound(shared, address);
        self.use_of(shared, address, memory).bound = Some(bound);
        memory.uncache_fetches(self.pages[shared].frame);
        self.pages.dangling.extend(self.waiting.remove(&address).unwrap_or_default());
        bound
    }
}
