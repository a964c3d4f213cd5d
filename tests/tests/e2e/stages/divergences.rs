//! What a replay says after its memory was changed behind its back.

use relog_cpu::{PhysAddr, VirtAddr};
use relog_replay::Moment;

use super::*;

/// Linux leaves the first mebibyte alone, so only a fingerprint notices a change here.
const UNUSED: PhysAddr = PhysAddr(0x5000);

/// A replay in which `cold_heap` runs, shortly before its end.
fn in_cold_heap(file: &Path) -> Replay {
    let Process { id, end, .. } = *process("cold_heap");
    let mut replay = Replay::at(&open(file), Moment::Time(end.unwrap() - 30_000_000)).unwrap();
    while replay.running().is_none_or(|running| running.process != id) {
        assert_ne!(replay.run(u64::MAX, &mut Unobserved).unwrap(), Stop::End);
    }
    replay
}

/// Spoils some memory, and asserts that the report has both positions, `page` and a process.
#[track_caller]
fn assert_reported(mut replay: Replay, at: PhysAddr, page: &str) {
    replay.cpu_mut().memory_mut().write(at, b"spoilt").unwrap();
    let report = loop {
        match replay.run(u64::MAX, &mut Unobserved) {
            Ok(stop) => assert_ne!(stop, Stop::End),
            Err(error) => break error.to_string(),
        }
    };
    for part in ["diverged at position ", page, "; it last matched at position "] {
        assert!(report.contains(part), "{report}");
    }
    let named = |one: &Process| report.contains(&format!("; the process was {} (", one.id.pid));
    assert!(PROCESSES.processes().iter().any(named), "{report}");
}

#[test]
fn an_original_names_the_process() {
    assert_reported(in_cold_heap(&RECORDING.path), UNUSED, "difference in");
}

#[test]
fn a_stitched_machine_names_the_physical_page() {
    let time = |name| Seconds(process(name).end.unwrap() - 40_000_000);
    let early = format!("--time={}..{}", time("echo_server"), Seconds(process("sleep").start));
    let stitched = RECORDING.stage(&["slice", &early, &format!("--time={}..", time("cold_heap"))]);
    let pruned = stage(&stitched, &["prune"]);
    assert_reported(in_cold_heap(&pruned), UNUSED, "difference in the physical page 0x5000;");
}

#[test]
fn a_process_slice_names_the_virtual_page() {
    let replay = in_cold_heap(&RECORDING.stage(&["slice", "--process=cold_heap", "--last=80ms"]));
    let mut mappings = replay.processes().last_running().unwrap().mappings.values();
    let heap = mappings.find(|one| one.range.end - one.range.start >= 2 << 20).unwrap();
    // The program reads only the first bytes of this page.
    let page = heap.range.start + (2 << 20);
    let at = replay.cpu().translate(VirtAddr(page + 2048)).unwrap().phys;
    assert_reported(replay, at, &format!("difference in the page at {page:#x};"));
}
