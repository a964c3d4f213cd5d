//! What `files`, `cat` and `lineage` cost, on the server with Heartbleed's bug.

use std::{
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use relog_tests::{Heartbeat, Run, relog, scratch, status_bytes};

use crate::measure::median;

/// The time of `files`, `cat` and `lineage` as multiples of a replay's, and their peak memory
#[derive(clap::Args)]
pub struct Args {
    /// How many requests each recording has
    #[arg(long, value_delimiter = ',', default_values_t = [1000, 10_000])]
    requests: Vec<usize>,
    /// How often to run each; the median is printed
    #[arg(long, default_value_t = 3)]
    rounds: usize,
}

/// The seconds that a run takes with no answer in the cache, and its peak memory in MiB.
fn cost(run: Run) -> [f64; 2] {
    let mut command = run.env("XDG_CACHE_HOME", scratch("cache")).into_command();
    let (start, mut memory) = (Instant::now(), 0);
    let mut child = command.stdout(Stdio::null()).spawn().expect("relog starts");
    loop {
        memory = status_bytes(child.id(), "VmHWM:").unwrap_or(memory);
        if let Some(status) = child.try_wait().expect("it is our child") {
            assert!(status.success(), "{command:?} ended with {status}");
            return [start.elapsed().as_secs_f64(), (memory >> 20) as f64];
        }
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn run(args: Args) {
    for requests in args.requests {
        let server = Heartbeat::record(requests);
        let file = &server.recording.path;
        let (database, leak) = (
            format!("--from=file:{}", Heartbeat::DATABASE),
            format!("--of=sent:{}", server.leaks[2].0),
        );
        let questions = [
            &["replay"][..],
            &["files"],
            &["cat", Heartbeat::DATABASE],
            &["lineage", &database, "--linkage=copy"],
            &["lineage", &database],
            &["lineage", &leak, "--linkage=copy"],
            &["lineage", &leak],
        ];
        // The questions take turns, so that a change in the host's load hits them all alike.
        let ask = |question: &[&str]| cost(relog![question[0], file].args(&question[1..]));
        let rounds: Vec<_> = (0..args.rounds.max(1)).map(|_| questions.map(ask)).collect();
        let medians =
            |row: usize| [0, 1].map(|column| median(rounds.iter().map(|round| round[row][column])));

        println!("{requests} requests, {} MiB of RAM:", Heartbeat::MEMORY);
        let [replay, _] = medians(0);
        for (row, question) in questions.iter().enumerate() {
            let [seconds, memory] = medians(row);
            let (ratio, question) = (seconds / replay, question.join(" "));
            println!("{seconds:8.2} s {ratio:5.1}x {memory:5.0} MiB  {question}");
        }
    }
}
