//! The processor's accesses to virtual memory: the TLB first, then a walk that fills it.

use super::walk::Path;
use super::{GuestRam, watch};
use crate::bits::{page_fault, pte, vector};
use crate::{
    Access, AccessKind, Accessor, ByteSet, Exception, Exit, Frame, Observer, PhysAddr, Verdict,
    VirtAddr,
};

/// What physical addresses without RAM or a device read as.
const OPEN_BUS: u8 = 0xff;

impl GuestRam {
    /// The frame that the TLB holds for a data access.
    #[inline]
    pub(crate) fn cached(&self, address: VirtAddr, write: bool, user: bool) -> Option<Frame> {
        self.tlb.data(self.group(user, address), address, write)
    }

    /// The frame that the TLB knows an address to lead to, whether or not it lets accesses hit.
    #[inline]
    pub(crate) fn known_frame(&self, address: VirtAddr, user: bool) -> Option<Frame> {
        let group = self.group(user, address);
        self.tlb.data(group, address, false).or_else(|| self.tlb.watched(group, address, false))
    }

    /// Resolves a fetch that missed the TLB. The answer need not be RAM.
    pub(crate) fn locate_code(
        &mut self,
        virt: VirtAddr,
        length: usize,
        user: bool,
        observer: &mut dyn Observer,
    ) -> Result<(PhysAddr, Caching), Exit> {
        self.approve(virt, length, Need::FETCH, user, observer)
    }

    /// Resolves an access to data within one page. The answer need not be RAM.
    #[inline]
    pub(crate) fn locate(
        &mut self,
        virt: VirtAddr,
        length: usize,
        need: Need,
        user: bool,
        observer: &mut dyn Observer,
    ) -> Result<PhysAddr, Exit> {
        let phys = match self.cached(virt, need.writes(), user) {
            Some(frame) => frame.address() + virt.offset() as u64,
            None => self.miss(virt, length, need, user, observer)?,
        };
        if let Some(coverage) = self.coverage.as_mut().filter(|_| need.writes()) {
            coverage.write(phys, length);
        }
        Ok(phys)
    }

    fn miss(
        &mut self,
        virt: VirtAddr,
        length: usize,
        need: Need,
        user: bool,
        observer: &mut dyn Observer,
    ) -> Result<PhysAddr, Exit> {
        let (phys, caching) = self.approve(virt, length, need, user, observer)?;
        let (group, frame, write) = (self.group(user, virt), phys.frame(), need.writes());
        let host = self.ram.host_address(frame.address());
        match caching {
            Caching::Page => self.tlb.fill_data(group, virt, frame, host, write),
            Caching::Except(holes) => {
                self.tlb.set_holes(frame, &holes);
                self.tlb.fill_holed(group, virt, frame, host, write);
            }
            Caching::Logged => self.tlb.fill_logged(group, virt, frame, host),
            Caching::Walk if self.tlb.watched(group, virt, write).is_none() => {
                self.tlb.fill_watched(group, virt, frame, write)
            }
            Caching::Walk | Caching::Nothing => {}
        }
        Ok(phys)
    }

    /// Walks the page tables, asks the observer, and prepares for a write.
    #[inline]
    fn approve(
        &mut self,
        virt: VirtAddr,
        length: usize,
        need: Need,
        user: bool,
        observer: &mut dyn Observer,
    ) -> Result<(PhysAddr, Caching), Exit> {
        let Need { kind, reads } = need;
        let watched = self.tlb.watched(self.group(user, virt), virt, kind == AccessKind::Write);
        let phys = match watched.filter(|_| kind != AccessKind::Fetch) {
            Some(frame) => frame.address() + virt.offset() as u64,
            None => self.walk(virt, kind, user, observer)?,
        };
        if self.claims.are_in_use() {
            self.respect_claims(phys, length, kind)?;
        }
        if !self.ram.contains(phys.frame()) {
            return Ok((phys, Caching::Nothing));
        }
        let generation = self.tables.generation;
        let accessor = if user { Accessor::User } else { Accessor::Kernel };
        let (page_tables, value) = (self.tables.root, self.stored.take());
        let access = Access { kind, reads, accessor, page_tables, virt, phys, length, value };
        let verdict = self.report(observer, &access);
        if verdict == Verdict::Stop {
            return Err(Exit::Stopped);
        }
        if kind == AccessKind::Write {
            self.before_write(phys, length);
        }
        let is_special = |frame| self.is_watched(frame) || self.claims.is_enforced_table(frame);
        let caching = match verdict {
            _ if kind == AccessKind::Write && is_special(phys.frame()) => Caching::Nothing,
            // The tables that the walk went through may have lost their watch since.
            _ if generation != self.tables.generation => Caching::Nothing,
            Verdict::Cache => Caching::Page,
            Verdict::CacheExcept(holes) => Caching::Except(holes),
            Verdict::Later if kind == AccessKind::Read => Caching::Logged,
            Verdict::Later | Verdict::Once | Verdict::Stop => Caching::Walk,
        };
        Ok((phys, caching))
    }

    /// Walks the page tables as the hardware does. Only a walk that succeeds sets bits in them.
    fn walk(
        &mut self,
        virt: VirtAddr,
        kind: AccessKind,
        user: bool,
        observer: &mut dyn Observer,
    ) -> Result<PhysAddr, Exit> {
        if !virt.is_canonical() {
            return Err(Exception::PROTECTION.into());
        }
        let (rules, page_tables) = (self.tables.rules, self.tables.root);
        let path = Path::follow(&self.ram, self.tables.root, virt, rules.no_execute);
        let walker = |kind, phys| Access {
            kind,
            reads: true,
            accessor: Accessor::Walker,
            page_tables,
            virt,
            phys,
            length: 8,
            value: None,
        };
        let is_among_claims = !self.enforced_claims().is_empty();
        for &(at, _) in path.entries() {
            if is_among_claims {
                self.before_reading_entry(at)?;
            }
            self.report(observer, &walker(AccessKind::Read, at));
        }
        let allowed = path.outcome.and_then(|page| {
            page.allows(kind, user, rules).then_some(page).ok_or(page_fault::PRESENT)
        });
        let page = allowed.map_err(|reason| {
            let cause = match kind {
                AccessKind::Write => page_fault::WRITE,
                AccessKind::Fetch if rules.no_execute || rules.smep => page_fault::FETCH,
                _ => 0,
            };
            let error = reason | cause | if user { page_fault::USER } else { 0 };
            Exception { vector: vector::PAGE_FAULT, error, address: virt }
        })?;
        for (depth, &(at, entry)) in path.entries().iter().enumerate() {
            let dirty = kind == AccessKind::Write && depth + 1 == path.entries().len();
            let bits = pte::ACCESSED | if dirty { pte::DIRTY } else { 0 };
            if entry & bits != bits {
                if is_among_claims {
                    self.before_setting_bits(at, entry)?;
                }
                self.report(observer, &walker(AccessKind::Write, at));
                self.set_entry_bits(at, bits as u8);
            }
        }
        self.watch_path(self.group(user || !virt.is_high(), virt), virt, &path);
        Ok(page.phys)
    }

    /// Sets the accessed or dirty bit, which leaves every cached translation right.
    fn set_entry_bits(&mut self, at: PhysAddr, bits: u8) {
        if self.frames[at.frame().0 as usize].watch & (watch::CODE | watch::LENT_FOR_EXECUTING) != 0
        {
            self.before_write(at, 1);
        }
        self.mark_dirty(at.frame());
        if let Some(page) = self.ram.page_mut(at.frame()) {
            page[at.offset()] |= bits;
        }
    }

    #[inline]
    pub(super) fn report(&mut self, observer: &mut dyn Observer, access: &Access) -> Verdict {
        let verdict = observer.access(&self.ram, access);
        while let Some(frame) = observer.next_eviction() {
            self.evict(frame);
        }
        verdict
    }

    /// Reports the reads that translated code has noted.
    #[inline]
    pub(crate) fn report_reads(&mut self, observer: &mut dyn Observer) {
        let log = self.tlb.read_log();
        if !log.is_empty() {
            observer.were_read(&self.ram, &mut log.take(&self.ram));
        }
    }

    /// Resolves an access of up to a page, which may straddle two.
    #[inline]
    pub(crate) fn reach(
        &mut self,
        virt: VirtAddr,
        length: usize,
        need: Need,
        user: bool,
        observer: &mut dyn Observer,
    ) -> Result<Reach, Exit> {
        let split = length.min(crate::PAGE_SIZE - virt.offset());
        let first = self.locate(virt, split, need, user, observer)?;
        let second = match length - split {
            0 => None,
            rest => Some(self.locate(virt + split as u64, rest, need, user, observer)?),
        };
        Ok(Reach { first, second, split })
    }

    #[inline]
    pub(crate) fn load(&self, reach: Reach, bytes: &mut [u8]) {
        let (head, tail) = bytes.split_at_mut(reach.split);
        let load = |at: PhysAddr, part: &mut [u8]| match self.ram.page(at.frame()) {
            Some(page) => part.copy_from_slice(&page[at.offset()..][..part.len()]),
            None => part.fill(OPEN_BUS),
        };
        load(reach.first, head);
        if let Some(second) = reach.second {
            load(second, tail);
        }
    }

    /// Copies within RAM, from one page to one page.
    #[inline]
    pub(crate) fn copy(&mut self, from: PhysAddr, to: PhysAddr, length: usize) -> Option<()> {
        self.ram.page(from.frame())?;
        self.bytes_mut(to, length)?;
        self.ram.copy_within(from, to, length);
        Some(())
    }

    #[inline]
    pub(crate) fn store(&mut self, reach: Reach, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(reach.split);
        for (at, part) in [(Some(reach.first), head), (reach.second, tail)] {
            if let Some(target) = at.and_then(|at| self.bytes_mut(at, part.len())) {
                target.copy_from_slice(part);
            }
        }
    }
}

/// What the TLB may hold after an access.
#[derive(PartialEq)]
pub(crate) enum Caching {
    Nothing,
    /// Only where the page is. Each access is still reported.
    Walk,
    /// The page, for reads that are reported later.
    Logged,
    Page,
    /// The page, but for these bytes.
    Except(Box<ByteSet>),
}

/// Where the bytes of an access lie.
#[derive(Clone, Copy)]
pub(crate) struct Reach {
    pub(crate) first: PhysAddr,
    pub(crate) second: Option<PhysAddr>,
    /// The number of bytes at `first`.
    split: usize,
}

impl Reach {
    /// A part of an access in one page, or the whole of one that straddles two.
    pub(crate) fn part(self, skipped: usize, length: usize) -> Self {
        Self { first: self.first + skipped as u64, split: self.split.min(length), ..self }
    }
}

/// What an instruction does with its operand.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Need {
    pub(crate) kind: AccessKind,
    pub(crate) reads: bool,
}

impl Need {
    pub(crate) const LOAD: Self = Self { kind: AccessKind::Read, reads: true };
    pub(crate) const STORE: Self = Self { kind: AccessKind::Write, reads: false };
    pub(crate) const MODIFY: Self = Self { kind: AccessKind::Write, reads: true };
    pub(crate) const FETCH: Self = Self { kind: AccessKind::Fetch, reads: true };

    pub(crate) fn writes(self) -> bool {
        self.kind == AccessKind::Write
    }
}
