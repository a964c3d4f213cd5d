//! What a debugger does with a timeline: threads, breakpoints, and running in both directions.
//!
//! A process slice is shown as one process and its threads. A machine is shown as its vCPUs, each
//! a thread that runs both user and kernel code.

mod backward;
mod bookmarks;
mod forward;
mod origin;
mod scan;
mod vcpus;
mod visits;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use relog_cpu::{PhysAddr, RegisterSet, Registers, Unobserved, VirtAddr};
use relog_introspect::abi::SYSCALL_LENGTH;
use relog_introspect::{
    Change, ExitStatus, Process, ProcessEvent, ProcessId, ProcessTable, Selector, Tid,
};
use relog_recording::{Level, Origin, Reader};
use relog_replay::{Mark, Moment, Output, Replay, Stop, Timeline, Timestamp, opening_time};

use crate::{Error, Result, Usage};
pub use bookmarks::Bookmark;
pub use forward::Plan;
pub(crate) use origin::{Held, Past, Producer};
use vcpus::running_vcpu;
use visits::Visits;
pub use watch::Watchpoint;

/// An exec within this many instructions is taken for the launch of the program to debug.
const LAUNCH: u64 = 10_000_000;
/// A jump in an original recording starts from its checkpoints if that skips this many nanoseconds.
const WORTH_SKIPPING: u64 = 2_000_000_000;

/// Whether a gap separates two kept intervals, unlike the many short cuts of redaction.
fn is_long(gap: &Range<u64>) -> bool {
    !gap.is_empty()
}

/// The first process that a fault or `abort` kills.
fn first_crash(processes: &ProcessTable) -> Option<ProcessId> {
    let crashed = |it: &&Process| it.status.is_some_and(ExitStatus::is_crash);
    processes.processes().iter().filter(crashed).min_by_key(|it| it.end).map(|it| it.id)
}

/// Whoever waits while the replay runs.
pub trait User {
    /// Whether to stop now. It is asked every few milliseconds.
    fn interrupts(&mut self) -> bool {
        false
    }

    /// Shows what the guest printed.
    fn show(&mut self, _output: &Output) {}
}

/// Nobody waits.
impl User for () {}

/// Why the replay stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The step is done.
    Stepped,
    /// The next instruction has a breakpoint.
    Breakpoint,
    /// Watched memory was touched.
    Watchpoint(Watchpoint),
    /// The thread takes the signal with this number.
    Signal(u8),
    /// The thread is about to make the system call with this number.
    CallEntry(u64),
    /// It has come back from that.
    CallReturn(u64),
    /// It has come back from starting the process with this pid.
    Forked(u32),
    /// The program or its libraries may have changed.
    Loaded,
    /// The recording lacks these guest times, which come next in the direction of travel or, for a
    /// step backwards, have just been crossed.
    Gap(Range<u64>),
    /// There is nothing earlier.
    Begin,
    /// There is nothing later. The status is how the process is about to end, if it is.
    End(Option<ExitStatus>),
    /// The user asked.
    Interrupted,
}

/// A stop, and the thread to show it in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Halt {
    /// Why.
    pub reason: Reason,
    /// Where.
    pub thread: Tid,
}

/// Whether a thread is to stop at the breakpoint that it has come to.
pub type Condition = Rc<dyn Fn(&Session, Tid) -> bool>;

/// Some system calls; by default none.
#[derive(Clone, Debug)]
pub enum SystemCalls {
    /// All.
    All,
    /// Those with these numbers.
    Only(BTreeSet<u64>),
}

impl Default for SystemCalls {
    fn default() -> Self {
        Self::Only(BTreeSet::new())
    }
}

impl SystemCalls {
    fn contains(&self, number: u64) -> bool {
        match self {
            Self::All => true,
            Self::Only(numbers) => numbers.contains(&number),
        }
    }
}

/// A recording under a debugger.
pub struct Session {
    /// The instructions to stop before.
    pub breakpoints: BTreeSet<VirtAddr>,
    /// The memory to stop at.
    pub watchpoints: Vec<Watchpoint>,
    /// For the breakpoints that do not always stop.
    pub conditions: BTreeMap<VirtAddr, Condition>,
    /// The system calls to stop before and after, in a process slice.
    pub system_calls: SystemCalls,
    /// Whether to stop after a fork.
    pub stops_at_forks: bool,
    timeline: Timeline<Visits>,
    /// The process that is debugged, unless it is a machine.
    focus: Option<ProcessId>,
    /// The thread whose address space is shown, if the client has chosen one.
    viewpoint: Option<Tid>,
    /// The earliest stop that can be shown, and when it is.
    begin: Mark,
    began: Timestamp,
    /// The count at which the session started.
    launch: u64,
}

impl Session {
    /// Opens a recording, with `budget` bytes for checkpoints.
    ///
    /// A process slice starts at the launch of `process`, by default the first that crashes or
    /// else the first that runs.
    pub fn open(recording: &Reader, process: Option<&Selector>, budget: usize) -> Result<Self> {
        let mut timeline = Timeline::new(Replay::open(recording, 0)?, Visits::default(), budget);
        let wanted = Self::choose(recording, process)?;
        if timeline.replay().level() == Level::Machine {
            return Self::new(timeline, None);
        }
        let focus = loop {
            let stop = timeline.advance(u64::MAX, &mut Unobserved)?;
            match timeline.replay().running().map(|running| running.process) {
                Some(running) if wanted.is_none_or(|wanted| wanted == running) => break running,
                _ if matches!(stop, Stop::End) => return Err(Error::NeverRuns),
                _ => {}
            }
        };
        let mut session = Self::new(timeline, Some(focus))?;
        session.skip_launcher()?;
        Ok(session)
    }

    /// The process that [`Self::open`] would start in, unless that is the first to run or a machine.
    fn choose(recording: &Reader, process: Option<&Selector>) -> Result<Option<ProcessId>> {
        match (recording.header().level, process) {
            (Level::Machine, None) => Ok(None),
            (Level::Machine, Some(_)) => Err(Error::NotASlice),
            (_, None) => Ok(first_crash(&relog_replay::survey(recording)?)),
            (_, Some(selector)) => {
                Ok(Some(relog_replay::survey(recording)?.select_one(selector)?.id))
            }
        }
    }

    fn new(mut timeline: Timeline<Visits>, focus: Option<ProcessId>) -> Result<Self> {
        timeline.seek_count(timeline.replay().count())?;
        let (begin, began) = (timeline.mark(), timeline.replay().now());
        let (breakpoints, watchpoints, conditions, system_calls, stops_at_forks) =
            Default::default();
        let launch = begin.count;
        Ok(Self {
            breakpoints,
            watchpoints,
            conditions,
            system_calls,
            stops_at_forks,
            timeline,
            focus,
            viewpoint: None,
            begin,
            began,
            launch,
        })
    }

    /// A new process runs its parent's program for a moment, which is seldom the one of interest.
    fn skip_launcher(&mut self) -> Result<()> {
        let (mut start, mut launching) = (self.begin.count, false);
        while self.replay().count() < self.begin.count + LAUNCH {
            match self.timeline.advance(self.begin.count + LAUNCH, &mut Unobserved)? {
                Stop::Process(ProcessEvent { process, change: Change::Exec { .. } }) => {
                    launching |= self.focus == Some(process);
                }
                Stop::Returned if launching && self.running().is_some() => {
                    (start, launching) = (self.replay().count(), false);
                }
                Stop::Gap(gap) if is_long(&gap) => break,
                Stop::End => break,
                _ => {}
            }
        }
        self.launch = start;
        Ok(self.timeline.seek_count(start)?)
    }

    /// The present state.
    pub fn replay(&self) -> &Replay {
        self.timeline.replay()
    }

    /// How much the checkpoints hold.
    pub fn usage(&self) -> Usage {
        self.timeline.usage()
    }

    /// The process that is debugged, unless it is a machine.
    pub(crate) fn process(&self) -> Option<&Process> {
        self.replay().processes().get(self.focus?)
    }

    /// The threads that exist now.
    pub(crate) fn threads(&self) -> Vec<Tid> {
        let threads = self.process().map(|process| process.threads.iter().copied().collect());
        threads.unwrap_or_else(|| self.vcpu_threads())
    }

    /// The thread that runs now or ran last.
    pub fn current_thread(&self) -> Tid {
        self.halt(Reason::Stepped, None).thread
    }

    /// A thread's registers, if the recording has them.
    pub fn registers(&self, thread: Tid) -> Option<Registers> {
        let mut registers = self.recorded_registers(thread)?;
        // As under ptrace, a thread that is inside a system call is past the instruction.
        let departure = self.visits().departures.get(&thread);
        if self.running() != Some(thread) && departure.is_some_and(|it| it.call.is_some()) {
            registers.rip = registers.rip.wrapping_add(SYSCALL_LENGTH);
        }
        Some(registers)
    }

    /// Those of a thread's registers that were redacted.
    pub(crate) fn hidden_registers(&self, thread: Tid) -> RegisterSet {
        match self.focus {
            Some(_) => self.replay().hidden_registers_of(thread),
            None if self.running() == Some(thread) => self.replay().hidden_registers(),
            None => RegisterSet::EMPTY,
        }
    }

    /// Reads from `at`, and returns how many leading bytes the recording holds.
    pub(crate) fn read(&self, at: VirtAddr, bytes: &mut [u8]) -> usize {
        self.page_tables().map_or(0, |tables| self.replay().read(tables, at, bytes))
    }

    /// Goes to the state with this count, or as near as there is one to show.
    pub fn go_to(&mut self, count: u64) -> Result<()> {
        self.timeline.seek_count(count)?;
        self.stay_in_process()
    }

    /// Goes to the first state at or after `moment`, or as near as there is one to show.
    pub fn seek(&mut self, moment: Moment) -> Result<()> {
        if self.is_original() {
            self.reopen_if_better(moment)?;
        }
        match moment {
            // A count is quicker to go to, and leaves checkpoints on the way.
            Moment::Position(at) if !self.is_original() => self.timeline.seek_count(at.count())?,
            _ => self.timeline.seek(moment)?,
        }
        self.stay_in_process()
    }

    /// Starts afresh from a checkpoint in the file, if `moment` is out of reach or far ahead.
    fn reopen_if_better(&mut self, moment: Moment) -> Result<()> {
        let recording = self.replay().recording().clone();
        let from = opening_time(&recording, moment)?;
        let stored = relog_replay::checkpoint_time(&recording, from);
        let out_of_reach = stored < self.began.time && self.began.has_reached(moment);
        if out_of_reach || stored.saturating_sub(self.replay().time()) > WORTH_SKIPPING {
            let replay = Replay::open(&recording, from)?;
            let timeline = Timeline::new(replay, Visits::default(), self.usage().budget);
            Self { timeline: self.timeline, begin: self.begin, began: self.began, .. } =
                Self::new(timeline, None)?;
        }
        Ok(())
    }

    /// Whether a jump has started the replay afresh from one of the recording's later checkpoints.
    pub(crate) fn began_late(&self) -> bool {
        let second = self.replay().recording().states().get(1);
        self.is_original() && second.is_some_and(|state| state.time <= self.began.time)
    }

    /// Whether the instructions that come next are missing from the process slice.
    pub(crate) fn is_at_gap(&self) -> bool {
        self.visits().gap.is_some()
    }

    fn visits(&self) -> &Visits {
        self.timeline.follower()
    }

    pub(crate) fn is_original(&self) -> bool {
        self.replay().recording().header().origin == Origin::Original
    }

    /// The page tables that the debugger's addresses go through.
    pub(crate) fn page_tables(&self) -> Option<PhysAddr> {
        match self.focus {
            Some(process) => self.replay().page_tables(process),
            None => Some(self.system().page_tables()),
        }
    }

    /// Comes back from before the process's first instruction or after its last.
    fn stay_in_process(&mut self) -> Result<()> {
        let ended = self.process().is_some_and(|process| process.threads.is_empty());
        match self.last_seen().filter(|_| ended) {
            Some((last, _)) => Ok(self.timeline.go_to(last)?),
            None => Ok(self.timeline.go_to(self.timeline.mark().max(self.begin))?),
        }
    }

    fn recorded_registers(&self, thread: Tid) -> Option<Registers> {
        match self.focus {
            Some(_) => self.replay().registers(thread).cloned(),
            None if self.running() == Some(thread) => Some(self.replay().cpu().registers().clone()),
            None => Some(self.waiting_vcpu(thread)?.registers),
        }
    }

    fn rip(&self, thread: Tid) -> Option<u64> {
        Some(self.recorded_registers(thread)?.rip)
    }

    /// The thread that the processor runs, if it is one of those debugged.
    fn running(&self) -> Option<Tid> {
        let Some(focus) = self.focus else { return Some(running_vcpu(self.replay())) };
        self.replay().running().filter(|it| it.process == focus).map(|it| it.thread)
    }

    fn last_seen(&self) -> Option<(Mark, Tid)> {
        self.visits().last_seen.get(&self.focus?).copied()
    }

    /// Shows `reason` in `thread`, or else in the thread that ran last.
    fn halt(&self, reason: Reason, thread: Option<Tid>) -> Halt {
        let threads = self.threads();
        let choices = [thread, self.running(), self.last_seen().map(|(_, thread)| thread)];
        let thread = choices.into_iter().flatten().find(|thread| threads.contains(thread));
        Halt { reason, thread: thread.or(threads.first().copied()).unwrap_or(Tid(1)) }
    }
}
