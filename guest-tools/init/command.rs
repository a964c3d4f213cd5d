//! Runs the command or the shell, and reaps orphans meanwhile.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, ErrorKind},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::Path,
    process::Command,
};

use crate::{
    Context, Failure,
    ports::Port,
    relay::{Pump, relay},
    sys,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Runs a command on pipes that lead to the host's standard streams, and returns its status.
///
/// The ports themselves would not do: each can be open only once, so `>/dev/stderr` would fail.
pub fn run(words: &[OsString]) -> Result<u8, Failure> {
    let (child_stdin, to_stdin) = io::pipe()?;
    let (from_stdout, child_stdout) = io::pipe()?;
    let (from_stderr, child_stderr) = io::pipe()?;
    let pumps = [
        Pump::new(Port::Stdin.open()?, to_stdin)?,
        Pump::new(from_stdout, Port::Stdout.open()?)?,
        Pump::new(from_stderr, Port::Stderr.open()?)?,
    ];
    let children = sys::child_signals()?;
    sys::run_first();

    let pid = command(&words[0], false)
        .args(&words[1..])
        .stdin(child_stdin)
        .stdout(child_stdout)
        .stderr(child_stderr)
        .spawn()
        .map_err(|error| explain(&words[0], &error))?
        .id();
    Ok(relay(pumps, children, || reap_until(pid, false))?)
}

/// Runs a shell on the terminal and returns its status.
pub fn run_shell(window: [u16; 2]) -> io::Result<u8> {
    let path = Path::new("/dev/hvc0");
    crate::wait_for_device(path)?;
    let terminal = File::options().read(true).write(true).open(path).context("opening hvc0")?;
    sys::set_window_size(&terminal, window)?;
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let pid = command(shell.as_ref(), true)
        .env("TERM", "xterm")
        .stdin(terminal.try_clone()?)
        .stdout(terminal.try_clone()?)
        .stderr(terminal)
        .spawn()
        .context(format_args!("starting {shell}"))?
        .id();
    reap_until(pid, true).ok_or_else(io::Error::last_os_error)
}

/// A command with a clean environment, in a session of its own.
fn command(program: &OsStr, on_terminal: bool) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH).env("HOME", "/root");
    // SAFETY: the closure makes only system calls, and init has one thread.
    unsafe { command.pre_exec(move || sys::start_session(on_terminal)) };
    command
}

/// Reaps children until it gets the status of `pid`, or there is none left to reap.
fn reap_until(pid: u32, wait: bool) -> Option<u8> {
    let (_, status) = std::iter::from_fn(|| sys::reap(wait)).find(|&(ended, _)| ended == pid)?;
    status.code().or(status.signal().map(|signal| 128 + signal)).map(|status| status as u8)
}

/// Why a command did not start, with the status that a shell would give.
fn explain(program: &OsStr, error: &io::Error) -> Failure {
    let exists = env::split_paths(PATH).chain(["/".into()]).any(|dir| dir.join(program).is_file());
    let (status, reason) = if error.kind() == ErrorKind::NotFound {
        let what = if exists { "its interpreter was" } else { "command" };
        (NOT_FOUND, format!("{what} not found in the guest; bring it in with --copy"))
    } else {
        (CANNOT_EXECUTE, format!("the guest cannot run it: {error}"))
    };
    Failure { status, message: format!("{}: {reason}", program.display()) }
}
