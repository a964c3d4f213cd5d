//! The architectural state of one processor, as plain data.

use crate::PhysAddr;
use crate::bits::{cr0, cr4, efer, flags, pte};

/// Indexes into [`Registers::gpr`], in the order of the instruction encoding.
#[expect(missing_docs)]
pub mod gpr {
    pub const RAX: usize = 0;
    pub const RCX: usize = 1;
    pub const RDX: usize = 2;
    pub const RBX: usize = 3;
    pub const RSP: usize = 4;
    pub const RBP: usize = 5;
    pub const RSI: usize = 6;
    pub const RDI: usize = 7;
    pub const R8: usize = 8;
    pub const R9: usize = 9;
    pub const R10: usize = 10;
    pub const R11: usize = 11;
    pub const R12: usize = 12;
    pub const R13: usize = 13;
    pub const R14: usize = 14;
    pub const R15: usize = 15;
}

/// The x87 and MMX state. The last instruction's opcode and addresses always read as zero.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct X87 {
    /// The control word.
    pub control: u16,
    /// The status word.
    pub status: u16,
    /// One bit for each physical register, set if it is not empty.
    pub tags: u8,
    /// ST0 to ST7.
    pub stack: [[u8; 10]; 8],
}

impl Default for X87 {
    fn default() -> Self {
        Self { control: 0x37f, status: 0, tags: 0, stack: [[0; 10]; 8] }
    }
}

/// The registers that a thread owns.
#[derive(Clone, Debug, PartialEq, Eq)]
#[repr(C, align(32))]
pub struct Registers {
    /// The vector registers.
    pub ymm: [[u8; 32]; 16],
    /// The general registers; see [`gpr`].
    pub gpr: [u64; 16],
    /// The address of the next instruction.
    pub rip: u64,
    /// The flags.
    pub rflags: u64,
    /// The base of the FS segment.
    pub fs_base: u64,
    /// The base of the GS segment.
    pub gs_base: u64,
    /// The vector unit's control and status.
    pub mxcsr: u32,
    /// The x87 unit.
    pub x87: X87,
}

impl Default for Registers {
    fn default() -> Self {
        Self {
            ymm: [[0; 32]; 16],
            gpr: [0; 16],
            rip: 0,
            rflags: flags::FIXED,
            fs_base: 0,
            gs_base: 0,
            mxcsr: crate::bits::MXCSR_DEFAULT,
            x87: X87::default(),
        }
    }
}

impl Registers {
    /// The names of the general registers, and then of `rip`.
    pub const NAMES: [&str; 17] = [
        "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12",
        "r13", "r14", "r15", "rip",
    ];

    /// A hash of all registers but the arithmetic flags, whose undefined values differ by vendor.
    pub fn fingerprint(&self) -> u64 {
        let x87 = &self.x87;
        let control =
            u64::from(x87.control) | u64::from(x87.status) << 16 | u64::from(x87.tags) << 32;
        let flags = self.rflags & !flags::ARITHMETIC;
        let rest = [self.rip, flags, self.fs_base, self.gs_base, self.mxcsr.into(), control];
        let parts: [&[u8]; 4] = [
            self.ymm.as_flattened(),
            bytemuck::bytes_of(&self.gpr),
            bytemuck::bytes_of(&rest),
            x87.stack.as_flattened(),
        ];
        let hashes = parts.map(twox_hash::XxHash3_64::oneshot);
        twox_hash::XxHash3_64::oneshot(bytemuck::bytes_of(&hashes))
    }

    /// The names of the registers that differ, apart from the arithmetic flags.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let general = (0..16).filter(|&i| self.gpr[i] != other.gpr[i]);
        let general = general.map(|i| Self::NAMES[i].to_string());
        let vector = (0..16).filter(|&i| self.ymm[i] != other.ymm[i]).map(|i| format!("ymm{i}"));
        let rest = [
            ("rip", self.rip != other.rip),
            ("rflags", (self.rflags ^ other.rflags) & !flags::ARITHMETIC != 0),
            ("fs_base", self.fs_base != other.fs_base),
            ("gs_base", self.gs_base != other.gs_base),
            ("mxcsr", self.mxcsr != other.mxcsr),
            ("x87", self.x87 != other.x87),
        ];
        let rest = rest.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name.into());
        general.chain(vector).chain(rest).collect()
    }
}

/// Where a descriptor table or the task state segment lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Table {
    /// The virtual address of the first byte.
    pub base: u64,
    /// The offset of the last byte.
    pub limit: u32,
}

/// The state that belongs to the operating system. The processor is always in 64-bit mode.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are the registers of the same names")]
pub struct System {
    /// The low two bits are the privilege level.
    pub cs: u16,
    pub ss: u16,
    pub ds: u16,
    pub es: u16,
    pub fs: u16,
    pub gs: u16,
    pub cr0: u64,
    pub cr2: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub efer: u64,
    pub xcr0: u64,
    /// DR4 and DR5 are other names for DR6 and DR7, except in model 1. So their places hold the
    /// [seat](Self::seat), and some bits that no register shows.
    pub dr: [u64; 8],
    pub gdt: Table,
    pub idt: Table,
    pub ldt: Table,
    pub tss: Table,
    pub ldt_selector: u16,
    pub tss_selector: u16,
    pub kernel_gs_base: u64,
    pub star: u64,
    pub lstar: u64,
    pub fmask: u64,
    pub tsc_aux: u64,
    pub pat: u64,
    /// The last instruction holds interrupts off until the next has run.
    pub interrupt_shadow: bool,
    /// The last instruction ran with the trap flag set or touched a watchpoint, and its debug trap
    /// is yet to come.
    pub step_trap_due: bool,
}

impl System {
    /// Kernel mode with paging on and Linux's boot selectors, as a 64-bit boot loader leaves it.
    pub fn kernel(page_tables: PhysAddr) -> Self {
        Self {
            cs: 0x10,
            ss: 0x18,
            ds: 0x18,
            es: 0x18,
            fs: 0,
            gs: 0,
            cr0: cr0::PE | cr0::MP | cr0::ET | cr0::NE | cr0::WP | cr0::AM | cr0::PG,
            cr2: 0,
            cr3: page_tables.0,
            cr4: cr4::PAE,
            efer: efer::LME | efer::LMA,
            xcr0: crate::bits::xstate::X87,
            dr: [0, 0, 0, 0, 0, 0, 0xffff_0ff0, 0x400],
            gdt: Table::default(),
            idt: Table::default(),
            ldt: Table::default(),
            tss: Table::default(),
            ldt_selector: 0,
            tss_selector: 0,
            kernel_gs_base: 0,
            star: 0,
            lstar: 0,
            fmask: 0,
            tsc_aux: 0,
            pat: 0x0007_0406_0007_0406,
            interrupt_shadow: false,
            step_trap_due: false,
        }
    }

    /// User mode as a Linux process finds it, with no kernel behind it.
    pub fn user(page_tables: PhysAddr) -> Self {
        Self {
            cs: 0x33,
            ss: 0x2b,
            ds: 0,
            es: 0,
            cr4: cr4::PAE | cr4::OSFXSR | cr4::OSXMMEXCPT | cr4::OSXSAVE,
            efer: efer::LME | efer::LMA | efer::SCE | efer::NXE,
            xcr0: crate::bits::xstate::ALL,
            ..Self::kernel(page_tables)
        }
    }

    /// Whether the processor runs at the user's privilege level.
    pub fn is_user(&self) -> bool {
        self.cs & 3 == 3
    }

    /// The address of the top page table.
    pub fn page_tables(&self) -> PhysAddr {
        PhysAddr(self.cr3 & pte::ADDRESS)
    }
}

/// Everything that a processor holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct State {
    /// What a thread owns.
    pub registers: Registers,
    /// What the operating system owns.
    pub system: System,
}

impl Default for State {
    fn default() -> Self {
        Self { registers: Registers::default(), system: System::kernel(PhysAddr(0)) }
    }
}
