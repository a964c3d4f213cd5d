//! Following processes through a replay.
//!
//! Creation, exit and signals are seen at breakpoints in the kernel. Everything else is noticed at
//! the next return to user mode, by comparing a few words with what was last reported.

mod space;
#[cfg(test)]
mod tests;
mod watch;

use std::sync::Arc;

use relog_cpu::{PhysAddr, Ram, Registers, VirtAddr, gpr};

use crate::kernel::{Kernel, Task};
use crate::{ArgumentArea, ProcessEvent, ProcessId, Profile, Text, Tid};
use watch::Watch;

/// Turns the stops of a machine's replay into [`ProcessEvent`]s.
///
/// Set a breakpoint on each of [`breakpoints`](Self::breakpoints), call [`start`](Self::start) on
/// the first state, and then report every system call, return to user mode and breakpoint. The
/// tracker only reads RAM. What it cannot make sense of, it leaves out.
#[derive(Clone, Debug)]
pub struct Tracker {
    profile: Arc<Profile>,
    watch: Watch,
}

/// The thread on the CPU, be it in user mode or in the kernel, or one of the kernel's own.
#[derive(Clone, Debug)]
pub struct CurrentTask {
    /// Its process.
    pub process: ProcessId,
    /// Its id.
    pub thread: Tid,
    /// Its name.
    pub name: Text,
}

impl Tracker {
    /// A tracker that knows no process yet.
    pub fn new(profile: Profile) -> Self {
        Self { profile: Arc::new(profile), watch: Watch::default() }
    }

    /// The kernel addresses at which the replay must stop.
    pub fn breakpoints(&self) -> impl Iterator<Item = VirtAddr> + use<> {
        let hooks = &self.profile.hooks;
        [Some(hooks.new_task), Some(hooks.exit), hooks.signal_handled, hooks.core_dump]
            .into_iter()
            .flatten()
            .map(VirtAddr)
    }

    /// Finds the processes that exist already. If the CPU is in user mode, follow this with
    /// [`user_return`](Self::user_return) to learn which thread runs.
    pub fn start(&mut self, ram: &Ram, events: &mut Vec<ProcessEvent>) {
        let kernel = Kernel::new(&self.profile, ram);
        for leader in kernel.leaders() {
            self.watch.find_process(&kernel, leader, events);
        }
    }

    /// Asks for the ends of threads that [`start`](Self::start) could not find, because they had
    /// given up their memory already. This is for a reader who knows them from earlier on. A
    /// process is then reported to exit whenever it is left without a thread that was found.
    pub fn report_unseen_exits(&mut self) {
        self.watch.reports_unseen_exits = true;
    }

    /// Reports that the running thread is about to make a system call.
    pub fn system_call(&mut self, registers: &Registers) {
        self.watch.system_call(registers);
    }

    /// Reports that the CPU has just returned to user mode.
    pub fn user_return(
        &mut self,
        ram: &Ram,
        registers: &Registers,
        events: &mut Vec<ProcessEvent>,
    ) {
        self.watch.resume(&Kernel::new(&self.profile, ram), registers.gpr[gpr::RAX], events);
    }

    /// Reports a stop at a breakpoint, and returns whether it is one of the tracker's.
    pub fn breakpoint(
        &mut self,
        ram: &Ram,
        registers: &Registers,
        events: &mut Vec<ProcessEvent>,
    ) -> bool {
        let (kernel, hooks) = (&Kernel::new(&self.profile, ram), &self.profile.hooks);
        let (first, second) = (registers.gpr[gpr::RDI], registers.gpr[gpr::RSI]);
        match registers.rip {
            rip if rip == hooks.new_task => self.watch.create(kernel, Task(first), events),
            rip if rip == hooks.exit => self.watch.exit(kernel, Task(first), events),
            rip if Some(rip) == hooks.core_dump => {
                self.watch.signal(kernel, |thread| kernel.fatal_signal(thread, first), events)
            }
            rip if Some(rip) == hooks.signal_handled => {
                let failed = first as u32 != 0;
                self.watch.signal(
                    kernel,
                    |thread| kernel.handled_signal(thread, second).filter(|_| !failed),
                    events,
                )
            }
            _ => return false,
        };
        true
    }

    /// The thread on the CPU. The tracker need not have been started for this.
    pub fn current_task(&self, ram: &Ram) -> Option<CurrentTask> {
        let kernel = Kernel::new(&self.profile, ram);
        let task = kernel.current()?;
        let name = Text::until_nul(&kernel.comm(task)?);
        Some(CurrentTask { process: kernel.process_id(task)?, thread: kernel.tid(task)?, name })
    }

    /// The top page table of a live process. Under page-table isolation this is the kernel's copy,
    /// which maps the same user memory.
    pub fn page_tables(&self, ram: &Ram, process: ProcessId) -> Option<PhysAddr> {
        let kernel = Kernel::new(&self.profile, ram);
        self.watch.tasks(process).find_map(|(task, _)| kernel.page_tables(kernel.mm(task)?))
    }

    /// What a live process has made of its arguments.
    pub fn argument_area(&self, ram: &Ram, process: ProcessId) -> Option<ArgumentArea> {
        let kernel = Kernel::new(&self.profile, ram);
        let running = kernel.current().filter(|&task| kernel.process_id(task) == Some(process));
        let mut tasks = running.into_iter().chain(self.watch.tasks(process).map(|(task, _)| task));
        tasks.find_map(|task| kernel.argument_area(kernel.mm(task)?))
    }

    /// The general registers, flags and segment bases of a thread that is asleep in the kernel, or
    /// on another vCPU. The vector and x87 registers may be left at their defaults.
    pub fn saved_registers(&self, ram: &Ram, process: ProcessId, thread: Tid) -> Option<Registers> {
        let (task, _) = self.watch.tasks(process).find(|&(_, tid)| tid == thread)?;
        let kernel = Kernel::new(&self.profile, ram);
        kernel.waiting_registers(task).or_else(|| kernel.saved_registers(task))
    }
}
