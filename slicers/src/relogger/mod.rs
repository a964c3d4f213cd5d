//! The one relogger: it watches a replay, and writes an excerpt of the instructions that it keeps.
//!
//! # The idea
//!
//! The *player* is whatever will later replay the output. It has no devices, and for a process
//! slice no kernel. The relogger keeps an account of what that player has at each point: its
//! memory frame by frame, its registers and its threads. A *kept* instruction runs on both sides,
//! so the two stay alike and nothing is stored. Any other write (by a device, by the kernel under a
//! process slice, by an instruction in a gap) is *foreign*, and makes the player's frame stale.
//! When a kept access touches what the player lacks or has stale, the difference is stored at the
//! last stop before it. No system call and no device is modelled.
//!
//! # One turn
//!
//! Each [`Relogger::run`] takes the input from one stop to the next, in three steps:
//!
//! 1. `depart` writes the last stop, begins or ends a gap, and brings the player up to date.
//! 2. The replay runs, and `watch` hands each access to the writer as kept or foreign.
//! 3. `arrive` counts the instructions, and holds the new stop so that the stage sees it first.
//!
//! # States
//!
//! The output is in one [`Phase`]: unopened, keeping, skipping or cutting. What the phases mean for
//! the processor differs by level, and is the job of one of two writers. `machine` keeps every
//! instruction while the phase is keeping. `process` keeps only the user mode of chosen threads,
//! and has states of its own for that. Both write through one `output`, whose `memory` is the
//! account of frames.
//!
//! # Invariants
//!
//! 1. **Enough is stored.** Before a kept access, the player has the input's bytes there. So the
//!    TLB may hide an access only if seeing it would change nothing, and a frame is evicted when
//!    that ceases to hold (`memory`, `watch`).
//! 2. **Memory comes first.** The record that sets instructions going, a kernel entry or a thread's
//!    resumption, is held back until they have run, and so follows the memory that they need
//!    (`stops`).
//! 3. **Nothing else is stored.** Bytes of RAM reach the file only through `memory`, and only
//!    those that the input knows and that are not secret (`InputMemory::usable`).
//!    The [`Filter`] says which are secret, and whether a
//!    frame is stored whole or only where it is read. Registers pass `Input::hidden_registers`, and
//!    events and values the filter's `scrub` methods. [`Options::context`] and [`Options::scripts`]
//!    add memory that a debugger wants and no kept instruction reads, such as stacks, and
//!    [`Relogger::show`] adds buffers. [`Options::messages`] only copies what the player has.
//! 4. **A cut writes no stop.** Of the events, output and values in it, the file learns only what
//!    the next stitch restates (`gaps`).
//! 5. **The counts add up.** Each instruction of the input is kept or cut, and the output counts
//!    one for each kept instruction and one for each gap.
//!
//! The checks in the output test the first at every replay. Debug builds assert the last, and that
//! the states agree.

mod cursor;
mod filter;
mod gaps;
mod input;
mod machine;
mod memory;
mod options;
mod output;
mod phase;
mod process;
mod stops;
mod traps;
mod watch;
mod writer;

use std::collections::BTreeSet;
use std::fs::File;
use std::slice;

use relog_cpu::VirtAddr;
use relog_introspect::ProcessId;
use relog_replay::{Motion, Replay, Stop};

use crate::error::{Error, Result};
use cursor::Cursor;
pub use filter::{Filter, Granularity};
use input::Input;
pub use options::{Options, Scope};
use output::Output;
use phase::{Gap, Phase};
use watch::Watch;
use writer::Writer;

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

/// Writes an excerpt of a [`Replay`].
///
/// A stage drives the replay through [`run`](Self::run), never directly, and at any stop may
/// [`keep`](Self::keep), [`cut`](Self::cut) or [`skip`](Self::skip) what follows. The relogger
/// stores whatever the kept instructions need to run by themselves.
///
/// A stop is written only at the next call, so the stage can look at it and tell its [`Filter`]
/// first.
pub struct Relogger {
    cursor: Cursor,
    /// Whether the stage wants what follows. The phase follows suit as soon as the input allows.
    wanted: bool,
    phase: Phase,
    writer: Writer,
    output: Output,
    totals: Totals,
    /// [`Options::context`].
    context: bool,
}

impl Relogger {
    /// Starts an excerpt in an empty file. It keeps nothing until it is told to.
    pub fn new(replay: &Replay, file: File, options: Options) -> Result<Self> {
        let writer = Writer::new(replay.level(), &options)?;
        let header = options.header(replay.recording().header(), writer.level());
        Ok(Self {
            cursor: Cursor::new(replay),
            wanted: false,
            phase: Phase::Unopened,
            writer,
            output: Output::new(replay, file, &header, options.prompt)?,
            totals: Totals::default(),
            context: options.context,
        })
    }

    /// Keeps what follows. At a [`Stop::Entering`] that includes the entry.
    pub fn keep(&mut self) {
        self.wanted = true;
    }

    /// Ends a kept interval. Nothing that happens until the next [`keep`](Self::keep) is stored,
    /// except the results that later instructions need.
    pub fn cut(&mut self, replay: &mut Replay, filter: &mut dyn Filter) -> Result<()> {
        self.stop_keeping(replay, filter, Gap::Cut)
    }

    /// Leaves out the instructions until the next [`keep`](Self::keep), but not their time, their
    /// process events or their console output. This is cheap enough for single instructions.
    pub fn skip(&mut self, replay: &mut Replay, filter: &mut dyn Filter) -> Result<()> {
        self.stop_keeping(replay, filter, Gap::Skip)
    }

    fn stop_keeping(&mut self, replay: &mut Replay, filter: &dyn Filter, gap: Gap) -> Result<()> {
        let input = Input { replay, filter };
        self.wanted = false;
        self.write_stop(input);
        self.begin_gap(input, gap);
        if self.phase != Phase::Unopened {
            self.output.memory.begin_stage_gap();
        }
        self.output.memory.evictions.apply(replay);
        self.assert_states_agree();
        self.output.status()
    }

    /// At a [`Stop::Returned`], stores the thread's bytes in these ranges unless they are secret,
    /// although no kept instruction may read them.
    pub(crate) fn show(&mut self, ranges: Vec<(VirtAddr, usize)>) {
        self.output.shown = ranges;
    }

    /// Adds a process to a [`Scope::Processes`]. Do so at the stop that reports its start.
    pub(crate) fn add_process(&mut self, process: ProcessId) {
        if let Writer::Process(writer) = &mut self.writer {
            writer.choose(process);
        }
    }

    /// The processes whose instructions have been kept, in a process slice.
    pub(crate) fn processes_that_ran(&self) -> BTreeSet<ProcessId> {
        match &self.writer {
            Writer::Machine(_) => BTreeSet::new(),
            Writer::Process(writer) => writer.ran().clone(),
        }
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
        Self::take_turn(slice::from_mut(self), replay, Motion::Step, filter)
    }

    /// Like [`run`](Self::run), for any number of outputs of one replay.
    pub(crate) fn run_all(
        reloggers: &mut [Self],
        replay: &mut Replay,
        limit: u64,
        filter: &mut dyn Filter,
    ) -> Result<Stop> {
        // A delivery runs by itself, so that the accesses that cannot be stopped are told apart.
        let next = replay.count().saturating_add(1);
        if replay.entering().is_some() && limit > next {
            match Self::take_turn(reloggers, replay, Motion::RunTo(next), filter)? {
                Stop::Limit => {}
                stop => return Ok(stop),
            }
        }
        Self::take_turn(reloggers, replay, Motion::RunTo(limit), filter)
    }

    fn take_turn(
        reloggers: &mut [Self],
        replay: &mut Replay,
        motion: Motion,
        filter: &mut dyn Filter,
    ) -> Result<Stop> {
        for relogger in &mut *reloggers {
            relogger.depart(Input { replay, filter });
            relogger.output.memory.evictions.apply(replay);
        }
        let delivering = replay.entering().is_some();
        let stop = replay.advance(motion, &mut Watch { reloggers, filter, delivering })?;
        for relogger in reloggers {
            relogger.keep_top_table(Input { replay, filter });
            relogger.arrive(replay, &stop);
            relogger.assert_states_agree();
            relogger.output.status()?;
        }
        Ok(stop)
    }

    /// Completes the output. It has not been [verified](relog_replay::verify) yet.
    pub fn finish(mut self, replay: &mut Replay, filter: &mut dyn Filter) -> Result<Totals> {
        // A stage may keep the last instant alone.
        if self.phase == Phase::Unopened {
            self.depart(Input { replay, filter });
        }
        self.cut(replay, filter)?;
        if self.phase == Phase::Unopened {
            return Err(Error::NothingKept);
        }
        debug_assert_eq!(self.output.count(), self.totals.kept + self.totals.gaps);
        if let (Writer::Process(writer), true) = (&self.writer, self.context) {
            writer.write_sources(&mut self.output, replay.recording())?;
        }
        self.output.finish()?;
        Ok(self.totals)
    }

    /// Whether the player's processor is where the input's is, and runs what that runs next.
    fn is_executing(&self) -> bool {
        self.phase == Phase::Keeping && self.writer.has_processor()
    }

    fn assert_states_agree(&self) {
        let in_user_mode = matches!(&self.writer, Writer::Process(it) if it.thread().is_some());
        debug_assert!(!in_user_mode || self.phase == Phase::Keeping, "a kept thread in a gap");
        debug_assert!(!self.output.memory.is_in_stage_gap() || self.phase.is_gap());
    }
}
