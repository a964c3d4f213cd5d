//! The report of a replay that left the recorded path.

use std::fmt;

use relog_cpu::{Bucket, Ram};

use relog_machine::event::Check;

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
pub(super) fn describe(recorded: &Check, replayed: &Check, ram: &Ram) -> String {
    let mut parts = Check::differing_registers(&recorded.registers, &replayed.registers);
    if parts.is_empty() && recorded.fingerprint.registers != replayed.fingerprint.registers {
        parts.push("the registers");
    }
    let pages = differing_pages(recorded, replayed, ram);
    if recorded.fingerprint.memory != replayed.fingerprint.memory || parts.is_empty() {
        parts.push(&pages);
    }
    format!("the recording has other values in {}", parts.join(", "))
}

fn differing_pages(recorded: &Check, replayed: &Check, ram: &Ram) -> String {
    let differences = Bucket::differences(&recorded.pages, &replayed.pages, ram.frame_limit());
    let mut frames: Vec<_> = differences.iter().flatten().collect();
    frames.sort_unstable();
    let names: Vec<_> = frames.iter().map(|frame| format!("{:#x}", frame.address().0)).collect();
    let names = names.join(", ");
    match (frames.len(), 2 * (differences.len() - frames.len())) {
        (0, 0) => "memory".into(),
        (0, unnamed) => format!("at least {unnamed} pages"),
        (1, 0) => format!("the physical page {names}"),
        (_, 0) => format!("the physical pages {names}"),
        (_, unnamed) => format!("the physical pages {names} and at least {unnamed} more"),
    }
}
