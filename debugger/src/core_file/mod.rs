//! ELF core files of a replayed process, which stock debuggers open.
//!
//! `moment` finds the state to dump, `memory` what is known of its address space, and `notes`
//! describes its threads and files. `link_map` stands in for the dynamic loader's list of libraries
//! where a slice lacks it. `elf` writes them out.

mod elf;
mod link_map;
mod memory;
mod moment;
mod notes;

use std::io::{self, Write};

use relog_introspect::{ProcessId, SelectError, Signal};
use relog_replay::Replay;

use crate::Files;
use memory::AddressSpace;

/// Why there is no core file. The messages read well after the recording's name.
#[derive(Debug, thiserror::Error)]
pub enum CoreError {
    /// The replay failed.
    #[error(transparent)]
    Replay(#[from] relog_replay::Error),
    /// The process that was asked for is not there.
    #[error(transparent)]
    Select(#[from] SelectError),
    /// No process was asked for, and none stands out.
    #[error("has {0} processes; choose one with --process")]
    Unchosen(usize),
    /// The recording holds no state of the process.
    #[error("holds no registers of process {0}, which had not run by then")]
    NeverRan(u32),
}

/// A process at one moment of a replay.
pub struct Core {
    replay: Replay,
    process: ProcessId,
    /// The signal that it is about to die of.
    signal: Option<Signal>,
}

impl Core {
    /// The replay, at that moment.
    pub fn replay(&self) -> &Replay {
        &self.replay
    }

    /// The process.
    pub fn process(&self) -> ProcessId {
        self.process
    }

    /// Writes the core file. `files` finds the libraries if the recording lacks the loader's list.
    pub fn write(&self, files: &mut Files, out: impl Write) -> io::Result<()> {
        let replay = &self.replay;
        let process = replay.processes().get(self.process).ok_or(io::ErrorKind::NotFound)?;
        let mut space = AddressSpace::new(replay, process);
        if let Some(patches) = link_map::substitute(&space, process, files) {
            patches.into_iter().for_each(|(address, bytes)| space.patch(address, bytes));
        }
        elf::write(&notes::notes(replay, process, self.signal), space.pieces(), out)
    }
}
