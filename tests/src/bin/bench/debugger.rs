//! How fast the real gdb gets around a long slice.

use std::{path::Path, time::Instant};

use relog_tests::{Mode, Recording, compile, relog};

/// About how many instructions `spin` runs for each million rounds.
const MILLION_ROUNDS: f64 = 77e6;

/// The time to gdb's prompt, the cost of breakpoints and watchpoints, and of a step backwards
#[derive(clap::Args)]
pub struct Args {
    /// The length of the slice, in billions of instructions
    #[arg(long, default_value_t = 10.0)]
    billions: f64,
}

/// Runs `setup` in gdb, and returns the seconds that each of the `timed` commands takes.
fn time_in_gdb(slice: &Path, setup: &[&str], timed: &[&str]) -> Vec<f64> {
    let timer = |command: &&str| {
        format!(
            "python import time; start = time.monotonic(); gdb.execute({command:?}); \
             print('seconds:', time.monotonic() - start)"
        )
    };
    let commands = setup.iter().map(ToString::to_string).chain(timed.iter().map(timer));
    let gdb = relog!["debug", slice, "--", "-nx", "-batch"].env("DEBUGINFOD_URLS", "");
    let output = gdb.args(commands.flat_map(|command| ["-ex".into(), command])).succeeds();
    let text = output.text();
    let seconds = text.lines().filter_map(|line| line.strip_prefix("seconds: ")?.parse().ok());
    let seconds: Vec<f64> = seconds.collect();
    assert_eq!(seconds.len(), timed.len(), "{output}");
    seconds
}

pub fn run(args: Args) {
    let millions = (args.billions * 1e9 / MILLION_ROUNDS).ceil();
    let program = compile("debug/spin");
    let recording = Recording::with(Mode::Auto, |record| {
        record.arg("--copy").arg(&program).arg("--").arg(&program).arg(millions.to_string())
    });
    let slice = recording.stage(&["slice", "--process", "spin"]);
    let instructions = &relog!["verify", slice, "--json"].json()["instructions"];

    let start = Instant::now();
    relog!["replay", slice].succeeds();
    let plain = start.elapsed().as_secs_f64();
    println!("plain replay of {instructions} instructions: {plain:.2} s");

    let start = Instant::now();
    time_in_gdb(&slice, &["info registers rip"], &[]);
    println!("starting gdb, to its prompt and out again: {:.2} s", start.elapsed().as_secs_f64());

    for (what, setup) in [
        ("nothing set", "echo"),
        ("a breakpoint that is not hit", "break never"),
        ("a watchpoint that is not hit", "watch cold[0]"),
        ("the same beside a variable that is written all the time", "watch hot.beside"),
    ] {
        let seconds = time_in_gdb(&slice, &["tbreak main", "continue", setup], &["continue"])[0];
        println!("continue, {what}: {:.2}x", seconds / plain);
    }

    let middle = format!("monitor goto @{}", instructions.as_u64().expect("a count") / 2);
    for (place, setup) in [("the end", &["continue"][..]), ("the middle", &["continue", &middle])] {
        let mut steps = time_in_gdb(&slice, setup, &["reverse-stepi"; 201]);
        steps.sort_by(f64::total_cmp);
        let (median, longest) = (steps[100] * 1e3, steps[200] * 1e3);
        println!("reverse-stepi at {place}: median {median:.2} ms, longest {longest:.1} ms");
    }

    let seconds = time_in_gdb(&slice, &["continue", "break main"], &["reverse-continue"])[0];
    println!("reverse-continue through the whole slice: {:.2}x", seconds / plain);
}
