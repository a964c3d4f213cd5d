//! Sets of registers, for [`Cpu::guard`](crate::Cpu::guard).

use crate::table;
use iced_x86::{
    Code, CpuidFeature as Feature, Instruction, InstructionInfo, Mnemonic, Register, RflagsBits,
};

/// A set of registers: bit `i` is general register `i`, and bit `16 + i` is `ymm<i>`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RegisterSet(pub u64);

impl RegisterSet {
    /// No register.
    pub const EMPTY: Self = Self(0);
    /// The vector registers.
    pub const VECTORS: Self = Self(0xffff << 16);
    /// The arithmetic flags.
    pub const FLAGS: Self = Self(1 << 32);
    /// The x87 and MMX state.
    pub const X87: Self = Self(1 << 33);
    /// The vector unit's control and status.
    pub const MXCSR: Self = Self(1 << 34);
    /// Used by the marks that programs leave for stages: `nop [rax + rax + 0x474c52XX]`.
    pub const MARK: Self = Self(1 << 35);

    /// One general register.
    pub const fn gpr(number: usize) -> Self {
        Self(1 << number)
    }

    /// One vector register.
    pub const fn ymm(number: usize) -> Self {
        Self(1 << (16 + number))
    }

    /// Whether the sets have a register in common.
    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// The registers that the instruction may read or write.
    pub fn used_by(instruction: &Instruction, info: &InstructionInfo) -> Self {
        const ARITHMETIC: u32 = RflagsBits::OF
            | RflagsBits::SF
            | RflagsBits::ZF
            | RflagsBits::AF
            | RflagsBits::CF
            | RflagsBits::PF;
        let when = |condition: bool, set: Self| if condition { set } else { Self::EMPTY };
        let named = info
            .used_registers()
            .iter()
            .fold(Self::EMPTY, |set, used| set | Self::of(used.register()));
        let x87 = instruction.cpuid_features().iter().any(|feature| {
            matches!(feature, Feature::FPU | Feature::FPU287 | Feature::FPU387 | Feature::MMX)
        });
        let mnemonic = instruction.mnemonic();
        let mark = instruction.code() == Code::Nop_rm32
            && instruction.memory_displacement32() >> 8 == 0x47_4c52;
        named
            | when(
                (instruction.rflags_read() | instruction.rflags_modified()) & ARITHMETIC != 0,
                Self::FLAGS,
            )
            | when(x87 || mnemonic == Mnemonic::Wait, Self::X87)
            | when(uses_mxcsr_alone(mnemonic) || named.intersects(Self::VECTORS), Self::MXCSR)
            | when(table::moves_all_state(instruction), Self::VECTORS | Self::X87 | Self::MXCSR)
            | when(mark, Self::MARK)
    }

    fn of(register: Register) -> Self {
        match register {
            _ if register.is_gpr() => Self::gpr(register.full_register().number()),
            _ if register.is_vector_register() => Self::ymm(register.number() % 16),
            _ if register.is_mm() || register.is_st() => Self::X87,
            _ => Self::EMPTY,
        }
    }
}

impl std::ops::BitOr for RegisterSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Whether an instruction uses MXCSR even in a form that names no vector register.
fn uses_mxcsr_alone(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(mnemonic, Ldmxcsr | Stmxcsr | Vldmxcsr | Vstmxcsr)
        || matches!(mnemonic, Cvtss2si | Cvtsd2si | Cvttss2si | Cvttsd2si)
        || matches!(mnemonic, Vcvtss2si | Vcvtsd2si | Vcvttss2si | Vcvttsd2si)
        || matches!(mnemonic, Cvtps2pi | Cvtpd2pi | Cvttps2pi | Cvttpd2pi)
}
