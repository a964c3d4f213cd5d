//! How much longer a request takes when the guest is busy computing.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

use relog_tests::{Mode, compile, connect, free_address, relog, scratch, skip_without_kvm};

/// The loop makes no system call, so only a forced exit can bring the guest back from KVM.
const SCRIPT: &str = "/echo-server & read line; (echo busy; while :; do :; done) & cat";

/// Round trips through a published port to a recorded guest, first idle and then computing
#[derive(clap::Args)]
pub struct Args {
    /// How many requests to time in each state
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u32).range(1..))]
    requests: u32,
}

pub fn run(args: Args) {
    println!("{:<14}{:>12}{:>12}{:>12}", "guest", "median ms", "99% ms", "worst ms");
    for (name, mode) in [("kvm", Mode::Kvm), ("soft", Mode::Soft)] {
        if mode == Mode::Kvm && skip_without_kvm() {
            continue;
        }
        let [idle, busy] = measure(mode, args.requests);
        let added = std::array::from_fn(|index| busy[index] - idle[0]);
        for (state, [median, tail, worst]) in [("idle", idle), ("busy", busy), ("added", added)] {
            println!("{:<14}{median:>12.2}{tail:>12.2}{worst:>12.2}", format!("{name}, {state}"));
        }
    }
    println!("\n\"added\" is the busy guest's time less the idle guest's median.");
}

fn measure(mode: Mode, requests: u32) -> [[f64; 3]; 2] {
    let address = free_address();
    let mut recorder = mode
        .apply(relog!["record", "-o", scratch("latency").join("vm.rec")])
        .arg(format!("--publish={address}:7"))
        .arg(format!("--copy={}:/echo-server", compile("echo_server").display()))
        .args(["--", "sh", "-c", SCRIPT])
        .limit(Duration::from_secs(300 + u64::from(requests)))
        .spawn();
    recorder.wait_for("listening");
    let mut stream = connect(address);
    round_trip(&mut stream);
    let idle = percentiles(&mut stream, requests);
    recorder.send("\n");
    recorder.wait_for("busy");
    let busy = percentiles(&mut stream, requests);
    recorder.wait().with_status(0);
    [idle, busy]
}

/// The median, the 99th percentile and the worst of some round trips, in milliseconds.
fn percentiles(stream: &mut TcpStream, requests: u32) -> [f64; 3] {
    let timed = |_| {
        // Long enough for the guest to settle, and in step with none of its timers.
        thread::sleep(Duration::from_micros(fastrand::u64(10_000..40_000)));
        round_trip(stream)
    };
    let mut times: Vec<_> = (0..requests).map(timed).collect();
    times.sort();
    [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100].as_secs_f64() * 1e3)
}

fn round_trip(stream: &mut TcpStream) -> Duration {
    let start = Instant::now();
    stream.write_all(b"?").and_then(|()| stream.read_exact(&mut [0])).expect("an echo");
    start.elapsed()
}
