//! `relog strace`.

use std::{
    collections::BTreeSet,
    ops::Range,
    path::{Path, PathBuf},
};

use relog_analysis::strace::{Descriptors, TraceSink, Tracing};
use relog_introspect::{
    ProcessId, Selector, signal_name,
    strace::{Line, Outcome, What},
};
use relog_replay::{Replay, Stop, Timestamp};
use serde_json::{Value, json};

use crate::{
    clock::Clock,
    error::{About, Result},
    frames::{CallStacks, SysrootArgs},
    input::{self, Course},
    jobs::JobsArgs,
    processes,
    sandbox::{Confined, Needs},
    text::{Results, seconds},
    units,
};

/// Print the system calls, signals and exits of a recording's processes
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  relog strace xz.rec\n  relog strace vm.rec --process nginx --time 4..5"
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
    /// How many bytes of each buffer to show
    #[arg(short = 's', long, value_name = "BYTES", default_value_t = 32)]
    buffer_limit: u16,
    /// Start each line with its position
    #[arg(long)]
    positions: bool,
    /// Print clock times, in UTC, in place of seconds
    #[arg(long)]
    clock: bool,
    /// Show the stack of each call, with Python, Perl and native frames
    #[arg(long)]
    stack: bool,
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
        let needs = Needs::of_reader(&self.file).keeps_answers();
        if self.stack { needs.reads_programs() } else { needs }
    }
}

pub fn run(args: Args) -> Result {
    let file = &args.file;
    let stacks = args.stack.then(|| args.sysroot.stacks()).transpose()?;
    let jobs = args.jobs.start_and_confine(file, args.needs())?;
    let recording = input::open(file)?;
    let stacks = CallStacks::new(stacks.map(|it| it.with_root_of(recording.header())));
    let clock = args.clock.then(|| Clock::of(&recording)).transpose().usage_about(file)?;
    let range = input::range(file, &recording, args.time.as_ref())?;
    let (selected, lives) = match &args.process[..] {
        [] => (None, 0..u64::MAX),
        // A process goes by its last name, which is known only at the end.
        selectors => {
            let (chosen, lives) = processes::choose(file, &recording, &jobs, selectors)?;
            (Some(chosen), lives)
        }
    };

    let tracing =
        Tracing { processes: selected, lives, range, buffer_limit: args.buffer_limit.into() };
    let mut printer = Printer {
        file,
        results: Results::new(args.json),
        positions: args.positions,
        clock,
        stacks,
        selected: tracing.processes.as_ref(),
        course: Course::Matched,
    };
    // A stack is read while the replay is at its call.
    if jobs.split(&recording) && !args.stack {
        tracing.in_segments(&recording, jobs.workers(&|_| {}), &mut printer)
    } else {
        tracing.in_one_replay(&recording, &mut printer)
    }
    .about(file)?;
    printer.results.finish().and(printer.course.result())
}

struct Printer<'a> {
    file: &'a Path,
    results: Results,
    positions: bool,
    clock: Option<Clock>,
    stacks: CallStacks,
    selected: Option<&'a BTreeSet<ProcessId>>,
    course: Course,
}

impl TraceSink for Printer<'_> {
    fn line(&mut self, line: &Line<Timestamp>, descriptors: &Descriptors) {
        let (stack, clock) = (self.stacks.take(line), self.clock.as_ref());
        self.results.print(
            || to_text(line, self.positions, clock) + &comment(descriptors) + &stack.text(),
            || stack.add_to(to_json(line, descriptors, clock)),
        );
    }

    fn divergence(&mut self, message: &str) {
        self.course = Course::after(self.file, &[message.into()]);
    }

    fn stop(&mut self, replay: &Replay, stop: &Stop) {
        self.stacks.note(replay, stop, self.selected);
    }
}

/// What to put after a call's line.
fn comment(descriptors: &Descriptors) -> String {
    let each: Vec<_> =
        descriptors.iter().map(|(number, what)| format!("{number}={what}")).collect();
    if each.is_empty() { String::new() } else { format!("  # {}", each.join(" ")) }
}

fn to_text(line: &Line<Timestamp>, with_position: bool, clock: Option<&Clock>) -> String {
    let Timestamp { position, time } = line.began;
    let time = match clock {
        Some(clock) => clock.time_of_day(time, 6),
        None => format!("{:10.6}", seconds(time)),
    };
    let text = format!("{time} {:>5} {}", line.thread, line.what);
    if with_position { format!("{position} {text}") } else { text }
}

fn to_json(line: &Line<Timestamp>, descriptors: &Descriptors, clock: Option<&Clock>) -> Value {
    let mut object = match &line.what {
        What::Call(call) => {
            let (result, error) = match &call.outcome {
                Outcome::Returned(value) => (json!(value), None),
                Outcome::Failed { name, .. } => (json!(-1), Some(name)),
                Outcome::Restarted | Outcome::Unfinished => (Value::Null, None),
            };
            json!({ "type": "call", "name": call.name, "args": call.arguments, "result": result, "error": error })
        }
        What::Signal(signal) => {
            let address = signal.address.map(|address| format!("{address:#x}"));
            json!({ "type": "signal", "name": signal_name(signal.number.into()), "address": address })
        }
        What::Exit(status) => json!({ "type": "exit", "status": status.shell_code() }),
    };
    object["time"] = seconds(line.began.time).into();
    if let Some(clock) = clock {
        object["clock"] = clock.dated(line.began.time).into();
    }
    object["position"] = line.began.position.to_string().into();
    object["pid"] = line.process.pid.into();
    object["tid"] = line.thread.0.into();
    for (number, what) in descriptors {
        object["descriptors"][number.to_string()] = what.lossy().into();
    }
    object
}
