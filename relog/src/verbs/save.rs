//! `relog save`.

use std::path::PathBuf;

use relog_guest_tools::exec::Message;

use crate::{
    control::{self, Messages, Request},
    error::{About, Result},
    output::OutputArgs,
};

/// Save the window of a flight recorder that was started with --control
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog save web.sock -o incident.rec")]
pub struct Args {
    /// The recorder's control socket
    socket: PathBuf,
    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(Args { socket, output }: Args) -> Result {
    let draft = output.create(&[])?;
    let stream = control::connect(&socket, &Request::Save(draft.file()?))?;
    match Messages::new(&stream).next() {
        Some(Message::Exit(0, _)) => draft.commit(),
        Some(Message::Exit(_, problem)) => Err(problem).about(&socket),
        _ => Err("the recorder ended before it had saved its window").about(&socket),
    }
}
