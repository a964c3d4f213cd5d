//! The software TLB: fills and drops the entries of its sets, and knows which point at a frame.

use super::apertures::{Apertures, ZoneTable};
use super::set::{
    DATA_ENTRIES, FETCH_ENTRIES, MARKED, Set, empty_tag, holed_tag, logged_tag, tag, watched_tag,
};
use crate::address::PAGE_SHIFT;
use crate::jit::JitContext;
use crate::jit::read_log::ReadLog;
use crate::mapping::{self, Mapping};
use crate::{AccessKind, ByteSet, Error, Frame, PAGE_SIZE, PhysAddr, Ram, VirtAddr};
use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashSet;

/// The number of address spaces whose user-mode entries are kept at once.
pub(crate) const SPACES: usize = 12;
/// The kernel has a set of entries, and so has each of those.
pub(super) const SETS: usize = 1 + SPACES;
/// The data entries that share a page of the host's in each column.
const STRIPE: usize = PAGE_SIZE / size_of::<u64>();
/// The stripes that may take host memory, beyond those that all of RAM needs in both modes.
const SPARE_STRIPES: usize = 2048;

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

    pub(super) fn set(self) -> usize {
        self.index().saturating_sub(1)
    }
}

/// Names an entry by set, lane and index.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
struct Entry(u32);

impl Entry {
    const INDEX_BITS: u32 = DATA_ENTRIES.ilog2();

    fn new(group: Group, lane: Lane, address: VirtAddr) -> Self {
        let entries = if lane == Lane::Data { DATA_ENTRIES } else { FETCH_ENTRIES };
        let index = (address.0 >> PAGE_SHIFT) as usize % entries;
        Self(((group.set() << 1 | lane as usize) << Self::INDEX_BITS | index) as u32)
    }

    fn set(self) -> usize {
        (self.0 >> (Self::INDEX_BITS + 1)) as usize
    }

    fn lane(self) -> Lane {
        if self.0 >> Self::INDEX_BITS & 1 == 0 { Lane::Data } else { Lane::Fetch }
    }

    fn index(self) -> usize {
        self.0 as usize % DATA_ENTRIES
    }
}

/// What an entry allows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cached {
    pub(super) address: VirtAddr,
    pub(super) frame: Frame,
    pub(super) kind: AccessKind,
    /// Where translated code would find the page's data.
    pub(super) host: u64,
}

/// The entries that may point at a frame. A frame with more aliases loses some from the TLB.
type Aliases = [Entry; 8];

pub(crate) struct Tlb {
    sets: Mapping<Set>,
    pub(super) apertures: Apertures,
    aliases: Mapping<Aliases>,
    /// The holes of each frame, and then a word or more that a test may read.
    holes: Mapping<ByteSet>,
    read_log: Mapping<ReadLog>,
    /// What each group has filled, so that a flush costs no more than the fills did.
    filled: [Vec<Entry>; Group::COUNT],
    /// The stripes that take host memory. Each new process uses others, as its addresses are random.
    stripes: FxHashSet<u32>,
    most_stripes: usize,
}

impl Tlb {
    pub(crate) fn new(ram: &Ram) -> Result<Self, Error> {
        let frames = ram.frame_limit();
        let (mut sets, holes) = (Mapping::<Set>::new(SETS)?, Mapping::new(frames + 1)?);
        let read_log = Mapping::new(1)?;
        for set in sets.iter_mut() {
            set.mark_edges();
            set.context.read_log = read_log.pointer() as u64;
            set.context.holes =
                (holes.pointer() as u64).wrapping_sub(ram.host_address(PhysAddr(0)) / 8);
        }
        Ok(Self {
            sets,
            apertures: Apertures::default(),
            aliases: Mapping::new(frames)?,
            holes,
            read_log,
            filled: Default::default(),
            stripes: FxHashSet::default(),
            most_stripes: SPARE_STRIPES + 2 * frames / STRIPE,
        })
    }

    /// The scratch space of the group's set.
    pub(crate) fn context(&mut self, group: Group) -> &mut JitContext {
        &mut self.sets[group.set()].context
    }

    pub(super) fn apertures_with_table(
        &mut self,
        group: Group,
    ) -> (&mut Apertures, &mut ZoneTable) {
        (&mut self.apertures, &mut self.sets[group.set()].context.zones)
    }

    #[inline]
    pub(crate) fn data(&self, group: Group, address: VirtAddr, write: bool) -> Option<Frame> {
        let entry = Entry::new(group, Lane::Data, address);
        let data = &self.sets[entry.set()].data;
        let tags = if write { &data.write } else { &data.read };
        (tags.0[entry.index()] == tag(address)).then(|| Frame(data.frames[entry.index()] - 1))
    }

    #[inline]
    pub(crate) fn fetch(&self, group: Group, address: VirtAddr) -> Option<Frame> {
        let entry = Entry::new(group, Lane::Fetch, address);
        let set = &self.sets[entry.set()];
        (set.fetch.0[entry.index()] == tag(address))
            .then(|| Frame(set.fetch_frames[entry.index()] - 1))
    }

    /// The mark of a fetch entry, if there is one.
    #[inline]
    pub(crate) fn fetch_mark(&self, group: Group, address: VirtAddr) -> Option<u16> {
        let entry = Entry::new(group, Lane::Fetch, address);
        let set = &self.sets[entry.set()];
        (set.fetch.0[entry.index()] == tag(address)).then(|| set.fetch_marks[entry.index()])
    }

    /// A number that rises whenever an entry of the group's set loses a right to data.
    #[inline]
    pub(crate) fn losses(&self, group: Group) -> u64 {
        self.sets[group.set()].losses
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
            self.use_stripe(entry);
            self.claim(group, entry, frame);
        }
        let (data, index) = (&mut self.sets[entry.set()].data, entry.index());
        data.frames[index] = frame.0 + 1;
        data.read.0[index] = tag(address);
        data.write.0[index] = if write { tag(address) } else { empty_tag(index) };
        data.addend.0[index] = host.wrapping_sub(address.page().0);
    }

    /// Replaces a frame's holes. Entries that were filled around others lose their rights.
    pub(crate) fn set_holes(&mut self, frame: Frame, holes: &ByteSet) {
        let stored = &mut self.holes[frame.0 as usize];
        let keeps_all = holes.includes(stored);
        *stored = *holes;
        if keeps_all {
            return;
        }
        for entry in self.aliases[frame.0 as usize] {
            if entry.lane() == Lane::Data && self.points_at(entry, frame) {
                self.sets[entry.set()].clear_if_holed(entry.index());
            }
        }
    }

    /// Like [`Self::fill_data`], but for the frame's holes. Reads that are cached stay so.
    pub(crate) fn fill_holed(
        &mut self,
        group: Group,
        address: VirtAddr,
        frame: Frame,
        host: u64,
        write: bool,
    ) {
        let entry = Entry::new(group, Lane::Data, address);
        let readable = self.data(group, address, false) == Some(frame);
        let writable = write || self.has_holed_writes(entry, address, frame);
        if self.watched(group, address, false) != Some(frame) {
            self.fill_data(group, address, frame, host, false);
        }
        let data = &mut self.sets[entry.set()].data;
        data.addend.0[entry.index()] = host.wrapping_sub(address.page().0);
        if !readable {
            data.read.0[entry.index()] = holed_tag(address);
        }
        if writable {
            data.write.0[entry.index()] = holed_tag(address);
        }
    }

    fn has_holed_writes(&self, entry: Entry, address: VirtAddr, frame: Frame) -> bool {
        self.points_at(entry, frame)
            && self.sets[entry.set()].data.write.0[entry.index()] == holed_tag(address)
    }

    /// Lets lone reads of a page through, by way of the log.
    pub(crate) fn fill_logged(&mut self, group: Group, address: VirtAddr, frame: Frame, host: u64) {
        self.fill_watched(group, address, frame, false);
        let entry = Entry::new(group, Lane::Data, address);
        let data = &mut self.sets[entry.set()].data;
        data.addend.0[entry.index()] = host.wrapping_sub(address.page().0);
        data.read.0[entry.index()] = logged_tag(address);
    }

    #[inline]
    pub(crate) fn read_log(&mut self) -> &mut ReadLog {
        &mut self.read_log[0]
    }

    /// The frame of a page that has an entry, although its checks do not simply hit.
    #[inline]
    pub(crate) fn watched(&self, group: Group, address: VirtAddr, write: bool) -> Option<Frame> {
        let entry = Entry::new(group, Lane::Data, address);
        let data = &self.sets[entry.set()].data;
        let tags = if write { &data.write } else { &data.read };
        [watched_tag(address), holed_tag(address), logged_tag(address)]
            .contains(&tags.0[entry.index()])
            .then(|| Frame(data.frames[entry.index()] - 1))
    }

    /// Notes where a walk has led, but lets no access hit. Reads that are cached stay so.
    pub(crate) fn fill_watched(
        &mut self,
        group: Group,
        address: VirtAddr,
        frame: Frame,
        write: bool,
    ) {
        let entry = Entry::new(group, Lane::Data, address);
        let known = self.data(group, address, false).or(self.watched(group, address, false));
        if known != Some(frame) {
            self.use_stripe(entry);
            self.claim(group, entry, frame);
            let data = &mut self.sets[entry.set()].data;
            data.frames[entry.index()] = frame.0 + 1;
            data.read.0[entry.index()] = watched_tag(address);
            data.write.0[entry.index()] = empty_tag(entry.index());
        }
        if write {
            self.sets[entry.set()].data.write.0[entry.index()] = watched_tag(address);
        }
    }

    /// Caches a page for fetching; `blocks` is where the host has its table of blocks.
    pub(crate) fn fill_fetch(
        &mut self,
        group: Group,
        address: VirtAddr,
        frame: Frame,
        blocks: u64,
        mark: u16,
    ) {
        let entry = Entry::new(group, Lane::Fetch, address);
        self.claim(group, entry, frame);
        let set = &mut self.sets[entry.set()];
        set.clear_fetch(entry.index());
        set.fetch_marks[entry.index()] = mark;
        set.fetch_frames[entry.index()] = frame.0 + 1;
        set.fetch.0[entry.index()] = tag(address);
        set.blocks.0[entry.index()] = blocks.wrapping_sub(address.page().0.wrapping_mul(4));
    }

    /// Sets the mark of a fetch entry that has just been filled.
    pub(crate) fn set_mark(&mut self, group: Group, address: VirtAddr) {
        let entry = Entry::new(group, Lane::Fetch, address);
        let set = &mut self.sets[entry.set()];
        set.marks[usize::from(set.fetch_marks[entry.index()])] = MARKED;
    }

    /// Drops all data entries and gives their memory back, if they have come to take too much.
    fn use_stripe(&mut self, entry: Entry) {
        if self.stripes.len() == self.most_stripes {
            self.stripes.clear();
            self.filled.iter_mut().for_each(|all| all.retain(|entry| entry.lane() == Lane::Fetch));
            for set in self.sets.iter_mut() {
                mapping::discard(bytemuck::bytes_of_mut(&mut set.data));
                set.mark_edges();
            }
        }
        self.stripes.insert(entry.0 / STRIPE as u32);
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

        let filled = &mut self.filled[group.index()];
        if filled.len() == filled.capacity() && filled.len() >= FETCH_ENTRIES {
            filled.sort_unstable_by_key(|entry| entry.0);
            filled.dedup();
            filled.reserve(filled.len());
        }
        filled.push(entry);
    }

    fn points_at(&self, entry: Entry, frame: Frame) -> bool {
        let set = &self.sets[entry.set()];
        let frames: &[u32] =
            if entry.lane() == Lane::Data { &set.data.frames } else { &set.fetch_frames };
        frames[entry.index()] == frame.0 + 1
    }

    fn clear(&mut self, entry: Entry) {
        let set = &mut self.sets[entry.set()];
        match entry.lane() {
            Lane::Data => set.clear_data(entry.index()),
            Lane::Fetch => set.clear_fetch(entry.index()),
        }
    }

    pub(crate) fn drop_page(&mut self, group: Group, address: VirtAddr) {
        self.apertures.hide_page(group.set(), address.page());
        let entry = Entry::new(group, Lane::Data, address);
        let found = self.sets[entry.set()].data.read.0[entry.index()];
        if [tag, holed_tag, logged_tag, watched_tag].map(|it| it(address)).contains(&found) {
            self.clear(entry);
        }
        if self.fetch(group, address).is_some() {
            self.clear(Entry::new(group, Lane::Fetch, address));
        }
    }

    pub(crate) fn drop_frame(&mut self, frame: Frame, lane: Lane) {
        if lane == Lane::Data {
            self.apertures.hide_frame(frame);
        }
        for entry in self.aliases[frame.0 as usize] {
            if entry.lane() == lane && self.points_at(entry, frame) {
                self.clear(entry);
            }
        }
    }

    /// Makes the next write to the frame miss.
    pub(crate) fn protect(&mut self, frame: Frame) {
        self.apertures.protect(frame);
        for entry in self.aliases[frame.0 as usize] {
            if entry.lane() == Lane::Data && self.points_at(entry, frame) {
                let set = &mut self.sets[entry.set()];
                set.data.write.0[entry.index()] = empty_tag(entry.index());
                set.losses += 1;
            }
        }
    }

    /// The group's entries, apart from those with holes.
    pub(super) fn entries(&self, group: Group) -> impl Iterator<Item = Cached> {
        let all = self.filled[group.index()].iter().flat_map(move |&entry| {
            let kinds: &[_] = match entry.lane() {
                Lane::Data => &[AccessKind::Read, AccessKind::Write],
                Lane::Fetch => &[AccessKind::Fetch],
            };
            kinds.iter().filter_map(move |&kind| self.decode(group, entry, kind))
        });
        // The kernel's two groups share a set.
        all.filter(move |it| {
            group.space().is_some() || it.address.is_high() == (group == Group::KERNEL_HIGH)
        })
    }

    fn decode(&self, group: Group, entry: Entry, kind: AccessKind) -> Option<Cached> {
        let (set, index) = (&self.sets[entry.set()], entry.index());
        let (tag, frame) = match kind {
            AccessKind::Read => (set.data.read.0[index], set.data.frames[index]),
            AccessKind::Write => (set.data.write.0[index], set.data.frames[index]),
            AccessKind::Fetch => (set.fetch.0[index], set.fetch_frames[index]),
        };
        let (address, frame) =
            (VirtAddr((PAGE_SIZE as u64).wrapping_sub(tag)), Frame(frame.checked_sub(1)?));
        let host = set.data.addend.0[index].wrapping_add(address.0);
        (Entry::new(group, entry.lane(), address) == entry).then_some(Cached {
            address,
            frame,
            kind,
            host,
        })
    }

    /// Drops the group's entries, and closes its host map.
    pub(crate) fn flush(&mut self, group: Group) {
        while let Some(entry) = self.filled[group.index()].pop() {
            self.clear(entry);
        }
        if group != Group::KERNEL_LOW {
            let (apertures, table) = self.apertures_with_table(group);
            apertures.close(group.set(), table);
        }
    }

    pub(super) fn flush_fetches(&mut self, group: Group) {
        let filled = &mut self.filled[group.index()];
        let fetches: Vec<_> = filled.extract_if(.., |entry| entry.lane() == Lane::Fetch).collect();
        fetches.into_iter().for_each(|entry| self.clear(entry));
    }
}
