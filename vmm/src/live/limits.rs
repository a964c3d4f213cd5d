//! Notices when the guest runs into what this machine lacks, and says so.
//!
//! Nothing here changes what the guest sees. It can only warn, or end the run.

use iced_x86::{CpuidFeature, FlowControl, Mnemonic};
use relog_cpu::bits::vector;
use relog_cpu::{Cpu, Exception, Treatment};
use rustc_hash::FxHashSet;

/// The error code of a return to Linux's segment for 32-bit programs.
const USER32_CS: u32 = 0x20;
/// A kernel is locked up after this many instructions with interrupts off, which take seconds.
const LOCKUP: u64 = 1 << 34;
/// A turn of the run loop takes about as long as this many instructions.
const TURN: u64 = 256;

/// Whether the guest can go on.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outlook {
    Runs,
    Resets,
}

#[derive(Default)]
pub(super) struct Limits {
    /// Each warning is given once.
    warned_of_32_bits: bool,
    warned_of_features: FxHashSet<&'static [CpuidFeature]>,
    /// The count at which interrupts were last seen on, and the turns of the run loop since.
    interruptible_at: u64,
    turns: u64,
}

impl Limits {
    /// Looks at an exception that is about to be delivered.
    pub(super) fn exception(&mut self, cpu: &Cpu, exception: Exception) -> Outlook {
        match (exception.vector, cpu.system().is_user()) {
            (vector::INVALID_OPCODE, true) => self.explain_invalid_opcode(cpu),
            (vector::PROTECTION, false) => match cpu.next_instruction() {
                // Linux restarts a PC by a far jump to real mode and its firmware.
                Some(jump) if jump.is_jmp_far_indirect() => return Outlook::Resets,
                Some(iret)
                    if iret.mnemonic() == Mnemonic::Iretq && exception.error == USER32_CS =>
                {
                    self.explain_32_bits();
                }
                _ => {}
            },
            _ => {}
        }
        Outlook::Runs
    }

    /// Looks at the processor in each turn of the run loop. No device sends an NMI, so nothing can
    /// reach a kernel that keeps interrupts off on every vCPU.
    #[inline]
    pub(super) fn turn(&mut self, cpu: &Cpu) -> Outlook {
        if cpu.is_interruptible() || cpu.system().is_user() {
            (self.interruptible_at, self.turns) = (cpu.count(), 0);
            return Outlook::Runs;
        }
        self.turns += 1;
        if cpu.count().wrapping_sub(self.interruptible_at) + self.turns * TURN < LOCKUP {
            return Outlook::Runs;
        }
        tracing::warn!(
            "the guest's kernel is locked up at {:#x} with interrupts off, which counts as a reset",
            cpu.registers().rip
        );
        Outlook::Resets
    }

    fn explain_32_bits(&mut self) {
        if !std::mem::replace(&mut self.warned_of_32_bits, true) {
            tracing::warn!(
                "a 32-bit program gets SIGSEGV, because the guest's processor runs only 64-bit \
                 code; use an x86-64 build"
            );
        }
    }

    fn explain_invalid_opcode(&mut self, cpu: &Cpu) {
        let Some(instruction) = cpu.next_instruction() else { return };
        // `ud2` and invalid bytes raise it on every processor.
        let exists = instruction.flow_control() != FlowControl::Exception;
        let features = instruction.cpuid_features();
        if exists
            && cpu.profile().treatment(&instruction) == Treatment::Undefined
            && self.warned_of_features.insert(features)
        {
            tracing::warn!(
                "a program gets SIGILL at {:#x}, because the guest's processor lacks \
                 `{instruction}` {features:?}; build for -march=x86-64-v3, not -march=native",
                instruction.ip()
            );
        }
    }
}
