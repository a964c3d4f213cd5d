//! Process slices, alone and in groups.

use std::fs;

use relog_cpu::{Unobserved, VirtAddr, gpr};
use relog_introspect::ExitStatus;
use relog_replay::{Replay, Stop};
use relog_tests::{Mode, relog, scratch};

use super::*;

macro_rules! programs {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            let slice = stage(&AFTER_BOOT, &["slice", "--process", stringify!($name)]);
            assert_eq!(replayed(&slice), printed_by(stringify!($name)));
            assert!(names_in(&slice).iter().all(|name| name == stringify!($name)));
        }
    )*};
}

programs!(uring, remap, copies, mapped_file, swapping, traced, thread_exec);

#[test]
fn a_slice_holds_nothing_of_the_kernel_or_of_other_processes() {
    let slice = RECORDING.stage(&["slice", "--process", "swapping"]);
    assert_eq!(replayed(&slice), printed_by("swapping"));
    // The outsider fills the frames that the process lost to the swap disk.
    for text in [&"x".repeat(64), "Linux version", "do_syscall_64", GAP_TEXT] {
        assert!(stores(&RECORDING.path, text) || text == GAP_TEXT, "{text} was never there");
        assert!(!stores(&slice, text), "{text} is in the slice");
    }
}

#[test]
fn a_pid_that_was_used_twice_must_be_told_apart() {
    let output = scratch("twice").join("out.rec");
    let refusal = relog!["slice", *AFTER_BOOT, "--process", "777", "-o", output];
    refusal.fails(1, "has more than one process 777; choose one of: 777@");
    let second = PROCESSES.selector_for(process("second")).to_string();
    assert_eq!(replayed(&stage(&AFTER_BOOT, &["slice", "--process", &second])), "second is 777\n");
}

#[test]
fn a_process_in_a_namespace_goes_by_its_outer_pid() {
    let pid = process("contained").id.pid.to_string();
    assert_eq!(replayed(&stage(&AFTER_BOOT, &["slice", "--process", &pid])), "contained is 1\n");
}

#[test]
fn children_come_along_and_can_be_sliced_out_again() {
    let family = stage(&AFTER_BOOT, &["slice", "--process", "pids", "--children"]);
    assert_eq!(names_in(&family), ["pids", "first", "second", "contained"]);
    assert_eq!(replayed(&family), printed_by("pids"));
    let two = stage(&family, &["slice", "--process", "contained", "--process", "first"]);
    assert_eq!(replayed(&two), "first is 777\ncontained is 1\n");
}

#[test]
fn a_name_is_the_last_that_a_process_had() {
    // Its children are born with this name and drop it, and it takes the name only at its exec.
    let slice = RECORDING.stage(&["slice", "--process", "mapped_file"]);
    assert_eq!(names_in(&slice), ["mapped_file"]);
    assert_eq!(open(&slice).summary().intervals[0].start, process("mapped_file").start);
}

#[test]
fn memory_that_a_group_computes_is_not_stored() {
    // Parent and child each copy pages of 256 KiB of noise, which the parent made up.
    let bytes = |slice: PathBuf| fs::metadata(slice).unwrap().len();
    let parent = process("copies").id;
    let child = PROCESSES.processes().iter().find(|one| one.parent == Some(parent)).unwrap();
    let alone = bytes(stage(&AFTER_BOOT, &["slice", "--process", &child.id.pid.to_string()]));
    let group = bytes(stage(&AFTER_BOOT, &["slice", "--process", "copies"]));
    let like_it = bytes(stage(&AFTER_BOOT, &["slice", "--process", "remap"]));
    assert!(alone > 256 << 10 && group < like_it + (32 << 10), "{alone}, {group}, {like_it}");
}

#[test]
fn each_process_gets_a_file() {
    let folder = scratch("each").join("slices");
    relog!["slice", *AFTER_BOOT, "--process", "pids", "--children", "--each", "-o", folder]
        .succeeds();
    let mut files: Vec<_> = fs::read_dir(&folder).unwrap().map(|e| e.unwrap().path()).collect();
    files.sort();
    let printed: Vec<_> = files.iter().map(|file| replayed(file)).collect();
    assert_eq!(printed, ["contained is 1\n", "first is 777\n", "", "second is 777\n"]);
    assert!(files[1].ends_with("first-777.rec"), "{files:?}");
}

#[test]
fn the_last_moments_hold_only_the_pages_used() {
    let slice = RECORDING.stage(&["slice", "--process", "cold_heap", "--last", "80ms"]);
    let (printed, size) = (replayed(&slice), fs::metadata(&slice).unwrap().len());
    assert!(printed.contains("working") && printed.contains("the last page"), "{printed}");
    assert!(RECORDING.output.text().contains(&printed) && !printed.contains("heap is full"));
    assert!(size < 300_000, "{size} bytes");
    assert_eq!(open(&slice).summary().duration(), 80_000_000);

    // What the process reads only at its end is there from the start, and the cold heap never is.
    let mut replay = Replay::open(&open(&slice), 0).unwrap();
    while replay.run(u64::MAX, &mut Unobserved).unwrap() != Stop::Returned {}
    let (id, stack) = (replay.running().unwrap().process, replay.cpu().registers().gpr[gpr::RSP]);
    let mut mappings = replay.processes().get(id).unwrap().mappings.values();
    let heap = mappings.find(|one| one.range.end - one.range.start >= 2 << 20).unwrap().range.start;
    let known = |at| replay.read(replay.page_tables(id).unwrap(), VirtAddr(at), &mut [0; 8]);
    assert_eq!([stack, heap + (2 << 20), heap + (1 << 20)].map(known), [8, 8, 0]);
    while replay.run(u64::MAX, &mut Unobserved).unwrap() != Stop::End {}
    assert_eq!(replay.processes().get(id).unwrap().status, Some(ExitStatus::Killed(11)));
}

#[test]
fn what_the_kernel_wrote_is_reported_at_its_return() {
    let slice = stage(&AFTER_BOOT, &["slice", "--process", "copies"]);
    let mut replay = Replay::open(&open(&slice), 0).unwrap();
    loop {
        assert_ne!(replay.run(u64::MAX, &mut Unobserved).unwrap(), Stop::End);
        let written = replay.injected().iter().filter(|injected| injected.changed);
        let mut written = written.filter_map(|injected| injected.virt);
        if let Some(running) = replay.running()
            && written.any(|at| {
                let (tables, mut text) = (replay.page_tables(running.process).unwrap(), [0; 5]);
                replay.read(tables, at.page(), &mut text) == 5 && text == *b"hello"
            })
        {
            return assert_eq!(replay.cpu().registers().gpr[gpr::RAX], 5);
        }
    }
}

#[test]
fn two_children_that_were_vforked_slice_together_and_again() {
    let recording = Recording::of_script(Mode::Auto, &[compile("slices/vforks")], "vforks");
    let first = recording.stage(&["slice", "--process", "echo"]);
    assert_eq!(replayed(&stage(&first, &["slice", "--process", "echo"])), "one\ntwo\n");
}
