//! What more cores and the cache of answers gain on a long recording, and what a segment costs.

use std::{path::Path, thread, time::Duration, time::Instant};

use relog_tests::{Mode, Recording, Run, relog, scratch, workloads::Suite};
use serde_json::Value;

use crate::measure::median;

const LIMIT: Duration = Duration::from_secs(4 * 3600);
const DAY: f64 = 24.0 * 3600.0;

/// `verify`, `ps` and `slice` on a recording of PostgreSQL under load, on one core and on all
#[derive(clap::Args)]
pub struct Args {
    /// How long the load lasts
    #[arg(long, default_value_t = 300)]
    seconds: u64,
    /// How often to time `verify` and a first `ps`; the medians are printed
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Leave out `verify`, which takes nearly half of the time
    #[arg(long)]
    skip_verify: bool,
}

/// The process that is sliced lives for a second, in the middle of the load. Without the `:` it
/// would be the subshell, and as old as that.
fn script(seconds: u64) -> String {
    format!(
        r#"set -e; cd "$(mktemp -d)"; chown postgres .
        export PATH=$(echo /usr/lib/postgresql/*/bin):$PATH PGHOST=127.0.0.1 PGUSER=postgres
        as="setpriv --reuid postgres --regid postgres --clear-groups"
        $as initdb -N -A trust data
        $as pg_ctl -w -D data -o "-k $PWD -c fsync=off -c dynamic_shared_memory_type=sysv" start
        pgbench -i -q -s 4
        (sleep {half}; psql -c 'SELECT pg_sleep(1)'; :) &
        pgbench -n -c 4 -T {seconds}"#,
        half = seconds / 2
    )
}

fn seconds(run: Run, cache: &Path) -> (f64, Vec<u8>) {
    let start = Instant::now();
    let output = run.env("XDG_CACHE_HOME", cache).limit(LIMIT).succeeds();
    (start.elapsed().as_secs_f64(), output.stdout)
}

/// Times a verb on one core and on all by turns, since a host's speed drifts. Returns the time on one,
/// and leaves an answer in `kept`.
fn compare_jobs(verb: &str, file: &Path, rounds: usize, kept: &Path) -> f64 {
    let time_round = |round| {
        let cache = if round == 1 { kept.into() } else { scratch("cache") };
        let (one, alone) = seconds(relog![verb, file, "--json", "--jobs=1"], &scratch("cache"));
        let (all, together) = seconds(relog![verb, file, "--json"], &cache);
        assert!(alone == together, "{verb} gives another answer with more jobs");
        eprintln!("{verb}, round {round}: {one:.1} s and {all:.1} s");
        [one, all, one / all]
    };
    let rounds: Vec<_> = (1..=rounds.max(1)).map(time_round).collect();
    let [one, all, ratio] = [0, 1, 2].map(|column| median(rounds.iter().map(|it| it[column])));
    println!("{verb:>6}: {one:.1} s on one core, {all:.1} s on all, {ratio:.2}x as fast");
    one
}

pub fn run(args: Args) {
    let script = script(args.seconds);
    let recording =
        Recording::with(Mode::Auto, |record| Suite::Services.in_root(record.limit(LIMIT), &script));
    let (file, info) = (&recording.path, recording.info());
    let duration = info["duration"].as_f64().expect("a number");
    let checkpoints: Vec<f64> = serde_json::from_value(info["checkpoints"].clone()).expect("times");
    let cores = thread::available_parallelism().map_or(1, usize::from);
    println!("{duration:.0} s in {} segments, on {cores} cores\n", checkpoints.len());

    let cache = scratch("cache");
    if !args.skip_verify {
        compare_jobs("verify", file, args.rounds, &cache);
    }
    let serial = compare_jobs("ps", file, args.rounds, &cache);
    let (again, listed) = seconds(relog!["ps", file, "--json"], &cache);
    println!("A second ps: {again:.3} s");

    let processes: Vec<Value> = serde_json::from_slice(&listed).expect("a list");
    let psql = processes.iter().find(|process| process["name"] == "psql").expect("it ran");
    let out = scratch("slice");
    let process = format!("--process={}", psql["pid"]);
    let (slice, _) = seconds(relog!["slice", file, process, "-o", out.join("psql.rec")], &cache);
    let segment = serial / checkpoints.len() as f64;
    println!("A segment among others: {segment:.1} s");
    println!("The slice of psql: {slice:.1} s, or {:.2} segments", slice / segment);

    // A task on a cluster also loads its checkpoint and translates its code anew, as this does.
    let [start, end] = [0, 1].map(|index| checkpoints[checkpoints.len() / 2 + index]);
    let range = format!("--time={:.6}..{:.6}", start + 0.001, end - 0.001);
    let (alone, _) = seconds(relog!["profile", file, range, "-o", out.join("one.folded")], &cache);
    println!("A segment of {:.1} s by itself, profiled: {alone:.1} s", end - start);
    println!(
        "At that rate a day takes {:.0} min on 100 cores.",
        DAY / (end - start) * alone / 6000.0
    );
}
