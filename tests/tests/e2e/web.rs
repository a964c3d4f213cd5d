//! A service with a disk and clients is recorded, replayed without them, and sliced.

use relog_tests::{WEB_RECORDING, WEB_VISITORS, relog};

/// The pids of the processes called `name`, in the order of their start.
fn pids(name: &str) -> Vec<String> {
    let processes = relog!["ps", WEB_RECORDING.path, "--json"].json();
    let named = processes.as_array().unwrap().iter().filter(|process| process["name"] == name);
    named.map(|process| process["pid"].to_string()).collect()
}

#[test]
fn it_replays_with_the_client_and_the_image_gone() {
    let rows = (1..).zip(WEB_VISITORS).map(|(number, name)| format!("{number}|{name}\n"));
    assert_eq!(WEB_RECORDING.output.text(), format!("serving\n{}", rows.collect::<String>()));
    WEB_RECORDING.assert_replays();
}

#[test]
fn the_worker_slices_out() {
    // After the process that the shell starts, and the master that it leaves behind.
    let slice = WEB_RECORDING.stage(&["slice", "--process", &pids("nginx")[2]]);
    assert_eq!(relog!["verify", slice, "--json"].json()["ok"], true);
    assert!(relog!["strace", slice].succeeds().text().contains("accept4("));
}

#[test]
fn one_cgi_process_slices_out() {
    let slice = WEB_RECORDING.stage(&["slice", "--process", &pids("visit.cgi")[1]]);
    let answer = relog!["replay", slice].succeeds().text();
    assert_eq!(answer, "Content-Type: text/plain\r\n\r\nvisit 2 by birch\n");
}
