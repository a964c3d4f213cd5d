//! How each instruction is treated. Whatever is not named here raises #UD.

use crate::Profile;
use iced_x86::{
    Code, CpuidFeature as Feature, EncodingKind, FlowControl, Instruction, Mnemonic as M, OpKind,
    Register,
};

/// How an instruction runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// It runs as itself, with its registers renamed and its memory operand checked.
    Native,
    /// It has no effect on a machine with one processor and no caches.
    Ignored,
    /// It moves the stack pointer or `rip`, or computes an address; the translator expands it.
    Expanded,
    /// The interpreter runs it.
    Interpreted,
    /// It raises #UD.
    Undefined,
}

impl Profile {
    /// How the instruction runs on this CPU.
    pub fn treatment(self, instruction: &Instruction) -> Treatment {
        use Treatment::*;
        match instruction.mnemonic() {
            M::Nop
            | M::Reservednop
            | M::Pause
            | M::Endbr32
            | M::Endbr64
            | M::Rdsspd
            | M::Rdsspq
            | M::Cldemote => return Ignored,
            M::Prefetch
            | M::Prefetchw
            | M::Prefetchwt1
            | M::Prefetchnta
            | M::Prefetcht0
            | M::Prefetcht1
            | M::Prefetcht2 => return Ignored,
            M::Prefetchit0 | M::Prefetchit1 | M::Lfence | M::Mfence | M::Sfence => return Ignored,
            _ if instruction.is_invalid()
                || !instruction.cpuid_features().iter().all(|&feature| self.has(feature)) =>
            {
                return Undefined;
            }
            _ => {}
        }
        if is_expanded(instruction) {
            Expanded
        } else if reveals_host(instruction) || is_interpreted(instruction) {
            Interpreted
        } else if instruction.flow_control() == FlowControl::Next && has_plain_operands(instruction)
        {
            Native
        } else {
            Undefined
        }
    }

    /// Whether the host's ring 3 could complete the instruction with another result than the
    /// translator's. Instructions that trap there are harmless, since the translator runs them again.
    pub fn differs_natively(self, instruction: &Instruction) -> bool {
        match self.treatment(instruction) {
            Treatment::Interpreted => {
                reveals_host(instruction)
                    || instruction.mnemonic() == M::Syscall && instruction.len() > 2
            }
            Treatment::Undefined => {
                let traps = instruction.is_invalid()
                    || instruction.is_privileged()
                    || instruction.flow_control() == FlowControl::Exception;
                !traps && host_may_have(instruction)
            }
            // With REX.B, AMD's processors take it for an exchange.
            Treatment::Ignored => instruction.mnemonic() == M::Pause && instruction.len() > 2,
            Treatment::Native => acts_before_its_store(instruction),
            Treatment::Expanded => false,
        }
    }

    fn has(self, feature: Feature) -> bool {
        use Feature::*;
        match feature {
            INTEL8086 | INTEL186 | INTEL286 | INTEL386 | INTEL486 | X64 | CMOV | CX8
            | CMPXCHG16B => true,
            FPU | FPU287 | FPU387 | MMX | FXSR | XSAVE | SSE | SSE2 | SSE3 | SSSE3 | SSE4_1
            | SSE4_2 => true,
            AVX | AVX2 | FMA | F16C | BMI1 | BMI2 | LZCNT | MOVBE | POPCNT | CLFSH => true,
            CPUID | MSR | TSC | RDTSCP | RDPID | RDRAND | RDSEED | SYSCALL => true,
            AES | PCLMULQDQ => self.aes,
            SHA => self.sha,
            ADX => self.adx,
            _ => false,
        }
    }
}

fn is_expanded(instruction: &Instruction) -> bool {
    use Code::*;
    match instruction.code() {
        Push_r64 | Push_rm64 | Pushq_imm8 | Pushq_imm32 | Pop_r64 | Leaveq => true,
        Call_rel32_64 | Call_rm64 | Retnq | Retnq_imm16 | Jmp_rel8_64 | Jmp_rel32_64 | Jmp_rm64 => {
            true
        }
        Lea_r16_m | Lea_r32_m | Lea_r64_m => true,
        code => {
            code.is_jcc_short_or_near()
                || code.is_jcx_short()
                || code.is_loop()
                || code.is_loopcc()
                || tests_bit_string(instruction)
        }
    }
}

/// Whether it is a `bt*` whose bit number reaches beyond its memory operand.
pub(crate) fn tests_bit_string(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), M::Bt | M::Btc | M::Btr | M::Bts)
        && instruction.op0_kind() == OpKind::Memory
        && instruction.op1_kind() == OpKind::Register
}

/// Whether Intel's processors change the x87 unit's tags or `mxcsr` for it although its store faults.
pub(crate) fn acts_before_its_store(instruction: &Instruction) -> bool {
    instruction.op0_kind() == OpKind::Memory
        && (instruction.op1_register().is_mm() || instruction.mnemonic() == M::Vcvtps2ph)
}

/// Whether it runs in ring 3, with a result that depends on the host's state or habits.
fn reveals_host(instruction: &Instruction) -> bool {
    uses_descriptors(instruction)
        // The hardware may leave a gather half done at a fault.
        || instruction.is_vsib()
        || matches!(instruction.mnemonic(), M::Cpuid | M::Rdrand | M::Rdseed | M::Rdpid | M::Xgetbv | M::Popf | M::Popfq)
        || moves_all_state(instruction)
}

/// Whether it stores or loads a whole register unit.
pub(crate) fn moves_all_state(instruction: &Instruction) -> bool {
    matches!(
        instruction.mnemonic(),
        M::Fxsave
            | M::Fxsave64
            | M::Fxrstor
            | M::Fxrstor64
            | M::Xsave
            | M::Xsave64
            | M::Xrstor
            | M::Xrstor64
            | M::Fnstenv
            | M::Fldenv
            | M::Fnsave
            | M::Frstor
    )
}

/// Whether it is allowed in user mode and needs the kernel's tables or registers.
pub(crate) fn uses_descriptors(instruction: &Instruction) -> bool {
    instruction.is_jmp_far_indirect()
        || instruction.is_call_far_indirect()
        || registers(instruction).any(Register::is_segment_register)
        || matches!(
            instruction.mnemonic(),
            M::Lar
                | M::Lsl
                | M::Verr
                | M::Verw
                | M::Lfs
                | M::Lgs
                | M::Lss
                | M::Sgdt
                | M::Sidt
                | M::Sldt
                | M::Str
                | M::Smsw
                | M::Retf
                | M::Iret
                | M::Iretd
                | M::Iretq
        )
}

fn is_interpreted(instruction: &Instruction) -> bool {
    instruction.is_privileged()
        || instruction.is_string_instruction()
        || instruction.is_stack_instruction()
        || matches!(
            instruction.mnemonic(),
            M::Syscall | M::Int | M::Int1 | M::Int3 | M::Rdtsc | M::Rdtscp | M::Cld | M::Std | M::Xlatb | M::Clflush
                // These reach only some of the bytes of their operand.
                | M::Maskmovq | M::Maskmovdqu | M::Vmaskmovdqu | M::Vmaskmovps | M::Vmaskmovpd | M::Vpmaskmovd | M::Vpmaskmovq
        )
}

/// Whether every operand is an ordinary register, a constant, or memory of a known size.
fn has_plain_operands(instruction: &Instruction) -> bool {
    let plain = |register: Register| {
        register.is_gpr()
            || register.is_xmm()
            || register.is_ymm()
            || register.is_mm()
            || register.is_st()
    };
    let sized =
        !has_memory_operand(instruction) || (1..=32).contains(&instruction.memory_size().size());
    registers(instruction).all(plain) && sized
}

pub(crate) fn has_memory_operand(instruction: &Instruction) -> bool {
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
}

fn registers(instruction: &Instruction) -> impl Iterator<Item = Register> {
    (0..instruction.op_count())
        .filter(|&i| instruction.op_kind(i) == OpKind::Register)
        .map(|i| instruction.op_register(i))
}

/// False only where the host is known to raise #UD too.
fn host_may_have(instruction: &Instruction) -> bool {
    let masks = registers(instruction).any(Register::is_k);
    match instruction.encoding() {
        EncodingKind::D3NOW => false,
        EncodingKind::XOP => is_x86_feature_detected!("tbm"),
        EncodingKind::EVEX => is_x86_feature_detected!("avx512f"),
        // Under `tsx=off` CPUID denies these, and yet they run: `xbegin` aborts at once.
        _ if matches!(instruction.mnemonic(), M::Xbegin | M::Xend | M::Xabort | M::Xtest) => true,
        _ if masks => is_x86_feature_detected!("avx512f"),
        _ => true,
    }
}
