//! What kind of output a relogger writes.

use std::collections::BTreeSet;

use relog_introspect::ProcessId;
use relog_recording::{Header, Level};
use relog_replay::Replay;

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
#[non_exhaustive]
pub struct Options {
    /// Whose instructions it holds.
    pub scope: Scope,
    /// How it was made, for its list of stages.
    pub stage: String,
    /// What to list before that, if not the input's stages.
    pub earlier_stages: Option<Vec<String>>,
    /// Whether to leave out the guest kernel's symbols.
    pub without_symbols: bool,
    /// Whether a machine's snapshot holds all of RAM, or only the pages that go on to be used.
    pub whole_snapshot: bool,
    /// Whether to add what a debugger wants and no instruction needs: the registers of sleeping
    /// threads, and in a process slice each thread's stack. The filter is not asked about those
    /// registers. The header then keeps the input's clock time and command, so redaction must not
    /// set this.
    pub context: bool,
    /// Whether a process slice adds what it takes to read the scripts that ran. With `context`, that
    /// includes their text, which no filter sees.
    pub scripts: bool,
    /// Whether a slice of several processes copies what one sends to another, instead of storing it.
    /// The player then holds on to those bytes, whatever a filter comes to say of them.
    pub messages: bool,
    /// Whether the output is to be replayed while it is written. Fewer pages then join a snapshot.
    pub prompt: bool,
    /// The processes that go on from their fork to an exec. What they have from a parent that is not
    /// kept counts as written in a gap, until then.
    pub commands: BTreeSet<ProcessId>,
}

impl Options {
    /// An output at the level of the input, with nothing that its instructions do not need.
    pub fn like(replay: &Replay, stage: impl Into<String>) -> Self {
        let scope = match replay.level() {
            Level::Machine => Scope::Machine,
            Level::Process => Scope::AllProcesses,
        };
        let stage = stage.into();
        Self {
            scope,
            stage,
            earlier_stages: None,
            without_symbols: false,
            whole_snapshot: false,
            context: false,
            scripts: false,
            messages: false,
            prompt: false,
            commands: BTreeSet::new(),
        }
    }

    /// The header of an output at `level`.
    pub(super) fn header(&self, input: &Header, level: Level) -> Header {
        let earlier = self.earlier_stages.as_ref().unwrap_or(&input.stages);
        let mut header = input.for_excerpt(level);
        header.stages = earlier.iter().chain([&self.stage]).cloned().collect();
        if self.context {
            header.add_background(input);
        }
        if level == Level::Machine && !self.without_symbols {
            header.kernel_symbols.clone_from(&input.kernel_symbols);
        }
        header
    }
}
