//! Decoded system calls, signals and exits.
//!
//! A [`Tracer`] needs only user registers, user memory and process events, so it works on process
//! slices as it does on whole machines.

mod call;
mod constants;
mod decode;
mod descriptors;
mod signatures;
#[cfg(test)]
mod tests;
mod value;

use std::collections::BTreeMap;
use std::fmt;

use relog_cpu::{Registers, VirtAddr};

use crate::{Change, ExitStatus, ProcessEvent, ProcessId, RunningThread, Signal, Tid, signal_name};
use call::Pending;
pub use call::{Call, Outcome};
use decode::Decoder;
pub use descriptors::given_descriptors;
pub use signatures::argument_count;
pub use value::Value;

/// Reads the running process's memory, and returns how many of the leading bytes are known.
pub type ReadMemory<'a> = &'a dyn Fn(VirtAddr, &mut [u8]) -> usize;

/// One line of a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line<T> {
    /// When it began.
    pub began: T,
    /// The process.
    pub process: ProcessId,
    /// The thread; for an exit, the pid.
    pub thread: Tid,
    /// What happened.
    pub what: What,
}

/// What a line reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum What {
    /// A system call.
    Call(Call),
    /// A signal's delivery.
    Signal(Signal),
    /// The end of a process.
    Exit(ExitStatus),
}

impl fmt::Display for What {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(call) => call.fmt(f),
            Self::Signal(Signal { number, address, .. }) => {
                let place = address.map(|address| format!(" at {address:#x}")).unwrap_or_default();
                write!(f, "--- {}{place} ---", signal_name((*number).into()))
            }
            Self::Exit(status @ ExitStatus::Code(_)) => write!(f, "+++ exited with {status} +++"),
            Self::Exit(status @ ExitStatus::Killed(_)) => write!(f, "+++ killed by {status} +++"),
        }
    }
}

/// Pairs each system call with its return. A call's line comes out when the call ends.
///
/// `T` is however the caller says when something happens.
#[derive(Debug)]
pub struct Tracer<T> {
    buffer_limit: usize,
    /// Whether the recording is redacted, and has the entry and the return of each call in its cuts.
    is_redacted: bool,
    pending: BTreeMap<(ProcessId, Tid), (T, Pending)>,
    /// Signals whose lines wait for that of the call which they interrupted.
    signals: Vec<Line<T>>,
    lines: Vec<Line<T>>,
}

impl<T> Tracer<T> {
    /// A tracer that shows up to `buffer_limit` bytes of each buffer.
    pub fn new(buffer_limit: usize) -> Self {
        Self {
            buffer_limit,
            is_redacted: false,
            pending: BTreeMap::new(),
            signals: Vec::new(),
            lines: Vec::new(),
        }
    }

    /// Says that the recording is redacted. Calls then go on across a [`skip`](Self::skip), and the
    /// bytes that are missing from their buffers are shown as asterisks.
    pub fn expect_redaction(&mut self) {
        self.is_redacted = true;
    }

    /// Reports a gap that leaves out instructions and no time.
    pub fn skip(&mut self) {
        if !self.is_redacted {
            self.interrupt();
        }
    }

    /// Reports that a thread is about to make a system call.
    pub fn enter(&mut self, now: T, who: RunningThread, registers: &Registers, memory: ReadMemory) {
        let decoder = Decoder { memory, buffer_limit: self.buffer_limit, masks: false };
        self.end(who.process, who.thread, |pending| pending.call);
        self.pending.insert((who.process, who.thread), (now, Pending::new(registers, &decoder)));
    }

    /// Reports a return to user mode, after the events that came with it.
    pub fn resume(&mut self, who: RunningThread, registers: &Registers, memory: ReadMemory) {
        let decoder = Decoder { memory, buffer_limit: self.buffer_limit, masks: self.is_redacted };
        self.end(who.process, who.thread, |pending| pending.finish(registers, &decoder));
    }

    /// What [`resume`](Self::resume) could make of a return whose entry was not seen. This reads
    /// all the memory that it would, whichever call it was.
    pub fn guess(&self, registers: &Registers, memory: ReadMemory) -> Vec<Call> {
        let decoder = Decoder { memory, buffer_limit: self.buffer_limit, masks: self.is_redacted };
        let candidates = Pending::candidates(registers, &decoder);
        candidates.into_iter().map(|pending| pending.finish(registers, &decoder)).collect()
    }

    /// Reports a process event.
    pub fn event(&mut self, now: T, event: &ProcessEvent) {
        let process = event.process;
        match event.change {
            Change::Exec { caller, .. } => {
                let outcome = Outcome::Returned(Value::Number(0));
                self.end(process, caller, |pending| Call { outcome, ..pending.call });
            }
            Change::ThreadExited(thread) => self.end(process, thread, |pending| pending.call),
            Change::Signal(signal) => {
                let line =
                    Line { began: now, process, thread: signal.thread, what: What::Signal(signal) };
                match self.pending.get_mut(&(process, signal.thread)) {
                    Some((_, pending)) if pending.handlers < u8::MAX => {
                        pending.handlers += 1;
                        self.signals.push(line);
                    }
                    _ => self.lines.push(line),
                }
            }
            Change::Exited(Some(status)) => {
                self.lines.push(Line {
                    began: now,
                    process,
                    thread: Tid(process.pid),
                    what: What::Exit(status),
                });
            }
            _ => {}
        }
    }

    /// Reports a gap or the end: the calls in progress are left unfinished.
    pub fn interrupt(&mut self) {
        while let Some(&(process, thread)) = self.pending.keys().next() {
            self.end(process, thread, |pending| pending.call);
        }
    }

    /// Takes the lines that are complete.
    pub fn lines(&mut self) -> impl Iterator<Item = Line<T>> {
        self.lines.drain(..)
    }

    fn end(&mut self, process: ProcessId, thread: Tid, finish: impl FnOnce(Pending) -> Call) {
        if let Some((began, pending)) = self.pending.remove(&(process, thread)) {
            self.lines.push(Line { began, process, thread, what: What::Call(finish(pending)) });
            let own = |line: &mut Line<T>| (line.process, line.thread) == (process, thread);
            self.lines.extend(self.signals.extract_if(.., own));
        }
    }
}
