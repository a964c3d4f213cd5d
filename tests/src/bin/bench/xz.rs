//! A long job that only computes.

use std::{fs, io::Write};

use relog_tests::{Run, relog, scratch, workloads::START};

use crate::measure::measure;

const GUEST_MIB: u32 = 512;

/// About ten seconds of xz, natively, recorded and replayed, with peak memory
#[derive(clap::Args)]
pub struct Args {
    /// The size of the input
    #[arg(long, default_value_t = 14)]
    megabytes: usize,
}

pub fn run(args: Args) {
    let folder = scratch("xz");
    let (input, file) = (folder.join("input"), folder.join("vm.rec"));
    fs::write(&input, words(args.megabytes * 1_000_000)).expect("a writable folder");
    let script = format!(r#"echo {START}; /usr/bin/xz -6 -T1 <"$0" | sha256sum"#);
    let job = |run: Run| run.args(["-c", &script]).arg(&input);

    let native = measure(job(Run::new("sh")));
    let memory = format!("--memory={GUEST_MIB}M");
    let record = relog!["record", "-o", file, memory, "--copy", "/usr/bin/xz", "--copy", input];
    let record = measure(job(record.args(["--", "sh"])));
    let replay = measure(relog!["replay", file]);

    println!("native  {:6.2} s", native.work);
    for (name, run) in [("record", &record), ("replay", &replay)] {
        assert_eq!(run.result, native.result);
        let (ratio, work, boot, peak) = (run.work / native.work, run.work, run.boot, run.memory);
        println!("{name}  {work:6.2} s  {ratio:5.2}x native  boot {boot:.2} s  peak {peak:.0} MB");
    }
    let kvm = relog!["info", file, "--json"].json()["kvm_seconds"].as_f64().expect("a number");
    println!("The job ran {:.0}% in KVM, with {GUEST_MIB} MiB of RAM.", 100.0 * kvm / record.work);
}

/// Pseudo-random words, like those of the workloads.
fn words(size: usize) -> Vec<u8> {
    let (mut text, mut state) = (Vec::new(), 1_u64);
    while text.len() < size {
        state = state * 48_271 % 2_147_483_647;
        write!(text, "w{:x} ", state % 5003).expect("a vector takes anything");
    }
    text
}
