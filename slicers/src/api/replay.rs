//! Opening and replaying a recording.

use std::path::Path;

use super::error::{Error, Result};
use super::processes::{ProcessTable, RunningThread};
use super::stop::Stop;
use super::unobserved::Observer;

/// An open recording. Clones share the file and hold no position in it.
#[derive(Clone)]
pub struct Reader(relog_recording::Reader);

impl Reader {
    /// Opens the recording at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        relog_recording::Reader::open(path).map(Self).map_err(Error::new)
    }
}

/// A recording that is being replayed: an original or an excerpt, of a machine or of processes.
pub struct Replay {
    pub(super) inner: relog_replay::Replay,
    /// The supported part of the inner table, as of the last stop.
    processes: ProcessTable,
}

impl Replay {
    /// Opens a recording at or before the guest time `from`: an original at a checkpoint, an
    /// excerpt at its start. The processes that exist there are in the table, without events.
    pub fn open(recording: &Reader, from: u64) -> Result<Self> {
        let inner = relog_replay::Replay::open(&recording.0, from).map_err(Error::new)?;
        let mut processes = ProcessTable::default();
        inner.processes().processes().iter().for_each(|process| processes.update(process));
        Ok(Self { inner, processes })
    }

    /// Runs until the count reaches `limit` or something happens.
    pub fn run(&mut self, limit: u64, _observer: &mut dyn Observer) -> Result<Stop> {
        self.run_with(|inner| Ok(inner.run(limit, &mut relog_cpu::Unobserved)?))
    }

    /// Calls `advance` until it comes to a supported stop.
    pub(super) fn run_with(
        &mut self,
        mut advance: impl FnMut(&mut relog_replay::Replay) -> crate::error::Result<relog_replay::Stop>,
    ) -> Result<Stop> {
        loop {
            let stop = advance(&mut self.inner).map_err(Error::new)?;
            if let relog_replay::Stop::Process(event) = &stop
                && let Some(process) = self.inner.processes().get(event.process)
            {
                self.processes.update(process);
            }
            if let Some(stop) = Stop::supported(stop) {
                return Ok(stop);
            }
        }
    }

    /// The instructions since the replay was opened.
    pub fn count(&self) -> u64 {
        self.inner.count()
    }

    /// The guest's time in nanoseconds. It moves only at kernel entries, returns, inputs, outputs,
    /// process events and gaps.
    pub fn time(&self) -> u64 {
        self.inner.time()
    }

    /// Asks for one [`Stop::Time`], before the first thing that happens at `time` or later.
    pub fn stop_at_time(&mut self, time: Option<u64>) {
        self.inner.stop_at_time(time);
    }

    /// Fails if the recording's processes cannot be seen, and says why.
    pub fn require_processes(&self) -> Result<()> {
        self.inner.require_processes().map_err(Error::new)
    }

    /// Every process seen so far.
    pub fn processes(&self) -> &ProcessTable {
        &self.processes
    }

    /// The thread whose user-mode instructions run next, if any do.
    pub fn running(&self) -> Option<RunningThread> {
        self.inner.running().map(RunningThread::new)
    }
}

/// Checks every checksum of a recording, replays it, and returns the number of instructions.
/// `progress` is told the guest's time as it passes.
pub fn verify(recording: &Reader, progress: &mut dyn FnMut(u64)) -> Result<u64> {
    relog_replay::verify(&recording.0, progress).map_err(Error::new)
}
