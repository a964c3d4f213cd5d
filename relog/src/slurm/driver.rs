//! `relog slurm-driver`: submits a verb's tasks, and again those that leave no part.

use std::{
    collections::BTreeSet,
    env,
    io::{self, Write},
    path::PathBuf,
    process::{Command, Stdio},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use super::{ALL_DONE, TASK_DONE, folder::Folder};
use crate::error::{Error, Result};

/// The driver gives up after so many job arrays in a row of which no task came through.
const FRUITLESS_ARRAYS: u32 = 3;
/// It asks the controller ever less often, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// After this long without a running task, it says what they wait for.
const PATIENCE: Duration = Duration::from_secs(30);

const SCRIPT: &str = "#!/bin/sh\nexec \"$@\" \"$SLURM_ARRAY_TASK_ID\"\n";

/// Submit and watch the jobs of --slurm
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    file: PathBuf,
    shared: PathBuf,
    #[arg(last = true)]
    options: Vec<String>,
}

struct Driver {
    args: Args,
    /// The verb's requests. They end with the verb.
    requests: Receiver<String>,
    /// The nodes to keep away from.
    excluded: BTreeSet<String>,
}

/// Whether the verb is still there.
#[derive(PartialEq)]
enum Verb {
    Waits,
    Gone,
}

pub fn run(mut args: Args) -> Result {
    let (sender, requests) = mpsc::channel();
    thread::spawn(move || {
        io::stdin().lines().map_while(|line| line.ok()).try_for_each(|line| sender.send(line))
    });
    // sbatch heeds only its last --exclude.
    let own = args.options.extract_if(.., |option| option.starts_with("--exclude="));
    let excluded = own.map(|option| option["--exclude=".len()..].to_owned()).collect();
    let mut driver = Driver { args, requests, excluded };
    while let Ok(request) = driver.requests.recv() {
        let (name, tasks) = request.split_once(' ').unwrap_or_default();
        match driver.finish(&Folder(driver.args.shared.join(name)), tasks.parse()?) {
            Ok(Verb::Waits) => reply(ALL_DONE),
            Ok(Verb::Gone) => break,
            Err(error) => reply(&error.message.unwrap_or_default().replace('\n', "; ")),
        }
    }
    Ok(())
}

/// If the verb is gone, its requests end too.
fn reply(line: &str) {
    _ = writeln!(io::stdout(), "{line}");
}

impl Driver {
    /// Sees to it that every task has its part.
    fn finish(&mut self, folder: &Folder, tasks: usize) -> Result<Verb> {
        let mut missing: Vec<usize> = (0..tasks).collect();
        drop_done(folder, &mut missing);
        if missing.len() < tasks {
            tracing::warn!(
                "resuming: {} of {tasks} tasks were done earlier",
                tasks - missing.len()
            );
        }
        let mut fruitless = 0;
        while !missing.is_empty() {
            let (job, before) = (self.submit(folder, &missing)?, missing.len());
            if self.watch(&job, folder, &mut missing) == Verb::Gone {
                slurm(Command::new("scancel").arg(&job), "")?;
                let kept = self.args.shared.display();
                tracing::warn!("job {job} is cancelled; the same command resumes from {kept}");
                return Ok(Verb::Gone);
            }
            let Some(&first) = missing.first() else { break };
            let excluded = self.excluded.len();
            self.exclude_unfit_nodes(folder, &missing);
            let has_gained = missing.len() < before || self.excluded.len() > excluded;
            fruitless = if has_gained { 0 } else { fruitless + 1 };
            let why = folder
                .last_words(first)
                .unwrap_or_else(|| "nothing: its node failed, or does not share the folder".into());
            let failure =
                format!("{} tasks of job {job} failed, and task {first} said {why}", missing.len());
            if fruitless == FRUITLESS_ARRAYS {
                return Err(Error::failure(failure));
            }
            tracing::warn!("{}; they are run again", crate::text::escape(failure));
        }
        Ok(Verb::Waits)
    }

    fn exclude_unfit_nodes(&mut self, folder: &Folder, tasks: &[usize]) {
        for (node, reason) in tasks.iter().filter_map(|&task| folder.take_refusal(task)) {
            if self.excluded.insert(node.clone()) {
                tracing::warn!("node {node} is left out: {reason}");
            }
        }
    }

    /// Returns the id of the job array.
    fn submit(&self, folder: &Folder, tasks: &[usize]) -> Result<String> {
        let mut sbatch = Command::new("sbatch");
        // Slurm would wait for minutes before it ran the task of a lost node again.
        sbatch.args(["--job-name=relog", "--no-requeue"]).args(&self.args.options);
        sbatch.args(["--parsable", "--array", &array(tasks), "--output", Folder::LOG]);
        if !self.excluded.is_empty() {
            sbatch.arg("--exclude").arg(Vec::from_iter(self.excluded.clone()).join(","));
        }
        sbatch.arg("--chdir").arg(&folder.0).arg("/dev/stdin");
        sbatch.arg(env::current_exe()?).arg("slurm-task").args([&self.args.file, &folder.0]);
        let printed = slurm(&mut sbatch, SCRIPT)?;
        // The name of a cluster may follow.
        Ok(printed.trim().split(';').next().unwrap_or_default().into())
    }

    /// Waits until no task is `missing`, or the job has left the queue.
    fn watch(&self, job: &str, folder: &Folder, missing: &mut Vec<usize>) -> Verb {
        let (start, mut last_run, mut told) = (Instant::now(), Instant::now(), String::new());
        loop {
            let pause = (start.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            if self.requests.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return Verb::Gone;
            }
            let queued = queued(job);
            drop_done(folder, missing);
            match queued {
                _ if missing.is_empty() => return Verb::Waits,
                Queued::Not => return Verb::Waits,
                Queued::Running => last_run = Instant::now(),
                Queued::Waiting(reason) if reason != told && last_run.elapsed() > PATIENCE => {
                    tracing::warn!("job {job} waits: {reason}");
                    told = reason;
                }
                Queued::Waiting(_) => {}
            }
        }
    }
}

fn drop_done(folder: &Folder, tasks: &mut Vec<usize>) {
    tasks.extract_if(.., |task| folder.is_done(*task)).for_each(|_| reply(TASK_DONE));
}

/// Where a job array is.
enum Queued {
    Running,
    Waiting(String),
    Not,
}

fn queued(job: &str) -> Queued {
    // With --jobs, squeue fails for a job that the controller has forgotten.
    let options = ["--me", "--all", "--noheader", "--states=PD,CF,R,S", "--format=%F %t %r"];
    let queue = match slurm(Command::new("squeue").args(options), "") {
        Ok(queue) => queue,
        Err(error) => return Queued::Waiting(error.message.unwrap_or_default()),
    };
    let own = queue.lines().filter_map(|line| line.strip_prefix(job)?.strip_prefix(' '));
    own.fold(Queued::Not, |queued, line| match (queued, line.split_once(' ')) {
        (Queued::Running, _) | (_, Some(("R", _))) => Queued::Running,
        (_, state) => Queued::Waiting(state.unwrap_or_default().1.into()),
    })
}

/// Runs one of Slurm's commands, and returns what it printed.
fn slurm(command: &mut Command, input: &str) -> Result<String> {
    let name = command.get_program().display().to_string();
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.map_err(|error| {
        Error::failure(format_args!("cannot start {name}: {error}; --slurm needs Slurm's commands"))
    })?;
    // A command that has failed already says why.
    _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into()),
        false => Err(Error::failure(String::from_utf8_lossy(&output.stderr).trim())),
    }
}

/// Tasks in order, as sbatch takes them.
fn array(tasks: &[usize]) -> String {
    let ranges =
        tasks.chunk_by(|a, b| a + 1 == *b).map(|run| format!("{}-{}", run[0], run[run.len() - 1]));
    ranges.collect::<Vec<_>>().join(",")
}
