//! The recorder and the verbs that read recordings are kept to what their command lines name.

use std::{fs, os::unix::fs::symlink, path::Path};

use relog_tests::{Signal, free_address, relog, scratch, skip};

fn kernel_has_landlock(recording: &Path) -> bool {
    !relog!["-v", "info", recording].succeeds().stderr.contains("files are not confined")
}

#[test]
fn every_thread_of_a_recorder_is_filtered_and_repair_follows_no_link_out_of_a_window() {
    let folder = scratch("sandbox");
    fs::write(folder.join("disk"), [0; 4096]).unwrap();
    let mut recorder = relog!["record", "-o", "vm.rec", "--keep-last=1h", "--disk=disk"]
        .arg(format!("--publish={}:7", free_address()))
        .args(["--control=socket", "--", "sh", "-c", "echo ready; sleep 1000"])
        .within(&folder)
        .spawn();
    recorder.wait_for("ready");
    let threads = fs::read_dir(format!("/proc/{}/task", recorder.pid())).unwrap();
    let statuses: Vec<_> =
        threads.flat_map(|it| fs::read_to_string(it.unwrap().path().join("status"))).collect();
    assert!(statuses.len() > 5);
    assert!(statuses.iter().all(|status| status.contains("Seccomp:\t2")), "{statuses:?}");

    recorder.signal(Signal::USR1);
    recorder.wait_for("saved vm.rec.1");
    recorder.signal(Signal::KILL);
    recorder.wait_until("the socket's removal", |_| !folder.join("socket").exists());
    recorder.wait();

    if !kernel_has_landlock(&folder.join("vm.rec.1")) {
        return skip("this kernel has no Landlock");
    }
    let (pages, elsewhere) = (folder.join("vm.rec.window/pages"), folder.join("elsewhere"));
    fs::rename(&pages, &elsewhere).unwrap();
    symlink(&elsewhere, &pages).unwrap();
    let repair = || relog!["repair", "vm.rec.window", "-o", "whole.rec"].within(&folder);
    repair().fails(1, "Permission denied");
    fs::rename(&elsewhere, &pages).unwrap();
    repair().succeeds();
    let mut names: Vec<_> =
        fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["disk", "vm.rec.1", "vm.rec.window", "whole.rec"]);
}
