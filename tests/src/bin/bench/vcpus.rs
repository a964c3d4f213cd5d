//! What more vCPUs cost.

use std::{fs, path::Path};

use relog_tests::{Mode, Recording, compile, relog, scratch, workloads::START};

use crate::{
    log_rate::cost,
    measure::{measure, median},
};

/// Each prints one line. /input has 12 MB of text.
const JOBS: [(&str, &str); 5] = [
    (
        "two-xz",
        "for i in 1 2; do head -c 5000000 /input | /usr/bin/xz -6 -T1 | wc -c & done | uniq",
    ),
    ("xz-T2", "/usr/bin/xz -6 -T2 --block-size=3000000 </input | wc -c"),
    ("one-page", "fight 400000000"),
    ("spinlock", "spinlock"),
    ("pipelines", "for i in $(seq 300); do echo $i | cat | wc -c; done | tail -1"),
];
const INPUT_BYTES: usize = 12_000_000;

/// Jobs with several threads or processes on more vCPUs against one, and the log of 16 idle ones
#[derive(clap::Args)]
pub struct Args {
    /// The numbers of vCPUs to compare with one
    #[arg(long, value_delimiter = ',', default_values_t = [2, 4])]
    cpus: Vec<u8>,
    /// The jobs to run
    #[arg(long, value_delimiter = ',', default_values = JOBS.map(|job| job.0), value_parser = JOBS.map(|job| job.0))]
    jobs: Vec<String>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// How long the idle guest sleeps, in seconds; 0 leaves it out
    #[arg(long, default_value_t = 30)]
    idle: u32,
}

pub fn run(args: Args) {
    let input = scratch("vcpus").join("input");
    fs::write(&input, words()).expect("a writable folder");
    let counts: Vec<u8> = [1].into_iter().chain(args.cpus).collect();
    for (name, job) in JOBS.into_iter().filter(|job| args.jobs.iter().any(|name| name == job.0)) {
        // The counts take turns, so that a change in the host's load hits them all alike.
        let round = |_| counts.iter().map(|&cpus| record(job, &input, cpus)).collect();
        let rounds: Vec<Vec<f64>> = (0..args.rounds).map(round).collect();
        let seconds = |column: usize| median(rounds.iter().map(|round| round[column]));
        print!("{name:<10} 1 vCPU {:5.2} s", seconds(0));
        for (column, cpus) in counts.iter().enumerate().skip(1) {
            print!("   {cpus} vCPUs {:4.2}x as fast", seconds(0) / seconds(column));
        }
        println!();
    }
    if args.idle == 0 {
        return;
    }
    let sleep = |seconds: u32| {
        let guest = ["--cpus=16", "--", "sleep", &seconds.to_string()];
        cost(&Recording::with(Mode::Auto, |record| record.args(guest)))
    };
    // The first seconds after a boot are not idle.
    let ([start, start_bytes], [end, end_bytes]) = (sleep(2), sleep(2 + args.idle));
    println!("16 idle vCPUs log {:.0} bytes a second.", (end_bytes - start_bytes) / (end - start));
}

/// Text of the kind that the workload `xz` compresses.
fn words() -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(1);
    let word =
        |number| format!("w{:x}{}", rng.u32(..5003), if number % 12 == 0 { '\n' } else { ' ' });
    (1..).map(word).flat_map(String::into_bytes).take(INPUT_BYTES).collect()
}

/// The seconds that a job takes to record.
fn record(job: &str, input: &Path, cpus: u8) -> f64 {
    let file = scratch("vcpus").join("vm.rec");
    let programs = ["vcpus/spinlock", "vcpus/fight"].map(compile);
    let record = relog!["record", "-o", file, "--memory=1G", "--copy=/usr/bin/xz"]
        .args(programs.map(|program| format!("--copy={}:/bin/", program.display())))
        .args([format!("--copy={}:/input", input.display()), format!("--cpus={cpus}")]);
    measure(record.args(["--", "sh", "-c", &format!("echo {START}; {job}")])).work
}
