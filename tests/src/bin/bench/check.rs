//! `relog check` against Valgrind, on this host's own programs.

use relog_tests::{Mode, Recording, Run, relog};

use crate::measure::{median, seconds};

const QUERIES: &str = "CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT);
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 30000)
    INSERT INTO t SELECT i, printf('name %x', i * 7919 % 10007) FROM n;
    CREATE INDEX by_name ON t (name);
    SELECT count(*) FROM t a JOIN t b USING (name)";
/// Any file of some size would do.
const INPUT: &str = "/usr/bin/sqlite3";
const JOBS: [(&str, &[&str]); 3] = [
    ("sqlite3", &[":memory:", QUERIES]),
    ("xz", &["-T1", "-6", "-c", INPUT]),
    ("xz", &["-T2", "-6", "--block-size=100000", "-c", INPUT]),
];

/// The time of `check` on a process slice, and of Valgrind's memcheck and helgrind on the same program
#[derive(clap::Args)]
pub struct Args {
    /// How often to time each; the median is printed
    #[arg(long, default_value_t = 3)]
    rounds: usize,
}

fn median_seconds(rounds: usize, run: impl Fn() -> Run) -> f64 {
    median((0..rounds.max(1)).map(|_| seconds(run())))
}

pub fn run(Args { rounds }: Args) {
    println!("{:18} {:>8} {:>8} {:>8} {:>8}", "seconds", "replay", "check", "memcheck", "helgrind");
    for (name, arguments) in JOBS {
        let program = format!("/usr/bin/{name}");
        let recording = Recording::with(Mode::Auto, |record| {
            let copies = [&program, INPUT].map(|path| format!("--copy={path}"));
            record
                .args(&copies[usize::from(program == INPUT)..])
                .args(["--", &program])
                .args(arguments)
        });
        let slice = recording.stage(&["slice", "--process", name]);
        let [replay, check] =
            ["replay", "check"].map(|verb| median_seconds(rounds, || relog![verb, slice]));
        let [memcheck, helgrind] = ["--leak-check=full", "--tool=helgrind"].map(|tool| {
            median_seconds(rounds, || Run::new("valgrind").args([tool, &program]).args(arguments))
        });
        let job = format!("{name} {}", arguments[0]);
        println!("{job:18} {replay:8.2} {check:8.2} {memcheck:8.2} {helgrind:8.2}");
    }
}
