//! `relog check`.

use std::{fmt::Write, path::PathBuf};

use relog_analysis::check::{self, Finding, Kind, Relation, Scene, Selection};
use relog_introspect::Selector;
use serde_json::{Value, json};

use crate::{
    error::{About, Error, FAILURE, Result},
    frames::{self, SysrootArgs},
    input,
    jobs::JobsArgs,
    processes,
    progress::Progress,
    sandbox::{Confined, Needs},
    text::{Results, seconds},
};

/// Find memory errors, leaks and data races, in programs that were built as usual
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  relog check server.rec\n  relog check vm.rec --process nginx --json"
)]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Only this process: a pid, or a name for all that have it
    #[arg(long, value_name = "P")]
    process: Vec<Selector>,
    #[command(flatten)]
    sysroot: SysrootArgs,
    /// Print an array of objects
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    jobs: JobsArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file).reads_programs().keeps_answers()
    }
}

pub fn run(args: Args) -> Result {
    let (file, stacks) = (&args.file, args.sysroot.stacks()?);
    let jobs = args.jobs.start_and_confine(file, args.needs())?;
    let recording = input::open(file)?;
    let mut stacks = stacks.with_root_of(recording.header());
    let mut selection = None;
    if !args.process.is_empty() {
        let table = processes::scan(file, &recording, &jobs)?.0.table();
        let selected =
            table.select(&args.process).map_err(|it| processes::select_error(file, it))?;
        selection = Some(Selection::new(&table, selected));
    }

    let progress = Progress::over("checking", &recording);
    let report =
        check::check(&recording, selection.as_ref(), &mut stacks, &|time| progress.set(time));
    drop(progress);
    let report = report.about(file)?;
    report.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    let mut results = Results::new(args.json);
    for finding in &report.findings {
        results.print(|| to_text(finding), || to_json(finding));
    }
    results.finish()?;
    if !report.has_checked {
        return Err("nothing was checked, as no process has a C library whose symbols were found")
            .about(file);
    }
    if report.findings.is_empty() { Ok(()) } else { Err(Error::silent(FAILURE)) }
}

fn to_text(finding: &Finding) -> String {
    let scene = |Scene { at, thread, frames }: &Scene| {
        let (time, pid, frames) = (seconds(at.time), thread.process.pid, frames::to_text(frames));
        format!(
            "at {} ({time:.6}s), in process {pid}, thread {}{frames}",
            at.position, thread.thread
        )
    };
    let mut text = format!("{}: {}", finding.kind.name(), finding.description);
    if finding.count > 1 {
        _ = write!(text, " ({} times)", finding.count);
    }
    if finding.kind == Kind::Leak {
        let (lost, allocation) = (finding.lost_bytes, scene(&finding.scene));
        return format!("{text}; {lost} bytes are lost in all\n  allocated {allocation}\n");
    }
    _ = write!(text, "\n  {}", scene(&finding.scene));
    for (relation, related) in &finding.related {
        let verb = match relation {
            Relation::Allocation => "allocated",
            Relation::Release => "freed",
            Relation::Access => "the other access",
        };
        _ = write!(text, "\n  {verb} {}", scene(related));
    }
    text + "\n"
}

fn to_json(finding: &Finding) -> Value {
    let scene = |kind: &str, Scene { at, thread, frames }: &Scene| {
        json!({
            "kind": kind,
            "time": seconds(at.time),
            "position": at.position.to_string(),
            "pid": thread.process.pid,
            "tid": thread.thread.0,
            "frames": frames::to_json(frames),
        })
    };
    let mut object = scene(finding.kind.name(), &finding.scene);
    object["description"] = finding.description.as_str().into();
    object["count"] = finding.count.into();
    object["related"] = finding.related.iter().map(|(how, it)| scene(how.name(), it)).collect();
    if finding.kind == Kind::Leak {
        object["bytes"] = finding.lost_bytes.into();
    }
    object
}
