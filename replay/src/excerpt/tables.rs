//! The page tables of a process slice, which its player builds at the bottom of its RAM.

use std::collections::BTreeMap;

use relog_cpu::bits::pte;
use relog_cpu::{Frame, GuestRam, PAGE_SIZE, PhysAddr, VirtAddr, page_fingerprint};
use relog_introspect::SpaceId;

use super::Edit;
use crate::{Error, Result};

/// The frames below this one are for page tables. Frame 0 stays empty.
pub const FIRST_DATA_FRAME: Frame = Frame(1 << 16);
const ENTRIES: u64 = 512;
const LEVELS: u32 = 4;
/// With the accessed and dirty bits set, the processor never writes to the tables.
const ALL_RIGHTS: u64 = pte::PRESENT | pte::WRITABLE | pte::USER | pte::ACCESSED | pte::DIRTY;

#[derive(Clone, Debug, Default)]
pub(super) struct Tables {
    roots: BTreeMap<SpaceId, Frame>,
    allocated: u32,
    free: Vec<Frame>,
    /// The tables' share of the fingerprint of RAM.
    fingerprint: u64,
}

impl Tables {
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub fn root(&self, space: SpaceId) -> Option<PhysAddr> {
        self.roots.get(&space).map(|root| root.address())
    }

    /// The top table of a space, which starts empty.
    pub fn create(&mut self, space: SpaceId) -> Result<Frame> {
        if let Some(&root) = self.roots.get(&space) {
            return Ok(root);
        }
        let root = self.allocate()?;
        self.roots.insert(space, root);
        Ok(root)
    }

    pub fn map(
        &mut self,
        memory: &mut GuestRam,
        space: SpaceId,
        page: VirtAddr,
        frame: Option<Frame>,
    ) -> Result<()> {
        let entry_in =
            |table: Frame, level: u32| table.address() + (page.0 >> shift(level)) % ENTRIES * 8;
        let mut table = self.create(space)?;
        for level in (1..LEVELS).rev() {
            let entry = entry_in(table, level);
            table = match target(memory, entry) {
                Some(next) => next,
                None => {
                    let next = self.allocate()?;
                    self.point(memory, entry, Some(next));
                    next
                }
            };
        }
        self.point(memory, entry_in(table, 0), frame);
        Ok(())
    }

    /// The edits that map all that these tables do.
    pub fn edits(&self, memory: &GuestRam) -> impl Iterator<Item = Edit<'static>> {
        self.roots.iter().flat_map(|(&space, &root)| {
            let map = move |(page, frame)| Edit::Map { space, page, frame: Some(frame) };
            pages(memory, root).into_iter().map(map)
        })
    }

    pub fn remove(&mut self, memory: &mut GuestRam, space: SpaceId) {
        if let Some(root) = self.roots.remove(&space) {
            self.release(memory, root, LEVELS - 1);
        }
    }

    fn release(&mut self, memory: &mut GuestRam, table: Frame, level: u32) {
        for index in 0..if level > 0 { ENTRIES } else { 0 } {
            if let Some(next) = target(memory, table.address() + index * 8) {
                self.release(memory, next, level - 1);
            }
        }
        self.write(memory, table.address(), &[0; PAGE_SIZE]);
        self.free.push(table);
    }

    fn allocate(&mut self) -> Result<Frame> {
        if let Some(frame) = self.free.pop() {
            return Ok(frame);
        }
        if self.allocated + 1 == FIRST_DATA_FRAME.0 {
            return Err(Error::malformed("its address spaces need too many page tables"));
        }
        self.allocated += 1;
        Ok(Frame(self.allocated))
    }

    fn point(&mut self, memory: &mut GuestRam, entry: PhysAddr, frame: Option<Frame>) {
        let value = frame.map_or(0, |frame| frame.address().0 | ALL_RIGHTS);
        self.write(memory, entry, &value.to_le_bytes());
    }

    fn write(&mut self, memory: &mut GuestRam, at: PhysAddr, bytes: &[u8]) {
        let hash = |memory: &GuestRam| {
            memory.ram().page(at.frame()).map_or(0, |page| page_fingerprint(at.frame(), page))
        };
        self.fingerprint = self.fingerprint.wrapping_sub(hash(memory));
        memory.write(at, bytes);
        self.fingerprint = self.fingerprint.wrapping_add(hash(memory));
    }
}

/// The lowest page at which the tables under `root` have a frame.
pub(super) fn page_of(memory: &GuestRam, root: Frame, frame: Frame) -> Option<VirtAddr> {
    pages(memory, root).into_iter().find_map(|(page, mapped)| (mapped == frame).then_some(page))
}

/// Every page that the tables under `root` map, in order, with its frame.
fn pages(memory: &GuestRam, root: Frame) -> Vec<(VirtAddr, Frame)> {
    (0..LEVELS).rev().fold(vec![(VirtAddr(0), root)], |tables, level| {
        let entries = |(start, table): (VirtAddr, Frame)| {
            (0..ENTRIES).filter_map(move |index| {
                let next = target(memory, table.address() + index * 8)?;
                Some((VirtAddr(start.0 | index << shift(level)), next))
            })
        };
        tables.into_iter().flat_map(entries).collect()
    })
}

/// The binary logarithm of what one entry maps, in a table this far above the lowest.
fn shift(level: u32) -> u32 {
    PAGE_SIZE.ilog2() + ENTRIES.ilog2() * level
}

fn target(memory: &GuestRam, entry: PhysAddr) -> Option<Frame> {
    let value = memory.ram().word(entry).filter(|value| value & pte::PRESENT != 0)?;
    Some(PhysAddr(value & pte::ADDRESS).frame())
}
