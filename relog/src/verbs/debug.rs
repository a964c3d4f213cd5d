//! `relog debug`.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{ErrorKind, Write, pipe, stderr},
    os::{fd::AsRawFd, unix::process::CommandExt},
    path::PathBuf,
    process::{Command, Stdio},
};

use relog_recording::{Level, Reader};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{
    error::{About, Error, FAILURE, Result},
    gdb_server::ServerArgs,
    script_console,
};

/// Start gdb on a recording, able to run forwards and backwards
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  relog debug crash.rec -- -ex continue -ex bt\n  relog debug request.rec --script"
)]
pub struct Args {
    /// The recording: a process slice, or a whole machine
    file: PathBuf,
    /// Debug the Python or Perl of a process slice, at relog's own prompt
    #[arg(long, conflicts_with_all = ["debugger", "gdb_arguments"])]
    script: bool,
    /// The gdb to start, such as rust-gdb
    #[arg(long, value_name = "PROGRAM", default_value = "gdb")]
    debugger: PathBuf,
    /// More arguments for gdb
    #[arg(last = true, value_name = "GDB-ARG")]
    gdb_arguments: Vec<OsString>,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(Args { file, script, debugger, gdb_arguments, server }: Args) -> Result {
    if script {
        return script_console::run(&file, server.process()?.as_ref(), server.budget());
    }
    let level = Reader::open_tolerant(&file, |_| {}).about(&file)?.header().level;
    server.check_sysroot()?;

    let mut commands = File::from(memfd_create("relog.gdb", MemfdFlags::empty())?);
    commands.write_all(relog_debugger::GDB_COMMANDS.as_bytes())?;
    let mut gdb = Command::new(&debugger);
    gdb.args(["-q", "-x", &format!("/proc/self/fd/{}", commands.as_raw_fd())]);
    if level == Level::Process {
        // The server names files of this host, which gdb reads faster by itself.
        gdb.args(["-ex", "set sysroot"]);
    }
    if let Some(sysroot) = &server.sysroot {
        let mut setting = OsString::from("set debug-file-directory ");
        setting.extend([sysroot.join("usr/lib/debug").as_os_str(), ":/usr/lib/debug".as_ref()]);
        gdb.arg("-ex").arg(setting);
    }

    // gdb starts the server through the user's shell. Variables spare us each shell's quoting.
    let start = [env::current_exe()?.into(), "replay".into(), "--gdb=stdio".into()].into_iter();
    let words: Vec<_> = start.chain(server.words()).chain(["--".into(), file.into()]).collect();
    if server.process()?.is_some() {
        try_server(&words)?;
    }
    let mut connect = String::from("target extended-remote | exec");
    for (index, word) in words.iter().enumerate() {
        gdb.env(format!("RELOG_WORD_{index}"), word);
        connect += &format!(r#" "$RELOG_WORD_{index}""#);
    }

    let error = gdb.args(["-ex", &connect]).args(gdb_arguments).exec();
    let advice = match error.kind() {
        ErrorKind::NotFound => "; install gdb (apt install gdb), or name one with --debugger",
        _ => "",
    };
    Err(Error::failure(format_args!("cannot start {}: {error}{advice}", debugger.display())))
}

/// Starts the server and detaches at once, to fail as it does. Unlike this process, it has a sandbox.
fn try_server(words: &[OsString]) -> Result {
    let (input, mut packets) = pipe()?;
    packets.write_all(b"$D#44")?;
    drop(packets);
    let server =
        Command::new(&words[0]).args(&words[1..]).stdin(input).stdout(Stdio::null()).output()?;
    if server.status.success() {
        return Ok(());
    }
    stderr().write_all(&server.stderr)?;
    Err(Error::silent(FAILURE))
}
