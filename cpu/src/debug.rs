//! The debug registers, which work from machine model 2 on.
//!
//! While DR7 enables anything, each instruction runs by itself, and is compared with the breakpoints
//! before it runs and with the watchpoints after. That is slow, and costs other code nothing.

use std::ops::Range;

use iced_x86::Instruction;

use crate::bits::{flags, vector};
use crate::{Cpu, DataAccess, Exception, MachineModel, System};

/// The index in [`System::dr`] that holds the [`Latch`]es.
const LATCHES: usize = 5;
const STATUS: usize = 6;
const CONTROL: usize = 7;
/// The bits of DR6 that name the four registers, and the one for a single step.
const HITS: u64 = 0xf;
const STEP: u64 = 1 << 14;
/// The bits of DR6 and DR7 that always read as one.
const FIXED: [u64; 2] = [0xffff_0ff0, 0x400];
const ENABLES: u64 = 0xff;

/// What the processor remembers and no register shows.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(crate) enum Latch {
    /// The bits of DR6 for the debug trap that is due.
    Causes = HITS | STEP,
    /// The resume flag: the next instruction ignores its breakpoint.
    Resume = flags::RF,
    /// An NMI is being handled, and the next waits for an `iret`.
    InNmi = 1 << 17,
}

/// What a debug register reacts to.
#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Execution,
    Write,
    Port,
    Access,
}

impl MachineModel {
    /// Whether debug registers fire, and whether there are NMIs. In model 1 they are mere storage.
    pub(crate) fn has_debug_unit(self) -> bool {
        match self {
            Self::V1 => false,
            Self::V2 => true,
        }
    }
}

impl System {
    /// Whether DR7 enables a breakpoint or a watchpoint.
    #[inline]
    pub fn is_debugged(&self) -> bool {
        self.dr[CONTROL] & ENABLES != 0
    }

    pub(crate) fn latch(&self, latch: Latch) -> u64 {
        self.dr[LATCHES] & latch as u64
    }

    pub(crate) fn set_latch(&mut self, latch: Latch, bits: u64) {
        self.dr[LATCHES] = self.dr[LATCHES] & !(latch as u64) | bits & latch as u64;
    }

    pub(crate) fn take_latch(&mut self, latch: Latch) -> u64 {
        let bits = self.latch(latch);
        self.set_latch(latch, 0);
        bits
    }

    /// The register that `mov` reaches under a number, and the bits that are always set in it.
    pub(crate) fn debug_register(&mut self, number: usize) -> (&mut u64, u64) {
        match number {
            ..4 => (&mut self.dr[number], 0),
            _ => (&mut self.dr[STATUS + number % 2], FIXED[number % 2]),
        }
    }

    /// Says in DR6 why a debug exception is raised. An `error` of zero stands for a single step.
    pub(crate) fn report_debug_causes(&mut self, error: u32) {
        let status = &mut self.dr[STATUS];
        *status = if error == 0 { *status | STEP } else { *status & !HITS | u64::from(error) };
    }

    /// The bits of DR6 for the enabled registers whose condition and addresses `match`.
    fn hits(&self, matches: impl Fn(Condition, Range<u64>) -> bool) -> u64 {
        use Condition::*;
        let control = self.dr[CONTROL];
        let is_hit = |&index: &usize| {
            let field = (control >> (16 + 4 * index)) as usize;
            let length = [1, 2, 8, 4][field >> 2 & 3];
            let start = self.dr[index] & !(length - 1);
            let condition = [Execution, Write, Port, Access][field & 3];
            control >> (2 * index) & 3 != 0
                && matches(condition, start..start.saturating_add(length))
        };
        (0..4).filter(is_hit).fold(0, |all, index| all | 1 << index)
    }
}

/// An instruction that is about to run under the debug registers.
pub(crate) struct Watched {
    instruction: Option<Instruction>,
    accesses: Vec<DataAccess>,
    count: u64,
    resumes: bool,
}

impl Cpu {
    /// Whether the debug registers must see each instruction.
    #[inline]
    pub(crate) fn is_watching(&self) -> bool {
        self.system().is_debugged() && self.profile.model.has_debug_unit()
    }

    /// Looks at the next instruction, and faults if it has a breakpoint.
    pub(crate) fn begin_watched(&mut self) -> Result<Watched, Exception> {
        let (system, rip) = (self.system(), self.registers().rip);
        let resumes = system.latch(Latch::Resume) != 0;
        let hits = system.hits(|it, range| it == Condition::Execution && range.start == rip);
        if hits != 0 && !resumes {
            return Err(Exception::new(vector::DEBUG, hits as u32));
        }
        let (instruction, count) = (self.next_instruction(), self.count());
        Ok(Watched { instruction, accesses: self.next_accesses(), count, resumes })
    }

    /// Makes a trap due if the instruction has run, and has touched a watchpoint.
    pub(crate) fn end_watched(&mut self, watched: Watched) {
        let Watched { instruction, accesses, count, resumes } = watched;
        let Some(instruction) = instruction.filter(|_| self.count() != count) else { return };
        let registers = &self.vcpu.state.registers;
        let afterwards = self.code.translator.accesses_of(&instruction, registers);
        let touched = accesses.iter().zip(afterwards).map(|(before, after)| {
            let (first, next) = (before.address.0, after.address.0);
            let size = instruction.memory_size().size() as u64;
            // A string instruction has covered all that its pointer has moved over.
            let range = match instruction.is_string_instruction() {
                false => first..first.saturating_add(before.size as u64),
                true if next >= first => first..next,
                true => next.saturating_add(size)..first.saturating_add(size),
            };
            (range, before.writes)
        });
        let touched: Vec<_> = touched.filter(|(range, _)| !range.is_empty()).collect();

        let system = &mut self.vcpu.state.system;
        let hits = system.hits(|condition, watched| {
            touched.iter().any(|(range, writes)| {
                (condition == Condition::Access || condition == Condition::Write && *writes)
                    && range.start < watched.end
                    && watched.start < range.end
            })
        });
        if hits != 0 {
            system.set_latch(Latch::Causes, hits | if system.step_trap_due { STEP } else { 0 });
            system.step_trap_due = true;
        }
        if resumes {
            system.take_latch(Latch::Resume);
        }
    }
}
