//! How fast the log grows, and how fast an idle guest replays.

use std::time::Instant;

use relog_tests::{
    Mode, Recording, relog,
    workloads::{Suite, WORKLOADS},
};

/// Bytes of log a second, idle and under each workload, and the speed of an idle replay
#[derive(clap::Args)]
pub struct Args {
    /// How long the idle guest sleeps, in seconds
    #[arg(long, default_value_t = 60)]
    idle: u32,
    /// The workloads to record
    #[arg(long, value_delimiter = ',', num_args = 0.., default_values = WORKLOADS)]
    workloads: Vec<String>,
}

/// A recording's seconds, and its bytes apart from snapshot, checkpoints and disk blocks.
pub fn cost(recording: &Recording) -> [f64; 2] {
    let info = relog!["info", recording.path, "--json"].json();
    [&info["duration"], &info["bytes"]["events"]].map(|number| number.as_f64().expect("a number"))
}

/// Prints what `recording` costs beyond a bare boot.
fn print_rate(name: &str, recording: &Recording, boot: &Recording) {
    let ([seconds, bytes], [boot_seconds, boot_bytes]) = (cost(recording), cost(boot));
    let seconds = seconds - boot_seconds;
    println!("{name:<10}{seconds:>10.1}{:>16.0}", (bytes - boot_bytes) / seconds);
}

pub fn run(args: Args) {
    println!("{:<10}{:>10}{:>16}", "guest", "seconds", "bytes a second");
    let sleep = |seconds: u32| Recording::of_script(Mode::Auto, &[], &format!("sleep {seconds}"));
    let (boot, idle) = (sleep(0), sleep(args.idle));
    print_rate("idle", &idle, &boot);
    if !args.workloads.is_empty() {
        let boot = Recording::with(Mode::Auto, |record| Suite::Workloads.in_root(record, "true"));
        for name in &args.workloads {
            print_rate(
                name,
                &Recording::with(Mode::Auto, |record| Suite::Workloads.in_guest(record, name)),
                &boot,
            );
        }
    }
    let (boot, whole) = (replay_seconds(&boot), replay_seconds(&idle));
    let speed = |seconds: f64| f64::from(args.idle) / seconds.max(0.001);
    println!(
        "\nReplaying {} idle seconds: {whole:.2} s, of which the boot takes {boot:.2} s. That is \
         {:.0}x real time, or {:.0}x without the boot.",
        args.idle,
        speed(whole),
        speed(whole - boot)
    );
}

/// The best of three.
fn replay_seconds(recording: &Recording) -> f64 {
    let once = |_| {
        let start = Instant::now();
        relog!["verify", recording.path].succeeds();
        start.elapsed().as_secs_f64()
    };
    (0..3).map(once).fold(f64::INFINITY, f64::min)
}
