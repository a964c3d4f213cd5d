//! Time slices, stitches and pruning.

use relog_tests::relog;

use super::*;

/// Options for two ranges that leave out the shell between the two sleeps.
fn around_the_gap() -> Vec<String> {
    let mut sleeps = PROCESSES.processes().iter().filter(|one| one.name == "sleep".into());
    let (first, second) = (sleeps.next().unwrap(), sleeps.next().unwrap());
    let ranges = [
        (process("echo_server").end.unwrap().min(first.start), first.end.unwrap() - 10_000_000),
        (second.end.unwrap() - 10_000_000, process("cold_heap").end.unwrap()),
    ];
    ranges.map(|(start, end)| format!("--time={}..{}", Seconds(start), Seconds(end))).into()
}

fn stitch(more: &[&str]) -> PathBuf {
    let ranges = around_the_gap();
    let ranges: Vec<_> = ranges.iter().map(String::as_str).collect();
    RECORDING.stage(&[&["slice"], &ranges[..], more].concat())
}

#[test]
fn a_stitch_holds_nothing_that_happened_only_in_its_gap() {
    assert!(RECORDING.output.text().contains(GAP_TEXT));
    let stitched = stitch(&[]);
    let replay = relog!["replay", stitched].succeeds();
    assert!(replay.text().contains("late\n") && !replay.text().contains(GAP_TEXT), "{replay}");
    assert!(replay.stderr.contains("skipping from"), "{replay}");
    assert!(!stores(&stitched, GAP_TEXT));
    let shells = names_in(&stitched).into_iter().filter(|name| name == "sh");
    assert_eq!(shells.count(), 1);

    // The search would find it: a slice that starts after the gap has it in freed memory.
    assert!(stores(&RECORDING.stage(&["slice", &around_the_gap()[1]]), GAP_TEXT));

    let usage = open(&stitched).usage();
    assert!(usage.later_state < usage.snapshot / 10, "{usage:?}");
    let pruned = stage(&stitched, &["prune"]);
    assert_eq!(replayed(&pruned), replay.text());
    assert_eq!(open(&pruned).summary().intervals, open(&stitched).summary().intervals);
}

#[test]
fn a_process_slice_is_stitched_too() {
    let stitched = stitch(&["--process", "sh"]);
    assert_eq!(open(&stitched).summary().intervals.len(), 2);
    assert!(replayed(&stitched).ends_with("late\n"));
    assert!(!stores(&stitched, GAP_TEXT));
}

#[test]
fn pruning_keeps_the_output_and_the_processes_and_drops_most_of_the_snapshot() {
    let slice = RECORDING.stage(&["slice", "--last", "120ms"]);
    let pruned = stage(&slice, &["prune"]);
    let (before, after) = (open(&slice).usage().snapshot, open(&pruned).usage().snapshot);
    // How much of the guest's work falls into that time depends on the host's speed.
    assert!(after < before / 5, "{before} became {after}");
    let printed = replayed(&pruned);
    assert!(printed.ends_with("crashed with 139\n") && RECORDING.output.text().ends_with(&printed));
    assert_eq!(names_in(&pruned), names_in(&slice));
    assert_eq!(open(&pruned).header().stages, ["slice --last 0.12", "prune"]);
}

#[test]
fn overlapping_ranges_merge() {
    let start = process("remap").start;
    let range = |from, to| format!("--time={}..{}", Seconds(start + from), Seconds(start + to));
    let merged = stage(&AFTER_BOOT, &["slice", &range(2000, 9000), &range(0, 5000)]);
    assert!(open(&merged).summary().intervals.iter().eq([&(start..start + 9000)]));
}

#[test]
fn a_long_gap_is_skipped_by_way_of_checkpoints() {
    let (early, late) = (process("mkswap").start, process("cold_heap").end.unwrap() - 20_000_000);
    let recording = open(&RECORDING.path);
    let between = recording.states().iter().filter(|state| (early..late).contains(&state.time));
    assert!(between.count() >= 2);
    let first = format!("--time={}..{}", Seconds(early), Seconds(early + 1_000_000));
    let stitched = RECORDING.stage(&["slice", &first, &format!("--time={}..", Seconds(late))]);
    assert!(replayed(&stitched).ends_with("crashed with 139\n"));
    assert!(!stores(&stitched, GAP_TEXT));
}
