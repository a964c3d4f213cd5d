//! How fast the log grows, and how fast an idle guest replays.

use std::time::Instant;

use relog_tests::{
    Mode, Recording, relog,
    workloads::{self, WORKLOADS},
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

/// What a recording costs. The figures of a bare boot are subtracted from all others.
struct Cost {
    seconds: f64,
    /// Without snapshot, checkpoints and disk blocks. None of these guests has a network.
    event_bytes: f64,
    checkpoint_bytes: f64,
}

impl Cost {
    fn of(recording: &Recording) -> Self {
        let info = relog!["info", recording.path, "--json"].json();
        let number = |pointer| info.pointer(pointer).and_then(|n| n.as_f64()).expect("a number");
        Self {
            seconds: number("/duration"),
            event_bytes: number("/bytes/events"),
            checkpoint_bytes: number("/bytes/checkpoints"),
        }
    }

    fn print(&self, name: &str, boot: &Self) {
        let seconds = self.seconds - boot.seconds;
        let events = (self.event_bytes - boot.event_bytes) / seconds;
        let checkpoints = (self.checkpoint_bytes - boot.checkpoint_bytes) / seconds;
        println!("{name:<10}{seconds:>10.1}{events:>14.0}{checkpoints:>18.0}");
    }
}

pub fn run(args: Args) {
    println!("{:<10}{:>10}{:>14}{:>18}", "guest", "seconds", "events B/s", "checkpoints B/s");
    let sleep = |seconds: u32| Recording::of_script(Mode::Auto, &[], &format!("sleep {seconds}"));
    let (boot, idle) = (sleep(0), sleep(args.idle));
    Cost::of(&idle).print("idle", &Cost::of(&boot));
    if !args.workloads.is_empty() {
        let boot = Cost::of(&in_debian("true"));
        for name in &args.workloads {
            Cost::of(&in_debian(&workloads::command(name))).print(name, &boot);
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

fn in_debian(command: &str) -> Recording {
    Recording::with(Mode::Auto, |record| workloads::in_debian(record, command))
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
