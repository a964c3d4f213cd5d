//! Whole machines in gdb.

use relog_tests::{Mode, Recording, relog};

use super::{PRUNED, RECORDING, debug, round_time};

/// The seconds that `monitor when` or `monitor goto` printed.
fn time_in(answer: &str) -> f64 {
    answer.split([' ', 's']).nth(1).unwrap().parse().unwrap()
}

#[test]
fn the_kernel_has_names_and_processes_and_runs_backwards() {
    let middle = round_time(5);
    let answers = debug(
        &RECORDING.path,
        &[
            (&format!("monitor goto {middle}"), "time "),
            ("monitor ps", "PID...tour"),
            ("break __x64_sys_munmap", ""),
            ("continue", "Breakpoint 1,...in __x64_sys_munmap ()"),
            ("monitor ps", "* ...tour"),
            ("monitor when", "position @"),
            ("print $cr3 != 0 && $cs == 0x10", "= 1"),
            ("print (int)int_sqrt(144)", "= 12"),
            ("continue", "in __x64_sys_munmap ()"),
            ("reverse-continue", "in __x64_sys_munmap ()"),
            ("stepi 100", ""),
            ("reverse-stepi 100", ""),
            ("monitor when", "position @"),
            ("delete", ""),
            ("watch *(long *)&jiffies_64", ""),
            ("reverse-continue", "Old value...New value...jiffies"),
            ("continue", "Old value...New value...jiffies"),
        ],
    );
    assert_eq!(answers[5], answers[12]);
    assert!((time_in(&answers[0]) - middle).abs() < 1e-3, "{answers:?}");
}

#[test]
fn a_pruned_machine_has_no_zeros_for_what_it_lacks() {
    debug(
        &PRUNED,
        &[
            ("x/2xg &__x64_sys_kexec_load", "Cannot access memory"),
            ("break *__x64_sys_munmap", ""),
            ("continue", "in __x64_sys_munmap ()"),
            ("monitor ps", "* ...tour"),
            ("delete", ""),
            ("continue", "the recording has a gap here"),
        ],
    );
}

#[test]
fn a_far_jump_starts_from_a_checkpoint_of_the_recording() {
    let recording = Recording::with(Mode::Auto, |record| {
        record.args(["--checkpoint-every=500ms", "--", "sleep", "3"])
    });
    let far = relog!["info", recording.path, "--json"].json()["duration"].as_f64().unwrap() - 0.2;
    let answers = debug(
        &recording.path,
        &[
            (&format!("monitor goto {far}"), "time "),
            ("monitor ps", "init"),
            ("reverse-continue", "this replay began at"),
            ("monitor when", "position @"),
            ("monitor goto start", "time 0s, position @0"),
            ("reverse-continue", "nothing earlier is recorded"),
            // A number that is no position of an original counts instructions.
            ("monitor goto @1000", "position @10000000000000\n"),
            ("print $position", "= 1000\n"),
        ],
    );
    assert!(time_in(&answers[0]) >= far && time_in(&answers[3]) > 2.0, "{answers:?}");
}
