//! The address spaces of a process slice: which frame the player has at each page.
//!
//! A page is mapped when it is first used, and mapped anew when an access finds another frame
//! there. So shared memory, second mappings and copy-on-write need no knowledge of system calls.
//! Pages are unmapped only so that a debugger is not shown memory that the process no longer has.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;

use relog_cpu::{Frame, PhysAddr, VirtAddr};
use relog_introspect::abi::ISOLATION_BIT;
use relog_introspect::{Mapping, ProcessId, SpaceId};
use relog_replay::excerpt::Edit;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::excerpt_writer::When;
use crate::relogger::memory::{Extent, Hint, InputMemory, Need, OutputMemory};

/// With more new mappings than this, no further page goes into the opening.
const NEW_MAPPINGS: usize = 256;
/// How many address spaces are searched for the page that another was copied from.
const RELATIVES: usize = 4;

#[derive(Default)]
pub(super) struct Spaces {
    spaces: BTreeMap<SpaceId, Space>,
    /// Each mapping again, by frame.
    mappers: BTreeSet<(Frame, SpaceId, VirtAddr)>,
    /// The space that each kept process last ran in.
    owners: FxHashMap<ProcessId, SpaceId>,
    /// Spaces that a process has left, and that may have no owner.
    left: Vec<SpaceId>,
    /// The page tables that kept threads were the last to run on.
    roots: FxHashMap<PhysAddr, Root>,
    /// The addresses that have been given a new meaning since the opening.
    new_mappings: Vec<Range<u64>>,
    /// The spaces that were dropped since the opening. One comes back with its process's next `vfork`.
    dropped: FxHashSet<SpaceId>,
}

struct Root {
    space: SpaceId,
    /// Cleared when the table is written, as it may then have gone to another process.
    trusted: bool,
}

#[derive(Default)]
struct Space {
    pages: BTreeMap<VirtAddr, Frame>,
    /// Pages to look at when a thread next returns to this space.
    suspect: BTreeSet<VirtAddr>,
    /// Pages that were unmapped since the opening.
    unmapped: FxHashSet<VirtAddr>,
    /// Where it may hold data of a process that is not kept.
    inherited: Vec<Range<u64>>,
}

impl Spaces {
    /// Begins a snapshot or a stitch. Any page may have been replaced in the gap.
    pub fn open(&mut self) {
        self.new_mappings.clear();
        self.dropped.clear();
        self.roots.clear();
        for space in self.spaces.values_mut() {
            space.unmapped.clear();
            space.suspect = space.pages.keys().copied().collect();
        }
    }

    /// Notes that a kept thread runs on `page_tables`.
    pub fn enter(
        &mut self,
        memory: &mut OutputMemory,
        process: ProcessId,
        space: SpaceId,
        page_tables: PhysAddr,
    ) {
        let old_space = self.owners.insert(process, space);
        self.left.extend(old_space.filter(|&old| old != space));
        let old = self.roots.insert(page_tables, Root { space, trusted: true });
        // The TLB may hold entries that were made for a thread that is not kept.
        if old.is_none_or(|old| old.space != space || !old.trusted) {
            memory.evictions.everything();
        }
    }

    /// Notes that a space began as a copy of one that is not kept, with these mappings.
    pub fn inherit<'a>(&mut self, space: SpaceId, mappings: impl Iterator<Item = &'a Mapping>) {
        let variable = mappings.filter(|it| it.rights.write || !it.is_file());
        self.spaces.entry(space).or_default().inherited =
            variable.map(|it| it.range.clone()).collect();
    }

    /// Notes that a thread that is not kept runs on `page_tables`, as the parent of a `vfork` does.
    pub fn enter_foreign(&mut self, memory: &mut OutputMemory, page_tables: PhysAddr) {
        let old = self.roots.remove(&page_tables);
        // The entries of a kept thread would let this one write unseen.
        if old.is_some() {
            memory.evictions.everything();
        }
    }

    /// The kept space that the kernel is working in, if any.
    pub fn kept_space(&self, page_tables: PhysAddr) -> Option<SpaceId> {
        let isolated = || self.roots.get(&PhysAddr(page_tables.0 | ISOLATION_BIT));
        let root = self.roots.get(&page_tables).or_else(isolated)?;
        root.trusted.then_some(root.space)
    }

    /// Notes a write by the kernel, in case the frame is a top page table.
    pub fn note_kernel_write(&mut self, frame: Frame) {
        if let Some(root) = self.roots.get_mut(&frame.address()) {
            root.trusted = false;
        }
    }

    pub fn note_exit(&mut self, process: ProcessId) {
        self.left.extend(self.owners.remove(&process));
    }

    /// Notes that a process now has only `mappings` in `range`.
    pub fn note_mappings(&mut self, process: ProcessId, range: &Range<u64>, mappings: &[Mapping]) {
        let mut start = range.start;
        for mapping in mappings {
            self.suspect(process, start..mapping.range.start);
            start = start.max(mapping.range.end);
            // These two only grow, so their pages keep their meaning.
            if !matches!(&mapping.path.0[..], b"[heap]" | b"[stack]") {
                self.new_mappings.push(mapping.range.clone());
            }
        }
        self.suspect(process, start..range.end);
        if self.new_mappings.len() > NEW_MAPPINGS {
            self.new_mappings.splice(.., std::iter::once(0..u64::MAX));
        }
    }

    /// Has the pages of `range` looked at when the process next returns.
    pub fn suspect(&mut self, process: ProcessId, range: Range<u64>) {
        if let Some(space) = self.owners.get(&process).and_then(|id| self.spaces.get_mut(id))
            && !range.is_empty()
        {
            let pages = space.pages.range(VirtAddr(range.start)..VirtAddr(range.end));
            space.suspect.extend(pages.map(|(&page, _)| page));
        }
    }

    /// Like [`OutputMemory::provide`], for an access through a page of `space`.
    #[inline]
    pub fn provide(
        &mut self,
        memory: &mut OutputMemory,
        input: InputMemory,
        (space, page): (SpaceId, VirtAddr),
        frame: Frame,
        need: Need,
    ) -> Extent {
        let mut hint = Hint { address: Some((space, page)), ..Hint::default() };
        if memory.get(frame).is_some_and(|stored| stored.mapped_at == hint.address) {
            return memory.provide(input, frame, need, hint);
        }
        let pages = self.spaces.entry(space).or_default();
        let old = pages.pages.insert(page, frame);
        if old == Some(frame) {
            return memory.provide(input, frame, need, hint);
        }
        hint.is_inherited = pages.inherited.iter().any(|range| range.contains(&page.0));
        let at_opening = memory.is_as_at_opening(frame)
            && old.is_none()
            && !pages.unmapped.contains(&page)
            && !self.dropped.contains(&space)
            && !self.new_mappings.iter().any(|range| range.contains(&page.0));
        let relatives = self.spaces.iter().filter(|(id, _)| **id != space).take(RELATIVES);
        let like =
            old.or_else(|| relatives.flat_map(|(_, other)| other.pages.get(&page)).next().copied());
        // The copy is made at the last stop, so the running thread must not have written it since.
        hint.like = like.filter(|&like| {
            let mut mappers = mappers_of(&self.mappers, like).take(RELATIVES + 1).enumerate();
            mappers.all(|(index, (id, at))| index < RELATIVES && (id != space || at == page))
        });
        hint.only_now = !at_opening;
        let has = memory.provide(input, frame, need, hint);

        self.mappers.insert((frame, space, page));
        if let Some(stored) = memory.get_mut(frame) {
            stored.mapped_at = hint.address;
            let (when, frame) =
                (if at_opening { When::Opening } else { When::Now }, Some(stored.slot));
            memory.out.edit(when, Edit::Map { space, page, frame });
        }
        old.into_iter().for_each(|old| self.unlink(memory, old, space, page));
        has
    }

    /// Brings the player's view of `space` up to date, as a thread is about to run in it.
    pub fn sync(
        &mut self,
        memory: &mut OutputMemory,
        input: InputMemory,
        id: SpaceId,
        page_tables: PhysAddr,
    ) {
        self.drop_abandoned(memory);
        for frame in memory.take_stale() {
            if mappers_of(&self.mappers, frame).next().is_none() {
                memory.release(frame);
            }
            for (id, page) in mappers_of(&self.mappers, frame) {
                self.spaces.entry(id).or_default().suspect.insert(page);
            }
        }
        for page in mem::take(&mut self.spaces.entry(id).or_default().suspect) {
            let space = self.spaces.entry(id).or_default();
            let Some(&frame) = space.pages.get(&page) else { continue };
            // A stale frame that is no longer there may hold another process's data by now.
            if input.ram.translate(page_tables, page).is_some_and(|to| to.phys.frame() == frame) {
                memory.sync(input, frame, Some((id, page)));
                continue;
            }
            space.pages.remove(&page);
            if memory.out.is_open() {
                space.unmapped.insert(page);
            }
            memory.out.edit(When::Now, Edit::Map { space: id, page, frame: None });
            self.unlink(memory, frame, id, page);
        }
    }

    fn drop_abandoned(&mut self, memory: &mut OutputMemory) {
        for id in mem::take(&mut self.left) {
            if self.owners.values().any(|&owned| owned == id) {
                continue;
            }
            if let Some(space) = self.spaces.remove(&id) {
                memory.out.edit(When::Now, Edit::Drop(id));
                if memory.out.is_open() {
                    self.dropped.insert(id);
                }
                self.roots.values_mut().for_each(|root| root.trusted &= root.space != id);
                space.pages.into_iter().for_each(|(page, old)| self.unlink(memory, old, id, page));
            }
        }
    }

    /// A frame that is no longer mapped stays until it is written, as `mremap` may have moved it.
    fn unlink(&mut self, memory: &mut OutputMemory, frame: Frame, space: SpaceId, page: VirtAddr) {
        self.mappers.remove(&(frame, space, page));
        let other = mappers_of(&self.mappers, frame).next();
        memory.get_mut(frame).into_iter().for_each(|stored| stored.mapped_at = other);
        if other.is_none() {
            memory.release(frame);
        }
    }
}

fn mappers_of(
    mappers: &BTreeSet<(Frame, SpaceId, VirtAddr)>,
    frame: Frame,
) -> impl Iterator<Item = (SpaceId, VirtAddr)> {
    let from = mappers.range((frame, SpaceId(0), VirtAddr(0))..);
    from.take_while(move |mapper| mapper.0 == frame).map(|&(_, space, page)| (space, page))
}
