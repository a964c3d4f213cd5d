//! The gdb server of `relog replay --gdb`, which `relog debug` starts too.

use std::{
    ffi::OsString,
    io,
    net::{SocketAddr, TcpListener},
    path::{Path, PathBuf},
};

use relog_debugger::{Connection, Files, Session};
use relog_introspect::Selector;

use crate::{
    error::{About, Error, Result},
    input,
    sandbox::{self, Needs},
    units,
};

/// Where the client is.
#[derive(Clone, Copy)]
pub enum Endpoint {
    Stdio,
    Tcp(SocketAddr),
}

/// Parses `stdio` or `[ADDR:]PORT`.
pub fn endpoint(text: &str) -> std::result::Result<Endpoint, String> {
    match text {
        "stdio" => Ok(Endpoint::Stdio),
        _ => units::socket_address(text).map(Endpoint::Tcp).map_err(|hint| hint + ", or is stdio"),
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Debugging")]
pub struct ServerArgs {
    /// Look for the guest's programs and libraries under this folder first
    #[arg(long, value_name = "DIR")]
    pub sysroot: Option<PathBuf>,
    /// The process to debug in a slice of several [default: the first to crash, or to run]
    #[arg(long, value_name = "P")]
    process: Option<String>,
    /// The memory for checkpoints, which make going backwards fast
    #[arg(long, value_name = "SIZE", value_parser = units::size, default_value = "1G")]
    checkpoint_memory: u64,
}

impl ServerArgs {
    /// What clap calls the options.
    pub const IDS: [&str; 3] = ["sysroot", "process", "checkpoint_memory"];

    /// The same options, for another run of relog.
    pub fn words(&self) -> Vec<OsString> {
        let sysroot = self.sysroot.iter().flat_map(|folder| ["--sysroot".into(), folder.into()]);
        let process = self.process.iter().map(|process| format!("--process={process}").into());
        let memory = format!("--checkpoint-memory={}", self.checkpoint_memory).into();
        sysroot.chain(process).chain([memory]).collect()
    }

    /// The process that was asked for.
    pub fn process(&self) -> Result<Option<Selector>> {
        self.process.as_deref().map(str::parse).transpose().map_err(Error::usage)
    }

    pub fn budget(&self) -> usize {
        self.checkpoint_memory as usize
    }

    pub fn check_sysroot(&self) -> Result {
        self.sysroot.iter().try_for_each(|folder| folder.read_dir().map(drop).about(folder))
    }
}

/// Serves one client.
pub fn serve(file: &Path, endpoint: Endpoint, args: ServerArgs) -> Result {
    args.check_sysroot()?;
    let (process, budget) = (args.process()?, args.budget());
    let listener = match endpoint {
        Endpoint::Stdio => None,
        Endpoint::Tcp(address) => Some(listen(address).map_err(|error| {
            Error::failure(format_args!("cannot listen on {address}: {error}"))
        })?),
    };
    let files = Files::new(args.sysroot);
    sandbox::enter(Needs::of_reader(file).reads_programs())?;

    let recording = input::open(file)?;
    let files = files.with_root_of(recording.header());
    let session = Session::open(&recording, process.as_ref(), budget).about(file)?;
    let client = match listener {
        None => Connection::new(io::stdin(), io::stdout()),
        Some((listener, address)) => {
            eprintln!("relog: waiting for a debugger; in gdb, say: target remote {address}");
            let (stream, _) = listener.accept()?;
            Connection::new(stream.try_clone()?, stream)
        }
    };
    relog_debugger::serve(session, files, units::time_within, client).about(file)
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(address)?;
    // The connection inherits this.
    rustix::net::sockopt::set_tcp_nodelay(&listener, true)?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}
