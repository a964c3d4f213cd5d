//! Starts the command or the shell, as the job describes it.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, ErrorKind},
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::fchown, process::CommandExt},
    },
    path::Path,
    process::Command,
};

use crate::{
    Context, Failure,
    account::{Account, GROUPS_PATH, USERS_PATH},
    job::Job,
    ports::Port,
    relay::{Pump, relay},
    supervisor::Supervisor,
    sys,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// A command that runs, and init's ends of its streams. A terminal has no standard error apart.
pub struct Started {
    pub pid: u32,
    pub stdin: File,
    pub stdout: File,
    pub stderr: Option<File>,
}

/// What a command's standard streams are.
#[derive(Clone, Copy, PartialEq)]
enum Streams {
    Pipes,
    Terminal,
}

/// Runs a command on pipes that lead to the host's standard streams, and returns its status.
///
/// The ports themselves would not do: each can be open only once, so `>/dev/stderr` would fail.
pub fn run(job: &Job, control: &File) -> Result<u8, Failure> {
    let ports = (Port::Stdin.open()?, Port::Stdout.open()?, Port::Stderr.open()?);
    let children = sys::child_signals()?;
    sys::run_first();

    let Started { pid, stdin, stdout, stderr } = start_on_pipes(job, &job.command)?;
    let pumps = [
        Some(Pump::new(ports.0, stdin)?),
        Some(Pump::new(stdout, ports.1)?),
        stderr.map(|stderr| Pump::new(stderr, ports.2)).transpose()?,
    ];
    relay(pumps, Supervisor::new(job, pid, children, control))
}

/// Starts these words, or a shell if there are none.
pub fn start_on_pipes(job: &Job, words: &[OsString]) -> Result<Started, Failure> {
    let (child_stdin, stdin) = io::pipe()?;
    let (stdout, child_stdout) = io::pipe()?;
    let (stderr, child_stderr) = io::pipe()?;
    let streams = [child_stdin.into(), child_stdout.into(), child_stderr.into()];
    let program = words.first().map_or(shell(), OsString::as_os_str);
    let mut command = prepare(job, program, Streams::Pipes, streams)?;
    command.args(words.iter().skip(1));
    let pid = command.spawn().map_err(|error| explain(&command, &error))?.id();
    let [stdin, stdout, stderr] =
        [OwnedFd::from(stdin), stdout.into(), stderr.into()].map(File::from);
    Ok(Started { pid, stdin, stdout, stderr: Some(stderr) })
}

/// Starts a shell on a new pseudo-terminal.
pub fn start_on_terminal(job: &Job, window: [u16; 2]) -> Result<Started, Failure> {
    let (master, terminal) = sys::open_pseudo_terminal().context("opening a terminal")?;
    let pid = start_shell(job, terminal, window)?;
    Ok(Started { pid, stdin: master.try_clone()?, stdout: master, stderr: None })
}

fn shell() -> &'static OsStr {
    OsStr::new(if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" })
}

fn start_shell(job: &Job, terminal: File, window: [u16; 2]) -> io::Result<u32> {
    sys::set_window_size(&terminal, window)?;
    let streams = [terminal.try_clone()?, terminal.try_clone()?, terminal].map(OwnedFd::from);
    let started = prepare(job, shell(), Streams::Terminal, streams)?.spawn();
    Ok(started.context(format_args!("starting {}", shell().display()))?.id())
}

/// Runs a shell on the terminal and returns its status.
pub fn run_shell(job: &Job, control: &File) -> Result<u8, Failure> {
    let path = Path::new("/dev/hvc0");
    crate::wait_for_device(path)?;
    let terminal = File::options().read(true).write(true).open(path).context("opening hvc0")?;
    let children = sys::child_signals()?;
    let pid = start_shell(job, terminal, job.window)?;
    relay([None, None, None], Supervisor::new(job, pid, children, control))
}

/// A command with the job's user, folder and environment, in a session of its own.
fn prepare(
    job: &Job,
    program: &OsStr,
    kind: Streams,
    streams: [OwnedFd; 3],
) -> io::Result<Command> {
    let on_terminal = kind == Streams::Terminal;
    let account = job.user.as_deref().map(find_account).transpose()?;
    let mut command = Command::new(program);
    command.env_clear().env("PATH", PATH);
    command.env("HOME", account.as_ref().map_or("/root", |account| &account.home));
    command.envs(on_terminal.then_some(("TERM", "xterm")));
    for variable in &job.environment {
        let mut parts = variable.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().unwrap_or_default();
        match parts.next() {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    if let Some(folder) = &job.directory {
        let entered = fs::create_dir_all(folder).and_then(|()| env::set_current_dir(folder));
        entered.context(format_args!("making the working directory {}", folder.display()))?;
    }
    if let Some(account) = &account {
        admit(account, &streams)?;
    }
    let [stdin, stdout, stderr] = streams;
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let enter = move || {
        sys::start_session(on_terminal)?;
        account.as_ref().map_or(Ok(()), sys::become_user)
    };
    // SAFETY: the closure makes only system calls, and init has one thread.
    unsafe { command.pre_exec(enter) };
    Ok(command)
}

pub fn find_account(user: &str) -> io::Result<Account> {
    let [users, groups] = [USERS_PATH, GROUPS_PATH].map(|path| fs::read(path).unwrap_or_default());
    Account::find(user, &String::from_utf8_lossy(&users), &String::from_utf8_lossy(&groups))
        .map_err(io::Error::other)
}

/// Lets a user do what a container's may: open /dev/stdout by name, and listen on any port.
fn admit(account: &Account, streams: &[OwnedFd]) -> io::Result<()> {
    streams.iter().try_for_each(|stream| fchown(stream, Some(account.uid), None))?;
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").context("opening low ports")
}

/// Why a command did not start, with the status that a shell would give.
fn explain(command: &Command, error: &io::Error) -> Failure {
    let program = command.get_program();
    let path = command.get_envs().find_map(|(name, value)| value.filter(|_| name == "PATH"));
    let mut folders = env::split_paths(path.unwrap_or_default());
    let exists = match program.as_bytes().contains(&b'/') {
        true => Path::new(program).is_file(),
        false => folders.any(|folder| folder.join(program).is_file()),
    };
    let (status, reason) = if error.kind() == ErrorKind::NotFound {
        let what = if exists { "its interpreter was" } else { "command" };
        (NOT_FOUND, format!("{what} not found in the guest; bring it in with --copy"))
    } else {
        (CANNOT_EXECUTE, format!("the guest cannot run it: {error}"))
    };
    Failure { status, message: format!("{}: {reason}", program.display()) }
}
