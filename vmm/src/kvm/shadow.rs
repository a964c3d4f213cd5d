//! Which of the guest's pages the sandbox maps, and with what rights.

use relog_cpu::bits::{page_fault, pte};
use relog_cpu::{Contents, Cpu, Frame, GuestRam, Loan, PAGE_SIZE, PhysAddr, Revocation, VirtAddr};
use rustc_hash::FxHashMap;

use super::monitor::Monitor;
use super::scan::{self, Cleared};
use super::tables::{READABLE, Trees};

const PAGE: u64 = PAGE_SIZE as u64;
/// A fault maps all that it can of a region this large, which costs less than one more exit.
const REGION: u64 = 512 * PAGE;
/// A page that has not changed for this many fingerprints loses the right to be written.
const COLD: u8 = 48;

/// Whether the sandbox got the right that it lacked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fill {
    Granted,
    Refused,
}

/// A leaf entry, and the address space that it is in.
type Holder = (usize, PhysAddr);

#[derive(Default)]
struct Writable {
    holders: Vec<Holder>,
    unchanged: u8,
}

struct Code {
    /// `None` if the page is barred.
    cleared: Option<Cleared>,
    holders: Vec<Holder>,
}

#[derive(Default)]
pub(super) struct Shadow {
    pub(super) trees: Trees,
    writable: FxHashMap<Frame, Writable>,
    code: FxHashMap<Frame, Code>,
    /// The address spaces that have run since the last fingerprint.
    pub(super) ran: [bool; GuestRam::SPACES],
}

fn frame_of(entry: u64) -> Frame {
    PhysAddr(entry & pte::ADDRESS).frame()
}

fn is_executable(entry: u64) -> bool {
    entry & (pte::PRESENT | pte::NO_EXECUTE) == pte::PRESENT
}

impl Shadow {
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
        let loan = cpu.memory_mut().lend(address).filter(|loan| {
            !address.is_high() && (loan.writable || !write) && (loan.executable || !fetch)
        });
        let Some(loan) = loan else { return Fill::Refused };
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
            let (start, table) = (VirtAddr(address.0 & !(REGION - 1)), entry.page());
            for page in 0..REGION / PAGE {
                let (address, entry) = (start + page * PAGE, table + page * 8);
                let wanted = if write { pte::WRITABLE } else { pte::PRESENT };
                if let Some(loan) = (monitor.read(entry) & wanted == 0)
                    .then(|| cpu.memory_mut().lend(address))
                    .flatten()
                {
                    self.map(monitor, cpu, address, entry, loan, write);
                }
            }
        }
        Fill::Granted
    }

    /// Maps the code at an address, unless it is already.
    pub(super) fn map_code(
        &mut self,
        monitor: &mut Monitor,
        cpu: &mut Cpu,
        address: VirtAddr,
    ) -> Fill {
        match self.code_at(monitor, cpu.memory().space(), address) {
            Some(_) => Fill::Granted,
            None => self.fill(monitor, cpu, address, page_fault::FETCH),
        }
    }

    /// The frame that an address space may execute at an address.
    fn code_at(&self, monitor: &Monitor, space: usize, address: VirtAddr) -> Option<Frame> {
        Some(monitor.read(self.trees[space].find(monitor, address)?))
            .filter(|&entry| is_executable(entry))
            .map(frame_of)
    }

    fn scan(&mut self, cpu: &mut Cpu, frame: Frame, entered: VirtAddr) {
        if self.code.contains_key(&frame) {
            return;
        }
        cpu.memory_mut().lend_for_executing(frame);
        let mut entries = cpu.entry_points(frame).to_vec();
        entries.extend((cpu.registers().rip == entered.0).then_some(entered.offset() as u16));
        let barred =
            |offender: &_| tracing::debug!(page = %entered.page(), %offender, "barred from KVM");
        let cleared = cpu
            .ram()
            .page(frame)
            .and_then(|page| scan::clear(cpu.profile(), page, &entries).inspect_err(barred).ok());
        self.code.insert(frame, Code { cleared, holders: Vec::new() });
    }

    /// Gives an entry the rights that the loan allows: to execute if the page has been cleared,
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
        }
        if write && loan.writable && value & pte::WRITABLE == 0 {
            cpu.memory_mut().lend_for_writing(frame);
            self.writable.entry(frame).or_default().holders.push((space, entry));
            value |= pte::WRITABLE;
        }
        if loan.executable
            && !is_executable(value)
            && self.fits_among_code(monitor, cpu, address, frame)
        {
            self.code.entry(frame).and_modify(|code| code.holders.push((space, entry)));
            value &= !pte::NO_EXECUTE;
        }
        monitor.write(entry, value);
    }

    /// Whether the frame is cleared, with the instructions that it shares with executable neighbours.
    fn fits_among_code(
        &self,
        monitor: &Monitor,
        cpu: &Cpu,
        address: VirtAddr,
        frame: Frame,
    ) -> bool {
        let cleared =
            |frame: Frame| self.code.get(&frame)?.cleared.as_ref().zip(cpu.ram().page(frame));
        let joins = |first, second| {
            cleared(first).zip(cleared(second)).is_some_and(|((scan, page), (_, next))| {
                scan.may_precede(cpu.profile(), page, next)
            })
        };
        let neighbour = |distance| self.code_at(monitor, cpu.memory().space(), address + distance);
        cleared(frame).is_some()
            && neighbour(PAGE.wrapping_neg()).is_none_or(|before| joins(before, frame))
            && neighbour(PAGE).is_none_or(|after| joins(frame, after))
    }

    /// Unmaps what the guest's memory has taken back.
    pub(super) fn revoke(&mut self, monitor: &Monitor, memory: &mut GuestRam) {
        for revocation in memory.take_revocations() {
            match revocation {
                Revocation::Space(space) => self.drop_space(memory, space),
                Revocation::Pages(space, start, pages) => {
                    // The pages lie in one leaf table.
                    let first = self.trees[space].find(monitor, start);
                    for entry in first
                        .into_iter()
                        .flat_map(|first| (0..pages).map(move |page| first + 8 * page))
                    {
                        self.unmap(monitor, memory, (space, entry));
                    }
                }
                Revocation::Writing(frame) => self.protect(monitor, memory, frame),
                Revocation::Executing(frame) => self.forget_code(monitor, frame),
            }
        }
    }

    fn forget_code(&mut self, monitor: &Monitor, frame: Frame) {
        for (space, entry) in self.code.remove(&frame).map(|code| code.holders).unwrap_or_default()
        {
            self.trees[space].narrow(monitor, entry, |value| value | pte::NO_EXECUTE);
        }
    }

    fn unmap(&mut self, monitor: &Monitor, memory: &mut GuestRam, holder: Holder) {
        let value = monitor.read(holder.1);
        if value == 0 {
            return;
        }
        let frame = frame_of(value);
        if let Some(code) = self.code.get_mut(&frame) {
            code.holders.retain(|&other| other != holder);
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
    }

    /// Takes the right to write a frame from every address space.
    fn protect(&mut self, monitor: &Monitor, memory: &mut GuestRam, frame: Frame) {
        for (space, entry) in
            self.writable.remove(&frame).map(|writable| writable.holders).unwrap_or_default()
        {
            self.trees[space].narrow(monitor, entry, |value| value & !pte::WRITABLE);
            memory.mark_dirty(frame);
        }
    }

    /// Abandons an address space's tree.
    pub(super) fn drop_space(&mut self, memory: &mut GuestRam, space: usize) {
        if std::mem::take(&mut self.trees[space]).pages == 0 {
            return;
        }
        self.code.values_mut().for_each(|code| code.holders.retain(|holder| holder.0 != space));
        self.writable.retain(|&frame, writable| {
            if writable.holders.iter().any(|holder| holder.0 == space) {
                writable.holders.retain(|holder| holder.0 != space);
                memory.mark_dirty(frame);
            }
            !writable.holders.is_empty()
        });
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

    /// Marks every frame that the sandbox can write as dirty.
    pub(super) fn mark_dirty(&self, memory: &mut GuestRam) {
        self.writable.keys().for_each(|&frame| memory.mark_dirty(frame));
    }
}
