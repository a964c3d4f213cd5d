//! Writes a process slice.
//!
//! The player runs only the user-mode instructions of the chosen processes. All else is foreign:
//! the kernel, other processes and devices. Each return to a kept thread is an *injection*, which
//! stores what has changed in the thread's registers and in the pages that the player has of it.
//!
//! `accesses` sorts the input's accesses, `spaces` knows where the player has each page, `calls`
//! follows system calls for what they print, and `view` and `scripts` keep memory that no instruction
//! asked for.

mod accesses;
mod calls;
mod scripts;
mod spaces;
mod view;

use std::collections::BTreeSet;
use std::mem;

use relog_cpu::{PhysAddr, System, Trap};
use relog_introspect::{Change, ProcessEvent, ProcessId, RunningThread, Tid};
use relog_recording::Reader;
use relog_recording::wire::v2::ScriptSource;
use relog_replay::Replay;
use relog_replay::excerpt::{Record, user_system};
use relog_replay::registers::Delta;
use rustc_hash::FxHashMap;

use super::{Input, Options, Output};
use crate::error::Result;
use calls::Call;
use scripts::{Keeper, Scripts};
use spaces::Spaces;
use view::View;

/// For how many nanoseconds from its start an interpreter is replayed, to find the text of its scripts.
const SOURCE_SEARCH: u64 = 30_000_000_000;

/// The processes whose instructions are kept.
pub(super) enum Chosen {
    All,
    These(BTreeSet<ProcessId>),
}

/// What the player has in user mode.
///
/// ```text
///         a kept thread returns              the next stop
/// Nobody ----------------------> Resuming ----------------> Running
///    ^                                                         |
///    +------------------- a kernel entry or a gap -------------+
/// ```
enum UserMode {
    /// The input is in the kernel, in a process that is not kept, or in a gap.
    Nobody,
    /// The thread's registers are held back, to follow the memory that it goes on to need.
    Resuming(RunningThread, Delta),
    Running(RunningThread),
}

pub(super) struct ProcessWriter {
    chosen: Chosen,
    /// Whether to keep stacks, for [`Options::context`].
    keeps_stacks: bool,
    /// [`Options::messages`].
    messages: bool,
    /// For [`Options::scripts`].
    scripts: Option<Scripts>,
    /// [`Options::commands`].
    commands: BTreeSet<ProcessId>,
    user_mode: UserMode,
    /// The player's system registers.
    system: System,
    spaces: Spaces,
    calls: FxHashMap<Tid, Call>,
    /// The processes that have run in this interval, and in any.
    ran_lately: BTreeSet<ProcessId>,
    ran: BTreeSet<ProcessId>,
}

impl ProcessWriter {
    pub fn new(chosen: Chosen, options: &Options) -> Self {
        Self {
            chosen,
            keeps_stacks: options.context,
            messages: options.messages,
            scripts: options.scripts.then(Scripts::default),
            commands: options.commands.clone(),
            user_mode: UserMode::Nobody,
            system: System::user(PhysAddr(0)),
            spaces: Spaces::default(),
            calls: FxHashMap::default(),
            ran_lately: BTreeSet::new(),
            ran: BTreeSet::new(),
        }
    }

    pub fn choose(&mut self, process: ProcessId) {
        if let Chosen::These(processes) = &mut self.chosen {
            processes.insert(process);
        }
    }

    fn is_chosen(&self, process: ProcessId) -> bool {
        match &self.chosen {
            Chosen::All => true,
            Chosen::These(processes) => processes.contains(&process),
        }
    }

    pub fn ran(&self) -> &BTreeSet<ProcessId> {
        &self.ran
    }

    /// Whether the player is to remember what the kernel takes from a process, for another.
    #[inline]
    fn follows_messages(&self) -> bool {
        self.messages && self.ran.len() > 1
    }

    /// Sends again what an input that is a slice has sent on the way to its last stop.
    pub fn pass_on_messages(&self, output: &mut Output, replay: &Replay) {
        if self.follows_messages() && self.thread().is_none() {
            for injected in replay.injected() {
                let Some(from) = injected.copied_from else { continue };
                output.memory.send(replay.cpu().ram(), from, injected.length);
            }
        }
    }

    /// The kept thread that is in user mode.
    #[inline]
    pub fn thread(&self) -> Option<RunningThread> {
        match self.user_mode {
            UserMode::Nobody => None,
            UserMode::Resuming(thread, _) | UserMode::Running(thread) => Some(thread),
        }
    }

    pub fn is_resuming(&self) -> bool {
        matches!(self.user_mode, UserMode::Resuming(..))
    }

    /// Fills a snapshot or a stitch that has just been opened. `events` restate the processes.
    pub fn begin_interval(&mut self, output: &mut Output, input: Input, events: Vec<ProcessEvent>) {
        self.ran_lately.clear();
        self.spaces.open();
        self.scripts.iter_mut().for_each(Scripts::begin_interval);
        events.into_iter().for_each(|event| self.store_event(output, input, event));
    }

    /// Stores an event that has just happened, if it is about a chosen process.
    pub fn write_event(&mut self, output: &mut Output, input: Input, event: ProcessEvent) {
        if let Change::Mappings { range, mappings } = &event.change
            && self.is_chosen(event.process)
        {
            self.spaces.note_mappings(event.process, range, mappings);
        }
        self.store_event(output, input, event);
    }

    fn store_event(&mut self, output: &mut Output, input: Input, event: ProcessEvent) {
        match &event.change {
            _ if !self.is_chosen(event.process) => return,
            // A slice says which thread runs when one resumes.
            Change::Running { .. } => return,
            Change::Exited(_) => self.spaces.note_exit(event.process),
            Change::ThreadExited(thread) => drop(self.calls.remove(thread)),
            _ => {}
        }
        output.write_event(input, event);
    }

    /// Begins the injection if a kept thread has come back to user mode.
    pub fn switch_thread(&mut self, output: &mut Output, input: Input) {
        let (UserMode::Nobody, Some(running)) = (&self.user_mode, input.replay.running()) else {
            return;
        };
        let page_tables = input.replay.cpu().system().page_tables();
        if self.is_chosen(running.process) {
            self.spaces.enter(&mut output.memory, running.process, running.space, page_tables);
            self.inject(output, input, running);
        } else {
            self.spaces.enter_foreign(&mut output.memory, page_tables);
        }
    }

    fn inject(&mut self, output: &mut Output, input: Input, running: RunningThread) {
        let RunningThread { process, thread, space } = running;
        if output.threads.table().running() != Some(running) {
            let change = Change::Running { thread, space };
            output.write_own_event(ProcessEvent { process, change });
        }
        let is_first_in_interval = self.ran_lately.insert(process);
        if self.ran.insert(process) {
            self.note_inheritance(input, running);
        }

        let mut view = View::enter(&mut self.spaces, output, input, space);
        if is_first_in_interval && self.keeps_stacks {
            view.keep_stacks(process);
        }
        if let Some(call) = self.calls.remove(&thread) {
            call.finish(&mut view);
        }
        for (at, length) in mem::take(&mut view.output.shown) {
            view.keep_range(at, length);
        }

        if let Some(scripts) = &mut self.scripts {
            let page_tables = input.replay.cpu().system().page_tables();
            let (spaces, output) = (&mut self.spaces, &mut output.memory);
            let keeper = &mut Keeper { spaces, output, input: input.memory(), space, page_tables };
            if is_first_in_interval {
                scripts.keep_stacks(keeper, input, running);
            }
            scripts.resume(keeper, input, running);
        }

        let system = user_system(input.replay.cpu().system(), PhysAddr(0));
        if system != self.system {
            output.push(&Record::System(Box::new(system.clone())));
            self.system = system;
        }
        let registers = input.registers_since(output.threads.parked(thread));
        output.threads.resume(PhysAddr(0));
        self.user_mode = UserMode::Resuming(running, registers);
    }

    /// Notes the memory of a command that runs for the first time, if that is still its parent's.
    fn note_inheritance(&mut self, input: Input, running: RunningThread) {
        let table = input.replay.processes();
        let Some(process) = table.get(running.process) else { return };
        let is_left_out = process.parent.is_some_and(|parent| !self.is_chosen(parent));
        if is_left_out && self.commands.contains(&process.id) && table.is_plain_fork(process) {
            self.spaces.inherit(running.space, process.mappings.values());
        }
    }

    pub fn write_resumption(&mut self, output: &mut Output) {
        self.user_mode = match mem::replace(&mut self.user_mode, UserMode::Nobody) {
            UserMode::Resuming(thread, registers) => {
                output.push(&Record::Resume(registers));
                UserMode::Running(thread)
            }
            other => other,
        };
    }

    /// Notes the state from which the kept thread is about to enter the kernel.
    pub fn prepare_entry(&mut self, output: &mut Output, input: Input, trap: Trap) {
        let Some(running) = self.thread() else { return };
        self.park(output, input, running.thread);
        match trap {
            // Its operand may be a page that the thread can write unseen.
            Trap::Descriptor => output.memory.evictions.user_pages(),
            Trap::Syscall => {
                let mut call = Call::new(input.replay.cpu().registers());
                self.spaces.suspect(running.process, call.replaced_addresses());
                call.forget_secret_addresses(input);
                call.begin(&mut View::new(&mut self.spaces, output, input, running.space));
                self.calls.insert(running.thread, call);
            }
            _ => {}
        }
    }

    /// The entry that was prepared has happened.
    pub fn enter_kernel(&mut self) {
        debug_assert!(matches!(self.user_mode, UserMode::Running(_)));
        self.user_mode = UserMode::Nobody;
    }

    /// Takes the kept thread out of user mode, for a gap.
    pub fn suspend(&mut self, output: &mut Output, input: Input) {
        debug_assert!(matches!(self.user_mode, UserMode::Running(_)));
        if let Some(running) = self.thread() {
            self.park(output, input, running.thread);
        }
        self.user_mode = UserMode::Nobody;
    }

    /// Stores the text of the scripts that ran, if the output does not hold the reading of it.
    pub fn write_sources(&self, output: &mut Output, input: &Reader) -> Result<()> {
        let Some(Scripts { files, earlier_start: Some(start), .. }) = &self.scripts else {
            return Ok(());
        };
        let start = input.summary().extent().start.max(*start);
        let end = output.interval_start().min(start.saturating_add(SOURCE_SEARCH));
        let sources = relog_replay::script_sources(input, start..end)?;
        for (path, text) in sources.iter().filter(|(path, _)| files.contains(path)) {
            output.memory.out.push_source(&ScriptSource { path: &path.0, text });
        }
        Ok(())
    }

    /// After a cut, the next return of a thread may be from another call.
    pub fn forget_calls(&mut self) {
        self.calls.clear();
    }

    /// Notes the registers that the player has for a thread until it resumes.
    fn park(&mut self, output: &mut Output, input: Input, thread: Tid) {
        output.threads.park(thread, input.registers_as_played());
        self.system = user_system(input.replay.cpu().system(), PhysAddr(0));
        self.system.step_trap_due = false;
    }
}
