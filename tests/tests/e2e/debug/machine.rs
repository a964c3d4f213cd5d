//! Whole machines in gdb.

use super::{PRUNED, RECORDING, debug, round_time};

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
    let time: f64 = answers[0].split([' ', 's']).nth(1).unwrap().parse().unwrap();
    assert!((time - middle).abs() < 1e-3, "{answers:?}");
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
