//! Entering and leaving translated code. The vector and x87 registers move here, and the general
//! ones in routines that are generated from the table in `registers`.
//!
//! Translated code never calls back. It leaves with a [`Reason`] in `ecx`, and after a TLB miss it
//! is entered again where it left.

mod faults;
pub(crate) mod gate;
pub(crate) mod holes;
pub(crate) mod read_log;
pub(crate) mod registers;

pub(crate) use registers::Budget;

use crate::bits::{MXCSR_DEFAULT, flags};
use crate::clock::ClockContext;
use crate::memory::ZoneTable;
use crate::{State, fpu};
use bytemuck::{Pod, Zeroable};
use std::mem::offset_of;
use std::ops::Range;

/// The host's register units that hold the guest's state. Loading them is the dearest part of an entry.
pub(crate) mod unit {
    pub(crate) const VECTOR: u8 = 1;
    pub(crate) const X87: u8 = 2;
}

pub(crate) const SAVED_ADDENDS: usize = 6;

/// What translated code keeps in memory. The host's stack pointer points here.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct JitContext {
    /// Where a host call that stands for the guest's leaves its return address.
    discarded: u64,
    /// The guest registers that have no host register: r9, r10, r11, r14 and r15.
    pub(crate) spilled: [u64; 5],
    /// The address that the running block's offsets count from.
    pub(crate) page: u64,
    /// The number 1, for an instruction that takes no constant.
    pub(crate) one: u32,
    /// The interrupt flag, in place.
    pub(crate) interrupt_flag: u32,
    pub(crate) gs_base: u64,
    /// Addends that code will need again.
    pub(crate) addends: [u64; SAVED_ADDENDS],
    /// What lies before this has a short encoding, and so has the table's first column.
    pub(crate) zones: ZoneTable,
    /// The routine that stores the guest's general registers and leaves.
    pub(crate) leave: u64,
    pub(crate) fs_base: u64,
    pub(crate) kernel_gs_base: u64,

    /// The flags that are neither arithmetic nor the interrupt flag.
    pub(crate) other_flags: u64,
    /// Zero if an interrupt is waiting.
    pub(crate) undisturbed: u64,
    pub(crate) vector_loaded: u32,
    pub(crate) x87_loaded: u32,
    pub(crate) guarded: u64,
    host_stack: u64,
    /// The address of the guest's [`State`].
    pub(crate) state: u64,
    host_mxcsr: u64,
    /// The direction flag, in place.
    pub(crate) backwards: u64,
    /// Where the next write is noted, while coverage is collected.
    pub(crate) write_log: u64,
    /// The routine that loads the guest's general registers, and where the one that stores them ends.
    pub(crate) enter: u64,
    pub(crate) back: u64,
    pub(crate) clock: ClockContext,
    /// The address of the [`Gate`](gate::Gate).
    pub(crate) gate: u64,

    /// The other mode's context if code may cross to it, and otherwise zero. What follows does not cross.
    pub(crate) other: u64,
    pub(crate) scratch: [u64; 4],
    /// Where to enter, and after a miss or fault where it happened.
    pub(crate) code: u64,
    /// The registers that translated code calls `ADDRESS` and `ADDEND`.
    pub(crate) address: u64,
    pub(crate) addend: u64,
    /// The register `BUDGET`.
    pub(crate) budget: Budget,
    /// The [`Reason`] and its detail. On entry, zero unless a miss is being resumed.
    pub(crate) reason: u64,
    /// The arithmetic flags, as `lahf` and `seto al` give them.
    pub(crate) arithmetic: u64,
    /// The address of the bitmap of [`holes`], less an eighth of RAM's.
    pub(crate) holes: u64,
    /// Not zero if the code that is entered starts at a breakpoint that has been reported.
    pub(crate) passes_breakpoint: u64,
    /// The address of the [`ReadLog`](read_log::ReadLog).
    pub(crate) read_log: u64,
    padding: [u64; 5],
    legacy: fpu::Legacy,
}

/// Why translated code left. It says so in `ecx`:
///
/// ```text
/// 31          16 15      4 3      0
/// | page number | offset  | reason |
/// ```
///
/// The offset counts from the bound page with that number, or for zero from the context's `page`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reason {
    /// Go on at the offset.
    At,
    /// Run the instruction at the offset by itself.
    Step,
    /// Interpret the instruction at the offset, whose number is in `address`.
    Interpret,
    /// Go on at the offset, and point the link whose number is in `addend` there.
    Link,
    /// The instruction at the offset has jumped to `address`.
    Jump,
    /// The instruction at the offset needs the vector [`unit`].
    NeedsVectors,
    /// It needs the x87 unit as well.
    NeedsX87,
    /// The TLB missed `address`; `code` is where to resume.
    Miss,
    /// The host faulted at `code`. The offset is the vector.
    Fault,
    /// The instruction at the offset is a plain `syscall`.
    Syscall,
    /// It is the kernel's `sysretq`.
    Sysret,
}

impl Reason {
    pub(crate) fn with(self, offset: u64, page: u16) -> u32 {
        self as u32 | (offset as u32 & 0xfff) << 4 | u32::from(page) << 16
    }

    /// The reason, the offset and the page's number.
    pub(crate) fn split(code: u64) -> (Self, u64, u16) {
        use Reason::*;
        let all =
            [At, Step, Interpret, Link, Jump, NeedsVectors, NeedsX87, Miss, Fault, Syscall, Sysret];
        (all[code as usize % 16], code >> 4 & 0xfff, (code >> 16) as u16)
    }
}

/// Moves the registers that are not loaded by [`enter`] into the context.
#[inline]
pub(crate) fn load(context: &mut JitContext, state: &State, units: u8) {
    let registers = &state.registers;
    context.kernel_gs_base = state.system.kernel_gs_base;
    let rflags = registers.rflags;
    context.arithmetic = (rflags & 0xff) << 8 | u64::from(rflags & flags::OF != 0);
    context.reason = 0;
    context.backwards = rflags & flags::DF;
    context.interrupt_flag = (rflags & flags::IF) as u32;
    context.one = 1;
    context.other_flags = rflags & !(flags::ARITHMETIC | flags::IF);
    (context.fs_base, context.gs_base) = (registers.fs_base, registers.gs_base);
    context.vector_loaded = u32::from(units != 0);
    context.x87_loaded = u32::from(units & unit::X87);
    context.host_mxcsr = MXCSR_DEFAULT.into();
    if context.x87_loaded != 0 {
        context.legacy = fpu::Legacy::new(registers);
    }
}

/// The reverse of [`load`].
#[inline]
pub(crate) fn unload(context: &JitContext, state: &mut State) {
    let registers = &mut state.registers;
    (registers.gs_base, state.system.kernel_gs_base) = (context.gs_base, context.kernel_gs_base);
    let arithmetic =
        context.arithmetic >> 8 & flags::ARITHMETIC & 0xff | ((context.arithmetic & 1) * flags::OF);
    registers.rflags = arithmetic | u64::from(context.interrupt_flag) | context.other_flags;
    if context.x87_loaded != 0 {
        registers.x87 = context.legacy.x87();
    }
}

/// Loads the vector registers of the [`State`] at `rcx`, given the offsets `mxcsr` and `ymm`. Once an
/// upper half has been loaded, Intel's processors slow all SSE code down, so zeros are not.
macro_rules! load_vectors {
    () => {
        r"ldmxcsr [rcx + {mxcsr}]
        vpxor xmm0, xmm0, xmm0
        .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
        vpor xmm0, xmm0, [rcx + {ymm} + 32 * \n + 16]
        .endr
        vptest xmm0, xmm0
        jnz 7f
        vzeroupper
        .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
        vmovdqa xmm\n, [rcx + {ymm} + 32 * \n]
        .endr
        jmp 8f
        7:
        .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
        vmovdqa ymm\n, [rcx + {ymm} + 32 * \n]
        .endr
        8:"
    };
}
use load_vectors;

/// Installs the handler that turns the host's faults in translated code into exits.
pub(crate) use faults::install as catch_faults;

/// Runs translated code from `context.code` until it leaves.
///
/// # Safety
///
/// `context` must be those of a TLB set, and `context.code` the start of a block or the place of a
/// miss within `buffer`, with `context.addend` resolving the missed access to memory of the guest's.
/// `context.other` must be zero, or as [`gate`] asks.
#[inline(always)]
pub(crate) unsafe fn enter(context: &mut JitContext, state: &mut State, buffer: Range<usize>) {
    faults::RUNNING.set((buffer.start, buffer.end));
    // SAFETY: translated code touches only the sets, the gate, `state`, apertures and guest memory that
    // the TLB approved, and comes back through `leave`. Every register is restored or declared.
    unsafe {
        std::arch::asm!(
            "push rbx",
            "push rbp",
            "mov [rsi + {host_stack}], rsp",
            "mov rsp, rsi",
            "mov [rsp + {state}], rcx",
            "lea rax, [rip + 3f]",
            "mov [rsp + {back}], rax",
            "cmp dword ptr [rsp + {vector_loaded}], 0",
            "je 2f",
            "cmp dword ptr [rsp + {x87_loaded}], 0",
            "je 5f",
            "fxrstor64 [rsp + {legacy}]",
            "5:",
            load_vectors!(),
            "2: jmp [rsp + {enter}]",

            // `rcx` points at the state again.
            "3:",
            "cmp dword ptr [rsp + {vector_loaded}], 0",
            "je 4f",
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
            "vmovdqa [rcx + {ymm} + 32 * \\n], ymm\\n",
            ".endr",
            "vzeroupper",
            "stmxcsr [rcx + {mxcsr}]",
            "cmp dword ptr [rsp + {x87_loaded}], 0",
            "je 6f",
            "fxsave64 [rsp + {legacy}]",
            "fninit",
            // Rust cares about the control bits alone.
            "6: mov eax, [rcx + {mxcsr}]",
            "and eax, -64",
            "cmp eax, [rsp + {host_mxcsr}]",
            "je 4f",
            "ldmxcsr [rsp + {host_mxcsr}]",
            "4: mov rsp, [rsp + {host_stack}]",
            "pop rbp",
            "pop rbx",
            host_stack = const offset_of!(JitContext, host_stack),
            host_mxcsr = const offset_of!(JitContext, host_mxcsr),
            state = const offset_of!(JitContext, state),
            enter = const offset_of!(JitContext, enter),
            back = const offset_of!(JitContext, back),
            vector_loaded = const offset_of!(JitContext, vector_loaded),
            x87_loaded = const offset_of!(JitContext, x87_loaded),
            legacy = const offset_of!(JitContext, legacy),
            mxcsr = const offset_of!(State, registers.mxcsr),
            ymm = const offset_of!(State, registers.ymm),
            inout("rsi") std::ptr::from_mut(context) => _,
            inout("rcx") std::ptr::from_mut(state) => _,
            out("r12") _, out("r13") _, out("r14") _, out("r15") _,
            clobber_abi("sysv64"),
        );
    }
    faults::RUNNING.set((0, 0));
}
