//! Keeps a shadow in step with a processor.

use relog_cpu::{
    Access, AccessKind, Accessor, Cpu, Observer, PAGE_SIZE, Ram, RegisterSet, Trap, Verdict,
    VirtAddr, gpr,
};
use relog_introspect::Process;
use relog_replay::Stop;

use super::choice::{Choices, Program};
use super::code::{CodeGuards, Fetch};
use super::control::Control;
use super::policy::Propagation;
use super::rules::Rules;
use super::stepper::Stepper;
use super::{CellSpan, Effect, Grade, Label, NextStep, Policy, Shadow};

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
/// Call [`Self::prepare`], give the replay the [`Self::breakpoints`] if they have changed, and run
/// with the tracker as the observer. Where it [is blocked](Self::is_blocked), and for every trap,
/// step between [`Self::begin_step`] and [`Self::end_step`]. What devices write is for the caller to
/// label. A [`TaintedReplay`](crate::TaintedReplay) does all that.
pub struct TaintTracker {
    /// The labels. Plant taint here.
    pub shadow: Shadow,
    policy: Policy,
    choices: Choices,
    stepper: Stepper,
    stepping: bool,
    /// Whether it has stopped the processor before tainted memory.
    has_stopped: bool,
    code: CodeGuards,
    control: Control,
    /// The label of the branches that decided that the present step would run.
    decided: Label,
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
            has_stopped: false,
            code: CodeGuards::default(),
            control: Control::default(),
            decided: Label::CLEAN,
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

    /// Where the processor must stop, as an instruction there may hold tainted bytes.
    pub fn breakpoints(&self) -> impl Iterator<Item = VirtAddr> {
        self.code.breakpoints()
    }

    /// Whether the [`Self::breakpoints`] have changed since the last call.
    pub fn take_breakpoint_change(&mut self) -> bool {
        self.code.take_change()
    }

    /// Call at every stop. Returns whether the next instruction may touch taint, and must be stepped.
    pub fn is_blocked(&mut self, cpu: &mut Cpu, stop: &Stop) -> bool {
        let has_stopped = std::mem::take(&mut self.has_stopped);
        let is_before_taint = match stop {
            Stop::Stopped => has_stopped,
            Stop::Guarded => true,
            Stop::Breakpoint => self.is_at_tainted_code(cpu),
            _ => false,
        };
        is_before_taint || self.control.is_open(cpu)
    }

    fn is_at_tainted_code(&mut self, cpu: &mut Cpu) -> bool {
        let rip = VirtAddr(cpu.registers().rip);
        if cpu.translate(rip).is_some_and(|at| self.shadow.frame(at.phys.frame()).is_none()) {
            self.code
                .drop_page(rip.page())
                .into_iter()
                .for_each(|frame| cpu.memory_mut().evict(frame));
        }
        cpu.next_instruction()
            .is_some_and(|it| self.shadow.any(CellSpan::memory(cpu, rip, it.len())))
    }

    /// Whether delivering the trap reads or writes a tainted register.
    pub fn is_touched_by(&self, trap: Trap) -> bool {
        if let Trap::Switch(next) = trap {
            return Rules::read_by_switch(next).into_iter().any(|span| self.shadow.any(span));
        }
        let clobbered = [gpr::RCX, gpr::R11].map(CellSpan::gpr);
        self.shadow.any(CellSpan::FLAGS)
            || trap == Trap::Syscall && clobbered.iter().any(|&span| self.shadow.any(span))
    }

    /// Call before a single step. Until it ends, the tracker stops no access.
    pub fn begin_step(&mut self, cpu: &mut Cpu, next: NextStep) {
        self.shadow.take_fresh().for_each(|frame| cpu.memory_mut().evict(frame));
        self.stepping = true;
        self.decided = match next {
            NextStep::Instruction => self.control.label(cpu, &self.shadow),
            _ => Label::CLEAN,
        };
        self.stepper.begin(cpu, next);
    }

    /// Call after a single step. The mappings of the running `process` tell tables from variables.
    pub fn end_step(&mut self, cpu: &Cpu, process: Option<&Process>) -> Stepped {
        self.stepping = false;
        let Some(effect) = self.stepper.end(cpu, process) else { return Stepped::Nothing };
        let touched = self.decided.is_tainted() || effect.spans().any(|span| self.shadow.any(span));
        let (program, choices) = (Program { cpu, process }, &mut self.choices);
        choices.note_store(effect, &mut self.shadow, program);
        if touched {
            choices.forget_retired(effect, &mut self.shadow);
            self.control.follow(effect, cpu, &self.shadow, self.policy.linkage);
            let saves = effect.instruction.is_some_and(|it| it.is_stack_instruction());
            let control = if saves { Label::CLEAN } else { self.decided };
            let propagation =
                Propagation { policy: self.policy, effect, program, choices, control };
            let made_position = propagation.apply(&mut self.shadow, &mut self.scratch);
            if made_position {
                self.positions_end = Some(cpu.count().saturating_add(Self::POSITION_LIFETIME));
            }
        }
        self.expire_positions(cpu.count());
        if touched { Stepped::Tainted } else { Stepped::Clean }
    }

    /// Whether the present step comes to an address by way of a pointer that taint chose.
    pub fn is_chosen(&self, address: VirtAddr) -> bool {
        let leads_there = |(index, value): (usize, &u64)| {
            value.abs_diff(address.0) < PAGE_SIZE as u64
                && self.shadow.strongest(CellSpan::gpr(index)).grade() >= Some(Grade::Chosen)
        };
        self.stepping && self.stepper.before().gpr.iter().enumerate().any(leads_there)
    }

    pub(crate) fn last_effect(&self) -> &Effect {
        self.stepper.last_effect()
    }

    /// Forgets the sets of origins that are no longer in use, and renames the others.
    pub(crate) fn sweep(&mut self) {
        self.shadow.sweep(self.control.labels_mut());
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
    #[inline]
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        let (frame, offset) = (access.phys.frame(), access.phys.offset());
        let Some(tainted) = self.shadow.tainted_bytes(frame) else { return Verdict::Cache };
        match access.accessor {
            // An entry in use is an address, and nothing could run without it.
            Accessor::Walker => self.shadow.clear(access.phys, access.length),
            Accessor::Device => {}
            _ if self.stepping => {}
            _ if tainted.intersects(offset..offset + access.length) => {
                self.has_stopped = true;
                return Verdict::Stop;
            }
            _ if access.kind == AccessKind::Fetch => {
                match self.code.fetch(access.virt.page(), frame, tainted) {
                    Fetch::Guarded => {
                        self.shadow.note_cached(frame);
                        return Verdict::Cache;
                    }
                    Fetch::NeedsBreakpoints => return Verdict::Stop,
                    Fetch::TooTainted => {}
                }
            }
            Accessor::User | Accessor::Kernel => {
                let holes = Box::new(*tainted);
                self.shadow.note_cached(frame);
                return Verdict::CacheExcept(holes);
            }
        }
        Verdict::Once
    }
}
