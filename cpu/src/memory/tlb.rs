//! The software TLB, in the layout that translated code reads.

use crate::address::PAGE_SHIFT;
use crate::mapping::Mapping;
use crate::native::Slots;
use crate::{Error, Frame, PAGE_SIZE, VirtAddr};
use bytemuck::{Pod, Zeroable};
use std::mem::offset_of;

const ENTRIES: usize = 1 << 16;
/// The number of address spaces whose user-mode entries are kept at once.
pub(crate) const SPACES: usize = 12;
/// The tag of a page that is cached around a hole is this many pages off, so that its checks miss
/// in a way that translated code can tell.
pub(crate) const HOLED: u16 = 2;
/// The pages of a set that can have a hole at once. The low 16 bits of an address index their room.
const HOLES: usize = (1 << 16) / PAGE_SIZE;

/// The offsets of a page that its entry does not cover.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Hole {
    entry: Entry,
    offsets: [u16; 2],
}

/// One column of a set. The padding keeps the columns out of each other's cache sets.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Column([u64; ENTRIES], [u64; 40]);

/// The entries of kernel mode, or of one address space's user mode.
///
/// While translated code runs, the host's stack pointer points at `slots`, so switching sets is
/// free. A tag is the negated address of its page: adding an address gives the offset on a hit.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Set {
    /// Room for the host's signal handlers.
    stack: [u8; 128 << 10],
    slots: Slots,
    read: Column,
    write: Column,
    /// The host's address less the guest's.
    addend: Column,
    fetch: Column,
    /// The address of the page's table of blocks, less four times the page's address.
    blocks: Column,
    /// For data and for fetches, the frame's number plus one, or zero if the entry is empty.
    frames: [[u32; ENTRIES]; 2],
    holes: [Hole; HOLES],
    /// For each offset of a page with a hole, how many bytes from there are covered, up to 255.
    room: [[u8; PAGE_SIZE]; HOLES],
}

/// Where translated code finds the columns, from the stack pointer.
pub(crate) mod column {
    use super::*;
    const SLOTS: usize = offset_of!(Set, slots);
    pub(crate) const READ: i32 = (offset_of!(Set, read) - SLOTS) as i32;
    pub(crate) const WRITE: i32 = (offset_of!(Set, write) - SLOTS) as i32;
    pub(crate) const ADDEND: i32 = (offset_of!(Set, addend) - SLOTS) as i32;
    pub(crate) const FETCH: i32 = (offset_of!(Set, fetch) - SLOTS) as i32;
    pub(crate) const BLOCKS: i32 = (offset_of!(Set, blocks) - SLOTS) as i32;
    pub(crate) const ROOM: i32 = (offset_of!(Set, room) - SLOTS) as i32;
    pub(crate) const FETCH_FRAME: i32 = (offset_of!(Set, frames) + 4 * ENTRIES - SLOTS) as i32;
}

/// Data accesses and fetches have entries of their own.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lane {
    Data,
    Fetch,
}

/// Entries that are flushed together: the kernel's upper half, its lower half, or a user's space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Group(u8);

impl Group {
    pub(crate) const COUNT: usize = 2 + SPACES;
    pub(crate) const KERNEL_HIGH: Self = Self(0);
    pub(crate) const KERNEL_LOW: Self = Self(1);

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u8).map(Self)
    }

    pub(crate) fn user(space: usize) -> Self {
        Self(2 + space as u8)
    }

    pub(crate) fn space(self) -> Option<usize> {
        self.index().checked_sub(2)
    }

    pub(crate) fn index(self) -> usize {
        self.0.into()
    }

    fn set(self) -> usize {
        self.index().saturating_sub(1)
    }
}

/// Names an entry by set, lane and index.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
struct Entry(u32);

impl Entry {
    fn new(group: Group, lane: Lane, address: VirtAddr) -> Self {
        Self(
            (group.set() as u32) << 17
                | (lane as u32) << 16
                | u32::from((address.0 >> PAGE_SHIFT) as u16),
        )
    }

    fn set(self) -> usize {
        (self.0 >> 17) as usize
    }

    fn lane(self) -> usize {
        (self.0 >> 16 & 1) as usize
    }

    fn index(self) -> usize {
        usize::from(self.0 as u16)
    }

    /// A tag that no address hits. Zero would pass for a hit or a hole in the first pages and the last.
    fn empty_tag(self) -> u64 {
        if matches!(self.0 as u16, 0..=HOLED | u16::MAX) { 1 << 27 } else { 0 }
    }
}

/// The entries that may point at a frame. A frame with more aliases loses some from the TLB.
type Aliases = [Entry; 4];

pub(crate) struct Tlb {
    sets: Mapping<Set>,
    aliases: Mapping<Aliases>,
    /// What each group has filled, so that a flush costs no more than the fills did.
    filled: [Vec<Entry>; Group::COUNT],
}

impl Tlb {
    pub(crate) fn new(frames: usize) -> Result<Self, Error> {
        let mut tlb = Self {
            sets: Mapping::new(1 + SPACES)?,
            aliases: Mapping::new(frames)?,
            filled: Default::default(),
        };
        for group in Group::all() {
            for lane in [Lane::Data, Lane::Fetch] {
                for page in (0..=HOLED).chain([u16::MAX]) {
                    tlb.clear(Entry::new(group, lane, VirtAddr(u64::from(page) << PAGE_SHIFT)));
                }
            }
        }
        Ok(tlb)
    }

    /// The scratch space of the group's set.
    pub(crate) fn slots(&mut self, group: Group) -> &mut Slots {
        &mut self.sets[group.set()].slots
    }

    #[inline]
    pub(crate) fn data(&self, group: Group, address: VirtAddr, write: bool) -> Option<Frame> {
        let entry = Entry::new(group, Lane::Data, address);
        let set = &self.sets[entry.set()];
        let tags = if write { &set.write } else { &set.read };
        (tags.0[entry.index()] == tag(address)).then(|| Frame(set.frames[0][entry.index()] - 1))
    }

    #[inline]
    pub(crate) fn fetch(&self, group: Group, address: VirtAddr) -> Option<Frame> {
        let entry = Entry::new(group, Lane::Fetch, address);
        let set = &self.sets[entry.set()];
        (set.fetch.0[entry.index()] == tag(address))
            .then(|| Frame(set.frames[1][entry.index()] - 1))
    }

    /// Caches a page for reading, and perhaps writing; `host` is where the host has the frame.
    pub(crate) fn fill_data(
        &mut self,
        group: Group,
        address: VirtAddr,
        frame: Frame,
        host: u64,
        write: bool,
    ) {
        let entry = Entry::new(group, Lane::Data, address);
        if self.data(group, address, false) != Some(frame) {
            self.claim(group, entry, frame);
        }
        let set = &mut self.sets[entry.set()];
        set.read.0[entry.index()] = tag(address);
        set.write.0[entry.index()] = if write { tag(address) } else { entry.empty_tag() };
        set.addend.0[entry.index()] = host.wrapping_sub(address.page().0);
    }

    /// Like [`Self::fill_data`], but for the `offsets` of the page. Reads that are cached stay so.
    pub(crate) fn fill_around(
        &mut self,
        group: Group,
        address: VirtAddr,
        frame: Frame,
        host: u64,
        write: bool,
        offsets: [u16; 2],
    ) {
        let entry = Entry::new(group, Lane::Data, address);
        let (hole, number) = (Hole { entry, offsets }, entry.index() % HOLES);
        let readable = self.data(group, address, false) == Some(frame);
        let old = std::mem::replace(&mut self.sets[entry.set()].holes[number], hole);
        if old != hole {
            self.clear(old.entry);
            let [start, end] = offsets.map(usize::from);
            for (offset, room) in self.sets[entry.set()].room[number].iter_mut().enumerate() {
                let next = if offset < end { start.min(PAGE_SIZE) } else { PAGE_SIZE };
                *room = next.saturating_sub(offset).min(u8::MAX.into()) as u8;
            }
        }
        self.fill_data(group, address, frame, host, false);
        let set = &mut self.sets[entry.set()];
        if !readable {
            set.read.0[entry.index()] = holed_tag(address);
        }
        if write {
            set.write.0[entry.index()] = holed_tag(address);
        }
    }

    /// Caches a page for fetching; `blocks` is where the host has its table of blocks.
    pub(crate) fn fill_fetch(
        &mut self,
        group: Group,
        address: VirtAddr,
        frame: Frame,
        blocks: u64,
    ) {
        let entry = Entry::new(group, Lane::Fetch, address);
        self.claim(group, entry, frame);
        let set = &mut self.sets[entry.set()];
        set.fetch.0[entry.index()] = tag(address);
        set.blocks.0[entry.index()] = blocks.wrapping_sub(address.page().0.wrapping_mul(4));
    }

    fn claim(&mut self, group: Group, entry: Entry, frame: Frame) {
        let aliases = self.aliases[frame.0 as usize];
        let free =
            aliases.iter().position(|&alias| alias == entry || !self.points_at(alias, frame));
        let place = free.unwrap_or_else(|| {
            let victim = self.filled[group.index()].len().wrapping_add(entry.set()) % aliases.len();
            self.clear(aliases[victim]);
            victim
        });
        self.aliases[frame.0 as usize][place] = entry;
        self.sets[entry.set()].frames[entry.lane()][entry.index()] = frame.0 + 1;

        let filled = &mut self.filled[group.index()];
        if filled.len() >= 4 * ENTRIES {
            let mut seen = vec![false; 2 * ENTRIES];
            filled.retain(|entry| {
                !std::mem::replace(&mut seen[entry.lane() * ENTRIES + entry.index()], true)
            });
        }
        filled.push(entry);
    }

    fn points_at(&self, entry: Entry, frame: Frame) -> bool {
        self.sets[entry.set()].frames[entry.lane()][entry.index()] == frame.0 + 1
    }

    fn clear(&mut self, entry: Entry) {
        let (set, index) = (&mut self.sets[entry.set()], entry.index());
        set.frames[entry.lane()][index] = 0;
        if entry.lane() == Lane::Fetch as usize {
            set.fetch.0[index] = entry.empty_tag();
        } else {
            set.read.0[index] = entry.empty_tag();
            set.write.0[index] = entry.empty_tag();
        }
    }

    pub(crate) fn drop_page(&mut self, group: Group, address: VirtAddr) {
        let entry = Entry::new(group, Lane::Data, address);
        let found = self.sets[entry.set()].read.0[entry.index()];
        if found == tag(address) || found == holed_tag(address) {
            self.clear(entry);
        }
        if self.fetch(group, address).is_some() {
            self.clear(Entry::new(group, Lane::Fetch, address));
        }
    }

    pub(crate) fn drop_frame(&mut self, frame: Frame, lane: Lane) {
        for entry in self.aliases[frame.0 as usize] {
            if entry.lane() == lane as usize && self.points_at(entry, frame) {
                self.clear(entry);
            }
        }
    }

    /// Makes the next write to the frame miss.
    pub(crate) fn protect(&mut self, frame: Frame) {
        for entry in self.aliases[frame.0 as usize] {
            if entry.lane() == Lane::Data as usize && self.points_at(entry, frame) {
                self.sets[entry.set()].write.0[entry.index()] = entry.empty_tag();
            }
        }
    }

    pub(crate) fn flush(&mut self, group: Group) {
        while let Some(entry) = self.filled[group.index()].pop() {
            self.clear(entry);
        }
    }
}

fn tag(address: VirtAddr) -> u64 {
    address.page().0.wrapping_neg()
}

fn holed_tag(address: VirtAddr) -> u64 {
    tag(address).wrapping_add(u64::from(HOLED) << PAGE_SHIFT)
}
