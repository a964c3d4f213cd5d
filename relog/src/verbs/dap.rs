//! `relog dap`.

use std::io;

use crate::{
    error::{Error, Result},
    sandbox::{self, Needs},
};

/// Let an editor debug Python or Perl in a slice, by the Debug Adapter Protocol
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  Have the editor start `relog dap`, and launch {\"recording\": \"request.rec\"}"
)]
pub struct Args {}

pub fn run(_: Args) -> Result {
    // The editor names the recording later.
    sandbox::enter(Needs::nothing().reads("/"))?;
    relog_debugger::serve_dap(io::stdin(), io::stdout()).map_err(Error::failure)
}
