//! What a stage refuses, and that it then leaves nothing behind.

use std::{fs, thread, time::Duration};

use relog_tests::{Run, Signal, relog, relog_binary, scratch};

use super::*;

#[track_caller]
fn refused(arguments: &[&str], status: i32, message: &str) {
    let folder = scratch("refused");
    relog!["slice", *AFTER_BOOT, "-o", folder.join("out")].args(arguments).fails(status, message);
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}

#[test]
fn ranges_that_keep_nothing() {
    let kept = format!("which keeps {}..", Seconds(process("mkswap").start));
    refused(&["--time", "3..3"], 2, "3..3");
    refused(&["--time", "4..3"], 2, "4..3");
    refused(&["--time", "1h.."], 1, &kept);
    refused(&["--time", "1ms..2ms"], 1, &kept);
    refused(&["--time", "1..", "--last", "1s"], 2, "--last");
    refused(&[], 2, "--process");
}

#[test]
fn processes_that_are_not_there() {
    refused(&["--process", "4242"], 1, "has no process 4242; the processes are listed by");
    refused(&["--process", "nonesuch", "--each"], 1, "has no process nonesuch");
    let early = format!("..{}", Seconds(process("uring").start));
    let lifetime = format!("it existed during {}..", Seconds(process("traced").start));
    refused(&["--process", "traced", "--time", &early], 1, &lifetime);
    let woken = process("sleep").end.unwrap();
    let asleep = format!("{}..{}", Seconds(woken - 20_000_000), Seconds(woken - 19_000_000));
    refused(&["--process", "sleep", "--time", &asleep], 1, "process sleep never ran in");
}

#[test]
fn an_output_that_is_the_input() {
    let input = stage(&AFTER_BOOT, &["slice", "--process", "first"]);
    let before = fs::read(&input).unwrap();
    relog!["prune", input, "-o", input, "--force"].fails(2, "is also an input");
    assert_eq!(fs::read(&input).unwrap(), before);
}

#[test]
fn a_full_disk_leaves_no_output() {
    let folder = scratch("full");
    Run::new("sh")
        .args(["-c", r#"trap '' XFSZ; ulimit -f 100; exec "$0" prune "$1" -o "$2""#])
        .args([relog_binary(), AFTER_BOOT.clone(), folder.join("out.rec")])
        .fails(1, "out.rec: File too large");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}

#[test]
fn an_interrupt_leaves_no_output() {
    let folder = scratch("interrupted");
    let stage = relog!["prune", RECORDING.path, "-o", folder.join("out.rec")].spawn();
    while fs::read_dir(&folder).unwrap().count() == 0 {
        thread::sleep(Duration::from_millis(5));
    }
    stage.signal(Signal::INT);
    stage.wait();
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}
