//! What an instruction does with memory and with the registers that point into it.

use super::decode::Decoded;
use crate::VirtAddr;
use crate::gpr::{RBP, RSP};
use crate::memory::{Need, REACH};
use crate::table::{Treatment, has_memory_operand, tests_bit_string};
use iced_x86::{Code, Mnemonic, OpAccess, OpKind, Register};

/// A *base* is a general register's number or, for an access through an aperture, one of these.
pub(super) const FS_BASE: usize = 16;
pub(super) const GS_BASE: usize = 17;
/// The middle of the zone that holds the code.
pub(super) const CONSTANT: usize = 18;
/// Any register that is known to be below 2^32, as a JVM's references are.
pub(super) const LOW: usize = 19;
pub(super) const BASES: usize = 20;

/// The memory that an instruction reaches.
#[derive(Clone, Copy)]
pub(super) enum Touch {
    Nothing,
    /// One access at a constant distance from a base, which can share a check.
    Simple(Simple),
    Other,
}

#[derive(Clone, Copy)]
pub(super) struct Simple {
    pub(super) base: usize,
    pub(super) displacement: i32,
    pub(super) size: u8,
    pub(super) need: Need,
}

impl Simple {
    pub(super) const PUSH: Self = Self { base: RSP, displacement: -8, size: 8, need: Need::STORE };
    pub(super) const POP: Self = Self { base: RSP, displacement: 0, size: 8, need: Need::LOAD };
    pub(super) const LEAVE: Self = Self { base: RBP, ..Self::POP };
}

/// Says that an instruction sets a general register to another, or to itself, plus a small constant.
#[derive(Clone, Copy)]
pub(super) struct Derivation {
    pub(super) to: usize,
    pub(super) from: usize,
    pub(super) plus: i32,
}

impl Derivation {
    /// Puts the new register in a set of bases, one bit each, just if the old one is.
    pub(super) fn apply_to(self, bases: u32) -> u32 {
        bases & !(1 << self.to) | (bases >> self.from & 1) << self.to
    }
}

impl Decoded {
    /// What it does with its explicit memory operand.
    pub(super) fn need(&self) -> Need {
        let operand = self.instruction.op_kinds().position(|kind| kind == OpKind::Memory);
        match operand.map(|operand| self.operands[operand]) {
            Some(OpAccess::Read | OpAccess::CondRead) => Need::LOAD,
            Some(OpAccess::Write) => Need::STORE,
            _ => Need::MODIFY,
        }
    }

    /// What it adds to a general register, if that is a small constant.
    pub(super) fn movement(&self, guest: usize) -> Option<i32> {
        if self.written & 1 << guest == 0 {
            return Some(0);
        }
        self.derivation.filter(|it| (it.to, it.from) == (guest, guest)).map(|it| it.plus)
    }

    pub(super) fn find_derivation(&self) -> Option<Derivation> {
        use Code::*;
        let instruction = &self.instruction;
        let (stack, first) = (Register::RSP, instruction.op0_register());
        let (to, from, plus) = match instruction.code() {
            Push_r64 | Pushq_imm8 | Pushq_imm32 | Pushfq => (stack, stack, -8),
            Pop_r64 if first != stack => (stack, stack, 8),
            Leaveq => (stack, Register::RBP, 8),
            Add_rm64_imm8 | Add_rm64_imm32 => (first, first, instruction.immediate(1) as i64),
            Sub_rm64_imm8 | Sub_rm64_imm32 => (first, first, -(instruction.immediate(1) as i64)),
            Inc_rm64 => (first, first, 1),
            Dec_rm64 => (first, first, -1),
            Mov_r64_rm64 | Mov_rm64_r64 => (first, instruction.op1_register(), 0),
            Lea_r64_m if instruction.memory_index() == Register::None => {
                (first, instruction.memory_base(), instruction.memory_displacement64() as i64)
            }
            _ => return None,
        };
        let plus = i16::try_from(plus).ok().filter(|_| to.is_gpr64() && from.is_gpr64())?;
        Some(Derivation { to: to.number(), from: from.number(), plus: plus.into() })
    }

    pub(super) fn find_narrowing(&self) -> Option<usize> {
        use Mnemonic::*;
        let first = self.instruction.op0_register();
        let writes_it =
            matches!(self.instruction.mnemonic(), Mov | Movzx | Lea | Add | Sub | And | Xor);
        (writes_it && first.is_gpr32()).then(|| first.number())
    }

    pub(super) fn find_touch(&self) -> Touch {
        let instruction = &self.instruction;
        let explicit = has_memory_operand(instruction) && instruction.mnemonic() != Mnemonic::Lea;
        match (self.treatment, explicit, instruction.stack_pointer_increment()) {
            (Treatment::Ignored, ..) => Touch::Nothing,
            (Treatment::Interpreted | Treatment::Undefined, ..) => Touch::Other,
            _ if instruction.is_string_instruction() => Touch::Other,
            _ if instruction.code() == Code::Leaveq => Touch::Simple(Simple::LEAVE),
            (_, false, 0) if !instruction.is_stack_instruction() => Touch::Nothing,
            (_, false, ..0) => Touch::Simple(Simple::PUSH),
            (_, false, _) => Touch::Simple(Simple::POP),
            (_, true, 0) => self.simple_operand().map_or(Touch::Other, Touch::Simple),
            _ => Touch::Other,
        }
    }

    pub(super) fn simple_operand(&self) -> Option<Simple> {
        let instruction = &self.instruction;
        if instruction.memory_index() != Register::None || tests_bit_string(instruction) {
            return None;
        }
        let (base, displacement) = match (instruction.memory_base(), self.aperture_page) {
            (Register::None, Some(page)) => self.fixed_operand(0, page)?,
            (Register::RIP, Some(page)) => self.fixed_operand(page.0, page)?,
            _ if matches!(instruction.memory_segment(), Register::FS | Register::GS) => {
                return None;
            }
            (base, _) if base.is_gpr64() => {
                (base.number(), near(instruction.memory_displacement64())?)
            }
            _ => return None,
        };
        let size = instruction.memory_size().size() as u8;
        Some(Simple { base, displacement, size, need: self.need() })
    }

    /// The base and displacement of an operand that names no register, and counts from `origin`.
    fn fixed_operand(&self, origin: u64, page: VirtAddr) -> Option<(usize, i32)> {
        let address = self.instruction.memory_displacement64().wrapping_add(origin);
        match self.instruction.memory_segment() {
            Register::FS => Some((FS_BASE, near(address)?)),
            Register::GS => Some((GS_BASE, near(address)?)),
            _ => {
                let from_middle = (address as u32 ^ 1 << 31) as i32;
                let fits = address >> 32 == page.0 >> 32 && from_middle < i32::MAX - REACH;
                fits.then_some((CONSTANT, from_middle)).filter(|_| from_middle != i32::MIN)
            }
        }
    }

    /// Whether the host may fault as it runs the instruction, other than in an aperture.
    pub(super) fn may_fault(&self) -> bool {
        use Mnemonic::*;
        !matches!(
            self.instruction.mnemonic(),
            Mov | Movzx
                | Movsx
                | Movsxd
                | Add
                | Sub
                | And
                | Or
                | Xor
                | Cmp
                | Test
                | Shl
                | Shr
                | Sar
        )
    }

    /// Whether it needs `rsp` only to reach the stack, and so can run while the register lags.
    pub(super) fn allows_stack_lag(&self) -> bool {
        let instruction = &self.instruction;
        let is_stack_pointer = |register: Register| register.full_register() == Register::RSP;
        let names_it = (0..instruction.op_count())
            .any(|operand| is_stack_pointer(instruction.op_register(operand)));
        let computes_with_it =
            is_stack_pointer(instruction.memory_base()) && !matches!(self.memory, Touch::Simple(_));
        !names_it && !computes_with_it && instruction.code() != Code::Leaveq
    }
}

/// A displacement, if it is well within the reach of an aperture's look-up.
fn near(displacement: u64) -> Option<i32> {
    i32::try_from(displacement as i64).ok().filter(|it| it.unsigned_abs() < REACH as u32 / 2)
}
