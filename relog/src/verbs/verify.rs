//! `relog verify`.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use relog_recording::{Origin, Reader, Version};
use relog_replay::{Loss, Report};
use serde_json::{Value, json};

use crate::{
    error::{Error, Result},
    input,
    jobs::{Jobs, JobsArgs},
    progress::Progress,
    sandbox::{Confined, Needs},
    text::{self, seconds},
};

/// Replay a recording quietly, checking everything, and list what is lost
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog verify vm.rec")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    jobs: JobsArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file)
    }
}

pub fn run(args: Args) -> Result {
    let jobs = args.jobs.start_and_confine(&args.file, args.needs())?;
    let Args { file, json, .. } = args;
    let examined = examine(&file, &jobs);
    if json {
        text::print_json(&to_json(&file, &examined))?;
    }
    let report = examined?;
    if report.faults.is_empty() {
        if !json {
            println!("{}: ok, {} instructions", file.display(), report.instructions);
        }
        return Ok(());
    }
    print_faults(&file, &report);
    let name = file.display();
    if !report.lost.is_empty() && is_original_of_version_1(&file) {
        eprintln!(
            "relog: {name}: the first release could send a JIT's rewritten call to its old \
             target; repair recovers the intervals that diverge for that reason"
        );
    }
    let rest = if report.lost.is_empty() { "all of it replays" } else { "anything else replays" };
    Err(Error::failure(format_args!(
        "{name}: {rest}; write that out with: relog repair {name} -o OUT"
    )))
}

fn is_original_of_version_1(file: &Path) -> bool {
    Reader::open_tolerant(file, |_| {})
        .is_ok_and(|it| it.version() == Version::V1 && it.header().origin == Origin::Original)
}

fn examine(file: &Path, jobs: &Jobs) -> Result<Report> {
    let recording = input::open_to_examine(file)?;
    let bar = Progress::over("verifying", &recording);
    jobs.run(file, bar, |workers| relog_analysis::verify(&recording, workers))
}

/// Says on standard error what is wrong with a file, and what that costs.
pub(super) fn print_faults(file: &Path, report: &Report) {
    for fault in &report.faults {
        eprintln!("relog: {}: {fault}", file.display());
    }
    for loss in &report.lost {
        let (start, end) = (seconds(loss.start), seconds(loss.end));
        eprintln!("relog: {}: lost from {start:.6} s to {end:.6} s", file.display());
    }
}

fn to_json(file: &Path, examined: &Result<Report>) -> Value {
    let (errors, lost): (Vec<_>, _) = match examined {
        Ok(report) if report.faults.is_empty() => {
            return json!({ "ok": true, "instructions": report.instructions, "lost": [] });
        }
        Ok(Report { faults, lost, .. }) => {
            let named = faults.iter().map(|fault| format!("{}: {fault}", file.display()));
            (named.collect(), lost.iter().map(loss_to_json).collect())
        }
        Err(error) => (error.message.iter().cloned().collect(), total_loss(file, error)),
    };
    json!({
        "ok": false,
        "instructions": null,
        "error": errors.first(),
        "errors": errors,
        "lost": lost,
    })
}

/// The loss of a file whose replay cannot start, if it says what it covered.
fn total_loss(file: &Path, error: &Error) -> Vec<Value> {
    let Ok(recording) = Reader::open_tolerant(file, |_| {}) else { return Vec::new() };
    let Range { start, end } = recording.summary().extent();
    let reason = error.message.clone().unwrap_or_default();
    vec![loss_to_json(&Loss { start, end, start_position: None, end_position: None, reason })]
}

fn loss_to_json(loss: &Loss) -> Value {
    json!({
        "start": seconds(loss.start),
        "end": seconds(loss.end),
        "start_position": loss.start_position.map(|position| position.to_string()),
        "end_position": loss.end_position.map(|position| position.to_string()),
        "reason": loss.reason,
    })
}
