//! Which of the guest's pages the sandbox maps, and with what rights.

use std::ops::Range;

use relog_cpu::bits::{page_fault, pte};
use relog_cpu::{
    Borrower, Borrowers, Contents, Cpu, Frame, GuestRam, Loan, PAGE_SIZE, PhysAddr, Revocation,
    Right, VirtAddr,
};
use rustc_hash::FxHashMap;

use super::admission::{Admission, CodeAddress};
use super::holdings::Holdings;
use super::monitor::Monitor;
use super::tables::{READABLE, Trees};

const PAGE: u64 = PAGE_SIZE as u64;
/// A fault maps all that it can of a region this large, which costs less than one more exit.
const REGION: u64 = 512 * PAGE;
/// In a region that others use too, it maps no more than this many pages from its own on.
const AHEAD_IN_DISPUTE: u64 = 32;
/// A page that has not changed for this many fingerprints loses the right to be written.
const COLD: u8 = 48;

/// Whether the sandbox got the right that it lacked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fill {
    Granted,
    Refused,
    /// It was refused to a worker, because these others have the frame. There are none if the worker
    /// has given it up for good.
    Disputed(Frame, Borrowers),
}

/// A leaf entry, and the address space that it is in.
type Holder = (usize, PhysAddr);

#[derive(Default)]
struct Writable {
    holders: Vec<Holder>,
    unchanged: u8,
}

#[derive(Default)]
pub(super) struct Shadow {
    borrower: Borrower,
    /// A worker's. The main thread's sandbox never runs beside anything, and claims nothing.
    pub(super) holdings: Option<Holdings>,
    pub(super) trees: Trees,
    writable: FxHashMap<Frame, Writable>,
    /// An entry is executable only while its page is admitted.
    admission: Admission,
    /// The address spaces that have run since the last fingerprint.
    pub(super) ran: [bool; GuestRam::SPACES],
}

fn frame_of(entry: u64) -> Frame {
    PhysAddr(entry & pte::ADDRESS).frame()
}

/// The first address of the region that an address lies in.
pub(super) fn region_of(address: VirtAddr) -> VirtAddr {
    VirtAddr(address.0 & !(REGION - 1))
}

fn right_to(write: bool) -> Right {
    if write { Right::Write } else { Right::Read }
}

fn is_executable(entry: u64) -> bool {
    entry & (pte::PRESENT | pte::NO_EXECUTE) == pte::PRESENT
}

fn place_of_rip(cpu: &Cpu) -> CodeAddress {
    CodeAddress { space: cpu.memory().space(), address: VirtAddr(cpu.registers().rip) }
}

impl Shadow {
    pub(super) fn for_worker(borrower: Borrower) -> Self {
        Self { borrower, holdings: Some(Holdings::new(borrower)), ..Self::default() }
    }

    /// The number of frames that each fingerprint may have to hash.
    pub(super) fn writable_frames(&self) -> usize {
        self.writable.len()
    }

    /// Maps what a page fault asks for and its neighbours.
    pub(super) fn fill(
        &mut self,
        monitor: &mut Monitor,
        cpu: &mut Cpu,
        address: VirtAddr,
        error: u32,
    ) -> Fill {
        let (write, fetch) = (error & page_fault::WRITE != 0, error & page_fault::FETCH != 0);
        let space = cpu.memory().space();
        let loan = cpu.memory_mut().lend(self.borrower, address).filter(|loan| {
            !address.is_high() && (loan.writable || !write) && (loan.executable || !fetch)
        });
        let Some(loan) = loan else { return Fill::Refused };
        if let Some(holdings) = &self.holdings {
            let rivals = holdings.rivals(cpu.memory(), loan.frame, right_to(write));
            if !rivals.is_empty() || holdings.shuns(address.page()) {
                return Fill::Disputed(loan.frame, rivals);
            }
            if holdings.is_path_unstable(cpu, address) {
                return Fill::Refused;
            }
        }
        let entry = self.trees[space].reach(monitor, address);
        let before = monitor.read(entry);
        if fetch {
            self.scan(cpu, loan.frame, address);
        }
        self.map(monitor, cpu, address.page(), entry, loan, write);
        let after = monitor.read(entry);
        if before == after || fetch && !is_executable(after) {
            return Fill::Refused;
        }
        if before == 0 || write {
            let own = entry.offset() as u64 / 8;
            let pages =
                match self.holdings.as_ref().is_some_and(|it| it.is_in_disputed_region(address)) {
                    true => own..(own + AHEAD_IN_DISPUTE).min(REGION / PAGE),
                    false => 0..REGION / PAGE,
                };
            self.map_around(monitor, cpu, (region_of(address), entry.page()), pages, write);
        }
        Fill::Granted
    }

    /// Maps whatever can be had of some pages of a region, which is given by its start and its leaf table.
    fn map_around(
        &mut self,
        monitor: &Monitor,
        cpu: &mut Cpu,
        (start, table): (VirtAddr, PhysAddr),
        pages: Range<u64>,
        write: bool,
    ) {
        let wanted = if write { pte::WRITABLE } else { pte::PRESENT };
        for page in pages {
            let (address, entry) = (start + page * PAGE, table + page * 8);
            if monitor.read(entry) & wanted != 0 {
                continue;
            }
            let Some(loan) = cpu.memory_mut().lend(self.borrower, address) else { continue };
            let right = right_to(write && loan.writable);
            let is_free = |it: &Holdings| {
                !it.is_disputed(address) && it.rivals(cpu.memory(), loan.frame, right).is_empty()
            };
            if self.holdings.as_ref().is_none_or(is_free) {
                self.map(monitor, cpu, address, entry, loan, write);
            }
        }
    }

    /// Whether the sandbox lacks the right that a page fault in this address space asked for.
    pub(super) fn lacks(
        &self,
        monitor: &Monitor,
        space: usize,
        address: VirtAddr,
        error: u32,
    ) -> bool {
        let value = self.trees[space].find(monitor, address).map_or(0, |entry| monitor.read(entry));
        value == 0
            || error & page_fault::WRITE != 0 && value & pte::WRITABLE == 0
            || error & page_fault::FETCH != 0 && !is_executable(value)
    }

    /// Maps the code at `rip` unless it is already, and takes account of where the translator has been.
    pub(super) fn map_code(&mut self, monitor: &mut Monitor, cpu: &mut Cpu) -> Fill {
        let rip = place_of_rip(cpu);
        if !self.admission.is_admitted(rip) {
            match self.fill(monitor, cpu, rip.address, page_fault::FETCH) {
                Fill::Granted => {}
                refusal => return refusal,
            }
        }
        self.admission.follow_translator(cpu);
        self.follow_rip(monitor, cpu);
        if self.admission.is_admitted(rip) { Fill::Granted } else { Fill::Refused }
    }

    /// Takes away the right to execute any offender that `rip` leads to.
    pub(super) fn follow_rip(&mut self, monitor: &Monitor, cpu: &Cpu) {
        self.admission.follow(cpu, place_of_rip(cpu));
        self.withdraw_code(monitor);
    }

    fn scan(&mut self, cpu: &mut Cpu, frame: Frame, address: VirtAddr) {
        if self.admission.has_scanned(frame) {
            return;
        }
        cpu.memory_mut().lend_for_executing(frame);
        let before = cpu.translate(address + PAGE.wrapping_neg()).filter(|page| page.executable);
        self.admission.scan(cpu, frame, before.and_then(|page| cpu.ram().page(page.phys.frame())));
    }

    /// Gives an entry the rights that the loan allows: to execute if the page is admitted,
    /// and to write if asked.
    fn map(
        &mut self,
        monitor: &Monitor,
        cpu: &mut Cpu,
        address: VirtAddr,
        entry: PhysAddr,
        loan: Loan,
        write: bool,
    ) {
        let (space, frame) = (cpu.memory().space(), loan.frame);
        let mut value = monitor.read(entry);
        if value == 0 {
            value = frame.address().0 | READABLE | pte::NO_EXECUTE;
            self.trees[space].pages += 1;
            self.holdings.iter_mut().for_each(|holdings| holdings.add(cpu, address, frame));
        }
        if write && loan.writable && value & pte::WRITABLE == 0 {
            cpu.memory_mut().lend_for_writing(frame);
            if self.holdings.is_some() {
                cpu.memory_mut().set_claim(self.borrower, frame, Some(Right::Write));
            }
            self.writable.entry(frame).or_default().holders.push((space, entry));
            value |= pte::WRITABLE;
        }
        if loan.executable && !is_executable(value) {
            let page = CodeAddress { space, address };
            self.admission.admit(cpu, page, frame);
            if self.admission.is_admitted(page) {
                value &= !pte::NO_EXECUTE;
            }
        }
        monitor.write(entry, value);
        self.withdraw_code(monitor);
    }

    /// Unmaps what the guest's memory has taken back.
    pub(super) fn revoke(&mut self, monitor: &Monitor, memory: &mut GuestRam) {
        for revocation in memory.take_revocations(self.borrower) {
            match revocation {
                Revocation::Everything => self.drop_everything(memory),
                Revocation::Space(space) => self.drop_space(memory, space),
                Revocation::Pages(space, start, pages) => {
                    // The pages lie in one leaf table.
                    let Some(first) = self.trees[space].find(monitor, start) else { continue };
                    for page in 0..pages {
                        self.unmap(monitor, memory, (space, first + 8 * page), start + page * PAGE);
                    }
                }
                Revocation::Writing(frame) => self.protect(monitor, memory, frame),
                Revocation::Executing(frame) => {
                    self.admission.forget(frame);
                    self.withdraw_code(monitor);
                }
            }
        }
    }

    /// Takes the right to execute from the pages that are no longer admitted.
    fn withdraw_code(&mut self, monitor: &Monitor) {
        for CodeAddress { space, address } in self.admission.take_withdrawn() {
            let tree = &mut self.trees[space];
            let entry = tree.find(monitor, address);
            if let Some(entry) = entry.filter(|&entry| is_executable(monitor.read(entry))) {
                tree.narrow(monitor, entry, |value| value | pte::NO_EXECUTE);
                self.holdings.iter_mut().for_each(|it| it.narrow(frame_of(monitor.read(entry))));
            }
        }
    }

    fn unmap(
        &mut self,
        monitor: &Monitor,
        memory: &mut GuestRam,
        holder: Holder,
        address: VirtAddr,
    ) {
        let value = monitor.read(holder.1);
        if value == 0 {
            return;
        }
        let frame = frame_of(value);
        if is_executable(value) {
            self.admission.unmap(CodeAddress { space: holder.0, address });
        }
        if let Some(writable) = self.writable.get_mut(&frame) {
            writable.holders.retain(|&other| other != holder);
            memory.mark_dirty(frame);
            if writable.holders.is_empty() {
                self.writable.remove(&frame);
            }
        }
        self.trees[holder.0].narrow(monitor, holder.1, |_| 0);
        self.trees[holder.0].pages -= 1;
        self.holdings.iter_mut().for_each(|holdings| holdings.remove(address, frame));
    }

    /// Takes the right to write a frame from every address space.
    fn protect(&mut self, monitor: &Monitor, memory: &mut GuestRam, frame: Frame) {
        for (space, entry) in
            self.writable.remove(&frame).map(|writable| writable.holders).unwrap_or_default()
        {
            self.trees[space].narrow(monitor, entry, |value| value & !pte::WRITABLE);
            self.holdings.iter_mut().for_each(|holdings| holdings.narrow(frame));
            memory.mark_dirty(frame);
        }
    }

    /// Abandons an address space's tree.
    pub(super) fn drop_space(&mut self, memory: &mut GuestRam, space: usize) {
        if std::mem::take(&mut self.trees[space]).pages == 0 {
            return;
        }
        self.admission.unmap_space(space);
        self.holdings.iter_mut().for_each(Holdings::remove_all);
        self.writable.retain(|&frame, writable| {
            if writable.holders.iter().any(|holder| holder.0 == space) {
                writable.holders.retain(|holder| holder.0 != space);
                memory.mark_dirty(frame);
            }
            !writable.holders.is_empty()
        });
    }

    /// Abandons every tree, and all that is known of code.
    pub(super) fn drop_everything(&mut self, memory: &mut GuestRam) {
        (0..GuestRam::SPACES).for_each(|space| self.drop_space(memory, space));
        self.admission = Admission::default();
    }

    /// Cuts a worker's claims down to what it has mapped. No burst may be under way.
    pub(super) fn settle_claims(&mut self, memory: &mut GuestRam) {
        if let Some(holdings) = &mut self.holdings {
            holdings.settle(memory, |frame| self.writable.contains_key(&frame));
        }
    }

    /// Unmaps a frame that another wants. That one probably wants those around it too, so the pages of
    /// its region that have the same rights go with it.
    pub(super) fn give_up(&mut self, monitor: &Monitor, memory: &mut GuestRam, frame: Frame) {
        let space = self.trees.iter().position(|tree| tree.pages > 0);
        let Some((holdings, space)) = self.holdings.as_mut().zip(space) else { return };
        let wanted: Vec<_> = holdings.pages_of(frame).collect();
        wanted.iter().for_each(|&page| holdings.note_dispute(page));
        for page in wanted {
            let Some(entry) = self.trees[space].find(monitor, page) else { continue };
            let rights = |entry| monitor.read(entry) & !pte::ADDRESS;
            let (like, start) = (rights(entry), region_of(page));
            for other in 0..REGION / PAGE {
                let entry = entry.page() + other * 8;
                if rights(entry) == like {
                    self.unmap(monitor, memory, (space, entry), start + other * PAGE);
                }
            }
        }
    }

    /// Hashes the frames that the sandbox may have written, and protects those that have gone cold.
    pub(super) fn find_writes(&mut self, monitor: &Monitor, memory: &mut GuestRam) {
        let ran = std::mem::take(&mut self.ran);
        let mut cold = Vec::new();
        for (&frame, writable) in &mut self.writable {
            if writable.holders.iter().any(|holder| ran[holder.0]) {
                writable.unchanged = match memory.find_unseen_writes(frame) {
                    Contents::Changed => 0,
                    Contents::Same => writable.unchanged + 1,
                };
                cold.extend((writable.unchanged == COLD).then_some(frame));
            }
        }
        cold.into_iter().for_each(|frame| self.protect(monitor, memory, frame));
    }
}
