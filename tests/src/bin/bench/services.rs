//! Real servers under load, recorded and replayed, as ratios to the time of one native core.

use relog_tests::workloads::{SERVICES, Suite};

use crate::comparison::{self, Way};

/// PostgreSQL, Redis, Java and node under load: natively, recorded and replayed
#[derive(clap::Args)]
pub struct Args {
    /// The services to run
    #[arg(long, value_delimiter = ',', default_values = SERVICES, value_parser = SERVICES)]
    services: Vec<String>,
    /// Also record with `--cpus 2`
    #[arg(long)]
    two_vcpus: bool,
    #[command(flatten)]
    options: comparison::Options,
}

pub fn run(args: Args) {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root && args.services.iter().any(|name| name == "postgres") {
        eprintln!(
            "Natively, postgres has to change to its own user. \
             Run this as root, or leave it out with --services."
        );
        std::process::exit(2);
    }
    let mut ways = vec![Way::Native, Way::Record, Way::Replay];
    ways.extend(args.two_vcpus.then_some(Way::RecordTwoVcpus));
    comparison::run(Suite::Services, &args.services, &ways, &args.options);
}
