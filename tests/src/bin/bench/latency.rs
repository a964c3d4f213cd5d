//! How long a request to a recorded guest takes while the guest is busy.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use relog_tests::{
    Mode, Run, compile, connect, free_address, relog, scratch, skip_without_kvm, status_bytes,
};

/// The loop makes no system call, so only a forced exit can bring the guest back from KVM.
const SCRIPT: &str = "/echo-server & read line; (echo busy; while :; do :; done) & cat";
/// The guest's RAM beyond the heap, in MiB: little more than its kernel needs.
const SPARE_RAM: u64 = 160;

/// Round trips through a published port to a recorded guest that writes all over its heap
#[derive(clap::Args)]
pub struct Args {
    /// How long to send requests in each case
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
    /// The size of the heap, in MiB
    #[arg(long, default_value_t = 1536)]
    heap: u64,
    /// Instead, compare an idle guest with one that only computes, in each engine
    #[arg(long)]
    computing: bool,
}

pub fn run(args: Args) {
    print!("{:<16}{:>12}{:>12}{:>12}", "guest", "median ms", "99% ms", "worst ms");
    let time = Duration::from_secs(args.seconds);
    if args.computing {
        println!();
        return computing(time / 4);
    }
    println!("{:>13}{:>10}{:>16}", "checkpoints", "peak MB", "over RAM, MB");
    hot_heap("checkpoints", &[], args.heap, time);
    hot_heap("--keep-last 10s", &["--keep-last", "10s"], args.heap, time);
    println!(
        "\nThe checkpoints are those taken among the requests. The peak includes the last save."
    );
}

/// Records a guest that has `program` in its root folder, and port 7 at `address`.
fn record(folder: &Path, address: SocketAddr, program: &str, name: &str) -> Run {
    relog!["record", "-o", folder.join("vm.rec")]
        .arg(format!("--publish={address}:7"))
        .arg(format!("--copy={}:/{name}", compile(program).display()))
        .limit(Duration::from_secs(3600))
}

fn hot_heap(name: &str, options: &[&str], heap: u64, time: Duration) {
    let (folder, address, ram) = (scratch("latency"), free_address(), heap + SPARE_RAM);
    let mut recorder = record(&folder, address, "hot_heap", "hot-heap")
        .env("RUST_LOG", "relog_vmm::log=debug")
        .args(options)
        .args([format!("--memory={ram}M")])
        .args(["--", "/hot-heap", &heap.to_string(), "7"])
        .spawn();
    recorder.wait_for("listening");
    let mut stream = connect(address);
    round_trip(&mut stream);
    let before = recorder.stderr().matches("pause_us").count();
    let [median, tail, worst] = percentiles(&mut stream, time);
    let checkpoints = recorder.stderr().matches("pause_us").count() - before;
    let mut peak = recorder.peak_bytes();
    drop(stream);
    recorder.wait_until("its end", |recorder| {
        status_bytes(recorder.pid(), "VmHWM:").inspect(|&bytes| peak = bytes).is_none()
    });
    recorder.wait().with_status(0);
    fs::remove_dir_all(folder).expect("our own folder");
    let (peak, ram) = (peak as f64 / 1e6, (ram << 20) as f64 / 1e6);
    print!("{name:<16}{median:>12.2}{tail:>12.2}{worst:>12.2}");
    println!("{checkpoints:>13}{peak:>10.0}{:>16.0}", peak - ram);
}

fn computing(time: Duration) {
    for (name, mode) in [("kvm", Mode::Kvm), ("soft", Mode::Soft)] {
        if mode == Mode::Kvm && skip_without_kvm() {
            continue;
        }
        let [idle, busy] = idle_and_busy(mode, time);
        let added = std::array::from_fn(|index| busy[index] - idle[0]);
        for (state, [median, tail, worst]) in [("idle", idle), ("busy", busy), ("added", added)] {
            println!("{:<16}{median:>12.2}{tail:>12.2}{worst:>12.2}", format!("{name}, {state}"));
        }
    }
    println!("\n\"added\" is the busy guest's time less the idle guest's median.");
}

fn idle_and_busy(mode: Mode, time: Duration) -> [[f64; 3]; 2] {
    let address = free_address();
    let recorder = record(&scratch("latency"), address, "echo_server", "echo-server");
    let mut recorder = mode.apply(recorder).args(["--", "sh", "-c", SCRIPT]).spawn();
    recorder.wait_for("listening");
    let mut stream = connect(address);
    round_trip(&mut stream);
    let idle = percentiles(&mut stream, time);
    recorder.send("\n");
    recorder.wait_for("busy");
    let busy = percentiles(&mut stream, time);
    recorder.wait().with_status(0);
    [idle, busy]
}

/// The median, the 99th percentile and the worst of the round trips in `time`, in milliseconds.
fn percentiles(stream: &mut TcpStream, time: Duration) -> [f64; 3] {
    let (end, mut times) = (Instant::now() + time, Vec::new());
    while Instant::now() < end {
        // Long enough for the guest to settle, and in step with none of its timers.
        thread::sleep(Duration::from_micros(fastrand::u64(10_000..40_000)));
        times.push(round_trip(stream));
    }
    times.sort();
    [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100].as_secs_f64() * 1e3)
}

fn round_trip(stream: &mut TcpStream) -> Duration {
    let start = Instant::now();
    stream.write_all(b"?").and_then(|()| stream.read_exact(&mut [0])).expect("an echo");
    start.elapsed()
}
