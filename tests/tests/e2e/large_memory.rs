//! A guest with far more memory than it uses.

use relog_tests::{Recording, relog, scratch};

#[test]
fn a_16_gib_guest_costs_only_what_it_touches() {
    let path = scratch("large").join("vm.rec");
    let script = "seq 100000 | md5sum; grep MemTotal /proc/meminfo; cat";
    let mut recorder =
        relog!["record", "-o", path, "--memory", "16G", "--", "sh", "-c", script].spawn();
    recorder.wait_for(" kB\n");
    let peak = recorder.peak_bytes();
    let output = recorder.wait().with_status(0);

    let kibibytes: u64 = output.text().split_whitespace().nth_back(1).unwrap().parse().unwrap();
    assert!(kibibytes > 15 << 20, "{output}");
    // Linux itself fills 256 MiB with a description of each page.
    assert!(peak < 1 << 30, "the recorder took {peak} bytes");
    Recording { path, output }.assert_replays();
}
