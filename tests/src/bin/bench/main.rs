//! The benchmarks, a module for each. They stay out of CI. Build and run one with
//! `cargo build --release && target/release/bench NAME`.

#![forbid(unsafe_code)]

mod log_rate;
mod soak;

use clap::Parser;

/// Measures the relog that lies beside this program.
#[derive(Parser)]
enum Benchmark {
    LogRate(log_rate::Args),
    Soak(soak::Args),
}

fn main() {
    match Benchmark::parse() {
        Benchmark::LogRate(args) => log_rate::run(args),
        Benchmark::Soak(args) => soak::run(args),
    }
}
