//! Several vCPUs take turns on the one processor. Whose turn it is, the log says.

use relog_cpu::{Observer, PAGE_SIZE, Seat, Startup, StartupError};
use relog_devices::Standby;

use crate::Vm;
use crate::event::Action;

impl Vm {
    /// The number of the vCPU whose turn it is.
    #[inline]
    pub fn running(&self) -> u8 {
        self.board.processors().running()
    }

    /// What the running vCPU would do if the turn passed on.
    pub fn standby(&self) -> Standby {
        match (self.halted, self.cpu.is_interruptible()) {
            (false, _) => Standby::Ready,
            (true, true) => Standby::Halted,
            (true, false) => Standby::Stopped,
        }
    }

    /// Whether the turn can pass on now. A switch ends an interrupt shadow, as any trap does.
    pub fn may_switch(&self) -> bool {
        !self.cpu.system().step_trap_due
    }

    /// Whether an action can happen now. Those of a damaged recording may not.
    pub fn allows(&self, action: &Action) -> bool {
        match *action {
            Action::Switch(next) => {
                let standby = self.board.processors().standby(next);
                matches!(standby, Some(Standby::Ready | Standby::Halted | Standby::Stopped))
                    && next != self.running()
                    && self.may_switch()
            }
            Action::Defer => self.is_user(),
            Action::Retarget(at, _) => {
                let fits = at.offset() + size_of::<u32>() <= PAGE_SIZE;
                self.is_user() && fits && self.cpu.ram().contains(at.frame())
            }
            Action::Start(vcpu) => matches!(self.startup(vcpu), Some(Ok(_))),
            Action::Clock(_) | Action::Random(_) | Action::Input(_) | Action::Check(_) => true,
        }
    }

    /// Why a vCPU that has had a start-up IPI cannot come through its start-up code now.
    pub fn obstacle_to_start(&self, vcpu: u8) -> Option<StartupError> {
        self.startup(vcpu)?.err()
    }

    fn startup(&self, number: u8) -> Option<Result<Startup, StartupError>> {
        let processors = self.board.processors();
        let Standby::Starting(page) = processors.standby(number)? else { return None };
        Some(self.cpu.startup(Seat { number, count: processors.count() }, page))
    }

    /// To an observer, what the start-up code does is the work of a device.
    pub(crate) fn start(&mut self, vcpu: u8, observer: &mut dyn Observer) {
        let Some(Ok(startup)) = self.startup(vcpu) else { return };
        for (at, bytes) in startup.writes {
            let memory = self.cpu.memory_mut();
            memory.lend_to_devices(observer).will_write(at, bytes.len() as u64);
            memory.write(at, &bytes);
        }
        self.board.processors_mut().finish_startup(vcpu);
    }

    /// The board's half of a switch.
    pub(crate) fn pass_turn(&mut self, next: u8) {
        let leaving = self.standby();
        self.halted = self.board.processors_mut().switch(leaving, next) != Standby::Ready;
    }
}
