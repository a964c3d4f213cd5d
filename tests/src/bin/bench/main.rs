//! The benchmarks, a module for each. They stay out of CI. Build and run one with
//! `cargo build --release && target/release/bench NAME`.

#![forbid(unsafe_code)]

mod check;
mod comparison;
mod debugger;
mod index;
mod latency;
mod lineage;
mod log_rate;
mod measure;
mod qemu;
mod redact;
mod scripts;
mod segments;
mod services;
mod soak;
mod stages;
mod vcpus;
mod workloads;
mod worst_cases;
mod xz;

use clap::Parser;

/// Measures the relog that lies beside this program.
#[derive(Parser)]
enum Benchmark {
    Workloads(workloads::Args),
    Services(services::Args),
    Xz(xz::Args),
    WorstCases(worst_cases::Args),
    Latency(latency::Args),
    LogRate(log_rate::Args),
    Index(index::Args),
    Lineage(lineage::Args),
    Soak(soak::Args),
    Stages(stages::Args),
    Debugger(debugger::Args),
    Redact(redact::Args),
    Scripts(scripts::Args),
    Check(check::Args),
    Segments(segments::Args),
    Vcpus(vcpus::Args),
}

fn main() {
    match Benchmark::parse() {
        Benchmark::Workloads(args) => workloads::run(args),
        Benchmark::Services(args) => services::run(args),
        Benchmark::Xz(args) => xz::run(args),
        Benchmark::WorstCases(args) => worst_cases::run(args),
        Benchmark::Latency(args) => latency::run(args),
        Benchmark::LogRate(args) => log_rate::run(args),
        Benchmark::Index(args) => index::run(args),
        Benchmark::Lineage(args) => lineage::run(args),
        Benchmark::Soak(args) => soak::run(args),
        Benchmark::Stages(args) => stages::run(args),
        Benchmark::Debugger(args) => debugger::run(args),
        Benchmark::Redact(args) => redact::run(args),
        Benchmark::Scripts(args) => scripts::run(args),
        Benchmark::Check(args) => check::run(args),
        Benchmark::Segments(args) => segments::run(args),
        Benchmark::Vcpus(args) => vcpus::run(args),
    }
}
