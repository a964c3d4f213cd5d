//! How small slices are, and what they cost.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use relog_tests::{Mode, Recording, Run, WebService, compile, relog, scratch, status_bytes};

const MIB: u64 = 1 << 20;

/// Pruning and slicing a warm nginx guest, the last second of a crash, and the end of a long recording
#[derive(clap::Args)]
pub struct Args {
    /// The parts to run
    #[arg(long, value_delimiter = ',', default_value = "web,crash,compute,length")]
    parts: Vec<Part>,
    /// The web guest's RAM in MiB, three quarters of which are filled
    #[arg(long, default_value_t = 1024)]
    memory: u64,
    /// How many seconds are sliced; the short recording is twice as long
    #[arg(long, default_value_t = 5)]
    seconds: u64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    Web,
    Crash,
    Compute,
    Length,
}

pub fn run(args: Args) {
    for part in &args.parts {
        match part {
            Part::Web => web(&args),
            Part::Crash => crash(),
            Part::Compute => compute(),
            Part::Length => length(&args),
        }
    }
}

/// A finished stage.
struct Cost {
    output: PathBuf,
    seconds: f64,
    peak_megabytes: f64,
}

fn stage(input: &Path, arguments: &[&str]) -> Cost {
    let output = scratch(arguments[0]).join("out.rec");
    let (seconds, peak_megabytes) =
        time(relog![arguments[0], input, "-o", output].args(&arguments[1..]));
    Cost { output, seconds, peak_megabytes }
}

fn time(run: Run) -> (f64, f64) {
    let (start, mut peak) = (Instant::now(), 0);
    let running = run.limit(Duration::from_secs(3600)).spawn();
    while let Some(bytes) = status_bytes(running.pid(), "VmHWM:") {
        peak = bytes;
        thread::sleep(Duration::from_millis(5));
    }
    running.wait().with_status(0);
    (start.elapsed().as_secs_f64(), peak as f64 / 1e6)
}

fn kilobytes(file: &Path) -> f64 {
    fs::metadata(file).expect("the stage wrote it").len() as f64 / 1e3
}

/// The service under load for `seconds`, after it has filled most of its RAM.
fn record_web(args: &Args, seconds: u64) -> Recording {
    // The page cache fills with words, which compress better than noise and worse than zeros.
    let filler = scratch("filler").join("filler");
    let mut random = fastrand::Rng::with_seed(1);
    let words = std::iter::repeat_with(|| format!("w{:x} ", random.u32(..5003)));
    let text: Vec<u8> = words.flat_map(String::into_bytes).take(16 * MIB as usize).collect();
    fs::write(&filler, text).expect("a writable folder");
    let fill = format!(
        "for i in $(seq {}); do cat /filler >> /var/cache/filler; done; sync",
        args.memory * 3 / 4 / 16
    );
    let service = WebService::record_after(Some(&fill), |record| {
        record
            .arg(format!("--memory={}M", args.memory))
            .arg(format!("--copy={}:/filler", filler.display()))
            .args(["--checkpoint-every", "2s"])
            .limit(Duration::from_secs(3600))
    });
    let start = Instant::now();
    while start.elapsed().as_secs() < seconds {
        service.load(4, 5);
        service.visit("bench");
    }
    service.stop()
}

/// The range of `seconds` that ends one second before the recording does.
fn late_range(recording: &Path, seconds: u64) -> String {
    let end = relog!["info", recording, "--json"].json()["duration"].as_f64().expect("a number");
    format!("--time={:.3}..{:.3}", end - 1.0 - seconds as f64, end - 1.0)
}

fn web(args: &Args) {
    let recording = record_web(args, 2 * args.seconds).path;
    let slice = stage(&recording, &["slice", &late_range(&recording, args.seconds)]).output;
    let pruned = stage(&slice, &["prune"]).output;
    let [before, after] = [&slice, &pruned].map(|file| {
        relog!["info", file, "--json"].json()["snapshot_bytes"].as_f64().expect("a number") / 1e3
    });
    println!(
        "prune    snapshot {before:.0} KB -> {after:.0} KB, {:.1}% removed; file {:.0} KB -> {:.0} KB",
        100.0 * (1.0 - after / before),
        kilobytes(&slice),
        kilobytes(&pruned)
    );
    compare_with_replay(&recording, "nginx");
    compare_with_replay(&recording, "visit.cgi");
}

fn compare_with_replay(recording: &Path, process: &str) {
    let (replay, _) = time(relog!["verify", recording]);
    let Cost { output, seconds, .. } = stage(recording, &["slice", "--process", process]);
    println!(
        "process  {process}: {seconds:.2} s, {:.2}x a replay of {replay:.2} s; {:.0} KB",
        seconds / replay,
        kilobytes(&output)
    );
}

fn crash() {
    let programs = [compile("slices/cold_heap")];
    let recording = Recording::of_script(Mode::Auto, &programs, "cold_heap 64 1500; true");
    let slice = recording.stage(&["slice", "--process", "cold_heap", "--last", "1s"]);
    println!("crash    the last second, with a cold heap of 64 MiB: {:.0} KB", kilobytes(&slice));
}

/// The worst case for slicing: nearly all of the recording is kept, and then verified.
fn compute() {
    let script = "seq 1000000 | /usr/local/bin/xz -6 -T1 | sha256sum";
    let recording = Recording::of_script(Mode::Auto, &["/usr/bin/xz".into()], script);
    compare_with_replay(&recording.path, "xz");
}

fn length(args: &Args) {
    for seconds in [2 * args.seconds, 20 * args.seconds] {
        let recording = record_web(args, seconds).path;
        let last = format!("--last={}", args.seconds);
        for (level, more) in [("machine", &[][..]), ("nginx", &["--process", "nginx"])] {
            let cost = stage(&recording, &[&["slice", &last], more].concat());
            println!(
                "length   the end of {seconds} s of load, {level}: {:.2} s, peak {:.0} MB",
                cost.seconds, cost.peak_megabytes
            );
        }
    }
}
