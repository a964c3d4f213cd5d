//! Captures the effect of a single step.

use iced_x86::Instruction;
use relog_cpu::{Cpu, Registers, Trap};
use relog_introspect::Process;
use relog_recording::Level;
use relog_replay::{Replay, Stop};

use super::effect::Effect;
use super::rules::Rules;

/// What will raise the processor's count next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NextStep {
    /// The instruction at `rip`.
    #[default]
    Instruction,
    /// The delivery of a trap to the kernel.
    Delivery(Trap),
    /// Something that the recording leaves out: a gap, or the kernel of a process slice.
    Absence,
}

impl NextStep {
    /// What is next after a stop. `moved` says whether the count has risen since the last one.
    pub fn after(self, replay: &Replay, stop: &Stop, moved: bool) -> Self {
        match stop {
            Stop::Entering(trap) if replay.level() == Level::Machine => Self::Delivery(*trap),
            Stop::Entering(_) | Stop::Gap(_) => Self::Absence,
            _ if moved => Self::Instruction,
            _ => self,
        }
    }
}

/// Remembers the state before a step, to work out afterwards what the step did.
#[derive(Default)]
pub struct Stepper {
    rules: Rules,
    effect: Effect,
    before: Registers,
    /// The vCPU that had those registers.
    vcpu: u8,
    count: u64,
    next: NextStep,
    instruction: Option<Instruction>,
}

impl Stepper {
    /// Call before a single step.
    pub fn begin(&mut self, cpu: &Cpu, next: NextStep) {
        self.before.clone_from(cpu.registers());
        (self.vcpu, self.count, self.next) = (cpu.system().seat().number, cpu.count(), next);
        self.instruction = match next {
            NextStep::Instruction | NextStep::Delivery(Trap::Descriptor) => cpu.next_instruction(),
            NextStep::Delivery(_) | NextStep::Absence => None,
        };
    }

    /// The effect of the step since [`Self::begin`]; none if the count has not moved.
    pub fn end(&mut self, cpu: &Cpu, process: Option<&Process>) -> Option<&Effect> {
        if cpu.count() == self.count {
            return None;
        }
        self.effect.reset();
        match (self.next, &self.instruction) {
            (NextStep::Delivery(Trap::Switch(_)), _) => {
                Rules::switch(self.vcpu, &self.before, cpu, &mut self.effect);
            }
            (NextStep::Delivery(trap), _) if !cpu.system().is_user() => {
                Rules::delivery(trap, cpu, &mut self.effect);
            }
            (_, Some(instruction)) => {
                self.effect.instruction = Some(*instruction);
                self.rules.instruction(instruction, &self.before, cpu, process, &mut self.effect);
            }
            (_, None) => {}
        }
        Some(&self.effect)
    }

    /// The registers as they were at [`Self::begin`].
    pub(crate) fn before(&self) -> &Registers {
        &self.before
    }

    /// The effect of the last step that moved the count.
    pub(crate) fn last_effect(&self) -> &Effect {
        &self.effect
    }
}
