//! Lets translated code read the clock by itself. Servers read it so often that leaving for each read
//! would be a tenth of their time.

use crate::Vcpu;
use crate::bits::cr4;
use crate::jit::Budget;
use bytemuck::{Pod, Zeroable};

/// The caller's clock, for one [run](crate::Cpu::run). It counts units, and gains one for each
/// instruction of the kernel's. Reads that it does not allow give [`Exit::Read`](crate::Exit::Read).
#[derive(Clone, Copy, Debug, Default)]
pub struct LentClock {
    /// What a read would find now.
    pub next: u64,
    /// What each read adds to that. One in user mode then adds a unit more.
    pub per_read: u64,
    /// How many more reads it allows.
    pub reads: u64,
    /// The count from which it allows none.
    pub until: u64,
    /// How many reads it has answered in user mode.
    pub user_reads: u64,
    /// The count after the last read that it answered, or the last return to user mode that was no exit.
    pub last_tick: Option<u64>,
}

/// The same for translated code, which knows only what it has spent of its budget.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ClockContext {
    pub(crate) next: u64,
    pub(crate) per_read: u64,
    pub(crate) reads: u64,
    /// Less the instructions that may run before reads stop being allowed.
    pub(crate) instructions_negated: u64,
    pub(crate) first_budget_negated: u64,
    pub(crate) user_reads: u64,
    /// The instructions up to and including the last read or return, or zero.
    pub(crate) last_tick: u64,
}

impl LentClock {
    /// The time stamp counter counts nanoseconds.
    pub const UNITS_A_NANOSECOND: u64 = 4;
}

impl Vcpu {
    /// Gives the clock to code that is about to run with this budget.
    #[inline]
    pub(crate) fn load_clock(&self, context: &mut ClockContext, budget: Budget) {
        let (clock, system) = (&self.clock, &self.state.system);
        let is_forbidden = system.is_user() && system.cr4 & cr4::TSD != 0;
        let instructions = if is_forbidden { 0 } else { clock.until.saturating_sub(self.count) };
        *context = ClockContext {
            next: clock.next.wrapping_add(self.kernel_count),
            per_read: clock.per_read,
            reads: clock.reads,
            instructions_negated: instructions.min(i64::MAX as u64 / 2).wrapping_neg(),
            first_budget_negated: budget.negated(),
            user_reads: clock.user_reads,
            last_tick: 0,
        };
    }

    /// Takes it back, before the instructions that ran are counted. Crossings have added `kernel_lead`.
    #[inline]
    pub(crate) fn unload_clock(&mut self, context: &ClockContext, kernel_lead: i64) {
        if context.last_tick != 0 {
            let kernel_count = self.kernel_count.wrapping_add_signed(kernel_lead);
            self.clock.next = context.next.wrapping_sub(kernel_count);
            (self.clock.reads, self.clock.user_reads) = (context.reads, context.user_reads);
            self.clock.last_tick = Some(self.count.wrapping_add(context.last_tick));
        }
    }

    pub(crate) fn lend_clock(&mut self, clock: LentClock) {
        self.clock = LentClock { next: clock.next.wrapping_sub(self.kernel_count), ..clock };
    }

    pub(crate) fn take_clock(&mut self) -> LentClock {
        let clock = std::mem::take(&mut self.clock);
        LentClock { next: clock.next.wrapping_add(self.kernel_count), ..clock }
    }
}
