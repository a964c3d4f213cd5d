//! A flight recorder under load for a long time, and the pauses for its checkpoints.

use std::{
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use relog_tests::{Signal, WebService, relog};

const RAM_BYTES: u64 = 1 << 30;
const CLIENTS: usize = 4;

/// Memory, disk use and checkpoint pauses of --keep-last, on a 1 GiB guest that serves nginx and CGI
#[derive(clap::Args)]
pub struct Args {
    /// How long the load runs, in seconds
    #[arg(long, default_value_t = 600)]
    seconds: u64,
    /// The window to keep, in seconds
    #[arg(long, default_value_t = 30)]
    keep_last: u64,
    /// How many windows to save and verify
    #[arg(long, default_value_t = 10)]
    saves: u32,
}

pub fn run(args: Args) {
    let length = Duration::from_secs(args.seconds);
    let service = WebService::record(|record| {
        record
            .args([format!("--memory={RAM_BYTES}"), format!("--keep-last={}", args.keep_last)])
            .env("RUST_LOG", "warn,relog_vmm::log=debug")
            .limit(length + Duration::from_secs(600))
    });
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            while start.elapsed() < length {
                service.load(CLIENTS, 10);
                service.visit("soak");
            }
        });
        sample_and_save(&service, length, args.saves);
    });
    let peak = service.recorder.peak_bytes();
    let recording = service.stop();
    println!("\nPeak memory: {} MB, with {} MB of guest RAM.", mb(peak), mb(RAM_BYTES));
    print_pauses(&recording.output.stderr);

    let saved = (1..=args.saves).map(|n| recording.path.with_added_extension(n.to_string()));
    println!("\n{:<12}{:>10}{:>10}", "window", "seconds", "MB");
    saved.chain([recording.path.clone()]).for_each(verify);
}

fn sample_and_save(service: &WebService, length: Duration, saves: u32) {
    let (recorder, folder) = (&service.recorder, service.path.parent().expect("a folder"));
    let period = length / (saves + 1);
    println!("{:<12}{:>10}{:>10}", "seconds", "memory MB", "disk MB");
    for sample in 1..=saves + 1 {
        thread::sleep(period);
        let (memory, disk) = (recorder.resident_bytes(), recorder.open_file_bytes(folder));
        println!("{:<12}{:>10}{:>10}", (period * sample).as_secs(), mb(memory), mb(disk));
        if sample <= saves {
            recorder.signal(Signal::USR1);
        }
    }
}

/// The recorder logs each pause. The first is that of the snapshot, before the guest runs.
fn print_pauses(log: &str) {
    let pause = |line: &str| line.split_once("pause_us=")?.1.parse::<f64>().ok();
    let mut pauses: Vec<_> = log.lines().filter_map(pause).skip(1).map(|us| us / 1000.0).collect();
    pauses.sort_by(f64::total_cmp);
    let longest = pauses.last().expect("there was a checkpoint");
    let (count, median) = (pauses.len(), pauses[pauses.len() / 2]);
    println!("Pause for a checkpoint: median {median:.1} ms, longest {longest:.1} ms, of {count}.");
}

fn verify(window: PathBuf) {
    relog!["verify", window].limit(Duration::from_secs(3600)).succeeds();
    let info = relog!["info", window, "--json"].json();
    let name = window.file_name().expect("a name").to_string_lossy();
    let seconds = info["duration"].as_f64().expect("a duration");
    let bytes = info["file_bytes"].as_u64().expect("a size");
    println!("{name:<12}{seconds:>10.1}{:>10}  verified", mb(bytes));
    std::fs::remove_file(window).expect("the window is ours");
}

fn mb(bytes: u64) -> u64 {
    bytes / 1_000_000
}
