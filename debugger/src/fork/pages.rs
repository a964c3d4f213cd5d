//! A fork's memory: pages copied from the replay when they are first used.

use std::collections::HashMap;
use std::ops::Range;

use relog_cpu::bits::pte;
use relog_cpu::{
    Access, AccessKind, Accessor, Frame, GuestRam, Observer, PAGE_SIZE, Page, PhysAddr, Ram,
    Verdict, VirtAddr,
};
use relog_introspect::Rights;

use super::Parent;

/// The top page table.
pub(super) const ROOT: PhysAddr = PhysAddr(0);
const READ_WRITE: Rights = Rights { read: true, write: true, execute: false, shared: false };

struct Copied {
    frame: Frame,
    known: Known,
}

/// Which bytes of a page have their true values, unless all do.
type Known = Option<Box<[bool; PAGE_SIZE]>>;

/// The contents of the pages that a fork had.
pub(super) type Saved = HashMap<VirtAddr, (Box<Page>, Known)>;

/// The pages that a fork has, and its page tables.
pub(super) struct Pages {
    copied: HashMap<VirtAddr, Copied>,
    frames_used: u32,
    /// The dead part of the stack, which code may read without knowing it.
    pub stack: Range<u64>,
    /// What the fork has mapped for itself.
    pub heap: Range<u64>,
    /// The access that was stopped last.
    pub wanted: VirtAddr,
}

impl Pages {
    pub fn new(heap: u64) -> Self {
        let (stack, heap, wanted) = (0..0, heap..heap, VirtAddr(0));
        Self { copied: HashMap::new(), frames_used: 1, stack, heap, wanted }
    }

    pub fn has(&self, at: VirtAddr) -> bool {
        self.copied.contains_key(&at.page())
    }

    /// Copies the page of `at`, unless nothing is mapped there or the fork's RAM is full.
    pub fn fetch(
        &mut self,
        memory: &mut GuestRam,
        parent: &dyn Parent,
        at: VirtAddr,
    ) -> Option<()> {
        let page = at.page();
        if self.has(page) {
            return Some(());
        }
        let own = self.heap.contains(&at.0);
        let fresh = (own || self.stack.contains(&at.0)).then_some(READ_WRITE);
        let rights = parent.rights(page).or(fresh).filter(|r| r.read || r.write || r.execute)?;
        let (bytes, known) = self.original(parent, page);
        let frame = self.allocate(memory)?;
        memory.write(frame.address(), &*bytes)?;
        self.map(memory, page, frame, rights)?;
        self.copied.insert(page, Copied { frame, known });
        Some(())
    }

    /// What a page holds before the fork changes it.
    fn original(&self, parent: &dyn Parent, page: VirtAddr) -> (Box<Page>, Known) {
        let own = self.heap.contains(&page.0);
        let (mut bytes, mut known) = ([0; PAGE_SIZE], Box::new([own; PAGE_SIZE]));
        let mut offset = if own { PAGE_SIZE } else { 0 };
        while offset < PAGE_SIZE {
            let length = parent.read(page + offset as u64, &mut bytes[offset..]);
            known[offset..][..length].fill(true);
            offset += length.max(1);
        }
        (Box::new(bytes), known.contains(&false).then_some(known))
    }

    pub fn save(&self, ram: &Ram) -> Saved {
        let save = |(&page, Copied { frame, known }): (_, &Copied)| {
            Some((page, (Box::new(*ram.page(*frame)?), known.clone())))
        };
        self.copied.iter().filter_map(save).collect()
    }

    /// Undoes every write since `saved`.
    pub fn restore(&mut self, memory: &mut GuestRam, parent: &dyn Parent, saved: &Saved) {
        for (page, Copied { frame, .. }) in std::mem::take(&mut self.copied) {
            let (bytes, known) =
                saved.get(&page).cloned().unwrap_or_else(|| self.original(parent, page));
            memory.write(frame.address(), &*bytes);
            self.copied.insert(page, Copied { frame, known });
        }
        memory.flush_tlb();
    }

    /// Reads the leading known bytes from the page of `at`, if the fork has it.
    pub fn read(&self, ram: &Ram, at: VirtAddr, bytes: &mut [u8]) -> Option<usize> {
        if self.heap.contains(&at.0) && !self.has(at) {
            bytes.fill(0);
            return Some(bytes.len());
        }
        let Copied { frame, known } = self.copied.get(&at.page())?;
        let length = known.as_ref().map_or(bytes.len(), |known| {
            known[at.offset()..][..bytes.len()].iter().take_while(|&&known| known).count()
        });
        ram.read(frame.address() + at.offset() as u64, &mut bytes[..length])?;
        Some(length)
    }

    /// Writes within one copied page, whatever its rights.
    pub fn write(&mut self, memory: &mut GuestRam, at: VirtAddr, bytes: &[u8]) -> Option<()> {
        let Copied { frame, known } = self.copied.get_mut(&at.page())?;
        if let Some(known) = known {
            known[at.offset()..][..bytes.len()].fill(true);
        }
        memory.write(frame.address() + at.offset() as u64, bytes)
    }

    fn allocate(&mut self, memory: &GuestRam) -> Option<Frame> {
        let frame = Some(Frame(self.frames_used)).filter(|&frame| memory.ram().contains(frame))?;
        self.frames_used += 1;
        Some(frame)
    }

    fn map(
        &mut self,
        memory: &mut GuestRam,
        at: VirtAddr,
        to: Frame,
        rights: Rights,
    ) -> Option<()> {
        let slot = |table: PhysAddr, shift: u32| table + (at.0 >> shift & 511) * 8;
        let bit = |set: bool, bit: u64| if set { bit } else { 0 };
        let present = pte::PRESENT | pte::ACCESSED | bit(!at.is_high(), pte::USER);
        let mut table = ROOT;
        for shift in [39, 30, 21] {
            let mut entry = memory.ram().word(slot(table, shift))?;
            if entry == 0 {
                entry = self.allocate(memory)?.address().0 | present | pte::WRITABLE;
                memory.write(slot(table, shift), &entry.to_le_bytes())?;
            }
            table = PhysAddr(entry & pte::ADDRESS);
        }
        let rights = bit(rights.write, pte::WRITABLE) | bit(!rights.execute, pte::NO_EXECUTE);
        memory.write(slot(table, 12), &(to.address().0 | present | rights).to_le_bytes())
    }
}

/// Stops code from computing with bytes that the recording does not hold.
impl Observer for Pages {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        let page = self
            .copied
            .get_mut(&access.virt.page())
            .filter(|_| access.accessor != Accessor::Walker);
        let Some(known) = page.and_then(|page| page.known.as_mut()) else { return Verdict::Cache };
        let length = if access.kind == AccessKind::Fetch { 1 } else { access.length };
        let known = &mut known[access.virt.offset()..][..length];
        if access.kind == AccessKind::Write && !access.reads {
            known.fill(true);
        }
        match known.iter().position(|&known| !known).map(|offset| access.virt + offset as u64) {
            Some(wanted) if !self.stack.contains(&wanted.0) => {
                self.wanted = wanted;
                Verdict::Stop
            }
            _ => Verdict::Once,
        }
    }
}
