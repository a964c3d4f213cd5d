//! `relog files`.

use std::path::PathBuf;

use relog_analysis::{
    files::{FileChange, FileEvent, join_writes},
    io::Topic,
};
use serde_json::{Value, json};

use crate::{
    clock::Clock,
    error::{About, Result},
    input, io_history,
    jobs::JobsArgs,
    sandbox::{Confined, Needs},
    text::{Results, seconds},
};

/// List what was done to files: each creation, write, truncation, rename and deletion
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relog files vm.rec\n  relog files vm.rec --json")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Print clock times, in UTC, in place of seconds
    #[arg(long)]
    clock: bool,
    /// Print an array of objects, with one for every write
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    jobs: JobsArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).keeps_answers()
    }
}

pub fn run(args: Args) -> Result {
    let file = &args.file;
    let jobs = args.jobs.start_and_confine(file, args.needs())?;
    let recording = input::open(file)?;
    let clock = args.clock.then(|| Clock::of(&recording)).transpose().usage_about(file)?;
    let mut events = io_history::list(file, &recording, &jobs, Topic::Files)?.files;
    if !args.json {
        join_writes(&mut events);
    }
    let (mut results, clock) = (Results::new(args.json), clock.as_ref());
    for event in &events {
        results.print(|| to_text(event, clock), || to_json(event, clock));
    }
    results.finish()
}

fn to_text(event: &FileEvent, clock: Option<&Clock>) -> String {
    let FileEvent { path, change, at, by } = event;
    let time = match clock {
        Some(clock) => clock.time_of_day(at.time, 9),
        None => format!("{:13.9}", seconds(at.time)),
    };
    let detail = match change {
        FileChange::Write(bytes) => format!(" {bytes:?}"),
        FileChange::Truncate(size) => format!(" to {size}"),
        FileChange::Rename(from) => format!(" from {from}"),
        FileChange::Create | FileChange::Delete => String::new(),
    };
    format!(
        "{} {time} {:>5} {:15} {:8} {path}{detail}",
        at.position,
        by.pid,
        by.name,
        change.name()
    )
}

fn to_json(event: &FileEvent, clock: Option<&Clock>) -> Value {
    let FileEvent { path, change, at, by } = event;
    let mut object = json!({
        "path": path.lossy(),
        "event": change.name(),
        "time": seconds(at.time),
        "position": at.position.to_string(),
        "pid": by.pid,
        "name": by.name.lossy(),
    });
    match change {
        FileChange::Write(bytes) => {
            (object["start"], object["end"]) = (bytes.start.into(), bytes.end.into())
        }
        FileChange::Truncate(size) => object["size"] = json!(size),
        FileChange::Rename(from) => object["from"] = from.lossy().into(),
        FileChange::Create | FileChange::Delete => {}
    }
    if let Some(clock) = clock {
        object["clock"] = clock.dated(at.time).into();
    }
    object
}
