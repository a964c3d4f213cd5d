//! Writing a recording.

use std::collections::BTreeSet;
use std::fs::File;

use relog_cpu::Unobserved;

use super::error::{Error, Result};
use super::processes::ProcessId;
use super::replay::Replay;
use super::stop::Stop;
use super::unobserved::Filter;
use crate::relogger::{self as inner, Totals};

/// Whose instructions an output holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// The kernel's and every process's.
    Machine,
    /// The user-mode instructions of these processes.
    Processes(BTreeSet<ProcessId>),
    /// The user-mode instructions of every process.
    AllProcesses,
}

/// What kind of output to write.
#[derive(Clone, Debug)]
pub struct Options {
    /// Whose instructions it holds.
    pub scope: Scope,
    /// All but the scope.
    rest: inner::Options,
}

impl Options {
    /// An output at the level of the input, with nothing that its instructions do not need.
    /// `stage` says how it was made, in the list that `relog info` prints.
    pub fn like(replay: &Replay, stage: impl Into<String>) -> Self {
        let rest = inner::Options::like(&replay.inner, stage);
        let is_machine = rest.scope == inner::Scope::Machine;
        Self { scope: if is_machine { Scope::Machine } else { Scope::AllProcesses }, rest }
    }

    fn into_inner(self) -> inner::Options {
        let scope = match self.scope {
            Scope::Machine => inner::Scope::Machine,
            Scope::Processes(ids) => {
                inner::Scope::Processes(ids.into_iter().map(ProcessId::inner).collect())
            }
            Scope::AllProcesses => inner::Scope::AllProcesses,
        };
        inner::Options { scope, ..self.rest }
    }
}

/// Writes an excerpt of a [`Replay`].
///
/// A stage drives the replay through [`run`](Self::run), never directly, and at any stop may
/// [`keep`](Self::keep), [`cut`](Self::cut) or [`skip`](Self::skip) what follows. The relogger
/// stores whatever the kept instructions need to run by themselves.
pub struct Relogger(inner::Relogger);

impl Relogger {
    /// Starts an excerpt in an empty file. It keeps nothing until it is told to.
    pub fn new(replay: &Replay, output: File, options: Options) -> Result<Self> {
        let relogger = inner::Relogger::new(&replay.inner, output, options.into_inner());
        relogger.map(Self).map_err(Error::new)
    }

    /// Like [`Replay::run`].
    pub fn run(&mut self, replay: &mut Replay, limit: u64, _: &mut dyn Filter) -> Result<Stop> {
        replay.run_with(|inner| self.0.run(inner, limit, &mut Unobserved))
    }

    /// Keeps what follows. At a [`Stop::Entering`] that includes the entry.
    pub fn keep(&mut self) {
        self.0.keep();
    }

    /// Ends a kept interval. Nothing that happens until the next [`keep`](Self::keep) is stored,
    /// except the pages that later instructions need.
    pub fn cut(&mut self, replay: &mut Replay, _: &mut dyn Filter) -> Result<()> {
        self.0.cut(&mut replay.inner, &mut Unobserved).map_err(Error::new)
    }

    /// Leaves out the instructions until the next [`keep`](Self::keep), but not their time, their
    /// process events or their console output. This is cheap enough for single instructions.
    pub fn skip(&mut self, replay: &mut Replay, _: &mut dyn Filter) -> Result<()> {
        self.0.skip(&mut replay.inner, &mut Unobserved).map_err(Error::new)
    }

    /// Completes the output. It has not been [verified](crate::verify) yet.
    pub fn finish(self, replay: &mut Replay, _: &mut dyn Filter) -> Result<Totals> {
        self.0.finish(&mut replay.inner, &mut Unobserved).map_err(Error::new)
    }
}
