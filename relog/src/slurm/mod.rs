//! Replays segments as a job array on a Slurm cluster, which has the queues and places the tasks.
//!
//! ```text
//! the verb --a line--> the driver --sbatch--> relog slurm-task, on the nodes
//!     ^                                              |
//!     +------ FILE.slurm/HASH/N.part <---------------+
//! ```
//!
//! The verb runs in the sandbox, and can start no program. So it starts a `driver` beforehand. That
//! cancels its jobs when its input ends, which it does however the verb dies.
//!
//! A part appears whole or not at all, and HASH stands for the file, the question and this build. So
//! a task may run twice, and the parts of an interrupted run serve the next.

pub mod driver;
mod folder;
pub mod task;

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    os::unix::process::CommandExt,
    path::{self, Path, PathBuf},
    process::{ChildStdin, ChildStdout, Command, Stdio},
    sync::{Mutex, PoisonError},
};

use relog_analysis::segments::{Cluster, Order, Results};
use relog_recording::Reader;

use crate::{
    error::{About, Error, Result},
    sandbox::Needs,
};
use folder::{Folder, Lock};

/// The driver's replies, but for a failure, which is any other line.
const TASK_DONE: &str = "done";
const ALL_DONE: &str = "all done";

/// A verb's end of the line to its driver.
pub struct Slurm {
    shared: PathBuf,
    driver: Mutex<(ChildStdin, BufReader<ChildStdout>)>,
}

impl Slurm {
    /// `options` are for sbatch. `within` is a folder that the nodes share, by default the file's.
    pub fn start(file: &Path, options: &str, within: Option<&Path>) -> Result<Self> {
        let options = shlex::split(options);
        let options = options.ok_or_else(|| Error::usage("--slurm has an unclosed quote"))?;
        let file = path::absolute(file).about(file)?;
        let mut name = file.file_name().unwrap_or_default().to_owned();
        name.push(".slurm");
        let shared = match within {
            Some(folder) => path::absolute(folder).about(folder)?.join(name),
            None => file.with_file_name(name),
        };
        let mut driver = Command::new(env::current_exe()?);
        driver.arg("slurm-driver").args([&file, &shared]).arg("--").args(options);
        // Ctrl-C must not reach the driver, which has the jobs to cancel.
        driver.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let driver = driver.spawn()?;
        let (requests, replies) = driver.stdin.zip(driver.stdout).expect("both are piped");
        Ok(Self { shared, driver: Mutex::new((requests, BufReader::new(replies))) })
    }

    fn drive(&self, name: &str, tasks: usize, done: &dyn Fn()) -> io::Result<()> {
        let (requests, replies) = &mut *self.driver.lock().unwrap_or_else(PoisonError::into_inner);
        writeln!(requests, "{name} {tasks}")?;
        for reply in replies.lines() {
            match reply?.as_str() {
                TASK_DONE => done(),
                ALL_DONE => return Ok(()),
                failure => return Err(io::Error::other(failure)),
            }
        }
        Err(io::Error::other("the process that watches Slurm has ended"))
    }

    /// Adds the shared folder to what a verb needs.
    pub fn needs(&self, needs: Needs) -> Needs {
        needs.fills(&self.shared)
    }
}

/// The sandbox could not make the folder again, so it stays until the last question is answered.
impl Drop for Slurm {
    fn drop(&mut self) {
        _ = fs::remove_dir(&self.shared);
    }
}

impl Cluster for Slurm {
    fn run<'a>(
        &'a self,
        recording: &Reader,
        order: &Order,
        done: &dyn Fn(),
    ) -> io::Result<Results<'a>> {
        let name = relog_analysis::digest(recording, order).ok_or(io::ErrorKind::Unsupported)?;
        let folder = Folder(self.shared.join(&name));
        let lock = folder.prepare(order).map_err(|error| {
            let hint = "--slurm-folder names another place that the nodes share";
            io::Error::other(format!("{}: {error}; {hint}", self.shared.display()))
        })?;
        let tasks = order.tasks();
        self.drive(&name, tasks, done).inspect_err(|_| {
            if !(0..tasks).any(|task| folder.is_done(task)) {
                folder.remove();
            }
        })?;
        let parts = Parts { folder, _lock: lock };
        Ok(Box::new((0..tasks).map(move |task| parts.read(task))))
    }
}

/// The results of all tasks, which go once they have been merged.
struct Parts {
    folder: Folder,
    _lock: Lock,
}

impl Parts {
    fn read(&self, task: usize) -> io::Result<Vec<u8>> {
        self.folder.read_part(task)
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        self.folder.remove();
    }
}
