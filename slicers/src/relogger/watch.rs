//! Sorts the replay's accesses into those that the output repeats and those that it must be told of.

use relog_cpu::{Access, AccessKind, Accessor, Frame, PAGE_SIZE, Ram, Verdict, VirtAddr};
use relog_introspect::SpaceId;
use relog_recording::Level;
use relog_replay::Known;
use relog_replay::replay::scene::Watcher;

use super::ledger::{Hint, Input, Need};
use super::{Filter, Phase, Relogger};

/// Rather than evict more frames than this one by one, the TLB is flushed.
pub(super) const FEW_FRAMES: usize = 512;

/// Shows each access to a filter and then to some reloggers.
pub(super) struct Watch<'a> {
    pub reloggers: &'a mut [Relogger],
    pub filter: &'a mut dyn Filter,
    /// Whether a trap is being delivered, which nothing can stop.
    pub delivering: bool,
}

impl Watcher for Watch<'_> {
    #[inline]
    fn access(&mut self, ram: &Ram, known: &Known, access: &Access) -> Verdict {
        let verdict = self.filter.access(ram, access);
        let stoppable =
            !self.delivering && matches!(access.accessor, Accessor::User | Accessor::Kernel);
        if verdict == Verdict::Stop && stoppable {
            return verdict;
        }
        let input = Input { ram, known, filter: self.filter };
        let reloggers = self.reloggers.iter_mut();
        let cacheable = reloggers.fold(true, |all, relogger| relogger.observe(input, access) & all);
        if cacheable { verdict } else { Verdict::Once }
    }

    #[inline]
    fn next_eviction(&mut self) -> Option<Frame> {
        let mut reloggers = self.reloggers.iter_mut();
        let own = reloggers.find_map(|relogger| relogger.ledger.evictions.pop());
        own.or_else(|| self.filter.next_eviction())
    }
}

impl Relogger {
    /// Takes note of an access, and returns whether others like it may go unseen.
    #[inline]
    fn observe(&mut self, input: Input, access: &Access) -> bool {
        match (self.phase, self.level, access.accessor) {
            (Phase::Unopened, ..) => true,
            (Phase::Keeping, Level::Machine, Accessor::Device) => self.foreign(input, access),
            (Phase::Keeping, Level::Machine, _) => self.kept_by_machine(input, access),
            (Phase::Keeping, Level::Process, _) => self.seen_by_processes(input, access),
            (Phase::Skipping | Phase::Cutting, ..) => self.in_gap(input, access),
        }
    }

    #[inline]
    fn kept_by_machine(&mut self, input: Input, access: &Access) -> bool {
        let whole = self.ledger.provide(input, access.phys.frame(), need(access), Hint::default());
        if access.accessor == Accessor::Walker && access.kind == AccessKind::Write {
            self.ledger.note_entry_bits(access.phys);
        }
        whole || access.kind == AccessKind::Fetch
    }

    #[inline]
    fn seen_by_processes(&mut self, input: Input, access: &Access) -> bool {
        match (access.accessor, self.kept_thread()) {
            (Accessor::Walker, _) => true,
            (Accessor::User, Some(thread)) => {
                let (page, frame) = ((thread.space, access.virt.page()), access.phys.frame());
                self.spaces.provide(&mut self.ledger, input, page, frame, need(access))
                    || access.kind == AccessKind::Fetch
            }
            // An instruction such as `sgdt` reaches memory while its trap is delivered.
            (Accessor::User, None) => self.foreign(input, access) && self.entering.is_none(),
            (Accessor::Kernel | Accessor::Device, _) => {
                // A real device has no virtual address; a process slice's injection may.
                let user_address = !access.virt.is_high() && access.virt != VirtAddr(0);
                let space = user_address.then(|| self.spaces.kept_space(access.page_tables));
                let whole =
                    space.flatten().is_none_or(|space| self.on_behalf(input, access, space));
                self.foreign(input, access) && whole
            }
        }
    }

    /// Keeps a page that the kernel uses for a kept process. The slice can run without it, but it
    /// holds the paths and buffers of system calls.
    fn on_behalf(&mut self, input: Input, access: &Access, space: SpaceId) -> bool {
        let (page, frame) = ((space, access.virt.page()), access.phys.frame());
        let writes = access.kind == AccessKind::Write;
        let synced_at_return = self.ledger.get(frame).is_some_and(|held| {
            let stale = held.before.is_some() && !held.hidden;
            stale && held.mapped_at == Some(page) && (writes || held.is_whole())
        });
        let read = access.phys.offset()..access.phys.offset() + access.length;
        let need = Need::Read(if writes { 0..0 } else { read });
        synced_at_return
            || self.spaces.provide(&mut self.ledger, input, page, frame, need)
            || writes
    }

    #[inline]
    fn foreign(&mut self, input: Input, access: &Access) -> bool {
        if access.kind == AccessKind::Write {
            let replaces_all = !access.reads && access.length == PAGE_SIZE;
            self.ledger.note_foreign_write(input.ram, access.phys.frame(), replaces_all);
            if access.accessor == Accessor::Kernel {
                self.spaces.note_kernel_write(access.phys.frame());
            }
        }
        true
    }

    /// Lists the frames whose TLB entries would hide a kept access after the gap.
    fn in_gap(&mut self, input: Input, access: &Access) -> bool {
        let frame = access.phys.frame();
        let harmless = match (self.level, access.accessor) {
            (_, Accessor::Device) | (Level::Process, Accessor::Walker) => true,
            (Level::Process, _) => false,
            (Level::Machine, _) => {
                let held = self.ledger.get(frame).filter(|_| access.kind != AccessKind::Write);
                held.is_some_and(|held| held.before.is_none() && held.is_whole())
            }
        };
        if !harmless && self.cached_in_gap.len() <= FEW_FRAMES {
            self.cached_in_gap.push(frame);
        }
        self.foreign(input, access)
    }
}

#[inline]
fn need(access: &Access) -> Need {
    let range = access.phys.offset()..access.phys.offset() + access.length;
    match access.kind {
        _ if access.accessor == Accessor::Walker => Need::Page,
        AccessKind::Fetch => Need::Page,
        AccessKind::Read => Need::Read(range),
        AccessKind::Write if access.reads => Need::Modify(range),
        AccessKind::Write => Need::Replace(range),
    }
}
