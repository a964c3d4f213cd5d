//! `relog replay`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use relog_cpu::Unobserved;
use relog_slicers::{Output, Replay, Stop, Stream};

use crate::{
    error::{About, Result},
    input, text,
};

/// Run a recording again, printing the guest's output
#[derive(clap::Args)]
#[command(after_help = "Example:\n  relog replay vm.rec")]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Show the kernel's messages, on standard error
    #[arg(long)]
    console: bool,
}

pub fn run(Args { file, console }: Args) -> Result {
    let mut replay = Replay::plain(&input::open(&file)?).about(&file)?;
    loop {
        match replay.run(u64::MAX, &mut Unobserved).about(&file)? {
            Stop::Output(output) => print(&output, console)?,
            Stop::Gap(gap) if !gap.is_empty() => {
                let (start, end) = (text::seconds(gap.start), text::seconds(gap.end));
                eprintln!("relog: skipping from {start:.6} s to {end:.6} s");
            }
            Stop::End => return Ok(()),
            _ => {}
        }
    }
}

fn print(Output { stream, bytes, .. }: &Output, kernel_messages: bool) -> io::Result<()> {
    match stream {
        Stream::Stdout => {
            let mut stdout = io::stdout().lock();
            stdout.write_all(bytes)?;
            stdout.flush()
        }
        Stream::Kernel if !kernel_messages => Ok(()),
        Stream::Stderr | Stream::Kernel => io::stderr().write_all(bytes),
    }
}
