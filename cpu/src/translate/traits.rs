//! What an instruction does with registers, wherever it lies.
//!
//! Working that out is a fifth of the cost of translating, and programs use the same few thousand *shapes*
//! again and again: an opcode with its registers, whatever its constants are.

use crate::table::{Treatment, has_memory_operand};
use crate::{Profile, RegisterSet};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess};

const REMEMBERED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Traits {
    pub(super) treatment: Treatment,
    pub(super) used: RegisterSet,
    /// The general registers that it may read, and may write, one bit each.
    pub(super) read: u16,
    pub(super) written: u16,
    /// What it does with each operand.
    pub(super) operands: [OpAccess; 5],
}

#[derive(Clone, Copy, PartialEq)]
struct Shape(u64);

impl Shape {
    /// Only common instructions have one, of which no constant or prefix changes the traits.
    fn of(instruction: &Instruction) -> Option<Self> {
        use Mnemonic::*;
        let is_common = matches!(
            instruction.mnemonic(),
            Mov | Movzx | Movsxd | Lea | Add | Sub | And | Or | Xor | Cmp | Test | Push | Pop
        ) || matches!(instruction.mnemonic(), Call | Jmp | Ret)
            || instruction.is_jcc_short_or_near();
        let registers = [
            instruction.op0_register(),
            instruction.op1_register(),
            instruction.memory_base(),
            instruction.memory_index(),
            instruction.segment_prefix(),
        ];
        let opcode = (instruction.code() as u64) << 1 | u64::from(has_memory_operand(instruction));
        is_common.then(|| Self(registers.iter().fold(opcode, |all, &it| all << 8 | it as u64)))
    }

    fn place(self) -> usize {
        (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - REMEMBERED.ilog2())) as usize
    }
}

/// Works out traits, and remembers those of recent shapes.
pub(super) struct TraitFinder {
    profile: Profile,
    pub(super) info: InstructionInfoFactory,
    recent: Box<[Option<(Shape, Traits)>]>,
}

impl TraitFinder {
    pub(super) fn new(profile: Profile) -> Self {
        Self { profile, info: InstructionInfoFactory::new(), recent: vec![None; REMEMBERED].into() }
    }

    #[inline]
    pub(super) fn find(&mut self, instruction: &Instruction) -> Traits {
        let Some(shape) = Shape::of(instruction) else { return self.work_out(instruction) };
        match self.recent[shape.place()] {
            Some((known, traits)) if known == shape => traits,
            _ => {
                let traits = self.work_out(instruction);
                self.recent[shape.place()] = Some((shape, traits));
                traits
            }
        }
    }

    fn work_out(&mut self, instruction: &Instruction) -> Traits {
        let info = self.info.info(instruction);
        let (mut read, mut written) = (0, 0);
        for used in info.used_registers().iter().filter(|used| used.register().is_gpr()) {
            let bit = 1 << used.register().full_register().number();
            match used.access() {
                OpAccess::Read | OpAccess::CondRead => read |= bit,
                OpAccess::Write => written |= bit,
                _ => (read, written) = (read | bit, written | bit),
            }
        }
        Traits {
            treatment: self.profile.treatment(instruction),
            used: RegisterSet::used_by(instruction, info),
            read,
            written,
            operands: std::array::from_fn(|i| info.op_access(i as u32)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::translate::{MAX_LENGTH, decode_at};

    #[test]
    fn what_is_remembered_is_what_would_be_worked_out() {
        let (mut finder, mut random) =
            (TraitFinder::new(Profile::host()), fastrand::Rng::with_seed(1));
        let mut bytes = [0; MAX_LENGTH];
        for _ in 0..2_000_000 {
            random.fill(&mut bytes);
            let Some(instruction) = decode_at(&bytes, 0) else { continue };
            assert_eq!(finder.find(&instruction), finder.work_out(&instruction), "{instruction}");
        }
    }
}
