//! Words a stop for the client.

use std::os::unix::ffi::OsStrExt;

use gdbstub::common::Signal;
use gdbstub::stub::MultiThreadStopReason as Why;
use gdbstub::target::ext::base::reverse_exec::ReplayLogPosition;
use gdbstub::target::ext::breakpoints::WatchKind;
use gdbstub::target::ext::catch_syscalls::CatchSyscallPosition;
use relog_introspect::ExitStatus;
use relog_replay::Seconds;

use super::signals;
use super::target::{Target, to_client};
use super::waiting::Waiting;
use crate::{Halt, Reason, hex};

/// A stop, for the client.
pub(super) struct Report {
    pub reason: Why<u64>,
    /// The packet to send instead, where gdbstub cannot say it.
    pub packet: Option<String>,
}

impl Target {
    /// A report of a program or of libraries that the client does not know yet.
    pub fn news(&mut self, user: &mut Waiting<'_>) -> Option<Report> {
        let process = self.session.process()?;
        let modules = self.files.modules(process);
        self.files.take_warnings().iter().for_each(|warning| user.say(warning));
        let is_exec = self.program.as_ref() != Some(&process.program);
        if !is_exec && modules == self.modules {
            return None;
        }
        let alive = Some(self.selected).filter(|thread| process.threads.contains(thread));
        let thread = to_client(alive.unwrap_or_else(|| self.session.current_thread()).0);
        (self.program, self.modules) = (Some(process.program.clone()), modules);
        if !self.is_gdb {
            return None;
        }
        let exec = is_exec.then(|| {
            let missing = format!("{} (not found)", process.program.path);
            let path = self.executable().map_or(missing.as_bytes(), |it| it.as_os_str().as_bytes());
            format!("T05exec:{};thread:p{:x}.{thread:x};", hex(path), self.pid())
        });
        if is_exec {
            self.clear_breakpoints();
        }
        Some(Report { reason: Why::Library(thread), packet: exec })
    }

    /// The report of any other stop.
    pub fn report(&mut self, reason: Why<u64>) -> Report {
        let pid = self.pid();
        let packet = match reason {
            Why::Fork { cur_tid, new_tid: child } => {
                self.child = Some(child.get() as u32);
                Some(format!("T05fork:p{child:x}.{child:x};thread:p{pid:x}.{cur_tid:x};"))
            }
            // lldb wants to deliver a signal when it resumes, and so refuses to go backwards from one.
            Why::SignalWithThread { tid, signal } if !self.is_gdb && self.is_crash(signal) => {
                let description = hex(format!("signal {signal}").as_bytes());
                Some(format!(
                    "T00thread:p{pid:x}.{tid:x};reason:exception;description:{description};"
                ))
            }
            _ => None,
        };
        Report { reason, packet }
    }

    fn is_crash(&self, signal: Signal) -> bool {
        use Signal as S;
        [S::SIGSEGV, S::SIGBUS, S::SIGILL, S::SIGFPE, S::SIGABRT].contains(&signal)
            && !self.passed_signals.contains(&signal.0.into())
    }

    /// The protocol's reason for a halt, unless it is no reason to stop.
    pub fn word(&self, halt: Halt, user: &mut Waiting<'_>) -> Option<Why<u64>> {
        let tid = to_client(halt.thread.0);
        let signal = |signal| Why::SignalWithThread { tid, signal };
        let edge = |pos| Why::ReplayLog { tid: Some(tid), pos };
        let call = |number, position| Why::CatchSyscall { tid: Some(tid), number, position };
        let now = Seconds(self.session.replay().time());
        Some(match halt.reason {
            Reason::Loaded => return None,
            Reason::Stepped => signal(Signal::SIGTRAP),
            Reason::Interrupted => signal(Signal::SIGINT),
            Reason::Signal(number) => signal(signals::from_linux(number)),
            Reason::Breakpoint => Why::SwBreak(tid),
            Reason::CallEntry(number) => call(number, CatchSyscallPosition::Entry),
            Reason::CallReturn(number) => call(number, CatchSyscallPosition::Return),
            Reason::Forked(child) => Why::Fork { cur_tid: tid, new_tid: to_client(child) },
            Reason::Watchpoint(watchpoint) => {
                if self.session.is_at_gap() {
                    user.say("what comes next was cut, and may have written the watched memory");
                }
                let kind = match (watchpoint.reads, watchpoint.writes) {
                    (true, true) => WatchKind::ReadWrite,
                    (true, false) => WatchKind::Read,
                    (false, _) => WatchKind::Write,
                };
                Why::Watch { tid, kind, addr: watchpoint.address.0 }
            }
            Reason::Gap(gap) => {
                let (from, to) = (Seconds(gap.start), Seconds(gap.end));
                user.say(format_args!("the recording has a gap here, from {from}s to {to}s"));
                signal(Signal::SIGZERO)
            }
            Reason::Begin if self.session.began_late() => {
                user.say(format_args!(
                    "this replay began at {now}s; `monitor goto` an earlier time"
                ));
                edge(ReplayLogPosition::Begin)
            }
            Reason::Begin => {
                user.say(format_args!("nothing earlier is recorded (at {now}s)"));
                edge(ReplayLogPosition::Begin)
            }
            Reason::End(status) => {
                let what = match status {
                    Some(ExitStatus::Code(code)) => format!("the process exits with status {code}"),
                    Some(signal) => format!("the process is killed by {signal}"),
                    None => "nothing later is recorded".into(),
                };
                user.say(format_args!("end of the recording: {what} (at {now}s)"));
                edge(ReplayLogPosition::End)
            }
        })
    }
}
