//! What has been reported about each live thread and process, and the events that keep it true.
//!
//! The methods return `None` when they give up, because a structure could not be read or the task
//! is none of their business.

use relog_cpu::{Registers, gpr};
use rustc_hash::FxHashMap;

use super::space::{KnownMappings, Suspect};
use crate::kernel::{Kernel, Task};
use crate::{Change, ProcessEvent, ProcessId, Signal, SpaceId, Text, Tid};

/// CPU time is reported in steps of at least this many nanoseconds, and exactly at the end.
const CPU_TIME_STEP: u64 = 1_000_000;

#[derive(Clone, Debug)]
struct Thread {
    process: ProcessId,
    tid: Tid,
    name: [u8; 16],
    /// How much of its CPU time is included in its process's.
    runtime: u64,
    /// Whether it was found and has not returned since, so that it may be in any system call.
    has_unseen_call: bool,
}

#[derive(Clone, Debug)]
struct Process {
    threads: usize,
    name: [u8; 16],
    /// `None` if it was found in the middle of an exec.
    space: Option<SpaceId>,
    /// Whether another process has had the same address space.
    shares_space: bool,
    cpu_time: u64,
    mappings: KnownMappings,
}

#[derive(Clone, Debug, Default)]
pub struct Watch {
    threads: FxHashMap<Task, Thread>,
    processes: FxHashMap<ProcessId, Process>,
    running: Option<Task>,
    /// The threads that are in a system call that may change mappings.
    calls: FxHashMap<Task, Suspect>,
    pub reports_unseen_exits: bool,
}

fn reporter(process: ProcessId, events: &mut Vec<ProcessEvent>) -> impl FnMut(Change) {
    move |change| events.push(ProcessEvent { process, change })
}

impl Watch {
    pub fn tasks(&self, process: ProcessId) -> impl Iterator<Item = (Task, Tid)> {
        let own = self.threads.iter().filter(move |(_, thread)| thread.process == process);
        own.map(|(&task, thread)| (task, thread.tid))
    }

    /// Adopts the process of `task`, whose creation was not seen, with all its threads.
    pub fn find_process(
        &mut self,
        kernel: &Kernel,
        task: Task,
        events: &mut Vec<ProcessEvent>,
    ) -> Option<()> {
        let id = kernel.process_id(task)?;
        let since = kernel.guest_time(id.birth).unwrap_or(id.birth);
        for thread in kernel.threads(task) {
            self.adopt(kernel, thread, Some(since), events);
        }
        let process = self.processes.get_mut(&id)?;
        process.cpu_time = process.cpu_time.saturating_add(kernel.past_runtime(task)?);
        reporter(id, events)(Change::CpuTime(process.cpu_time));
        Some(())
    }

    /// Adopts a task that the kernel has just made.
    pub fn create(
        &mut self,
        kernel: &Kernel,
        task: Task,
        events: &mut Vec<ProcessEvent>,
    ) -> Option<()> {
        self.adopt(kernel, task, None, events)
    }

    fn adopt(
        &mut self,
        kernel: &Kernel,
        task: Task,
        since: Option<u64>,
        events: &mut Vec<ProcessEvent>,
    ) -> Option<()> {
        if !kernel.is_user_thread(task) || self.threads.contains_key(&task) {
            return None;
        }
        let (id, tid, mm) = (kernel.process_id(task)?, kernel.tid(task)?, kernel.mm(task)?);
        let (name, runtime) = (kernel.comm(kernel.leader(task)?)?, kernel.runtime(task)?);
        let (own_name, space) = (kernel.comm(task)?, kernel.space(mm)?);
        let mut report = reporter(id, events);

        if let Some(process) = self.processes.get_mut(&id) {
            process.threads += 1;
            process.cpu_time = process.cpu_time.saturating_add(runtime);
            report(Change::ThreadStarted(tid));
        } else {
            report(Change::Started {
                parent: kernel.parent(task),
                name: Text::until_nul(&name),
                program: kernel.program(task, mm).into(),
                threads: vec![tid],
                since,
            });
            let mut mappings = KnownMappings::default();
            mappings.refresh(kernel, (task, mm), std::iter::empty(), &mut report);
            let shares_space =
                self.in_space(space).map(|other| other.shares_space = true).count() > 0;
            let space = kernel.is_loaded(mm).then_some(space);
            let process =
                Process { threads: 1, name, space, shares_space, cpu_time: runtime, mappings };
            self.processes.insert(id, process);
        }
        if own_name != name {
            report(Change::ThreadNamed(tid, Text::until_nul(&own_name)));
        }
        let has_unseen_call = since.is_some();
        self.threads
            .insert(task, Thread { process: id, tid, name: own_name, runtime, has_unseen_call });
        Some(())
    }

    fn in_space(&mut self, space: SpaceId) -> impl Iterator<Item = &mut Process> {
        self.processes.values_mut().filter(move |process| process.space == Some(space))
    }

    pub fn system_call(&mut self, registers: &Registers) -> Option<()> {
        let suspect = Suspect::of_call(registers)?;
        self.calls.insert(self.running?, suspect);
        Some(())
    }

    /// Catches up with the thread that now runs in user mode, with `result` in rax.
    pub fn resume(
        &mut self,
        kernel: &Kernel,
        result: u64,
        events: &mut Vec<ProcessEvent>,
    ) -> Option<()> {
        let task = kernel.current()?;
        if !self.threads.contains_key(&task) {
            // Init and the kernel's helpers begin as threads of the kernel.
            self.find_process(kernel, task, events)?;
        }
        let thread = self.threads.get_mut(&task)?;
        let process = self.processes.get_mut(&thread.process)?;
        let mut report = reporter(thread.process, events);
        let mm = kernel.mm(task)?;
        let space = kernel.space(mm)?;

        if process.space != Some(space) {
            let (name, tid) = (kernel.comm(task)?, kernel.tid(task)?);
            let program = kernel.program(task, mm).into();
            report(Change::Exec { caller: thread.tid, name: Text::until_nul(&name), program });
            (thread.tid, thread.name, process.name) = (tid, name, name);
            (process.space, process.shares_space) = (Some(space), false);
            process.mappings.distrust();
            self.running = None;
        }
        if std::mem::take(&mut thread.has_unseen_call) {
            process.mappings.distrust();
        }
        let call = self.calls.remove(&task);
        process.mappings.suspect(call.iter().flat_map(|call| call.ranges(result)));
        let unfinished = self.calls.iter().filter(|&(&other, _)| kernel.mm(other) == Some(mm));
        let unfinished = unfinished.flat_map(|(&other, call)| {
            call.ranges(kernel.saved_registers(other).map_or(0, |saved| saved.gpr[gpr::RAX]))
        });
        process.mappings.refresh(kernel, (task, mm), unfinished, &mut report);
        if self.running != Some(task) {
            self.running = Some(task);
            report(Change::Running { thread: thread.tid, space });
        }
        note_names(kernel, task, thread, process, &mut report);
        charge(kernel, task, thread, process, CPU_TIME_STEP, &mut report);
        if let Some(call) = call.filter(|_| process.shares_space) {
            self.in_space(space).for_each(|process| process.mappings.suspect(call.ranges(result)));
        }
        Some(())
    }

    pub fn signal(
        &self,
        kernel: &Kernel,
        decode: impl FnOnce(Tid) -> Option<Signal>,
        events: &mut Vec<ProcessEvent>,
    ) -> Option<()> {
        let thread = self.threads.get(&kernel.current()?)?;
        reporter(thread.process, events)(Change::Signal(decode(thread.tid)?));
        Some(())
    }

    pub fn exit(
        &mut self,
        kernel: &Kernel,
        task: Task,
        events: &mut Vec<ProcessEvent>,
    ) -> Option<()> {
        let Some(mut thread) = self.threads.remove(&task) else {
            return self.unseen_exit(kernel, task, events);
        };
        // The next task may get the same address.
        self.calls.remove(&task);
        self.running.take_if(|running| *running == task);
        let id = thread.process;
        let process = self.processes.get_mut(&id)?;
        let mut report = reporter(id, events);
        note_names(kernel, task, &mut thread, process, &mut report);
        charge(kernel, task, &mut thread, process, 1, &mut report);
        report(Change::ThreadExited(thread.tid));
        process.threads -= 1;
        if process.threads == 0 {
            report(Change::Exited(kernel.exit_status(task)));
            self.processes.remove(&id);
        }
        Some(())
    }

    fn unseen_exit(
        &mut self,
        kernel: &Kernel,
        task: Task,
        events: &mut Vec<ProcessEvent>,
    ) -> Option<()> {
        if !self.reports_unseen_exits || kernel.is_worker(task)? {
            return None;
        }
        let (id, tid) = (kernel.process_id(task)?, kernel.tid(task)?);
        let mut report = reporter(id, events);
        if let Some(process) = self.processes.get_mut(&id) {
            process.cpu_time = process.cpu_time.saturating_add(kernel.runtime(task)?);
            report(Change::CpuTime(process.cpu_time));
            report(Change::ThreadExited(tid));
        } else {
            let runtimes = kernel.threads(task).filter_map(|thread| kernel.runtime(thread));
            report(Change::CpuTime(runtimes.fold(kernel.past_runtime(task)?, u64::saturating_add)));
            report(Change::ThreadExited(tid));
            report(Change::Exited(kernel.exit_status(task)));
        }
        Some(())
    }
}

/// A process has the name of its first thread, which any of its threads can change.
fn note_names(
    kernel: &Kernel,
    task: Task,
    thread: &mut Thread,
    process: &mut Process,
    mut report: impl FnMut(Change),
) -> Option<()> {
    let leader = kernel.leader(task)?;
    let name = kernel.comm(leader)?;
    if process.name != name {
        process.name = name;
        report(Change::Renamed(Text::until_nul(&name)));
    }
    if leader != task {
        let name = kernel.comm(task)?;
        if thread.name != name {
            thread.name = name;
            report(Change::ThreadNamed(thread.tid, Text::until_nul(&name)));
        }
    }
    Some(())
}

/// Adds the thread's new CPU time to its process's, if it comes to at least `step`.
fn charge(
    kernel: &Kernel,
    task: Task,
    thread: &mut Thread,
    process: &mut Process,
    step: u64,
    mut report: impl FnMut(Change),
) -> Option<()> {
    let used = kernel.runtime(task)?.checked_sub(thread.runtime).filter(|&used| used >= step)?;
    thread.runtime += used;
    process.cpu_time = process.cpu_time.saturating_add(used);
    report(Change::CpuTime(process.cpu_time));
    Some(())
}
