//! The report of a replay that left the recorded path.

use std::fmt;

use crate::event::Check;

/// An instant, as a report names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Instant {
    pub(super) ticks: u64,
    pub(super) time: u64,
}

impl fmt::Display for Instant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "position {} ({:.6}s)", self.ticks, self.time as f64 / 1e9)
    }
}

/// Where and how a replay left the recorded path.
#[derive(Debug, thiserror::Error)]
#[error("the replay diverged at {at}, with rip {rip:#x}: {what}; it last matched at {matched}")]
pub struct Divergence {
    pub(super) matched: Instant,
    pub(super) at: Instant,
    pub(super) rip: u64,
    pub(super) what: String,
}

/// Says what differs between a recorded state and the replay's.
pub(super) fn describe(recorded: &Check, replayed: &Check) -> String {
    const NAMES: [&str; 17] = [
        "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12",
        "r13", "r14", "r15", "rip",
    ];
    let differs = |&(i, _): &(usize, &str)| recorded.registers[i] != replayed.registers[i];
    let mut parts: Vec<&str> =
        NAMES.into_iter().enumerate().filter(differs).map(|(_, name)| name).collect();
    if parts.is_empty() && recorded.fingerprint.registers != replayed.fingerprint.registers {
        parts.push("the registers");
    }
    if recorded.fingerprint.memory != replayed.fingerprint.memory {
        parts.push("memory");
    }
    format!("the recording has other values in {}", parts.join(", "))
}
