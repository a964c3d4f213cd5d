//! `relog strace`.

use std::{collections::BTreeSet, ops::Range, path::PathBuf};

use relog_cpu::{Trap, VirtAddr};
use relog_introspect::{
    ProcessId, Selector, signal_name,
    strace::{Line, Outcome, Tracer, What},
};
use relog_recording::Version;
use relog_replay::{Moment, Replay, Stop, Timestamp, opening_time};
use serde_json::{Value, json};

use crate::{
    clock::Clock,
    descriptors::Descriptors,
    error::{About, Result},
    frames::{CallStacks, SysrootArgs},
    input,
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
    let mut stacks = CallStacks::new(stacks.map(|it| it.with_root_of(recording.header())));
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

    let from = opening_time(&recording, range.start).about(file)?;
    let from = from.max(lives.start.saturating_sub(1));
    let mut replay = Replay::open(&recording, from).about(file)?;
    replay.require_processes().about(file)?;
    let mut tracer = Tracer::new(args.buffer_limit.into());
    // Redaction kept no calls in its cuts before format version 2.
    let is_redacted = recording.header().stages.iter().any(|stage| stage.starts_with("redact "));
    if is_redacted && recording.version() != Version::V1 {
        tracer.expect_redaction();
    }
    let mut descriptors = Descriptors::new(&replay);
    let mut results = Results::new(args.json);
    let mut course = input::Course::default();
    let last = loop {
        let stop = course.run(&mut replay, file)?;
        let is_over = is_past(replay.now(), range.end) || replay.time() > lives.end;
        let ended = matches!(stop, Stop::End) || is_over;
        if ended {
            tracer.interrupt();
        } else {
            trace(&mut tracer, &mut descriptors, &replay, &stop, selected.as_ref());
        }
        for line in tracer.lines() {
            let described = descriptors.take(&replay, &line);
            let stack = stacks.take(&line);
            if line.began.has_reached(range.start) && !line.began.has_reached(range.end) {
                let clock = clock.as_ref();
                results.print(
                    || to_text(&line, args.positions, clock) + &described.comment() + &stack.text(),
                    || stack.add_to(described.add_to(to_json(&line, clock))),
                );
            }
        }
        if replay.now().has_reached(range.start) {
            stacks.note(&replay, &stop, selected.as_ref());
        }
        if ended {
            break stop;
        }
    };
    if let (Stop::End, Moment::Position(position)) = (last, range.start)
        && replay.position() < position
    {
        return Err(relog_replay::Error::AfterEnd { position, end: replay.position() }).about(file);
    }
    results.finish().and(course.result())
}

fn is_past(now: Timestamp, moment: Moment) -> bool {
    match moment {
        Moment::Time(time) => now.time > time,
        Moment::Position(position) => now.position > position,
    }
}

/// Tells the tracer about a stop, if it concerns a selected process.
fn trace(
    tracer: &mut Tracer<Timestamp>,
    descriptors: &mut Descriptors,
    replay: &Replay,
    stop: &Stop,
    selected: Option<&BTreeSet<ProcessId>>,
) {
    let wanted = |process| selected.is_none_or(|selected| selected.contains(&process));
    let running = replay.running().filter(|running| wanted(running.process));
    let memory = |at: VirtAddr, bytes: &mut [u8]| {
        let tables = running.and_then(|running| replay.page_tables(running.process));
        tables.filter(|_| !at.is_high()).map_or(0, |tables| replay.read(tables, at, bytes))
    };
    let registers = replay.cpu().registers();
    match (stop, running) {
        (Stop::Entering(Trap::Syscall), Some(who)) => {
            descriptors.enter(replay, who.thread);
            tracer.enter(replay.now(), who, registers, &memory)
        }
        (Stop::Returned | Stop::Stitched, Some(who)) => tracer.resume(who, registers, &memory),
        (Stop::Process(event), _) if wanted(event.process) => tracer.event(replay.now(), event),
        (Stop::Gap(times), _) if times.is_empty() => tracer.skip(),
        (Stop::Gap(_), _) => tracer.interrupt(),
        _ => {}
    }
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

fn to_json(line: &Line<Timestamp>, clock: Option<&Clock>) -> Value {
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
    object
}
