//! The programs on which KVM gains least: recording them with it should cost no more than without.

use relog_tests::{Mode, Run, compile, relog, scratch};

use crate::measure::{measure, median};

/// Random writes over 1 GiB, a loop that reads the clock, and long string comparisons, with and without KVM
#[derive(clap::Args)]
pub struct Args {
    /// How many runs each median is taken from
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

pub fn run(args: Args) {
    let file = scratch("worst-cases").join("vm.rec");
    println!(
        "{:<14}{:>10}{:>10}{:>10}{:>10}",
        "program", "native s", "soft s", "kvm s", "kvm/soft"
    );
    for name in ["random_writes", "clock_reads", "long_strings"] {
        let program = compile(&format!("bench/{name}"));
        let native = measure(Run::new(&program));
        let record = |mode: Mode| {
            median((0..args.rounds).map(|_| {
                let record = mode.apply(relog!["record", "--force", "-o", file, "--memory=2G"]);
                let measured = measure(record.arg("--copy").arg(&program).arg("--").arg(&program));
                assert_eq!(measured.result, native.result);
                measured.work
            }))
        };
        let (soft, kvm) = (record(Mode::Soft), record(Mode::Kvm));
        println!("{name:<14}{:>10.2}{soft:>10.2}{kvm:>10.2}{:>10.2}", native.work, kvm / soft);
    }
}
