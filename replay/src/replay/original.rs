//! The replay of an original recording, with its processes followed from outside.

use std::collections::VecDeque;

use crate::original::{Replayer, Stop as MachineStop};
use relog_cpu::{Cpu, Trap, VirtAddr};
use relog_devices::Transcript;
use relog_introspect::{Process, ProcessEvent, Profile, Tracker};
use relog_recording::Reader;

use super::scene::{Pace, ReplayState, Watcher, Watching};
use crate::registers::floating_point;
use crate::thread_table::{Parked, ThreadTable};
use crate::{Error, Output, Result, Stop};

pub(super) struct Original {
    pub replayer: Replayer,
    recording: Reader,
    /// The caller's breakpoints, as opposed to the tracker's.
    breakpoints: Vec<VirtAddr>,
    hooks: Vec<VirtAddr>,
    progress: Progress,
}

/// What a saved replay holds besides the machine.
#[derive(Clone, Default)]
pub(super) struct Progress {
    tracker: Option<Tracker>,
    /// The count at which the tracker last saw one of its breakpoints.
    hooked: Option<u64>,
    /// Stops at the present count that are yet to be reported.
    queue: VecDeque<Stop>,
}

impl Original {
    pub fn open(recording: &Reader, from: u64) -> Result<Self> {
        let replayer = Replayer::open(recording.clone(), from)
            .map_err(|source| Error::Machine { source: Box::new(source), process: None })?;
        let (breakpoints, hooks, progress) = Default::default();
        Ok(Self { replayer, recording: recording.clone(), breakpoints, hooks, progress })
    }

    /// Finds the processes that exist, and follows them from now on if the kernel allows it.
    pub fn follow_processes(&mut self, threads: &mut ThreadTable) {
        let Some(tracker) = self.find_processes(threads, false) else { return };
        let ram = self.replayer.cpu().ram();
        let table = threads.table().clone();
        for process in table.processes() {
            for &thread in &process.threads {
                if let Some(registers) = tracker.saved_registers(ram, process.id, thread) {
                    threads.park(thread, Parked { registers, hidden: floating_point() });
                }
            }
        }
        self.hooks = tracker.breakpoints().collect();
        self.progress.tracker = Some(tracker);
        self.set_breakpoints(Vec::new());
    }

    fn find_processes(&self, threads: &mut ThreadTable, even_in_kernel: bool) -> Option<Tracker> {
        let profile = Profile::decode(&self.recording.header().kernel_profile).ok()?;
        let (cpu, mut tracker, mut events) = (self.replayer.cpu(), Tracker::new(profile), vec![]);
        tracker.start(cpu.ram(), &mut events);
        if even_in_kernel || cpu.system().is_user() {
            tracker.user_return(cpu.ram(), cpu.registers(), &mut events);
        }
        events.iter().for_each(|event| threads.apply(self.replayer.time(), event));
        Some(tracker)
    }

    pub fn tracker(&self) -> Option<&Tracker> {
        self.progress.tracker.as_ref()
    }

    pub fn set_breakpoints(&mut self, breakpoints: Vec<VirtAddr>) {
        self.replayer.cpu_mut().set_breakpoints(breakpoints.iter().chain(&self.hooks).copied());
        self.breakpoints = breakpoints;
    }

    pub fn save(&self) -> (crate::original::Saved, Progress) {
        (self.replayer.save(), self.progress.clone())
    }

    pub fn restore(&mut self, (machine, progress): &(crate::original::Saved, Progress)) {
        self.replayer.restore(machine);
        self.progress.clone_from(progress);
    }

    pub fn next(
        &mut self,
        pace: Pace,
        scene: &mut ReplayState,
        watcher: &mut impl Watcher,
    ) -> Result<Stop> {
        loop {
            if pace.step && self.progress.queue.is_empty() {
                self.run_hook();
            }
            if let Some(stop) = self.progress.queue.pop_front() {
                return Ok(stop);
            }
            let injected = Some(&mut scene.injected);
            let observer = &mut Watching { watcher, known: &scene.known, injected };
            let stop = if pace.step && self.replayer.cpu().count() < pace.limit {
                self.replayer.step(observer)
            } else {
                self.replayer.run(pace.limit, observer)
            };
            let stop = stop.map_err(|source| self.failure(source, &scene.threads))?;
            // Whatever a device wrote is reported before another instruction runs.
            let unreported = (!scene.injected.is_empty()).then_some(Stop::Input);
            if let Some(stop) = self.convert(stop).or(unreported) {
                self.progress.queue.push_back(stop);
            }
        }
    }

    /// Tells the tracker of a stop, and returns it if the caller wants it.
    fn convert(&mut self, stop: MachineStop) -> Option<Stop> {
        Some(match stop {
            MachineStop::Limit => Stop::Limit,
            MachineStop::Time => return None,
            MachineStop::Stopped => Stop::Stopped,
            MachineStop::Guarded => Stop::Guarded,
            MachineStop::Supplied(source, value) => Stop::Supplied(source, value),
            MachineStop::Input => Stop::Input,
            MachineStop::End => Stop::End,
            MachineStop::Output(output) => Stop::Output(printed(&output)?),
            MachineStop::Breakpoint => {
                self.run_hook();
                let rip = VirtAddr(self.replayer.cpu().registers().rip);
                let only_hook = self.hooks.contains(&rip) && !self.breakpoints.contains(&rip);
                (!only_hook).then_some(Stop::Breakpoint)?
            }
            MachineStop::Entering(trap) => {
                if trap == Trap::Syscall {
                    self.track(|tracker, cpu, _| tracker.system_call(cpu.registers()));
                }
                Stop::Entering(trap)
            }
            MachineStop::Returned => {
                self.track(|tracker, cpu, events| {
                    tracker.user_return(cpu.ram(), cpu.registers(), events);
                });
                Stop::Returned
            }
        })
    }

    /// Shows the tracker the next instruction, once, if it has a breakpoint there.
    fn run_hook(&mut self) {
        let cpu = self.replayer.cpu();
        if self.hooks.contains(&VirtAddr(cpu.registers().rip))
            && !cpu.system().is_user()
            && self.progress.hooked.replace(cpu.count()) != Some(cpu.count())
        {
            self.track(|tracker, cpu, events| {
                tracker.breakpoint(cpu.ram(), cpu.registers(), events);
            });
        }
    }

    fn track(&mut self, tell: impl FnOnce(&mut Tracker, &Cpu, &mut Vec<ProcessEvent>)) {
        if let Some(tracker) = &mut self.progress.tracker {
            let mut events = Vec::new();
            tell(tracker, self.replayer.cpu(), &mut events);
            self.progress.queue.extend(events.into_iter().map(Stop::Process));
        }
    }

    /// Names the process, which costs nothing until the replay has failed.
    fn failure(&self, source: crate::original::Error, followed: &ThreadTable) -> Error {
        let (cpu, mut threads) = (self.replayer.cpu(), ThreadTable::default());
        let tracker = self.find_processes(&mut threads, true);
        // The kernel idles, and runs its own threads, on the page tables of the last process.
        let lent_page_tables = || {
            let (tracker, in_use) = (tracker?, Some(cpu.system().page_tables()));
            let mut processes = threads.table().processes().iter();
            processes.find(|process| tracker.page_tables(cpu.ram(), process.id) == in_use)
        };
        let process = threads.table().last_running().or_else(lent_page_tables);
        let process = process.or(followed.table().last_running());
        Error::Machine { source: Box::new(source), process: process.map(Process::label) }
    }
}

fn printed(output: &relog_devices::Output) -> Option<Output> {
    let (stream, bytes) = Transcript::default().sort(output)?;
    let ranges = match output {
        relog_devices::Output::Console(console) => &console.ranges[..],
        _ => &[],
    };
    let ranges = ranges.iter().map(|range| (range.start, range.length as usize)).collect();
    Some(Output { stream, bytes: bytes.to_vec(), ranges })
}
