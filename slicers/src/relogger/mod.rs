//! The one relogger: it watches a replay, and writes an excerpt of the instructions that it keeps.
//!
//! - `watch` sorts accesses into kept and foreign ones.
//! - `ledger` knows what memory the output's player has, and `spaces` where its processes have it.
//! - `events` writes the replay's stops, `gaps` the snapshot and the stitches, and `threads` the
//!   injections of a process slice.

mod events;
mod filter;
mod gaps;
mod ledger;
mod options;
mod spaces;
mod threads;
mod watch;

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::slice;

use relog_cpu::{Frame, PhysAddr, RegisterSet, Registers, System};
use relog_introspect::{ProcessId, RunningThread, Tid};
use relog_recording::{Level, Summary};
use relog_replay::{Replay, Stop};
use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::excerpt_writer::ExcerptWriter;
use events::Entering;
pub use filter::{Filter, Granularity};
use ledger::{Input, Ledger, Slots};
pub use options::{Options, Scope};
use relog_replay::excerpt::Record;
use relog_replay::registers::Delta;
use relog_replay::replay::scene::Pace;
use relog_replay::thread_table::{Parked, ThreadTable};
use spaces::Spaces;
use threads::Call;
use watch::{FEW_FRAMES, Watch};

/// What a relogger kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// The input's instructions that the output repeats.
    pub kept: u64,
    /// The input's other instructions.
    pub cut: u64,
    /// The gaps in the output, those of the input included.
    pub gaps: u64,
}

/// What the output is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Nothing has been kept yet.
    Unopened,
    Keeping,
    /// In a gap that leaves out instructions, and no time.
    Skipping,
    /// In a gap between two kept intervals.
    Cutting,
}

/// Writes an excerpt of a [`Replay`].
///
/// A stage drives the replay through [`run`](Self::run), never directly, and at any stop may
/// [`keep`](Self::keep), [`cut`](Self::cut) or [`skip`](Self::skip) what follows. The relogger
/// stores whatever the kept instructions need to run by themselves.
///
/// A stop is written only at the next call, so the stage can look at it and tell its [`Filter`]
/// first.
pub struct Relogger {
    level: Level,
    options: Options,
    ram_size: u64,
    ledger: Ledger,
    spaces: Spaces,
    phase: Phase,
    /// Whether the stage wants what follows.
    wanted: bool,
    /// The gap in the input that is being crossed.
    input_gap: Option<Range<u64>>,
    intervals: Vec<Range<u64>>,
    cached_in_gap: Vec<Frame>,
    totals: Totals,

    /// The input's count at the last stop.
    count: u64,
    /// The last stop, until it is written.
    stop: Option<Stop>,
    /// A kernel entry that was announced and has not happened yet.
    entering: Option<Entering>,
    /// Whether the player may lack what it takes to try the next instruction, should that trap: it
    /// was tried before a stitch, or bytes have been forgotten since.
    unrepeatable: bool,
    /// The output's count and number of records at the last check.
    checked: (u64, u64),

    /// The processes and threads that the player knows.
    threads: ThreadTable,
    system: System,
    /// What a machine's player has in its registers during a gap.
    left: Parked,

    /// The kept thread that is in user mode.
    thread: Option<RunningThread>,
    /// Its registers, which are written after the memory that it goes on to need.
    resuming: Option<Delta>,
    calls: FxHashMap<Tid, Call>,
    /// The processes that have run in this interval, and in any.
    ran_lately: BTreeSet<ProcessId>,
    ran: BTreeSet<ProcessId>,
}

impl Relogger {
    /// Starts an excerpt in an empty file. It keeps nothing until it is told to.
    pub fn new(replay: &Replay, output: File, options: Options) -> Result<Self> {
        let level = match (&options.scope, replay.level()) {
            (Scope::Machine, Level::Process) => return Err(Error::NoMachine),
            (Scope::Machine, Level::Machine) => Level::Machine,
            _ => Level::Process,
        };
        let header = options.header(replay.recording().header(), level);
        let (slots, ram_size) = Slots::new(replay.level(), replay.cpu().ram().size(), level);
        Ok(Self {
            level,
            options,
            ram_size,
            ledger: Ledger::new(ExcerptWriter::new(output, &header)?, slots),
            spaces: Spaces::default(),
            phase: Phase::Unopened,
            wanted: false,
            input_gap: replay.gap(),
            intervals: Vec::new(),
            cached_in_gap: Vec::new(),
            totals: Totals::default(),
            count: replay.count(),
            stop: None,
            entering: replay.entering().map(Entering::new),
            unrepeatable: false,
            checked: (0, 0),
            threads: ThreadTable::default(),
            system: match level {
                Level::Machine => System::kernel(PhysAddr(0)),
                Level::Process => System::user(PhysAddr(0)),
            },
            left: Parked { registers: Registers::default(), hidden: RegisterSet::EMPTY },
            thread: None,
            resuming: None,
            calls: FxHashMap::default(),
            ran_lately: BTreeSet::new(),
            ran: BTreeSet::new(),
        })
    }

    /// Keeps what follows. At a [`Stop::Entering`] that includes the entry.
    pub fn keep(&mut self) {
        self.wanted = true;
    }

    /// Ends a kept interval. Nothing that happens until the next [`keep`](Self::keep) is stored,
    /// except the results that later instructions need.
    pub fn cut(&mut self, replay: &mut Replay, filter: &mut dyn Filter) -> Result<()> {
        self.stop_keeping(replay, filter, Phase::Cutting)
    }

    /// Leaves out the instructions until the next [`keep`](Self::keep), but not their time, their
    /// process events or their console output. This is cheap enough for single instructions.
    pub fn skip(&mut self, replay: &mut Replay, filter: &mut dyn Filter) -> Result<()> {
        self.stop_keeping(replay, filter, Phase::Skipping)
    }

    fn stop_keeping(&mut self, replay: &mut Replay, filter: &dyn Filter, gap: Phase) -> Result<()> {
        self.wanted = false;
        self.write_stop(replay, filter);
        self.leave(replay, filter, gap);
        // Only these gaps count: what a stitch of the input brings was chosen by an earlier stage.
        self.ledger.in_gap = self.phase != Phase::Unopened;
        self.evict(replay);
        self.ledger.out.status()
    }

    /// Adds a process to a [`Scope::Processes`]. Do so at the stop that reports its start.
    pub(crate) fn add_process(&mut self, process: ProcessId) {
        if let Scope::Processes(processes) = &mut self.options.scope {
            processes.insert(process);
        }
    }

    /// The processes whose instructions have been kept, in a process slice.
    pub(crate) fn processes_that_ran(&self) -> &BTreeSet<ProcessId> {
        &self.ran
    }

    /// Like [`Replay::run`].
    pub fn run(
        &mut self,
        replay: &mut Replay,
        limit: u64,
        filter: &mut dyn Filter,
    ) -> Result<Stop> {
        Self::run_all(slice::from_mut(self), replay, limit, filter)
    }

    /// Like [`Replay::step`].
    pub(crate) fn step(&mut self, replay: &mut Replay, filter: &mut dyn Filter) -> Result<Stop> {
        Self::advance(slice::from_mut(self), replay, replay.one_step(), filter)
    }

    /// Like [`run`](Self::run), for any number of outputs of one replay.
    pub(crate) fn run_all(
        reloggers: &mut [Self],
        replay: &mut Replay,
        limit: u64,
        filter: &mut dyn Filter,
    ) -> Result<Stop> {
        // A delivery runs by itself, so that the accesses that cannot be stopped are told apart.
        let next = replay.one_step().limit;
        if replay.entering().is_some() && limit > next {
            match Self::advance(reloggers, replay, Pace { limit: next, step: false }, filter)? {
                Stop::Limit => {}
                stop => return Ok(stop),
            }
        }
        Self::advance(reloggers, replay, Pace { limit, step: false }, filter)
    }

    fn advance(
        reloggers: &mut [Self],
        replay: &mut Replay,
        pace: Pace,
        filter: &mut dyn Filter,
    ) -> Result<Stop> {
        reloggers.iter_mut().for_each(|relogger| relogger.prepare(replay, filter));
        let delivering = replay.entering().is_some();
        let stop = replay.advance(pace, &mut Watch { reloggers, filter, delivering })?;
        for relogger in reloggers {
            relogger.arrive(replay, &stop);
            relogger.ledger.out.status()?;
        }
        Ok(stop)
    }

    /// Completes the output. It has not been [verified](relog_replay::verify) yet.
    pub fn finish(mut self, replay: &mut Replay, filter: &mut dyn Filter) -> Result<Totals> {
        if self.phase == Phase::Unopened {
            self.prepare(replay, filter);
        }
        self.cut(replay, filter)?;
        if self.phase == Phase::Unopened {
            return Err(Error::NothingKept);
        }
        self.ledger.out.finish(&Summary { intervals: self.intervals, ..Summary::default() })?;
        Ok(self.totals)
    }

    fn is_selected(&self, process: ProcessId) -> bool {
        match &self.options.scope {
            Scope::Processes(processes) => processes.contains(&process),
            Scope::Machine | Scope::AllProcesses => true,
        }
    }

    /// The thread of a process slice whose instructions run next.
    #[inline]
    fn kept_thread(&self) -> Option<RunningThread> {
        self.thread.filter(|_| self.entering.is_none())
    }

    fn push(&mut self, record: &Record) {
        self.ledger.out.push(record);
    }

    fn evict(&mut self, replay: &mut Replay) {
        let (memory, frames) = (replay.cpu_mut().memory_mut(), &mut self.ledger.evictions);
        if frames.len() > FEW_FRAMES {
            frames.clear();
            memory.flush_tlb();
        }
        frames.drain(..).for_each(|frame| memory.evict(frame));
    }
}

fn input<'a>(replay: &'a Replay, filter: &'a dyn Filter) -> Input<'a> {
    Input { ram: replay.cpu().ram(), known: replay.known(), filter }
}

/// The processor's registers that must not be stored.
fn hidden_registers(replay: &Replay, filter: &dyn Filter) -> RegisterSet {
    replay.hidden_registers() | filter.secret_registers()
}
