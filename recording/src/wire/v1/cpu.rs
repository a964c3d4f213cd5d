//! The processor.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CpuProfile {
    pub aes: bool,
    pub sha: bool,
    pub adx: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CpuState {
    pub registers: Registers,
    pub system: System,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registers {
    pub ymm: [[u8; 32]; 16],
    pub gpr: [u64; 16],
    pub rip: u64,
    pub rflags: u64,
    pub fs_base: u64,
    pub gs_base: u64,
    pub mxcsr: u32,
    pub x87: X87,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct X87 {
    pub control: u16,
    pub status: u16,
    pub tags: u8,
    pub stack: [[u8; 10]; 8],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct System {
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
    pub interrupt_shadow: bool,
    pub step_trap_due: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Table {
    pub base: u64,
    pub limit: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Trap {
    Syscall,
    Exception(Exception),
    Software { vector: u8, length: u8 },
    Interrupt(u8),
    Descriptor,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exception {
    pub vector: u8,
    pub error: u32,
    pub address: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bucket {
    pub sum: u32,
    pub weighted_sum: u32,
}
