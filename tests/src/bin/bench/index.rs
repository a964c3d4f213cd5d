//! What the history index costs, and how fast it answers.

use std::time::Instant;

use relog_tests::{Mode, Recording, Run, compile, relog, scratch};

/// The time to index a slice as a multiple of a plain replay's, the index's size, and query times
#[derive(clap::Args)]
pub struct Args {
    /// The slice's length, in millions of instructions, roughly
    #[arg(long, default_value_t = 10_000)]
    millions: u64,
}

fn seconds(run: Run) -> f64 {
    let start = Instant::now();
    run.succeeds();
    start.elapsed().as_secs_f64()
}

pub fn run(args: Args) {
    let program = compile("history/busy");
    let script = format!("busy {}", args.millions);
    let recording = Recording::of_script(Mode::Auto, std::slice::from_ref(&program), &script);
    let slice = recording.stage(&["slice", "--process", "busy"]);
    let instructions = &relog!["verify", slice, "--json"].json()["instructions"];

    let database = scratch("index").join("busy.db");
    let replay = seconds(relog!["verify", slice]);
    let index = seconds(relog!["index", slice, "-o", database]);
    let megabytes = database.metadata().expect("the index exists").len() as f64 / 1e6;
    println!("{instructions} instructions: replay {replay:.2} s, index {index:.2} s");
    println!("Indexing takes {:.1}x a replay, and writes {megabytes:.1} MB.\n", index / replay);

    let sysroot = program.parent().expect("a folder");
    for (question, target, what) in [
        ("last-write", "progress:8", "written in every round"),
        ("last-write", "keys:4", "in an array that is written all the time"),
        ("last-write", "progress+8:8", "written once, beside a busy variable"),
        ("writes", "progress+8:8", "the same"),
        ("calls", "rare", "called once, in a busy page"),
    ] {
        let ask = |_| seconds(relog!["query", database, question, target, "--sysroot", sysroot]);
        let mut times: Vec<f64> = (0..9).map(ask).collect();
        times.sort_by(f64::total_cmp);
        println!("{:>6.1} ms  {question} {target} ({what})", 1e3 * times[times.len() / 2]);
    }
}
