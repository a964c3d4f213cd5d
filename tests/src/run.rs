//! Runs a program under a time limit, and checks how it ended.

use std::{
    ffi::OsStr,
    fmt,
    io::{Read, Write},
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{Child, ChildStdin, Command, Stdio},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open},
};

/// Generous, because tests run side by side. It is there to end a hang, not to measure.
const DEFAULT_LIMIT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A command that has not started yet.
#[must_use]
pub struct Run {
    command: Command,
    input: Vec<u8>,
    limit: Duration,
}

impl Run {
    /// A run of any program; for relog there is [`relog!`](crate::relog).
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        command.env_remove("RUST_LOG").env_remove("RELOG_CHAOS");
        Self { command, input: Vec::new(), limit: DEFAULT_LIMIT }
    }

    /// Adds an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets the working folder.
    pub fn within(mut self, folder: &Path) -> Self {
        self.command.current_dir(folder);
        self
    }

    /// Sets all of standard input, which is otherwise empty.
    pub fn input(self, bytes: impl Into<Vec<u8>>) -> Self {
        Self { input: bytes.into(), ..self }
    }

    /// Changes the time limit.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// The bare command, for a test that wires its streams itself.
    pub fn into_command(self) -> Command {
        self.command
    }

    /// Starts the program, with its standard input open for [`Running::send`].
    pub fn spawn(mut self) -> Running {
        let name = format!("{:?}", self.command);
        self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.command.spawn().unwrap_or_else(|error| {
            panic!("{name}: {error}; scripts/setup installs what the tests need")
        });
        Running {
            name,
            deadline: Instant::now() + self.limit,
            stdin: child.stdin.take(),
            stdout: Capture::start(child.stdout.take().expect("it is piped")),
            stderr: Capture::start(child.stderr.take().expect("it is piped")),
            child,
        }
    }

    /// Runs the program to its end, whatever its status.
    pub fn output(mut self) -> Output {
        let input = std::mem::take(&mut self.input);
        let mut running = self.spawn();
        let mut stdin = running.stdin.take().expect("it is piped");
        thread::spawn(move || stdin.write_all(&input));
        running.wait()
    }

    /// Runs the program and asserts status 0.
    #[track_caller]
    pub fn succeeds(self) -> Output {
        self.output().with_status(0)
    }

    /// Runs the program and asserts a status and a part of its message.
    #[track_caller]
    pub fn fails(self, status: i32, message: &str) -> Output {
        let output = self.output().with_status(status);
        assert!(output.stderr.contains(message), "expected {message:?} from {output}");
        output
    }

    /// Runs the program, asserts status 0 and parses its output.
    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        self.succeeds().json()
    }
}

/// A program that runs. Dropping this kills it.
pub struct Running {
    name: String,
    child: Child,
    deadline: Instant,
    stdin: Option<ChildStdin>,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    /// The program's process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Writes to the program's standard input.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.stdin.as_mut().expect("it is open").write_all(bytes.as_ref()).expect("it is read");
    }

    /// Sends the program a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the program is our child");
    }

    /// The standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// The standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits until standard output or error contains `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        let seen =
            |this: &Self| [&this.stdout, &this.stderr].iter().any(|s| s.text().contains(text));
        self.wait_until(text, |this| {
            let ended = this.stdout.reader.is_finished() && this.stderr.reader.is_finished();
            ended || seen(this)
        });
        assert!(seen(self), "{} ended without {text:?}:\n{}", self.name, self.stderr.text());
    }

    /// Closes standard input and waits for the end.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        self.stdin = None;
        self.sleep_while_it_runs();
        self.wait_until("its end", |this| {
            let drained = this.stdout.reader.is_finished() && this.stderr.reader.is_finished();
            drained && this.child.try_wait().is_ok_and(|status| status.is_some())
        });
        let status = self.child.wait().expect("it has ended");
        Output {
            command: self.name.clone(),
            status: status
                .code()
                .or(status.signal().map(|signal| -signal))
                .expect("one or the other"),
            stdout: self.stdout.bytes(),
            stderr: self.stderr.text(),
        }
    }

    /// Polling would take nearly a hundredth of a core from a benchmark that uses them all.
    fn sleep_while_it_runs(&self) {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let limit = Timespec::try_from(left).expect("a limit is some hours at most");
        let end = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty());
        _ = poll(&mut [PollFd::new(&end.expect("it is our child"), PollFlags::IN)], Some(&limit));
    }

    /// Waits until `done`, which the message of a timeout calls `what`.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        while !done(self) {
            assert!(
                Instant::now() < self.deadline,
                "time ran out waiting for {what} from {}\n{}{}",
                self.name,
                tail(&self.stdout.text()),
                tail(&self.stderr.text())
            );
            thread::sleep(POLL_INTERVAL);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn start(mut stream: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = stream.read(&mut buffer) {
                sink.lock().expect("no holder panics").extend_from_slice(&buffer[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn bytes(&self) -> Vec<u8> {
        self.bytes.lock().expect("no holder panics").clone()
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }
}

/// How a program ended. Its `Display` is meant for the message of an assertion.
#[derive(Clone, Debug)]
pub struct Output {
    command: String,
    /// The exit status, or minus the signal that killed it.
    pub status: i32,
    /// Its standard output.
    pub stdout: Vec<u8>,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// Standard output as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Standard output as JSON.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self}"))
    }

    /// Asserts the status, and that no thread of a Rust program panicked.
    #[track_caller]
    pub fn with_status(self, status: i32) -> Self {
        assert!(self.status == status, "expected status {status} from {self}");
        assert!(!self.stderr.contains("panicked at"), "a panic in {self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { command, status, stderr, .. } = self;
        let (stdout, stderr) = (self.text(), tail(stderr));
        write!(
            formatter,
            "{command}\nstatus {status}\n-- stdout\n{}\n-- stderr\n{stderr}",
            tail(&stdout)
        )
    }
}

fn tail(text: &str) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(4000))..]
}
