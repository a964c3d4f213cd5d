//! RAM behind its MMU and caches.
//!
//! Every write passes [`GuestRam::before_write`], or a TLB entry that it approved. That one door keeps
//! translated code (`fetch`), cached translations (`tables`), dirty sets (`dirty`) and pages on loan
//! to another engine (`mirror`) in step with RAM. While such an engine runs on another thread, `claims`
//! keeps the processor off its pages.

mod access;
mod apertures;
mod borrower;
mod buckets;
mod claims;
mod dirty;
mod fetch;
mod fingerprint;
mod frame_set;
mod invariants;
mod mirror;
mod set;
mod tables;
mod tlb;
mod walk;

pub(crate) use access::{Caching, Need, Reach};

pub(crate) use apertures::{REACH, ZoneTable, zone_of};
pub use borrower::{Borrower, Borrowers};
pub use buckets::{Bucket, PageHashBuckets};
pub use claims::{Contention, Right};
pub use dirty::DirtySet;
pub(crate) use fetch::stretches_of;
pub use fingerprint::{Contents, page_fingerprint};
pub use mirror::{Loan, Revocation};
pub(crate) use set::{HOLED, LOGGED, MARKS, column};
pub use walk::Translation;

use crate::coverage::Coverage;
use crate::jit::JitContext;
use crate::mapping::Mapping;
use crate::{Access, AccessKind, Accessor, Error, Frame, Observer, PhysAddr, Ram, VirtAddr};
use bytemuck::{Pod, Zeroable};
use tlb::{Group, Lane, Tlb};

/// Why a frame is special.
mod watch {
    pub(super) const CODE: u8 = 1;
    pub(super) const TABLE: u8 = 1 << 1;
    /// It is the current top page table.
    pub(super) const ROOT: u8 = 1 << 2;
    pub(super) const LENT_FOR_EXECUTING: u8 = 1 << 3;
    pub(super) const LENT_FOR_WRITING: u8 = 1 << 4;
    /// The reasons for which each write must be seen.
    pub(super) const WRITES: u8 = CODE | TABLE | ROOT | LENT_FOR_EXECUTING;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FrameInfo {
    /// Its share of the fingerprint.
    hash: u64,
    /// The [stretches](stretches_of) that have been translated.
    code: u64,

    watch: u8,
    /// One bit for each dirty set that holds it.
    dirty: u8,
    /// How many of the fingerprints that read it in a row found it changed.
    streak: u16,
    /// The writes beside those stretches.
    writes_beside_code: u32,
}

/// The guest's RAM, with everything that is cached about it.
pub struct GuestRam {
    ram: Ram,
    frames: Mapping<FrameInfo>,
    tlb: Tlb,
    tables: tables::Tables,
    /// The frames whose translations the code cache has yet to forget.
    stale_code: Vec<Frame>,
    mirror: mirror::Mirror,
    claims: claims::Claims,
    dirty: [frame_set::FrameSet; dirty::SETS],
    /// Every frame that may not be zero.
    written: Vec<Frame>,
    dirty_owners: dirty::Owners,
    /// One bit for each dirty set that is being collected.
    dirty_in_use: u8,
    fingerprint: u64,
    buckets: PageHashBuckets,
    pub(crate) coverage: Option<Coverage>,
    /// The [`Access::value`] of the access that is being resolved.
    pub(crate) stored: Option<u64>,
}

impl GuestRam {
    pub(crate) fn new(size: u64) -> Result<Self, Error> {
        let ram = Ram::new(size)?;
        Ok(Self {
            frames: Mapping::new(ram.frame_limit())?,
            tlb: Tlb::new(&ram)?,
            tables: tables::Tables::default(),
            stale_code: Vec::new(),
            mirror: mirror::Mirror::default(),
            claims: claims::Claims::new(ram.frame_limit())?,
            dirty: std::array::from_fn(|_| frame_set::FrameSet::new(ram.frame_limit())),
            written: Vec::new(),
            dirty_owners: Default::default(),
            dirty_in_use: dirty::OWN_SETS,
            fingerprint: 0,
            buckets: PageHashBuckets::default(),
            coverage: None,
            stored: None,
            ram,
        })
    }

    /// The contents.
    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    /// Takes in the writes that translated code has noted, up to the host address `end`.
    #[inline]
    pub(crate) fn take_write_log(&mut self, end: u64) {
        if let Some(coverage) = &mut self.coverage {
            coverage.take_write_log(end, &self.ram);
        }
    }

    /// Writes to RAM, unobserved. It stops with `None` at the first page that is not RAM.
    pub fn write(&mut self, at: PhysAddr, bytes: &[u8]) -> Option<()> {
        at.pieces(bytes.len()).try_for_each(|(at, range)| {
            self.bytes_mut(at, range.len())?.copy_from_slice(&bytes[range]);
            Some(())
        })
    }

    /// Opens part of one page for writing.
    #[inline]
    pub(crate) fn bytes_mut(&mut self, at: PhysAddr, length: usize) -> Option<&mut [u8]> {
        if self.ram.contains(at.frame()) {
            self.before_write(at, length);
        }
        Some(&mut self.ram.page_mut(at.frame())?[at.offset()..][..length])
    }

    /// Prepares for a device's write. It stops where RAM ends.
    pub(crate) fn before_device_write(
        &mut self,
        at: PhysAddr,
        length: u64,
        observer: &mut dyn Observer,
    ) {
        for (phys, range) in at.pieces(length as usize) {
            if !self.ram.contains(phys.frame()) {
                break;
            }
            let length = range.len();
            self.check_unstoppable(phys.frame(), Right::Write);
            self.report(
                observer,
                &Access {
                    kind: AccessKind::Write,
                    reads: false,
                    accessor: Accessor::Device,
                    page_tables: self.tables.root,
                    virt: VirtAddr(0),
                    phys,
                    length,
                    value: None,
                },
            );
            self.before_write(phys, length);
        }
    }

    /// Makes every access to the frame miss the TLB, so that observers see it again.
    pub fn evict(&mut self, frame: Frame) {
        if self.ram.contains(frame) {
            self.tlb.drop_frame(frame, Lane::Data);
            self.tlb.drop_frame(frame, Lane::Fetch);
            if self.frames[frame.0 as usize].watch & (watch::TABLE | watch::ROOT) != 0 {
                self.evict_table(frame);
            }
        }
    }

    /// The same for its writes alone. That costs a page table nothing, whose writes all miss.
    pub fn evict_writes(&mut self, frame: Frame) {
        if self.ram.contains(frame) {
            self.tlb.protect(frame);
        }
    }

    /// Evicts every frame. Translated code is kept.
    pub fn flush_tlb(&mut self) {
        Group::all().for_each(|group| self.flush_group(group));
    }

    /// Makes the next access to each page in the current address space's user mode miss the TLB.
    pub fn flush_user_entries(&mut self) {
        self.tlb.flush(Group::user(self.tables.space));
    }

    /// Whether each write to a frame of RAM must go through [`Self::before_write`].
    #[inline]
    fn is_watched(&self, frame: Frame) -> bool {
        self.frames[frame.0 as usize].watch & watch::WRITES != 0
    }

    /// Prepares for a write within one frame of RAM.
    #[inline]
    fn before_write(&mut self, at: PhysAddr, length: usize) {
        self.mark_dirty(at.frame());
        if self.is_watched(at.frame()) {
            self.before_watched_write(at, length);
        }
    }

    fn before_watched_write(&mut self, at: PhysAddr, length: usize) {
        let frame = at.frame();
        let reasons = self.frames[frame.0 as usize].watch;
        if reasons & watch::CODE != 0 {
            self.before_code_write(at, length);
        }
        if reasons & watch::LENT_FOR_EXECUTING != 0 {
            self.frames[frame.0 as usize].watch &= !watch::LENT_FOR_EXECUTING;
            self.mirror.revoke(Revocation::Executing(frame));
        }
        if reasons & (watch::TABLE | watch::ROOT) != 0 {
            self.before_table_write(at, length);
        }
    }

    /// Makes every write to the frame go through [`Self::before_write`].
    fn watch(&mut self, frame: Frame, reason: u8) {
        let info = &mut self.frames[frame.0 as usize];
        let before = info.watch;
        info.watch = (before | reason) & !watch::LENT_FOR_WRITING;
        if before & watch::WRITES == 0 {
            self.tlb.protect(frame);
        }
        if before & watch::LENT_FOR_WRITING != 0 {
            self.mirror.revoke(Revocation::Writing(frame));
        }
    }

    #[inline]
    fn group(&self, user: bool, address: VirtAddr) -> Group {
        match (user, address.is_high()) {
            (true, _) => Group::user(self.tables.space),
            (false, true) => Group::KERNEL_HIGH,
            (false, false) => Group::KERNEL_LOW,
        }
    }

    /// The scratch space of translated code, which leads to the mode's TLB entries.
    #[inline]
    pub(crate) fn context(&mut self, user: bool) -> &mut JitContext {
        self.tlb.context(self.group(user, VirtAddr(0)))
    }
}
