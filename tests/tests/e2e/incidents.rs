//! `--save-on`: the flight recorder saves its window by itself.

use relog_tests::{relog, scratch};

/// Each line of input brings the next incident.
const SCRIPT: &str = "
    sh -c 'kill -QUIT $$'; sh -c 'trap : SEGV; kill -SEGV $$'; sleep 1
    cp /bin/busybox /tmp/ash; /tmp/ash -c 'kill -SEGV $$'; read line
    tail /dev/zero; read line
    echo c >/proc/sysrq-trigger";

#[test]
fn a_crash_a_lack_of_memory_and_a_panic_are_each_saved_and_named() {
    let folder = scratch("incidents");
    let mut recorder = relog!["record", "-o", "vm.rec", "--keep-last", "1s", "--memory", "128M"]
        .args(["--save-on", "crash,oom,panic", "--", "sh", "-c", SCRIPT])
        .within(&folder)
        .spawn();
    for saved in ["saved vm.rec.1", "saved vm.rec.2"] {
        recorder.wait_for(saved);
        recorder.send("\n");
    }
    let output = recorder.wait().with_status(125);
    let mut saves = output.stderr.lines().filter(|line| line.contains("vm.rec."));
    for (start, middle) in [
        ("relog: saved vm.rec.1: ash (pid ", ") crashed with SIGSEGV at "),
        ("relog: saved vm.rec.2: ", ") was killed for lack of memory at "),
        ("relog: saved vm.rec.3: the kernel panicked in sh (pid ", ") at "),
    ] {
        let line = saves.next().unwrap_or_default();
        assert!(line.starts_with(start) && line.contains(middle), "{output}");
    }
    assert_eq!(saves.next(), None);

    for (file, signal) in [("vm.rec.1", "SIGSEGV"), ("vm.rec.2", "SIGKILL")] {
        let processes = relog!["ps", folder.join(file)].succeeds().text();
        assert!(processes.contains(signal), "{processes}");
    }
    let replayed = relog!["replay", folder.join("vm.rec.3"), "--console"].succeeds();
    assert!(replayed.stderr.contains("Kernel panic"), "{replayed}");
}

#[test]
fn there_must_be_a_window_and_a_place_for_it() {
    let record = |output: &str| relog!["record", "-o", output, "--save-on", "crash"];
    record("vm.rec").within(&scratch("incidents")).fails(125, "--keep-last");
    record("/dev/null").args(["--keep-last", "1s"]).fails(125, "must be a file");
}
