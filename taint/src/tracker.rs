//! Keeps a shadow in step with a processor.

use relog_cpu::{Access, Accessor, Cpu, Observer, Ram, RegisterSet, Trap, Verdict, gpr};
use relog_introspect::Process;

use super::choice::{Choices, Program};
use super::policy::Propagation;
use super::stepper::Stepper;
use super::{Cell, CellSpan, Grade, Label, NextStep, Policy, Shadow};

/// What a single step had to do with taint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stepped {
    /// The count has not moved.
    Nothing,
    /// It read and wrote only clean bytes.
    Clean,
    /// It read or wrote a tainted byte.
    Tainted,
}

/// Keeps a [`Shadow`] in step with a processor.
///
/// Call [`Self::prepare`], then run with the tracker as the observer. When the processor stops
/// because of it or of the guard, and for every trap, step between [`Self::begin_step`] and
/// [`Self::end_step`]. What devices write is for the caller to label.
pub struct TaintTracker {
    /// The labels. Plant taint here.
    pub shadow: Shadow,
    policy: Policy,
    choices: Choices,
    stepper: Stepper,
    stepping: bool,
    scratch: Vec<Label>,
    /// The count at which the positions in the registers become clean.
    positions_end: Option<u64>,
}

impl TaintTracker {
    /// For how many instructions a position is remembered: enough for the load that it was made for.
    const POSITION_LIFETIME: u64 = 32;

    /// A tracker with no taint.
    pub fn new(policy: Policy) -> Self {
        Self {
            shadow: Shadow::default(),
            policy,
            choices: Choices::default(),
            stepper: Stepper::default(),
            stepping: false,
            scratch: Vec::new(),
            positions_end: None,
        }
    }

    /// Makes the processor stop before anything tainted, and before the registers in `also`.
    /// Returns the count that it must not run past.
    pub fn prepare(&mut self, cpu: &mut Cpu, also: RegisterSet) -> u64 {
        self.expire_positions(cpu.count());
        self.shadow.take_fresh().for_each(|frame| cpu.memory_mut().evict(frame));
        cpu.guard(RegisterSet(self.shadow.tainted_registers().0 | also.0));
        self.positions_end.unwrap_or(u64::MAX)
    }

    /// Whether delivering the trap reads or writes a tainted register.
    pub fn is_touched_by(&self, trap: Trap) -> bool {
        let clobbered = [gpr::RCX, gpr::R11].map(CellSpan::gpr);
        self.shadow.any(CellSpan::FLAGS)
            || trap == Trap::Syscall && clobbered.iter().any(|&span| self.shadow.any(span))
    }

    /// Call before a single step. Until it ends, the tracker stops no access.
    pub fn begin_step(&mut self, cpu: &mut Cpu, next: NextStep) {
        self.shadow.take_fresh().for_each(|frame| cpu.memory_mut().evict(frame));
        self.stepping = true;
        self.stepper.begin(cpu, next);
    }

    /// Call after a single step. The mappings of the running `process` tell tables from variables.
    pub fn end_step(&mut self, cpu: &Cpu, process: Option<&Process>) -> Stepped {
        self.stepping = false;
        let Some(effect) = self.stepper.end(cpu, process) else { return Stepped::Nothing };
        let touched = effect.spans().any(|span| self.shadow.any(span));
        let (program, choices) = (Program { cpu, process }, &mut self.choices);
        choices.note_store(effect, &mut self.shadow, program);
        if touched {
            choices.forget_retired(effect, &mut self.shadow);
            let propagation = Propagation { policy: self.policy, effect, program, choices };
            let made_position = propagation.apply(&mut self.shadow, &mut self.scratch);
            if made_position {
                self.positions_end = Some(cpu.count().saturating_add(Self::POSITION_LIFETIME));
            }
        }
        self.expire_positions(cpu.count());
        if touched { Stepped::Tainted } else { Stepped::Clean }
    }

    fn expire_positions(&mut self, count: u64) {
        if self.positions_end.is_some_and(|end| end <= count) {
            self.positions_end = None;
            let labels = self.shadow.registers_mut().iter_mut();
            labels.filter(|label| label.grade() == Some(Grade::Position)).for_each(|label| {
                *label = Label::CLEAN;
            });
        }
    }
}

impl Observer for TaintTracker {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        if self.shadow.frame(access.phys.frame()).is_none() {
            return Verdict::Cache;
        }
        match access.accessor {
            // An entry in use is an address, and nothing could run without it.
            Accessor::Walker => self.shadow.clear(access.phys, access.length),
            Accessor::User | Accessor::Kernel if !self.stepping => {
                if self.shadow.any(CellSpan::new(Cell::memory(access.phys), access.length)) {
                    return Verdict::Stop;
                }
            }
            Accessor::User | Accessor::Kernel | Accessor::Device => {}
        }
        Verdict::Once
    }
}
