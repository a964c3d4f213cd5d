//! What a replay shows of processes and their threads.

use relog_cpu::{RegisterSet, Registers};
use relog_introspect::{ArgumentArea, ProcessId, ProcessTable, Profile, RunningThread, Tid};
use relog_recording::{Level, Reader};

use super::{Player, Replay};
use crate::registers::still_hidden;
use crate::thread_table::Parked;
use crate::{Error, Result};

impl Replay {
    /// Fails with the reason if the recording cannot show its processes.
    pub fn require_processes(&self) -> Result<()> {
        require_processes(&self.recording)
    }

    /// Every process since the replay was opened, with its mappings.
    pub fn processes(&self) -> &ProcessTable {
        self.state.threads.table()
    }

    /// What a live process has made of its arguments. Only an original shows that.
    pub fn argument_area(&self, process: ProcessId) -> Option<ArgumentArea> {
        let Player::Original(original) = &self.player else { return None };
        original.tracker()?.argument_area(self.cpu().ram(), process)
    }

    /// The thread whose registers the processor has: from a return up to and including the next
    /// kernel entry or gap.
    pub fn running(&self) -> Option<RunningThread> {
        self.reported.user_until.filter(|&until| self.count() <= until)?;
        self.processes().running()
    }

    /// A thread's user registers, now or as it last left them. Those of a thread that has ended
    /// remain until another one runs.
    pub fn registers(&self, thread: Tid) -> Option<&Registers> {
        match self.running() {
            Some(running) if running.thread == thread => Some(self.cpu().registers()),
            _ => self.parked(thread).map(|parked| &parked.registers),
        }
    }

    /// The processor's registers that were left out and have not been overwritten since.
    pub fn hidden_registers(&self) -> RegisterSet {
        still_hidden(self.cpu().registers(), self.state.hidden_registers)
    }

    /// Those of a thread's [`registers`](Self::registers) whose values are not known.
    pub fn hidden_registers_of(&self, thread: Tid) -> RegisterSet {
        match self.running() {
            Some(running) if running.thread == thread => self.hidden_registers(),
            _ => self.parked(thread).map_or(RegisterSet::EMPTY, |parked| parked.hidden),
        }
    }

    /// The registers that a thread last left user mode with.
    pub fn parked(&self, thread: Tid) -> Option<&Parked> {
        self.state.threads.parked(thread)
    }

    pub(super) fn leave_user_mode(&mut self) {
        if let Some(running) = self.running() {
            let (registers, hidden) = (self.cpu().registers().clone(), self.hidden_registers());
            self.state.threads.park(running.thread, Parked { registers, hidden });
            self.reported.user_until = Some(self.count());
        }
    }

    pub(super) fn resume(&mut self) {
        let page_tables = self.cpu().system().page_tables();
        self.state.threads.resume(page_tables);
        self.reported.user_until = Some(u64::MAX);
    }

    pub(super) fn resume_if_in_thread(&mut self) {
        if self.state.starts_in_thread {
            self.resume();
        }
    }
}

/// Fails with the reason if a recording cannot show its processes.
pub fn require_processes(recording: &Reader) -> Result<()> {
    match recording.header().level {
        Level::Process => Ok(()),
        Level::Machine => Profile::decode(&recording.header().kernel_profile)
            .map(drop)
            .map_err(|error| Error::NoProcesses(error.to_string())),
    }
}
