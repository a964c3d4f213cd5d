//! A flight recorder's window on a disk that is too small for a second copy.

use std::path::Path;

use relog_tests::{Output, Run, relog, relog_binary, scratch};

/// Records `script` with a window on a private disk of `size`, and copies what is left to `folder`.
fn record_on_small_disk(folder: &Path, size: &str, script: &str) -> Output {
    let on_host = r#"mkdir small && mount -t tmpfs -o "size=$1" small small || exit 99
        "$0" record -o small/vm.rec --keep-last 2s --memory 256M -- sh -c "$2"
        status=$?; cp -r small/. .; exit $status"#;
    let shell = Run::new("unshare").args(["--map-root-user", "--mount", "sh", "-c", on_host]);
    shell.arg(relog_binary()).args([size, script]).within(folder).output()
}

#[test]
fn the_window_is_saved_where_only_the_output_fits() {
    let folder = scratch("small-disk");
    let script = "head -c 60000000 /dev/urandom >/f; sleep 4; echo end";
    let recorded = record_on_small_disk(&folder, "150m", script).with_status(0);
    assert!(recorded.stderr.contains("room is short"), "{recorded}");
    assert!(!folder.join("vm.rec.window").exists());
    let file = folder.join("vm.rec");
    assert_eq!(relog!["info", file, "--json"].json()["complete"], true);
    assert_eq!(relog!["replay", file].succeeds().text(), "end\n");
}

#[test]
fn a_disk_that_fills_is_announced_first_and_the_window_until_then_is_saved() {
    let folder = scratch("full-disk");
    let script = "sleep 2; echo before; sleep 1; head -c 60000000 /dev/urandom >/f; sleep 3";
    let recorded = record_on_small_disk(&folder, "100m", script).with_status(125);
    let [warned, stopped] =
        ["room is short", "recording stopped"].map(|it| recorded.stderr.find(it));
    assert!(warned.is_some() && warned < stopped, "{recorded}");
    let file = folder.join("vm.rec");
    assert_eq!(relog!["info", file, "--json"].json()["complete"], true);
    relog!["verify", file].succeeds();
}
