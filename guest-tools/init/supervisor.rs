//! Waits for the command, reaps orphans meanwhile, and passes on the host's signals and messages.
//!
//! A signal goes to the command's process group, as a terminal's would. After one, the job is over
//! only when that whole group is: a shell dies at once, and the server that it started still has to
//! save its state. The host keeps the time, and sends SIGKILL when that is up.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::process::ExitStatusExt,
    time::Duration,
};

use crate::{
    Failure,
    exec::{Decoded, Decoder},
    job::{Job, TIMED_OUT},
    sessions::Sessions,
    sys::{self, Interest, Readiness},
};

const SIGHUP: u8 = 1;
const SIGINT: u8 = 2;
const SIGABRT: u8 = 6;
const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;

pub struct Supervisor<'a> {
    job: &'a Job,
    /// The command, which leads its process group.
    pid: u32,
    /// Readable when a child has changed state.
    children: File,
    control: &'a File,
    decoder: Decoder,
    sessions: Sessions,
    /// The command's own status, once it has ended.
    status: Option<u8>,
    /// The first signal from the host.
    stopped_by: Option<u8>,
    killed: bool,
    /// Readable when the command has had its time, and whether it has.
    timer: Option<File>,
    timed_out: bool,
}

impl<'a> Supervisor<'a> {
    pub fn new(job: &'a Job, pid: u32, children: File, control: &'a File) -> Self {
        let (decoder, sessions) = Default::default();
        Self {
            job,
            pid,
            children,
            control,
            decoder,
            sessions,
            status: None,
            stopped_by: None,
            killed: false,
            timer: None,
            timed_out: false,
        }
    }

    /// After `limit` the command gets SIGABRT, which shows where it hangs, and after as long again
    /// SIGKILL.
    pub fn set_time_limit(&mut self, limit: Duration) -> io::Result<()> {
        sys::timer(limit).map(|timer| self.timer = Some(timer))
    }

    pub fn interests(&self) -> [Interest; 2] {
        [Interest::read(&self.children), Interest::read(self.control)]
    }

    /// What else must end a wait.
    pub fn session_interests(&self) -> Vec<Interest> {
        self.sessions.interests().into_iter().chain(self.timer.iter().map(Interest::read)).collect()
    }

    /// Acts on whichever of its [`interests`](Self::interests) are ready.
    pub fn step(&mut self, [children, control]: [Readiness; 2]) -> io::Result<()> {
        if control == Readiness::Ready {
            self.listen()?;
        }
        if children == Readiness::Ready {
            self.children.read_exact(&mut [0; sys::SIGNAL_RECORD_SIZE])?;
            self.reap();
        }
        if self.status.is_none()
            && let Some(timer) = &mut self.timer
            && timer.read(&mut [0; 8]).is_ok()
        {
            sys::signal_group(self.pid, if self.timed_out { SIGKILL } else { SIGABRT });
            self.timed_out = true;
        }
        self.sessions.step(self.control)
    }

    fn listen(&mut self) -> io::Result<()> {
        let mut buffer = [0; 4096];
        let length = self.control.read(&mut buffer)?;
        for &byte in &buffer[..length] {
            match self.decoder.push(byte) {
                Some(Decoded::Loose(signal)) => self.pass_on(signal),
                Some(Decoded::Message(session, message)) => {
                    self.sessions.receive(self.job, session, message, self.control)?;
                }
                Some(Decoded::Malformed) | None => {}
            }
        }
        Ok(())
    }

    fn pass_on(&mut self, signal: u8) {
        self.stopped_by.get_or_insert(signal);
        self.killed |= signal == SIGKILL;
        let sent = match signal {
            SIGKILL => SIGKILL,
            // An interactive shell ignores the others.
            _ if self.job.command.is_empty() => SIGHUP,
            SIGTERM => self.job.stop_signal.unwrap_or(SIGTERM),
            _ => signal,
        };
        sys::signal_group(self.pid, sent);
    }

    fn reap(&mut self) {
        while let Some((pid, status)) = sys::reap() {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            let Some(code) = code.map(|code| code as u8) else { continue };
            if pid != self.pid {
                self.sessions.note_end(pid, code);
                continue;
            }
            self.status = Some(code);
            // A script's background jobs ignore SIGINT.
            if self.stopped_by == Some(SIGINT) {
                sys::signal_group(self.pid, SIGTERM);
            }
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.stopped_by.is_some()
    }

    /// What to report, once the job is over. After a signal, the status is that signal's.
    pub fn outcome(&self) -> Option<Result<u8, Failure>> {
        if self.timed_out && self.status.is_some() {
            let message = "the command did not end within --timeout".into();
            return Some(Err(Failure { status: TIMED_OUT, message }));
        }
        let Some(signal) = self.stopped_by else { return self.status.map(Ok) };
        let status = 128 | signal;
        if self.killed {
            let message = "the command did not end within --stop-timeout, and was killed".into();
            return Some(Err(Failure { status, message }));
        }
        (!sys::group_exists(self.pid)).then_some(Ok(status))
    }
}
