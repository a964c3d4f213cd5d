//! What each processor has to itself: its registers, its counts and what it is in the middle of.

use crate::bits::{cr0, cr4, efer, flags, vector};
use crate::debug::Latch;
use crate::interpret::Pending;
use crate::{Exception, Exit, Gate, LentClock, State, VirtAddr};

/// One processor, without its memory. It holds no cache, so several vCPUs can take turns in it.
///
/// Its *count* rises by one for each instruction, each delivered trap, and each chunk of a `rep`.
/// A chunk ends where either operand's page does, so one number names every state of a run.
#[derive(Default)]
pub struct Vcpu {
    pub(crate) state: State,
    pub(crate) count: u64,
    /// The part of the count that was in kernel mode or delivered a trap.
    pub(crate) kernel_count: u64,
    /// Whether the machine model has [`Latch`]es.
    pub(crate) has_debug_unit: bool,
    pub(crate) interrupt_waiting: bool,
    /// The instruction that waits for [`Self::supply`].
    pub(crate) pending: Option<Pending>,
    /// The counts at which a breakpoint and a candidate were last reported.
    pub(crate) reported_breakpoint: Option<u64>,
    pub(crate) reported_candidate: Option<u64>,
    /// The host's register [units](crate::jit::unit) that recent code has asked for.
    pub(crate) units: u8,
    /// Its `next` is held less `kernel_count`.
    pub(crate) clock: LentClock,
    /// Lets translated code cross between the modes, for one run.
    pub(crate) gate: Option<Gate>,
}

/// The facts about an instruction's start that its end depends on.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    user: bool,
    stepping: bool,
    shadow: bool,
}

impl Vcpu {
    /// Whether the processor would take an interrupt now.
    pub(crate) fn is_interruptible(&self) -> bool {
        let State { registers, system } = &self.state;
        registers.rflags & flags::IF != 0 && !system.interrupt_shadow && !system.step_trap_due
    }

    /// What must happen before the next instruction.
    #[inline]
    pub(crate) fn due(&self) -> Option<Exit> {
        if self.state.system.step_trap_due {
            let causes =
                if self.has_debug_unit { self.state.system.latch(Latch::Causes) } else { 0 };
            return Some(Exception::new(vector::DEBUG, causes as u32).into());
        }
        (self.interrupt_waiting && self.is_interruptible()).then_some(Exit::Interruptible)
    }

    /// Whether the state has something that blocks take no notice of.
    #[inline]
    pub(crate) fn needs_care(&self) -> bool {
        self.state.system.interrupt_shadow
            || self.state.registers.rflags & flags::TF != 0
            || self.checks_alignment()
            || self.state.system.is_debugged()
    }

    /// Whether `syscall` and `sysret` would do no more now than a [crossing](crate::jit::gate) does.
    #[inline]
    pub(crate) fn may_cross(&self) -> bool {
        let system = &self.state.system;
        self.gate.is_some()
            && !self.interrupt_waiting
            && system.efer & efer::SCE != 0
            && system.cr4 & cr4::TSD == 0
            && system.latch(Latch::Causes) | system.latch(Latch::Resume) == 0
            && VirtAddr(system.lstar).is_canonical()
    }

    #[inline]
    pub(crate) fn checks_alignment(&self) -> bool {
        let State { registers, system } = &self.state;
        registers.rflags & flags::AC != 0 && system.is_user() && system.cr0 & cr0::AM != 0
    }

    #[inline]
    pub(crate) fn begin_instruction(&self) -> Start {
        let system = &self.state.system;
        Start {
            user: system.is_user(),
            stepping: self.state.registers.rflags & flags::TF != 0,
            shadow: system.interrupt_shadow,
        }
    }

    /// Counts an instruction that ran by itself.
    #[inline]
    pub(crate) fn retire(&mut self, start: Start) {
        self.add_to_count(1, start.user);
        self.end_instruction(start);
    }

    #[inline]
    pub(crate) fn end_instruction(&mut self, start: Start) {
        self.state.system.interrupt_shadow &= !start.shadow;
        self.state.system.step_trap_due = start.stepping;
    }

    #[inline]
    pub(crate) fn add_to_count(&mut self, instructions: u64, user: bool) {
        self.count = self.count.wrapping_add(instructions);
        self.kernel_count = self.kernel_count.wrapping_add(if user { 0 } else { instructions });
    }

    /// What crossings have added to the kernel's count since the last call.
    #[inline]
    pub(crate) fn take_kernel_lead(&mut self) -> i64 {
        let lead = self.gate.as_mut().map_or(0, |gate| std::mem::take(&mut gate.kernel_lead));
        if lead != 0 {
            self.units = 0;
        }
        lead
    }

    /// Completes the instruction that waits for a value.
    pub(crate) fn supply(&mut self, value: u64) {
        if let Some(pending) = self.pending.take() {
            let start = self.begin_instruction();
            pending.complete(&mut self.state, value);
            self.retire(start);
            self.clear(Latch::Resume);
        }
    }

    /// Counts a trap, which ends whatever the last instruction left pending.
    pub(crate) fn count_trap(&mut self) {
        self.count = self.count.wrapping_add(1);
        self.state.system.step_trap_due = false;
        self.state.system.interrupt_shadow = false;
        self.clear(Latch::Causes);
        self.units = 0;
    }

    fn clear(&mut self, latch: Latch) {
        if self.has_debug_unit {
            self.state.system.take_latch(latch);
        }
    }
}
