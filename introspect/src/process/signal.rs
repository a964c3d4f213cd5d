//! Signals, and how a process ends.

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Tid;

/// A signal at the moment of its delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal {
    /// The thread that takes it.
    pub thread: Tid,
    /// Its number on x86-64 Linux.
    pub number: u8,
    /// `si_code`.
    pub code: i32,
    /// `si_addr`, if a fault caused the signal.
    pub address: Option<u64>,
    /// Whether a handler runs. If not, the process dies.
    pub handled: bool,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitStatus {
    /// It exited with this code.
    Code(u8),
    /// This signal killed it.
    Killed(u8),
}

impl ExitStatus {
    /// Decodes a status as `wait` returns it.
    pub(crate) fn from_wait_status(status: u32) -> Self {
        match (status & 0x7f) as u8 {
            0 => Self::Code((status >> 8) as u8),
            signal => Self::Killed(signal),
        }
    }

    /// Whether a fault or `abort` ended the process.
    pub fn is_crash(self) -> bool {
        use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
        const CRASHES: [i32; 7] = [SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGSYS];
        matches!(self, Self::Killed(signal) if CRASHES.contains(&signal.into()))
    }

    /// The status as a shell reports it: the code, or 128 plus the signal.
    pub fn shell_code(self) -> u32 {
        match self {
            Self::Code(code) => code.into(),
            Self::Killed(signal) => 128 + u32::from(signal),
        }
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => code.fmt(f),
            Self::Killed(signal) => f.pad(&signal_name(signal.into())),
        }
    }
}

/// The name of a signal, such as `SIGSEGV`.
pub fn signal_name(number: u64) -> Cow<'static, str> {
    #[rustfmt::skip]
    const NAMES: [&str; 31] = [
        "SIGHUP", "SIGINT", "SIGQUIT", "SIGILL", "SIGTRAP", "SIGABRT", "SIGBUS", "SIGFPE",
        "SIGKILL", "SIGUSR1", "SIGSEGV", "SIGUSR2", "SIGPIPE", "SIGALRM", "SIGTERM", "SIGSTKFLT",
        "SIGCHLD", "SIGCONT", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU", "SIGURG", "SIGXCPU",
        "SIGXFSZ", "SIGVTALRM", "SIGPROF", "SIGWINCH", "SIGIO", "SIGPWR", "SIGSYS",
    ];
    match number {
        1..=31 => NAMES[number as usize - 1].into(),
        32..=64 => format!("SIGRT_{}", number - 32).into(),
        _ => number.to_string().into(),
    }
}
