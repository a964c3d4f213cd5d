//! Writes the guest's output, in order, on a thread that may block.
//!
//! The board sends console output only against credit, which is returned here once the bytes are
//! written. That bounds the backlog.

use std::io::{self, ErrorKind, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use relog_devices::{ConsolePort, Input, Output, Stream, Transcript};

use super::inbox::Post;
use super::{Error, Worker};

/// Credit is returned in units of this size, since each return is an event in the recording.
const CREDIT_UNIT: usize = 256 << 10;
/// The serial port has no flow control, so its output is dropped beyond this backlog.
const MAX_SERIAL_BACKLOG: usize = 4 << 20;

/// One of the two places that output goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sink {
    Stdout,
    Stderr,
}

#[derive(Default)]
struct Backlog {
    pieces: Vec<(Sink, Vec<u8>)>,
    serial_bytes: usize,
    /// The credit that the guest has spent on `pieces`, and on output that is not printed.
    credit: usize,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    changed: Condvar,
    failure: Mutex<Option<io::Error>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) struct Console {
    transcript: Transcript,
    show_kernel_messages: bool,
    shared: Arc<Shared>,
    _thread: Worker,
}

impl Console {
    pub fn start(
        stdout: Box<dyn Write + Send>,
        stderr: Box<dyn Write + Send>,
        show_kernel_messages: bool,
        post: Post,
    ) -> Result<Self, Error> {
        let shared = Arc::<Shared>::default();
        let printer =
            Printer { writers: [Some(stdout), Some(stderr)], shared: shared.clone(), post };
        let thread = Worker::spawn("console", move || printer.run())?;
        Ok(Self {
            transcript: Transcript::default(),
            show_kernel_messages,
            shared,
            _thread: thread,
        })
    }

    pub fn transcript(&self) -> &Transcript {
        &self.transcript
    }

    pub fn submit(&mut self, output: &Output) {
        let printed = match self.transcript.sort(output) {
            Some((Stream::Kernel, _)) if !self.show_kernel_messages => return,
            Some((Stream::Stdout, bytes)) => Some((Sink::Stdout, bytes)),
            Some((Stream::Stderr | Stream::Kernel, bytes)) => Some((Sink::Stderr, bytes)),
            None => None,
        };
        let mut backlog = lock(&self.shared.backlog);
        match output {
            Output::Console(console) => backlog.credit += console.bytes.len(),
            _ if backlog.serial_bytes >= MAX_SERIAL_BACKLOG => return,
            _ => backlog.serial_bytes += 1,
        }
        if let Some((sink, bytes)) = printed {
            backlog.add(sink, bytes);
        }
        drop(backlog);
        self.shared.changed.notify_one();
    }

    /// Waits until everything is written. A reader that went away is not a failure.
    pub fn finish(self) -> Result<(), Error> {
        let shared = self.shared.clone();
        drop(self);
        lock(&shared.failure).take().map_or(Ok(()), |cause| Err(Error::Output(cause)))
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        lock(&self.shared.backlog).closed = true;
        self.shared.changed.notify_one();
    }
}

impl Backlog {
    fn add(&mut self, sink: Sink, bytes: &[u8]) {
        match self.pieces.last_mut() {
            Some((last, piece)) if *last == sink => piece.extend(bytes),
            _ => self.pieces.push((sink, bytes.to_vec())),
        }
    }

    fn is_idle(&self) -> bool {
        self.pieces.is_empty() && self.credit == 0 && !self.closed
    }
}

/// The writing thread.
struct Printer {
    /// The writer of each [`Sink`], until it fails.
    writers: [Option<Box<dyn Write + Send>>; 2],
    shared: Arc<Shared>,
    post: Post,
}

impl Printer {
    fn run(mut self) {
        let mut credit = 0;
        loop {
            let backlog = self.wait();
            for (sink, bytes) in backlog.pieces {
                self.print(sink, &bytes);
            }
            if backlog.closed {
                return;
            }
            credit += backlog.credit;
            if credit >= CREDIT_UNIT {
                self.post.send(Input::ConsoleCredit(std::mem::take(&mut credit) as u32));
            }
        }
    }

    fn wait(&self) -> Backlog {
        let woken = self.shared.changed.wait_while(lock(&self.shared.backlog), |b| b.is_idle());
        std::mem::take(&mut *woken.unwrap_or_else(PoisonError::into_inner))
    }

    /// Writes `bytes`. If that fails, the guest's port is closed, as a pipe would be.
    fn print(&mut self, sink: Sink, bytes: &[u8]) {
        let Some(writer) = &mut self.writers[sink as usize] else { return };
        let Err(cause) = write_patiently(writer, bytes) else { return };
        self.writers[sink as usize] = None;
        if cause.kind() != ErrorKind::BrokenPipe {
            lock(&self.shared.failure).get_or_insert(cause);
        }
        self.post.send(Input::ConsoleClosed(match sink {
            Sink::Stdout => ConsolePort::Stdout,
            Sink::Stderr => ConsolePort::Stderr,
        }));
    }
}

/// Writes and flushes, even to a descriptor that another program has made non-blocking.
fn write_patiently(writer: &mut dyn Write, mut bytes: &[u8]) -> io::Result<()> {
    loop {
        let result =
            if bytes.is_empty() { writer.flush().map(|()| 0) } else { writer.write(bytes) };
        match result {
            Ok(_) if bytes.is_empty() => return Ok(()),
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(cause)
                if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                std::thread::sleep(Duration::from_millis(1));
            }
            Err(cause) => return Err(cause),
        }
    }
}
