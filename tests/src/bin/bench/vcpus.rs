//! What more vCPUs cost.

use relog_tests::{Mode, Recording, compile, relog, scratch, workloads::START};

use crate::{
    log_rate::cost,
    measure::{measure, median},
};

/// Each prints one line.
const JOBS: [(&str, &str); 4] = [
    ("two xz", "for i in 1 2; do /usr/bin/xz -6 -T1 </input | wc -c & done | uniq"),
    ("xz -T2", "/usr/bin/xz -6 -T2 --block-size=1M </input | wc -c"),
    ("pipelines", "for i in $(seq 300); do echo $i | cat | wc -c; done | tail -1"),
    ("one spinlock", "spinlock"),
];

/// Jobs with several threads or processes on more vCPUs against one, and the log of 16 idle ones
#[derive(clap::Args)]
pub struct Args {
    /// The numbers of vCPUs to compare with one
    #[arg(long, value_delimiter = ',', default_values_t = [2, 4])]
    cpus: Vec<u8>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// How long the idle guest sleeps, in seconds
    #[arg(long, default_value_t = 30)]
    idle: u32,
}

pub fn run(args: Args) {
    for (name, job) in JOBS {
        let seconds = |cpus| median((0..args.rounds).map(|_| record(job, cpus)));
        let alone = seconds(1);
        print!("{name:<14} 1 vCPU {alone:5.2} s");
        args.cpus.iter().for_each(|&cpus| print!("   {cpus} vCPUs {:4.2}x", seconds(cpus) / alone));
        println!();
    }
    let sleep = |seconds: u32| {
        let guest = ["--cpus=16", "--", "sleep", &seconds.to_string()];
        cost(&Recording::with(Mode::Auto, |record| record.args(guest)))
    };
    // The first seconds after a boot are not idle.
    let ([start, start_bytes], [end, end_bytes]) = (sleep(2), sleep(2 + args.idle));
    println!("16 idle vCPUs log {:.0} bytes a second.", (end_bytes - start_bytes) / (end - start));
}

/// The seconds that a job takes to record.
fn record(job: &str, cpus: u8) -> f64 {
    let file = scratch("vcpus").join("vm.rec");
    let spinlock = format!("--copy={}:/bin/", compile("vcpus/spinlock").display());
    let script = format!("seq 400000 >/input; echo {START}; {job}");
    let guest =
        [&format!("--cpus={cpus}"), "--copy=/usr/bin/xz", &spinlock, "--", "sh", "-c", &script];
    measure(relog!["record", "-o", file].args(guest)).work
}
