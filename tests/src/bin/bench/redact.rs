//! What redaction costs, beside a plain replay.

use std::{
    fs,
    time::{Duration, Instant},
};

use relog_tests::{Mode, Recording, Run, relog, scratch, status_bytes};

const SECRET: &str = "c8Rk2Zp0Wm7Xv4Tq9Lb1Nd6Hs3Fy5GjA";

/// Time and memory of `redact`, its audit included, as multiples of a plain replay and of guest RAM
#[derive(clap::Args)]
pub struct Args {
    /// The guest's RAM in MiB, half of which it fills
    #[arg(long, default_value_t = 512)]
    memory: u64,
    /// How many lines the guest compresses, sorts and hashes
    #[arg(long, default_value_t = 2_000_000)]
    lines: u64,
}

pub fn run(Args { memory, lines }: Args) {
    let folder = scratch("redact");
    fs::write(folder.join("token"), SECRET).expect("the folder is ours");
    let script = format!(
        "head -c {}m /dev/urandom >/fill; seq {lines} | gzip | gunzip | sha256sum; \
         base64 /token; sha256sum /token; seq {} | sort | md5sum",
        memory / 2 - memory / 8,
        lines / 10
    );
    let recording = Recording::with(Mode::Auto, |record| {
        record
            .arg(format!("--memory={memory}M"))
            .arg(format!("--copy={}:/token", folder.join("token").display()))
            .args(["--", "sh", "-c", &script])
    });
    let output = folder.join("out.rec");
    let (plain, plain_bytes) = measure(relog!["verify", recording.path]);
    println!("{:<10}{:>10}{:>10}{:>10}", "", "seconds", "x replay", "x RAM");
    let print = |name: &str, (seconds, bytes): (f64, u64)| {
        let memory = bytes as f64 / (memory << 20) as f64;
        println!("{name:<10}{seconds:>10.2}{:>10.1}{memory:>10.2}", seconds / plain);
    };
    print("replay", (plain, plain_bytes));
    print("redact", measure(relog!["redact", recording.path, "-o", output, "--string", SECRET]));
    print("audit", measure(relog!["audit", output, "--string", SECRET]));
}

/// The seconds that a run takes, and its peak memory.
fn measure(run: Run) -> (f64, u64) {
    let start = Instant::now();
    let running = run.limit(Duration::from_secs(3600)).spawn();
    let mut peak = 0;
    while let Some(bytes) = status_bytes(running.pid(), "VmHWM:") {
        peak = bytes;
        std::thread::sleep(Duration::from_millis(10));
    }
    running.wait().with_status(0);
    (start.elapsed().as_secs_f64(), peak)
}
