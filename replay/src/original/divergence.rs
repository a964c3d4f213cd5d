//! Names what differs when a check of an original fails.

use relog_cpu::{Bucket, Ram};
use relog_machine::Vm;
use relog_machine::event::Check;

use crate::divergence::difference_in;

/// Says what differs between a recorded state and the replay's.
pub(super) fn describe(recorded: &Check, replayed: &Check, vm: &Vm) -> String {
    let mut parts = Check::differing_registers(&recorded.registers, &replayed.registers);
    if parts.is_empty() && recorded.fingerprint.registers != replayed.fingerprint.registers {
        parts.push("the registers");
    }
    let system = recorded.system.as_ref().map(|system| system.differences(vm));
    parts.extend(system.iter().flatten().map(String::as_str));
    let pages = differing_pages(recorded, replayed, vm.cpu.ram());
    if recorded.fingerprint.memory != replayed.fingerprint.memory || parts.is_empty() {
        parts.push(&pages);
    }
    difference_in(&parts)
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
