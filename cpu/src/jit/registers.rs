//! What each of the host's general registers holds while translated code runs. This is the only
//! table: the code that enters and leaves is generated from it.
//!
//! ```text
//! host   rax  rcx      rdx  rbx  rsp      rbp      rsi  rdi  r8  r9   r10  r11  r12     r13  r14  r15
//! holds  rax  SCRATCH  rdx  rbx  CONTEXT  ADDRESS  rsi  rdi  r8  rcx  rsp  rbp  ADDEND  r12  r13  BUDGET
//! ```
//!
//! The guest's r9, r10, r11, r14 and r15 live in the [`JitContext`](super::JitContext). Registers
//! that instructions use without naming them keep their own place, apart from `rcx` and `rsp`.

use crate::address::PAGE_SHIFT;
use bytemuck::{Pod, Zeroable};

/// A host register, by its number in the encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reg(pub(crate) u8);

/// The register that `loop` and `jrcxz` test. It is free between guest instructions.
pub(crate) const SCRATCH: Reg = Reg(1);
/// Points at the context, and through it at the TLB.
pub(crate) const CONTEXT: Reg = Reg(4);
/// The guest address being checked. It can be encoded without REX, as `ah` to `bh` need.
pub(crate) const ADDRESS: Reg = Reg(5);
/// What turns the checked address into the host's.
pub(crate) const ADDEND: Reg = Reg(12);
/// Holds the [`Budget`].
pub(crate) const BUDGET: Reg = Reg(15);

/// Where a guest's general register lives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Home {
    Register(Reg),
    /// An index into the context's `spilled`.
    Slot(usize),
}

/// The homes of the guest's registers, in the order of [`gpr`](crate::gpr).
pub(crate) const HOMES: [Home; 16] = [
    Home::Register(Reg(0)),
    Home::Register(Reg(9)),
    Home::Register(Reg(2)),
    Home::Register(Reg(3)),
    Home::Register(Reg(10)),
    Home::Register(Reg(11)),
    Home::Register(Reg(6)),
    Home::Register(Reg(7)),
    Home::Register(Reg(8)),
    Home::Slot(0),
    Home::Slot(1),
    Home::Slot(2),
    Home::Register(Reg(13)),
    Home::Register(Reg(14)),
    Home::Slot(3),
    Home::Slot(4),
];

/// The host register of a guest's register that has one.
pub(crate) const fn host_register(guest: usize) -> Reg {
    match HOMES[guest] {
        Home::Register(host) => host,
        Home::Slot(_) => panic!("the register lives in memory"),
    }
}

/// The value of [`BUDGET`], which has two jobs because no other host register is free:
///
/// ```text
/// 63                           6 5       0
/// | instructions left, negated  |   12    |
/// ```
///
/// `shrx` reads only the low six bits of its count, so `shrx x, y, r15` gives a page number and
/// changes no flag. `lea r15, [r15 + 64 * n]` counts n instructions.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Budget(u64);

impl Budget {
    pub(crate) const SHIFT: u32 = 6;

    pub(crate) fn of(instructions: u64) -> Self {
        Self((instructions << Self::SHIFT).wrapping_neg() + u64::from(PAGE_SHIFT))
    }

    pub(crate) fn negated(self) -> u64 {
        self.0.wrapping_neg()
    }

    /// What must be added to count some instructions.
    pub(crate) fn step(instructions: i32) -> i32 {
        instructions << Self::SHIFT
    }

    /// The instructions counted since. Where paths meet, code may have taken some back.
    pub(crate) fn spent_since(self, earlier: Self) -> i64 {
        self.0.wrapping_sub(earlier.0) as i64 >> Self::SHIFT
    }
}
