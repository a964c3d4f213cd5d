//! gdb's own numbering of signals.

use gdbstub::common::Signal;

/// gdb's number for a signal of x86-64 Linux.
pub(super) fn from_linux(number: u8) -> Signal {
    use Signal as S;
    #[rustfmt::skip]
    const CLASSIC: [Signal; 32] = [
        S::SIGHUP, S::SIGINT, S::SIGQUIT, S::SIGILL, S::SIGTRAP, S::SIGABRT, S::SIGBUS, S::SIGFPE,
        S::SIGKILL, S::SIGUSR1, S::SIGSEGV, S::SIGUSR2, S::SIGPIPE, S::SIGALRM, S::SIGTERM,
        S::UNKNOWN, S::SIGCHLD, S::SIGCONT, S::SIGSTOP, S::SIGTSTP, S::SIGTTIN, S::SIGTTOU,
        S::SIGURG, S::SIGXCPU, S::SIGXFSZ, S::SIGVTALRM, S::SIGPROF, S::SIGWINCH, S::SIGIO,
        S::SIGPWR, S::SIGSYS, S::SIG32,
    ];
    match number {
        1..=32 => CLASSIC[usize::from(number - 1)],
        33..=63 => Signal(S::SIG33.0 + (number - 33)),
        64 => S::SIG64,
        _ => S::UNKNOWN,
    }
}
