//! Runs `syscall` and `sysret` without leaving translated code.
//!
//! # The idea
//!
//! Each mode has a context of its own, so a *crossing* copies what the two share into the other
//! context, points the host's stack pointer at that, and looks the target up. The guest's registers stay
//! where they are. Both instructions replace the flags, so unlike other sequences these may compute.
//!
//! # Invariants
//!
//! 1. **A crossing does what the interpreter does.** If it cannot, it changes nothing and leaves.
//! 2. **It enters only a context that is ready.** The dispatcher sets [`JitContext::other`] only while
//!    that context's apertures are up to date, and nothing changes them while translated code runs.
//! 3. **Both contexts spend one budget.** [`Gate::kernel_lead`] tells the kernel's part from it.

use std::mem::offset_of;

use super::registers::{HOMES, Home, Reg};
use super::{Budget, JitContext, load_vectors};
use crate::State;
use crate::bits::flags;
use crate::gpr::{R11, RAX, RCX};
use crate::translate::routines;

const _: () = assert!(matches!(
    (HOMES[RAX], HOMES[RCX], HOMES[R11]),
    (Home::Register(Reg(0)), Home::Register(Reg(9)), Home::Slot(2))
));

/// The most system calls in one run.
const MOST_CALLS: usize = 64;

/// The system calls of one [run](crate::Cpu::run_across), by the
/// [arithmetic flags](crate::Cpu::arithmetic_flags) that each is made with.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Gate {
    flags: [u8; MOST_CALLS],
    made: usize,
    left: usize,
    /// The bits of `flags` that the processor supplies.
    live: u8,
    /// The kernel's instructions since translated code was entered. In kernel mode it lacks all that
    /// has been spent of the budget.
    pub(crate) kernel_lead: i64,
}

impl Gate {
    /// Lets calls through with the flags that they have.
    pub fn noting() -> Self {
        Self { flags: [0; _], made: 0, left: MOST_CALLS, live: !0, kernel_lead: 0 }
    }

    /// Lets calls through as long as there are `flags` to give them.
    pub fn imposing(flags: &[u8]) -> Self {
        let mut gate = Self { left: flags.len().min(MOST_CALLS), live: 0, ..Self::noting() };
        gate.flags[..gate.left].copy_from_slice(&flags[..gate.left]);
        gate
    }

    /// The flags of the calls that have gone through.
    pub fn calls(&self) -> &[u8] {
        &self.flags[..self.made]
    }
}

/// What a crossing copies from one context to the other.
const SHARED: [std::ops::Range<usize>; 2] = [
    offset_of!(JitContext, spilled)..offset_of!(JitContext, addends),
    offset_of!(JitContext, leave)..offset_of!(JitContext, other),
];

/// The host address of the code for `syscall`, which takes the next instruction's address in `ADDRESS`.
/// Like [`sysret`], it takes in `SCRATCH` the reason to leave with if it must.
pub(crate) fn syscall() -> u64 {
    cross_to_kernel as *const () as u64
}

/// The host address of the code for the kernel's `sysretq`.
pub(crate) fn sysret() -> u64 {
    cross_to_user as *const () as u64
}

/// Only translated code may jump here.
#[unsafe(naked)]
unsafe extern "C" fn cross_to_kernel() {
    std::arch::naked_asm!(
        "mov r12, rcx",
        "mov rcx, [rsp + {other}]",
        "jrcxz 2f",
        "mov rcx, [rsp + {gate}]",
        "mov rcx, [rcx + {left}]",
        "jrcxz 2f",
        "jmp 3f",
        "2: mov rcx, r12",
        "jmp [rsp + {leave}]",

        "3: mov r9, rbp",
        "mov [rsp + {scratch}], rax",
        "lahf",
        "seto al",
        "shl al, 3",
        "and ah, {arithmetic} & 0xff",
        "or al, ah",
        "mov r12, [rsp + {gate}]",
        "mov rcx, [r12 + {made}]",
        "and al, [r12 + {live}]",
        "or al, [r12 + rcx + {call_flags}]",
        "mov [r12 + rcx + {call_flags}], al",
        "inc qword ptr [r12 + {made}]",
        "dec qword ptr [r12 + {left}]",
        "mov ah, al",
        "and eax, {arithmetic}",
        "or eax, [rsp + {interrupt_flag}]",
        "or rax, [rsp + {other_flags}]",
        "mov [rsp + {guest_r11}], rax",

        // The call itself counts as the kernel's.
        "mov rcx, [rsp + {first_budget_negated}]",
        "add rcx, r15",
        "sar rcx, {budget_shift}",
        "sub [r12 + {kernel_lead}], rcx",
        "sub [rsp + {clock_next}], rcx",
        "add r15, 1 << {budget_shift}",

        "mov r12, [rsp + {state}]",
        "mov rcx, [r12 + {fmask}]",
        "andn rax, rcx, rax",
        "or rax, {fixed}",
        "movzx ecx, word ptr [r12 + {star} + 4]",
        "and ecx, -4",
        "mov [r12 + {cs}], cx",
        "add ecx, 8",
        "mov [r12 + {ss}], cx",
        "mov rbp, [r12 + {lstar}]",
        "jmp {arrive}",
        other = const offset_of!(JitContext, other),
        gate = const offset_of!(JitContext, gate),
        leave = const offset_of!(JitContext, leave),
        scratch = const offset_of!(JitContext, scratch),
        state = const offset_of!(JitContext, state),
        interrupt_flag = const offset_of!(JitContext, interrupt_flag),
        other_flags = const offset_of!(JitContext, other_flags),
        guest_r11 = const offset_of!(JitContext, spilled) + 16,
        first_budget_negated = const offset_of!(JitContext, clock.first_budget_negated),
        clock_next = const offset_of!(JitContext, clock.next),
        left = const offset_of!(Gate, left),
        made = const offset_of!(Gate, made),
        live = const offset_of!(Gate, live),
        call_flags = const offset_of!(Gate, flags),
        kernel_lead = const offset_of!(Gate, kernel_lead),
        fmask = const offset_of!(State, system.fmask),
        star = const offset_of!(State, system.star),
        lstar = const offset_of!(State, system.lstar),
        cs = const offset_of!(State, system.cs),
        ss = const offset_of!(State, system.ss),
        arithmetic = const flags::ARITHMETIC,
        fixed = const flags::FIXED,
        budget_shift = const Budget::SHIFT,
        arrive = sym arrive,
    )
}

/// Only translated code may jump here.
#[unsafe(naked)]
unsafe extern "C" fn cross_to_user() {
    std::arch::naked_asm!(
        "mov r12, rcx",
        "mov rcx, [rsp + {other}]",
        "jrcxz 2f",
        // The target must lie in the lower half, and the flags must ask nothing of each instruction.
        "mov ebp, 47",
        "shrx rbp, r9, rbp",
        "mov ecx, {careful}",
        "mov [rsp + {scratch}], rcx",
        "mov rcx, [rsp + {guest_r11}]",
        "pext rcx, rcx, [rsp + {scratch}]",
        "lea rcx, [rcx + rbp]",
        "jrcxz 3f",
        "2: mov rcx, r12",
        "jmp [rsp + {leave}]",

        "3: mov [rsp + {scratch}], rax",
        "add r15, 1 << {budget_shift}",
        "mov rcx, [rsp + {first_budget_negated}]",
        "add rcx, r15",
        "sar rcx, {budget_shift}",
        "mov r12, [rsp + {gate}]",
        "add [r12 + {kernel_lead}], rcx",
        "add [rsp + {clock_next}], rcx",
        "mov [rsp + {last_tick}], rcx",

        "mov rcx, [rsp + {state}]",
        "movzx eax, word ptr [rcx + {star} + 6]",
        "or eax, 3",
        "add eax, 8",
        "mov [rcx + {ss}], ax",
        "add eax, 8",
        "mov [rcx + {cs}], ax",
        "cmp dword ptr [rsp + {vector_loaded}], 0",
        "jne 4f",
        "mov dword ptr [rsp + {vector_loaded}], 1",
        load_vectors!(),

        "4: mov eax, [rsp + {guest_r11}]",
        "and eax, {all}",
        "mov rcx, [rsp + {other_flags}]",
        "and rcx, ~{all}",
        "or rax, rcx",
        "mov rbp, r9",
        "jmp {arrive}",
        other = const offset_of!(JitContext, other),
        gate = const offset_of!(JitContext, gate),
        leave = const offset_of!(JitContext, leave),
        scratch = const offset_of!(JitContext, scratch),
        state = const offset_of!(JitContext, state),
        other_flags = const offset_of!(JitContext, other_flags),
        vector_loaded = const offset_of!(JitContext, vector_loaded),
        guest_r11 = const offset_of!(JitContext, spilled) + 16,
        first_budget_negated = const offset_of!(JitContext, clock.first_budget_negated),
        clock_next = const offset_of!(JitContext, clock.next),
        last_tick = const offset_of!(JitContext, clock.last_tick),
        kernel_lead = const offset_of!(Gate, kernel_lead),
        star = const offset_of!(State, system.star),
        cs = const offset_of!(State, system.cs),
        ss = const offset_of!(State, system.ss),
        mxcsr = const offset_of!(State, registers.mxcsr),
        ymm = const offset_of!(State, registers.ymm),
        careful = const flags::TF | flags::AC,
        all = const flags::ALL,
        budget_shift = const Budget::SHIFT,
        arrive = sym arrive,
    )
}

/// Copies the words between two offsets from the context at `r12` to the one at `rsp`.
macro_rules! copy_words {
    ($start:literal, $end:literal) => {
        concat!(
            ".set .Lword, ",
            $start,
            "\n",
            ".rept (",
            $end,
            " - ",
            $start,
            ") / 8\n",
            "mov rcx, [r12 + .Lword]\n",
            "mov [rsp + .Lword], rcx\n",
            ".set .Lword, .Lword + 8\n",
            ".endr",
        )
    };
}

/// Moves to the other context, takes the flags from `rax`, and goes to `ADDRESS`. The guest's `rax` is in
/// the first word of `scratch`.
#[unsafe(naked)]
unsafe extern "C" fn arrive() {
    std::arch::naked_asm!(
        "mov r12, rsp",
        "mov rsp, [r12 + {other}]",
        "mov [rsp + {other}], r12",
        copy_words!("{first_start}", "{first_end}"),
        copy_words!("{second_start}", "{second_end}"),

        "mov ecx, eax",
        "and ecx, {interrupt}",
        "mov [rsp + {interrupt_flag}], ecx",
        "mov ecx, eax",
        "and ecx, {direction}",
        "mov [rsp + {backwards}], rcx",
        "mov rcx, rax",
        "and rcx, ~({arithmetic} | {interrupt})",
        "mov [rsp + {other_flags}], rcx",
        "bt eax, {overflow_bit}",
        "mov ah, al",
        "setc al",
        "add al, 0x7f",
        "sahf",
        "mov rax, [r12 + {scratch}]",
        "mov rcx, [rsp + {leave}]",
        "lea rcx, [rcx + {leave_to_jump}]",
        "jmp rcx",
        other = const offset_of!(JitContext, other),
        leave = const offset_of!(JitContext, leave),
        scratch = const offset_of!(JitContext, scratch),
        interrupt_flag = const offset_of!(JitContext, interrupt_flag),
        other_flags = const offset_of!(JitContext, other_flags),
        backwards = const offset_of!(JitContext, backwards),
        first_start = const SHARED[0].start,
        first_end = const SHARED[0].end,
        second_start = const SHARED[1].start,
        second_end = const SHARED[1].end,
        arithmetic = const flags::ARITHMETIC,
        interrupt = const flags::IF,
        direction = const flags::DF,
        overflow_bit = const flags::OF.ilog2(),
        leave_to_jump = const routines::JUMP - routines::LEAVE,
    )
}
