//! A signal reaches the command, and the guest's disks are synced before it ends.

use std::{fs, path::PathBuf, thread, time::Duration};

use relog_tests::{Running, Signal, relog, scratch};

/// Records a script that has a disk as descriptor 3. Another session keeps the disk open, since
/// closing it would write it out.
fn start(stop_timeout: &str, script: &str) -> (Running, PathBuf) {
    let folder = scratch("stopping");
    fs::write(folder.join("disk"), [0; 4096]).unwrap();
    let script = format!("exec 3>/dev/vda; setsid sleep 1000 >/dev/null 2>&1 & {script}");
    let mut recorder = relog!["record", "-o", "vm.rec", "--disk", "disk"]
        .args(["--stop-timeout", stop_timeout, "--", "sh", "-c", &script])
        .within(&folder)
        .spawn();
    recorder.wait_for("ready");
    (recorder, folder)
}

#[test]
fn a_server_behind_a_shell_gets_the_signal_and_time_to_save() {
    let server = "trap 'sleep 0.2; echo saved >&3; echo bye; exit 0' TERM; echo ready; while :; do sleep 0.1; done";
    let (recorder, folder) = start("1h", &format!("({server}); echo unreached"));
    recorder.signal(Signal::TERM);
    assert_eq!(recorder.wait().with_status(128 + 15).text(), "ready\nbye\n");
    assert!(fs::read(folder.join("disk")).unwrap().starts_with(b"saved\n"));
    assert_eq!(relog!["replay", folder.join("vm.rec")].succeeds().text(), "ready\nbye\n");
}

#[test]
fn a_command_that_does_not_end_is_killed_and_its_writes_are_kept() {
    let (recorder, folder) =
        start("200ms", "trap '' INT; echo written >&3; echo ready; sleep 1000");
    recorder.signal(Signal::INT);
    let output = recorder.wait().with_status(128 + 2);
    assert!(output.stderr.contains("did not end within --stop-timeout"), "{output}");
    assert!(fs::read(folder.join("disk")).unwrap().starts_with(b"written\n"));
}

#[test]
fn a_second_signal_stops_the_guest_and_still_finishes_the_file() {
    let script = "trap 'echo caught' TERM; echo ready; while :; do sleep 0.1; done";
    let (mut recorder, folder) = start("1h", script);
    recorder.signal(Signal::TERM);
    recorder.wait_for("caught");
    // Signals that follow each other closely count as one.
    thread::sleep(Duration::from_millis(200));
    recorder.signal(Signal::TERM);
    let output = recorder.wait().with_status(128 + 15);
    assert!(output.stderr.contains("before it had shut down"), "{output}");
    assert_eq!(relog!["info", folder.join("vm.rec"), "--json"].json()["complete"], true);
}

#[test]
fn a_signal_hangs_up_the_console() {
    let mut shell = relog!["run", "--stop-timeout", "1h"].spawn();
    shell.wait_for("# ");
    shell.signal(Signal::INT);
    let output = shell.wait().with_status(128 + 2);
    assert!(!output.stderr.contains("shut down"), "{output}");
}
