//! The command line. Each verb is a file in `verbs`; the other modules are what verbs share.

#![forbid(unsafe_code)]

mod accelerated;
mod clock;
mod control;
mod costs;
mod error;
mod frames;
mod gdb_server;
mod guest;
mod helpers;
mod input;
mod io_history;
mod jobs;
mod kernel_info;
mod leftovers;
mod logging;
mod output;
mod processes;
mod progress;
mod sandbox;
mod saving;
mod script_console;
mod secrets;
mod signals;
mod slurm;
mod stage;
mod text;
mod units;
mod unseen;
mod verbs;
mod window_folder;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{ArgAction, Parser};

use crate::{error::Error, verbs::Verb};

/// Record a whole Linux VM, replay it exactly, and cut the recording down to what matters.
#[derive(Parser)]
#[command(name = "relog", version, after_help = "Example:\n  relog demo")]
struct Cli {
    /// Log more on standard error; twice for everything (RUST_LOG selects by module)
    #[arg(short, long, global = true, action = ArgAction::Count, display_order = 100)]
    verbose: u8,
    #[command(subcommand)]
    verb: Verb,
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        // After these verbs, every low status belongs to the guest's command.
        let verb =
            std::env::args_os().skip(1).find(|word| !word.as_encoded_bytes().starts_with(b"-"));
        if error.use_stderr()
            && verb
                .is_some_and(|verb| ["run", "record", "hunt", "exec"].iter().any(|it| verb == *it))
        {
            _ = error.print();
            std::process::exit(error::GUEST_VERB_FAILURE.into());
        }
        error.exit()
    });
    logging::start(cli.verbose);
    let result = cli.verb.run();
    leftovers::lock().remove();
    let Err(Error { status, message }) = result else { return ExitCode::SUCCESS };
    if let Some(message) = message {
        _ = writeln!(io::stderr(), "relog: {}", text::escape_lines(&message));
    }
    status.into()
}
