//! `relog replay`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use relog_replay::{Output, Replay, Stop, Stream};
use relog_vmm::Accelerator;

use crate::{
    accelerated,
    error::{About, Error, FAILURE, Result},
    gdb_server::{self, Endpoint, ServerArgs},
    guest::Accel,
    input::{self, Course},
    sandbox::{Calls, Confined, Needs},
    text,
};

/// Run a recording again, printing the guest's output
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  relog replay vm.rec\n  relog replay crash.rec --gdb 1234")]
#[command(group = clap::ArgGroup::new("serving").multiple(true).requires("gdb").args(ServerArgs::IDS))]
pub struct Args {
    /// The recording
    file: PathBuf,
    /// Show the kernel's messages, on standard error
    #[arg(long)]
    console: bool,
    /// Which engines run user code
    #[arg(long, value_enum, default_value = "soft", conflicts_with = "gdb")]
    accel: Accel,
    /// Serve a debugger instead, on standard input and output or on a TCP port
    #[arg(long, value_name = "stdio|[ADDR:]PORT", value_parser = gdb_server::endpoint)]
    pub gdb: Option<Endpoint>,
    #[command(flatten)]
    server: ServerArgs,
}

impl Confined for Args {
    fn needs(&self) -> Needs {
        let needs = Needs::of_reader(&self.file);
        match self.accel {
            Accel::Auto | Accel::Kvm => needs.calls(Calls::Kvm).changes("/dev/kvm"),
            Accel::Soft => needs,
        }
    }
}

pub fn run(Args { file, console, accel, gdb, server }: Args) -> Result {
    if let Some(endpoint) = gdb {
        return gdb_server::serve(&file, endpoint, server);
    }
    let mut replay = Replay::plain(&input::open(&file)?).about(&file)?;
    let mut kvm = Accelerator::start(accel.into(), replay.cpu_mut())?;
    let mut course = Course::default();
    loop {
        let stop = match &mut kvm {
            Some(kvm) => accelerated::run(kvm, &mut course, &mut replay, &file)?,
            None => course.run_with(&mut replay, &file, Replay::run_for_output)?,
        };
        match stop {
            Stop::Output(output) => print(&output, console)?,
            Stop::Gap(gap) if !gap.is_empty() => {
                let (start, end) = (text::seconds(gap.start), text::seconds(gap.end));
                eprintln!("relog: skipping from {start:.6} s to {end:.6} s");
            }
            Stop::End if replay.loss().is_some() => return Err(Error::silent(FAILURE)),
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
