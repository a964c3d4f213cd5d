//! `--rootfs`, and the benchmark's workloads on a Debian root.

use std::{fs, path::Path};

use relog_tests::{
    Mode, Recording, Run, debian_root, relog, scratch,
    workloads::{Suite, WORKLOADS},
};

fn listing(folder: &Path) -> String {
    Run::new("find").arg(folder).args(["-printf", "%p %s %C@\n"]).succeeds().text()
}

#[test]
fn a_folder_becomes_a_writable_root_and_is_not_changed() {
    let root = debian_root();
    let before = listing(&root);
    let folder = scratch("rootfs");
    fs::write(folder.join("motd"), "copied\n").unwrap();
    fs::write(folder.join("disk"), [&b"first disk"[..], &[0; 4086]].concat()).unwrap();
    let script = r#"set -e; . /etc/os-release; echo "$ID"; cat /etc/motd /sys/class/net/lo/flags
        head -c 10 /dev/vda; echo; rm -r /usr/share/perl5; echo written >/new; cat /new /proc/1/comm"#;
    let output = relog!["run", "--rootfs", root, "--copy", "motd:/etc/motd", "--disk", "disk:ro"]
        .args(["--", "bash", "-c", script])
        .within(&folder)
        .succeeds();
    assert_eq!(output.text(), "debian\ncopied\n0x9\nfirst disk\nwritten\ninit\n");
    assert!(listing(&root) == before);
}

#[test]
#[ignore = "takes minutes"]
fn the_workloads_give_their_native_checksums_recorded_and_replayed() {
    for name in WORKLOADS {
        let native = Suite::Workloads.native(name).succeeds().text();
        assert!(native.contains(name), "{native}");
        let recording =
            Recording::with(Mode::Auto, |record| Suite::Workloads.in_guest(record, name));
        assert_eq!(recording.output.text(), native);
        recording.assert_replays();
    }
}
