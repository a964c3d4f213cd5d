//! Real servers under load, recorded and replayed, as ratios to the time of one native core.

use relog_tests::workloads::{SERVICES, Suite};

use crate::comparison::{self, Way};

/// PostgreSQL, Redis, Java and node under load: natively, recorded and replayed
#[derive(clap::Args)]
pub struct Args {
    /// The services to run
    #[arg(long, value_delimiter = ',', default_values = SERVICES, value_parser = SERVICES)]
    services: Vec<String>,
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
    let ways = [Way::Native, Way::Record, Way::Replay];
    comparison::run(Suite::Services, &args.services, &ways, &args.options);
}
