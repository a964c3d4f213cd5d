//! Keeps a shadow in step with a processor.

use relog_cpu::{Access, Accessor, Cpu, Observer, Ram, RegisterSet, Trap, Verdict, gpr};
use relog_introspect::Process;

use super::stepper::Stepper;
use super::{Cell, Grade, Label, Next, Policy, Shadow, Span};

/// Keeps a [`Shadow`] in step with a processor.
///
/// Call [`Self::prepare`], then run with the tracker as the observer. When the processor stops
/// because of it or of the guard, and for every trap, step between [`Self::begin_step`] and
/// [`Self::end_step`]. What devices write is for the caller to label.
pub struct Tracker {
    /// The labels. Plant taint here.
    pub shadow: Shadow,
    policy: Policy,
    stepper: Stepper,
    stepping: bool,
    scratch: Vec<Label>,
    /// The count at which the positions in the registers become clean.
    positions_end: Option<u64>,
}

impl Tracker {
    /// For how many instructions a position is remembered: enough for the load that it was made for.
    const POSITION_LIFETIME: u64 = 32;

    /// A tracker with no taint.
    pub fn new(policy: Policy) -> Self {
        Self {
            shadow: Shadow::default(),
            policy,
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
        let clobbered = [gpr::RCX, gpr::R11].map(Span::gpr);
        self.shadow.any(Span::FLAGS)
            || trap == Trap::Syscall && clobbered.iter().any(|&span| self.shadow.any(span))
    }

    /// Call before a single step. Until it ends, the tracker stops no access.
    pub fn begin_step(&mut self, cpu: &mut Cpu, next: Next) {
        self.shadow.take_fresh().for_each(|frame| cpu.memory_mut().evict(frame));
        self.stepping = true;
        self.stepper.begin(cpu, next);
    }

    /// Call after a single step. Returns whether it read or wrote anything tainted, or `None` if
    /// the count has not moved. The mappings of the running `process` tell tables from variables.
    pub fn end_step(&mut self, cpu: &Cpu, process: Option<&Process>) -> Option<bool> {
        self.stepping = false;
        let effect = self.stepper.end(cpu, process)?;
        let touched = effect.spans().any(|span| self.shadow.any(span));
        if touched && self.policy.apply(effect, &mut self.shadow, &mut self.scratch) {
            self.positions_end = Some(cpu.count().saturating_add(Self::POSITION_LIFETIME));
        }
        self.expire_positions(cpu.count());
        Some(touched)
    }

    fn expire_positions(&mut self, count: u64) {
        if self.positions_end.take_if(|end| *end <= count).is_some() {
            let labels = self.shadow.registers_mut().iter_mut();
            labels.filter(|label| label.grade() == Some(Grade::Position)).for_each(|label| {
                *label = Label::CLEAN;
            });
        }
    }
}

impl Observer for Tracker {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        if self.shadow.frame(access.phys.frame()).is_none() {
            return Verdict::Cache;
        }
        match access.accessor {
            // An entry in use is an address, and nothing could run without it.
            Accessor::Walker => self.shadow.clear(access.phys, access.length),
            Accessor::User | Accessor::Kernel if !self.stepping => {
                if self.shadow.any(Span::new(Cell::memory(access.phys), access.length)) {
                    return Verdict::Stop;
                }
            }
            Accessor::User | Accessor::Kernel | Accessor::Device => {}
        }
        Verdict::Once
    }
}
