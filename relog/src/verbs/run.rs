//! `relog run`.

use crate::{
    error::Result,
    guest::{self, GuestArgs, Session},
    sandbox::Needs,
};

/// Run a guest without recording it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  relog run
  relog run --copy /usr/bin/xz -- /usr/bin/xz --version")]
pub struct Args {
    #[command(flatten)]
    guest: GuestArgs,
}

pub fn run(args: Args) -> Result {
    let session = Session::open(&args.guest, || Ok(Needs::nothing()), |_| Ok(()));
    guest::exit(session.and_then(|(session, ())| session.run(|| ())))
}
