//! `relog dump`.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use crate::{
    error::{About, Error, Result},
    input,
    sandbox::{Confined, Needs},
};

/// Print every stored byte, decompressed, for grep and secret scanners
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog dump vm.rec | grep -ac hunter2")]
pub struct Args {
    /// The recording
    file: PathBuf,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        Needs::of_reader(&self.file)
    }
}

pub fn run(Args { file }: Args) -> Result {
    let recording = input::open_whole(&file)?;
    let mut output = io::stdout().lock();
    if output.is_terminal() {
        return Err(Error::usage("a dump is binary; send it to a pipe or a file"));
    }
    for payload in recording.payloads() {
        output.write_all(&payload.about(&file)?)?;
    }
    Ok(output.flush()?)
}
