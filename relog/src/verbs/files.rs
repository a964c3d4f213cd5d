//! `relog files`.

use std::path::PathBuf;

use relog_analysis::files::{FileChange, FileEvent, file_events};
use serde_json::{Value, json};

use crate::{
    clock::Clock,
    error::{About, Result},
    input,
    progress::Progress,
    sandbox::{Confined, Needs},
    text::{Results, seconds},
    unseen,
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
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file)
    }
}

pub fn run(args: Args) -> Result {
    let file = &args.file;
    let recording = input::open(file)?;
    let clock = args.clock.then(|| Clock::of(&recording)).transpose().usage_about(file)?;
    let progress = Progress::over("following files", &recording);
    let mut listing = file_events(&recording, &mut |time| progress.set(time)).about(file)?;
    drop(progress);
    unseen::warn(file, &listing.unseen);
    if !args.json {
        listing.items.dedup_by(join_writes);
    }
    let (mut results, clock) = (Results::new(args.json), clock.as_ref());
    for event in &listing.items {
        results.print(|| to_text(event, clock), || to_json(event, clock));
    }
    results.finish()
}

/// Makes a write part of the `earlier` one if it goes on where that ended, and says whether it did.
fn join_writes(later: &mut FileEvent, earlier: &mut FileEvent) -> bool {
    let (FileChange::Write(first), FileChange::Write(second)) =
        (&mut earlier.change, &later.change)
    else {
        return false;
    };
    let goes_on = first.end == second.start && earlier.path == later.path && earlier.by == later.by;
    if goes_on {
        (first.end, earlier.at) = (second.end, later.at);
    }
    goes_on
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
