//! The choice between the two levels of output.

use relog_recording::Level;

use super::machine::MachineWriter;
use super::process::{Chosen, ProcessWriter};
use super::{Input, Options, Output, Scope};
use crate::error::{Error, Result};

/// The part of a relogger that depends on the level of its output.
pub(super) enum Writer {
    Machine(Box<MachineWriter>),
    Process(Box<ProcessWriter>),
}

impl Writer {
    pub fn new(input: Level, options: &Options) -> Result<Self> {
        let processes = |chosen| Self::Process(Box::new(ProcessWriter::new(chosen, options)));
        match (&options.scope, input) {
            (Scope::Machine, Level::Process) => Err(Error::NoMachine),
            (Scope::Machine, Level::Machine) => {
                Ok(Self::Machine(Box::new(MachineWriter::new(options))))
            }
            (Scope::Processes(ids), _) => Ok(processes(Chosen::These(ids.clone()))),
            (Scope::AllProcesses, _) => Ok(processes(Chosen::All)),
        }
    }

    pub fn level(&self) -> Level {
        match self {
            Self::Machine(_) => Level::Machine,
            Self::Process(_) => Level::Process,
        }
    }

    /// Whether the processor runs something of this output's, gaps apart.
    pub fn has_processor(&self) -> bool {
        match self {
            Self::Machine(_) => true,
            Self::Process(writer) => writer.thread().is_some(),
        }
    }

    /// At a stop while keeping, stores what others have done to what runs next.
    pub fn catch_up(&mut self, output: &mut Output, input: Input) {
        match self {
            Self::Machine(writer) => writer.write_device_changes(output, input),
            Self::Process(writer) => writer.switch_thread(output, input),
        }
    }

    /// Whether registers are being held back, so that the player's are not the input's yet.
    pub fn is_resuming(&self) -> bool {
        matches!(self, Self::Process(writer) if writer.is_resuming())
    }

    /// Writes the registers that were held back, if any were.
    pub fn write_resumption(&mut self, output: &mut Output) {
        if let Self::Process(writer) = self {
            writer.write_resumption(output);
        }
    }

    /// Notes the registers with which the player's processor goes into a gap.
    pub fn suspend(&mut self, output: &mut Output, input: Input) {
        match self {
            Self::Machine(writer) => writer.suspend(input),
            Self::Process(writer) => writer.suspend(output, input),
        }
    }

    /// The time at which an interval ends if it is cut now. In a process slice, that is no later
    /// than the end of its last process.
    pub fn end_of_interval(&self, output: &Output, input: Input) -> u64 {
        let all_ended = || output.threads.table().processes().iter().all(|one| one.end.is_some());
        match self {
            Self::Process(_) if all_ended() => output.written_time(),
            _ => input.replay.time(),
        }
    }
}
