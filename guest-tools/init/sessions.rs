//! The commands that `relog exec` runs beside the job's own.
//!
//! All their files are non-blocking, so after each wait every session simply tries all of them.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, ErrorKind, Read, Write},
};

use crate::{
    Failure,
    command::{self, Started},
    exec::{CHUNK, Message},
    job::Job,
    sys::{self, Interest},
};

const SIGHUP: u8 = 1;
/// The most output that is read after a command's end. That is all that a pipe can hold, and a
/// daemon that it left behind may write for ever.
const LAST_OUTPUT: usize = 1 << 20;

/// The sessions, by their numbers.
#[derive(Default)]
pub struct Sessions(BTreeMap<u32, Session>);

struct Session {
    pid: u32,
    stdin: Option<File>,
    /// Input that the command has not taken yet.
    unsent: Vec<u8>,
    stdout: Option<File>,
    stderr: Option<File>,
    /// The messages of output that the client has not taken yet.
    untaken: usize,
    status: Option<u8>,
    read_after_end: usize,
}

impl Sessions {
    pub fn interests(&self) -> Vec<Interest> {
        self.0.values().flat_map(Session::interests).collect()
    }

    /// Acts on a message from the host.
    pub fn receive(
        &mut self,
        job: &Job,
        number: u32,
        message: Message,
        mut control: &File,
    ) -> io::Result<()> {
        let started = match (message, self.0.get_mut(&number)) {
            (Message::Start(words), None) => command::start_on_pipes(job, &words),
            (Message::StartOnTerminal(window), None) => command::start_on_terminal(job, window),
            (Message::HangUp, Some(session)) => {
                sys::signal_group(session.pid, SIGHUP);
                self.0.remove(&number);
                return Ok(());
            }
            (message, Some(session)) => {
                session.receive(message);
                return Ok(());
            }
            // It crossed with the session's end.
            (_, None) => return Ok(()),
        };
        match started.and_then(|started| Ok(Session::new(started)?)) {
            Ok(session) => _ = self.0.insert(number, session),
            Err(Failure { status, message }) => {
                control.write_all(&Message::Exit(status, message).encode(number))?;
            }
        }
        Ok(())
    }

    /// Notes that a child of init has ended.
    pub fn note_end(&mut self, pid: u32, status: u8) {
        if let Some(session) = self.0.values_mut().find(|session| session.pid == pid) {
            session.status.get_or_insert(status);
        }
    }

    /// Moves what can be moved, and reports the commands that are over.
    pub fn step(&mut self, mut control: &File) -> io::Result<()> {
        let mut replies = Vec::new();
        self.0.retain(|&number, session| {
            let messages = session.step();
            replies.extend(messages.iter().map(|message| message.encode(number)));
            !matches!(messages.last(), Some(Message::Exit(..)))
        });
        replies.iter().try_for_each(|line| control.write_all(line))
    }
}

impl Session {
    fn new(Started { pid, stdin, stdout, stderr }: Started) -> io::Result<Self> {
        [&stdin, &stdout].into_iter().chain(&stderr).try_for_each(sys::set_nonblocking)?;
        Ok(Self {
            pid,
            stdin: Some(stdin),
            unsent: Vec::new(),
            stdout: Some(stdout),
            stderr,
            untaken: 0,
            status: None,
            read_after_end: 0,
        })
    }

    fn interests(&self) -> impl Iterator<Item = Interest> {
        let input = self.stdin.iter().filter(|_| !self.unsent.is_empty());
        let outputs = self.stdout.iter().chain(&self.stderr).filter(|_| self.untaken == 0);
        input.map(Interest::write).chain(outputs.map(Interest::read))
    }

    fn receive(&mut self, message: Message) {
        match message {
            Message::Input(bytes) => self.unsent = bytes,
            Message::EndOfInput => self.stdin = None,
            Message::Taken => self.untaken = self.untaken.saturating_sub(1),
            _ => {}
        }
    }

    /// Returns what the client must be told.
    fn step(&mut self) -> Vec<Message> {
        let mut messages = Vec::from_iter(self.feed());
        if self.untaken > 0 {
            return messages;
        }
        if self.read_after_end < LAST_OUTPUT {
            let (stdout, stderr) = (read(&mut self.stdout), read(&mut self.stderr));
            for bytes in stdout.iter().chain(&stderr) {
                self.untaken += 1;
                self.read_after_end += self.status.map_or(0, |_| bytes.len());
            }
            messages.extend(stdout.map(Message::Stdout));
            messages.extend(stderr.map(Message::Stderr));
        }
        if let Some(status) = self.status.filter(|_| self.untaken == 0) {
            messages.push(Message::Exit(status, String::new()));
        }
        messages
    }

    /// Passes input on. A command that has closed its input takes no more, so none is sent.
    fn feed(&mut self) -> Option<Message> {
        let stdin = self.stdin.as_mut().filter(|_| !self.unsent.is_empty())?;
        match stdin.write(&self.unsent) {
            Ok(length) => _ = self.unsent.drain(..length),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.stdin = None,
        }
        self.unsent.is_empty().then_some(Message::Taken)
    }
}

/// What there is to read. The file is closed at its end.
fn read(file: &mut Option<File>) -> Option<Vec<u8>> {
    let mut buffer = [0; CHUNK];
    match file.as_mut()?.read(&mut buffer) {
        Ok(length @ 1..) => return Some(buffer[..length].to_vec()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
        _ => *file = None,
    }
    None
}
