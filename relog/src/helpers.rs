//! The processes that replay segments for a verb's jobs, and `relog segment-helper`, which each runs.

use std::{
    env, io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use relog_analysis::segments;
use relog_recording::Reader;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::{
    error::Result,
    logging,
    sandbox::{self, Needs},
};

/// Replay some segments for --jobs
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    file: PathBuf,
    #[arg(long, allow_hyphen_values = true)]
    reads: Vec<PathBuf>,
    #[arg(long, allow_hyphen_values = true)]
    temporary: Vec<PathBuf>,
}

/// A verb's helpers, which end with it.
#[derive(Default)]
pub struct Helpers {
    lines: Vec<UnixStream>,
    processes: Vec<Child>,
}

impl Helpers {
    /// Starts as many of `count` as the host allows. They may read what the verb `needs` to, and make
    /// temporary files where it does.
    pub fn start(count: usize, file: &Path, needs: &Needs) -> Self {
        let mut helpers = Self::default();
        if let Err(error) = (0..count).try_for_each(|_| helpers.add(file, needs)) {
            tracing::warn!("some jobs share a process, since no more could be started: {error}");
        }
        helpers
    }

    fn add(&mut self, file: &Path, needs: &Needs) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        command.arg("segment-helper").args(logging::present_option());
        command.args(needs.readable().flat_map(|path| [Path::new("--reads"), path]));
        command.args(needs.temporary().flat_map(|path| [Path::new("--temporary"), path]));
        command.arg("--").arg(file).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        self.processes.push(command.spawn()?);
        self.lines.push(ours);
        Ok(())
    }

    pub fn lines(&self) -> &[UnixStream] {
        &self.lines
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.lines.clear();
        self.processes.iter_mut().for_each(|process| _ = process.wait());
    }
}

pub fn run(Args { file, reads, temporary }: Args) -> Result {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(io::Error::from)?;
    let line = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let needs = reads.iter().fold(Needs::nothing(), Needs::reads);
    sandbox::enter(temporary.iter().fold(needs, Needs::temporary_files_in))?;
    // The verb meets the same error, if it matters.
    if let Err(error) = segments::help(&line, || Reader::open_tolerant(&file, |_| {})) {
        tracing::debug!("a helper ends: {error}");
    }
    Ok(())
}
