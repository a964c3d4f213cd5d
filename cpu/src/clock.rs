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
    /// What each read adds to that.
    pub per_read: u64,
    /// How many more reads it allows.
    pub reads: u64,
    /// The count from which it allows none.
    pub until: u64,
    /// The count after the last read that it answered.
    pub last_read: u64,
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
    /// The instructions that ran before the last read.
    pub(crate) last_read: u64,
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
            last_read: 0,
        };
    }

    /// Takes it back, before the instructions that ran are counted.
    #[inline]
    pub(crate) fn unload_clock(&mut self, context: &ClockContext) {
        if context.reads != self.clock.reads {
            self.clock.next = context.next.wrapping_sub(self.kernel_count);
            self.clock.reads = context.reads;
            self.clock.last_read = self.count.wrapping_add(context.last_read).wrapping_add(1);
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
