//! Stops the processor before instructions that use certain registers.
//!
//! Translated code that tests for them cannot be [regions](crate::Tiering). So while guards are rare,
//! it has no tests, and instructions run one at a time for as long as a register is guarded.

use crate::{Cpu, RegisterSet};

/// How many instructions may run so. They cost less than translating a program again.
const SINGLES: u32 = 2_000_000;
/// After this many instructions with no guard, guards count as rare again. Each time that proves
/// wrong, it takes twice as many.
const FIRST_QUIET: u64 = 100_000_000;

pub(crate) struct Guards {
    pub(crate) registers: RegisterSet,
    singles_left: u32,
    /// The count since which there has been none.
    quiet_since: u64,
    quiet_needed: u64,
}

impl Default for Guards {
    fn default() -> Self {
        let registers = RegisterSet::EMPTY;
        Self { registers, singles_left: SINGLES, quiet_since: 0, quiet_needed: FIRST_QUIET }
    }
}

impl Cpu {
    /// Asks for [`Exit::Guarded`](crate::Exit::Guarded) before each instruction that uses one of
    /// these registers.
    pub fn guard(&mut self, registers: RegisterSet) {
        let (guards, now) = (&mut self.guards, self.vcpu.count);
        if guards.registers != RegisterSet::EMPTY {
            guards.quiet_since = now;
        } else if now.saturating_sub(guards.quiet_since) >= guards.quiet_needed {
            guards.singles_left = SINGLES;
            self.code.translator.guards = false;
        }
        guards.registers = registers;
    }

    /// Makes translated code test for guards from now on, as it comes to by itself if they are common.
    pub fn expect_guards(&mut self) {
        self.guards.quiet_needed = self.guards.quiet_needed.saturating_mul(2);
        self.guards.quiet_since = self.vcpu.count;
        self.code.translator.guards = true;
        self.flush_code();
    }

    /// Whether the next instruction must run by itself, for the guards' sake.
    #[inline]
    pub(crate) fn takes_single_for_guards(&mut self) -> bool {
        if self.guards.registers == RegisterSet::EMPTY || self.code.translator.guards {
            return false;
        }
        match self.guards.singles_left.checked_sub(1) {
            Some(left) => self.guards.singles_left = left,
            None => self.expect_guards(),
        }
        true
    }
}
