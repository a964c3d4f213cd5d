//! A machine's vCPUs, as the threads that a debugger sees. Thread 1 is vCPU 0.

use relog_cpu::{SaveArea, State, System, Trap};
use relog_introspect::Tid;
use relog_replay::Replay;

use super::Session;

pub(super) fn thread_of(vcpu: u8) -> Tid {
    Tid(u32::from(vcpu) + 1)
}

/// The thread of the vCPU whose turn it is.
pub(super) fn running_vcpu(replay: &Replay) -> Tid {
    thread_of(replay.cpu().system().seat().number)
}

impl Session {
    /// Makes addresses mean what they do to this thread. The threads of a process all agree.
    pub(crate) fn look_through(&mut self, thread: Tid) {
        self.viewpoint = Some(thread);
    }

    /// The system registers of the vCPU that is looked through.
    pub(crate) fn system(&self) -> System {
        let waiting = self.viewpoint.and_then(|thread| self.waiting_vcpu(thread));
        waiting.map_or_else(|| self.replay().cpu().system().clone(), |state| state.system)
    }

    pub(super) fn vcpu_threads(&self) -> Vec<Tid> {
        (0..self.replay().cpu().system().seat().count).map(thread_of).collect()
    }

    /// Whether the turn is about to pass to this thread's vCPU.
    pub(super) fn is_next_vcpu(&self, thread: Tid) -> bool {
        let is_next = |trap| matches!(trap, Trap::Switch(next) if thread_of(next) == thread);
        self.focus.is_none() && self.replay().entering().is_some_and(is_next)
    }

    /// The state of a vCPU that waits for its turn, if it has been started and the recording has it.
    pub(super) fn waiting_vcpu(&self, thread: Tid) -> Option<State> {
        let replay = self.replay();
        let vcpu = (0..replay.cpu().system().seat().count).find(|&it| thread_of(it) == thread)?;
        let size = size_of::<SaveArea>();
        let is_known = replay.known().prefix(SaveArea::address(vcpu), size) == size;
        let is_waiting = self.focus.is_none() && thread != running_vcpu(replay);
        let state = SaveArea::read(replay.cpu().ram(), vcpu).state();
        (is_waiting && is_known && state.system.cr0 != 0).then_some(state)
    }
}
