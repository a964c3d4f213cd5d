//! `relog lines`.

use std::{ops::Range, path::PathBuf};

use relog_introspect::{
    RunningThread, Selector,
    scripts::{EventKind, Place},
};
use relog_replay::{Replay, ScriptFollower, Stop, Timestamp};
use serde_json::Value;

use crate::{
    error::{About, Result},
    frames, input,
    jobs::JobsArgs,
    processes,
    sandbox::{Confined, Needs},
    text::{Results, seconds},
    units,
};

/// Print each line of Python or Perl that ran
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  relog lines request.rec\n  relog lines vm.rec --process app.cgi --time 4..5"
)]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Only this process: a pid, or a name for all that have it
    #[arg(long, value_name = "P")]
    process: Vec<Selector>,
    /// Only what began in this range, such as 1.5..2, 90s.., 16:37:13..16:37:15 or @81234..@90000
    #[arg(long, value_name = "RANGE", value_parser = units::range)]
    time: Option<Range<units::When>>,
    /// Print an array of objects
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
    let range = input::range(file, &recording, args.time.as_ref())?;
    let selected = match &args.process[..] {
        [] => None,
        selectors => Some(processes::choose(file, &recording, &jobs, selectors)?.0),
    };

    // A range may begin before the first kept time, or in a gap.
    let from = relog_replay::opening_time(&recording, range.start).about(file)?;
    let mut replay = Replay::open(&recording, from).about(file)?;
    replay.require_processes().about(file)?;
    let mut course = input::Course::default();
    replay.stop_at(Some(range.start));
    while !matches!(course.run(&mut replay, file)?, Stop::Time | Stop::End) {}

    let mut follower = ScriptFollower::new(&replay, selected);
    let mut results = Results::new(args.json);
    while !replay.now().has_reached(range.end) {
        let lines =
            follower.events().iter().filter(|it| !matches!(it.kind, EventKind::Exception(_)));
        for (line, who) in lines.zip(replay.running().into_iter().cycle()) {
            let (place, now @ Timestamp { position, time }) = (&line.place, replay.now());
            results.print(
                || format!("{position} {:10.6} {:>5} {place}", seconds(time), who.thread),
                || to_json(place, now, who),
            );
        }
        if course.run_with(&mut replay, file, |replay| follower.run(replay))? == Stop::End {
            break;
        }
    }
    follower.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    results.finish().and(course.result())
}

fn to_json(place: &Place, now: Timestamp, who: RunningThread) -> Value {
    let mut object = frames::place_to_json(place);
    object["time"] = seconds(now.time).into();
    object["position"] = now.position.to_string().into();
    object["pid"] = who.process.pid.into();
    object["tid"] = who.thread.0.into();
    object
}
