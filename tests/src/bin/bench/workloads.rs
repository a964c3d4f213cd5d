//! The workloads under relog and under QEMU, as ratios to the time of one native core.

use std::path::Path;

use clap::ValueEnum;
use relog_tests::{
    Run, relog_binary, scratch,
    workloads::{START, Suite, WORKLOADS},
};

use crate::{
    comparison::{self, Options, Way},
    measure::{measure, median},
    qemu::QemuGuest,
};

/// Each workload natively, under relog and under QEMU
#[derive(clap::Args)]
pub struct Args {
    /// The workloads to run
    #[arg(long, value_delimiter = ',', default_values = WORKLOADS, value_parser = WORKLOADS)]
    workloads: Vec<String>,
    /// How to run them besides natively; a replay brings its recording along [default: all]
    #[arg(long, value_delimiter = ',')]
    ways: Vec<Way>,
    #[command(flatten)]
    options: Options,
}

pub fn run(args: Args) {
    let wanted = |way: &Way| {
        let named = args.ways.iter().any(|named| named == way || named.recorder() == Some(*way));
        named || args.ways.is_empty() || *way == Way::Native
    };
    let ways: Vec<Way> = Way::value_variants().iter().copied().filter(wanted).collect();
    comparison::run(Suite::Workloads, &args.workloads, &ways, &args.options);
    compare_boots(&ways, &args.options);
}

fn compare_boots(ways: &[Way], options: &Options) {
    let (job, log) = (format!("echo {START}; echo done"), scratch("boot").join("log"));
    let total = |run: &dyn Fn() -> Run| median((0..options.rounds).map(|_| measure(run()).total));
    let record = |relog: &Path| {
        Run::new(relog).args(["record", "--force", "-o"]).arg(&log).args(["--", "sh", "-c", &job])
    };
    let relog = total(&|| record(&relog_binary()));
    println!("\nRecording a guest that does nothing, from launch to exit: {relog:.2} s");
    if let Some(other) = &options.other {
        println!("With the other relog: {:.2} s", total(&|| record(other)));
    }
    if ways.contains(&Way::QemuRecord) {
        let guest = QemuGuest::new(&job);
        let qemu = total(&|| guest.run("record", &log));
        println!("With QEMU: {qemu:.2} s, or {:.1} times as long", qemu / relog);
    }
}
