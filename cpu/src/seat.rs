//! Several vCPUs, which take turns on one [`Cpu`](crate::Cpu).
//!
//! A vCPU that is not running lies in a *save area* in the guest's reserved RAM, much as a processor
//! in system management mode does. A [`Trap::Switch`](crate::Trap::Switch) stores the registers in
//! one area and loads them from another. So whatever deals with memory (checkpoints, fingerprints,
//! excerpts, taint) deals with the waiting vCPUs too, and need not know of them.
//!
//! ```text
//! 0xcf000  the number of the vCPU that runs
//! 0xd0000  the save area of vCPU 0, and in each further page that of the next
//! ```
//!
//! A machine with one vCPU never touches these pages.

use bytemuck::{Pod, Zeroable};

use crate::{
    AccessKind, GuestRam, Observer, PAGE_SIZE, PhysAddr, Ram, Registers, Right, State, System,
    Table, X87,
};

const FIRST_SAVE_AREA: PhysAddr = PhysAddr(0xd_0000);
/// The index in [`System::dr`] that holds the seat.
const SEAT: usize = 4;

/// Which of its machine's vCPUs a processor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    /// Its number, which is also its APIC ID.
    pub number: u8,
    /// How many vCPUs the machine has.
    pub count: u8,
}

impl Seat {
    /// The most vCPUs in a machine.
    pub const MOST: u8 = 16;
    /// The word of RAM that holds the number of the running vCPU, for whoever sees only RAM.
    pub const RUNNING: PhysAddr = PhysAddr(0xc_f000);

    /// The number in [`Self::RUNNING`].
    pub fn running_in(ram: &Ram) -> u8 {
        ram.word(Self::RUNNING).unwrap_or(0) as u8 % Self::MOST
    }
}

impl System {
    /// The processor's place in its machine.
    pub fn seat(&self) -> Seat {
        let [number, last, ..] = self.dr[SEAT].to_le_bytes().map(|byte| byte % Seat::MOST);
        Seat { number, count: last + 1 }
    }

    /// Gives it that place.
    pub fn set_seat(&mut self, Seat { number, count }: Seat) {
        self.dr[SEAT] = u64::from(number) | u64::from(count - 1) << 8;
    }
}

/// The state of a vCPU that waits for its turn. The public fields are those that hold a program's data.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields are the registers of the same names")]
pub struct SaveArea {
    pub gpr: [u64; 16],
    pub ymm: [[u8; 32]; 16],
    pub x87_stack: [[u8; 10]; 8],
    pub x87_status: u16,
    x87_control: u16,
    mxcsr: u32,
    pub rflags: u64,
    x87_tags: u64,
    addresses: [u64; 3],
    selectors: [u16; 8],
    tables: [[u64; 2]; 4],
    controls: [u64; 6],
    msrs: [u64; 6],
    dr: [u64; 8],
}

impl SaveArea {
    /// Where the area of a vCPU lies.
    pub fn address(vcpu: u8) -> PhysAddr {
        FIRST_SAVE_AREA + u64::from(vcpu % Seat::MOST) * PAGE_SIZE as u64
    }

    /// What the area of a vCPU holds. That is out of date while the vCPU runs.
    pub fn read(ram: &Ram, vcpu: u8) -> Self {
        let mut area = Self::zeroed();
        ram.read(Self::address(vcpu), bytemuck::bytes_of_mut(&mut area));
        area
    }

    /// The saved form of a state that has no interrupt shadow and no debug trap due.
    pub(crate) fn of(State { registers: r, system: s }: &State) -> Self {
        Self {
            gpr: r.gpr,
            ymm: r.ymm,
            x87_stack: r.x87.stack,
            x87_status: r.x87.status,
            x87_control: r.x87.control,
            mxcsr: r.mxcsr,
            rflags: r.rflags,
            x87_tags: r.x87.tags.into(),
            addresses: [r.rip, r.fs_base, r.gs_base],
            selectors: [s.cs, s.ss, s.ds, s.es, s.fs, s.gs, s.ldt_selector, s.tss_selector],
            tables: [s.gdt, s.idt, s.ldt, s.tss].map(|table| [table.base, table.limit.into()]),
            controls: [s.cr0, s.cr2, s.cr3, s.cr4, s.efer, s.xcr0],
            msrs: [s.kernel_gs_base, s.star, s.lstar, s.fmask, s.tsc_aux, s.pat],
            dr: s.dr,
        }
    }

    /// The state that it holds.
    pub fn state(&self) -> State {
        let &Self { gpr, ymm, mxcsr, rflags, dr, .. } = self;
        let [rip, fs_base, gs_base] = self.addresses;
        let [cs, ss, ds, es, fs, gs, ldt_selector, tss_selector] = self.selectors;
        let [gdt, idt, ldt, tss] =
            self.tables.map(|[base, limit]| Table { base, limit: limit as u32 });
        let [cr0, cr2, cr3, cr4, efer, xcr0] = self.controls;
        let [kernel_gs_base, star, lstar, fmask, tsc_aux, pat] = self.msrs;
        let x87 = X87 {
            control: self.x87_control,
            status: self.x87_status,
            tags: self.x87_tags as u8,
            stack: self.x87_stack,
        };
        let mut registers = Registers { ymm, gpr, rip, rflags, fs_base, gs_base, mxcsr, x87 };
        registers.sanitise();
        #[rustfmt::skip]
        let system = System {
            cs, ss, ds, es, fs, gs, cr0, cr2, cr3, cr4, efer, xcr0, dr, gdt, idt, ldt, tss,
            ldt_selector, tss_selector, kernel_gs_base, star, lstar, fmask, tsc_aux, pat,
            interrupt_shadow: false, step_trap_due: false,
        };
        State { registers, system }
    }
}

impl GuestRam {
    /// Stores the running vCPU's `state`, and gives that of vCPU `next`.
    pub(crate) fn exchange(
        &mut self,
        state: &State,
        next: u8,
        observer: &mut dyn Observer,
    ) -> State {
        let (area, number) = (SaveArea::of(state), u64::from(next).to_le_bytes());
        let own = SaveArea::address(state.system.seat().number);
        for (at, bytes) in [(own, bytemuck::bytes_of(&area)), (Seat::RUNNING, &number)] {
            self.report_physical(AccessKind::Write, at, bytes.len(), observer);
            self.write(at, bytes);
        }
        let at = SaveArea::address(next);
        self.report_physical(AccessKind::Read, at, size_of::<SaveArea>(), observer);
        SaveArea::read(self.ram(), next).state()
    }

    /// Reports an access that the processor makes within one page, and with no virtual address.
    fn report_physical(
        &mut self,
        kind: AccessKind,
        phys: PhysAddr,
        length: usize,
        observer: &mut dyn Observer,
    ) {
        if !self.ram().contains(phys.frame()) {
            return;
        }
        self.check_unstoppable(phys.frame(), Right::Write);
        let access = crate::Access {
            kind,
            reads: kind == AccessKind::Read,
            accessor: crate::Accessor::Kernel,
            virt: crate::VirtAddr(0),
            page_tables: PhysAddr(0),
            phys,
            length,
            value: None,
        };
        observer.access(self.ram(), &access);
        while let Some(frame) = observer.next_eviction() {
            self.evict(frame);
        }
        if let Some(coverage) = self.coverage.as_mut().filter(|_| kind == AccessKind::Write) {
            coverage.write(phys, length);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_a_save_area_is_a_register_that_comes_back() {
        let mut area = SaveArea::zeroed();
        for (byte, value) in bytemuck::bytes_of_mut(&mut area).iter_mut().zip((1..=251).cycle()) {
            *byte = value;
        }
        (area.rflags, area.mxcsr, area.x87_tags) = (0x246, 0x1f81, 5);
        area.tables.iter_mut().for_each(|[_, limit]| *limit >>= 32);
        assert_eq!(bytemuck::bytes_of(&SaveArea::of(&area.state())), bytemuck::bytes_of(&area));
    }
}
