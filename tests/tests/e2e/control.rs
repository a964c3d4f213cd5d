//! `relog exec` and `relog save`, through the socket of `--control`.

use std::{
    fs,
    os::unix::{fs::MetadataExt, net::UnixListener},
    path::Path,
};

use relog_tests::{Run, Signal, relog, relog_binary, scratch};

fn exec(socket: &Path, script: &str) -> Run {
    relog!["exec", socket, "--", "sh", "-c", script]
}

/// The streams and the status are the command's, whatever the bytes.
fn commands_behave_as_themselves(socket: &Path) {
    let output = exec(socket, "echo $WHO $PWD; echo err >&2; exit 7").output().with_status(7);
    assert_eq!((&*output.text(), &*output.stderr), ("me /srv\n", "err\n"));
    let mut bytes = vec![0; 300_000];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes.extend(b"\nexit 0\n");
    assert!(exec(socket, "cat").input(bytes.clone()).succeeds().stdout == bytes);
    exec(socket, "kill -KILL $$").input(bytes).output().with_status(128 + 9);
    relog!["exec", socket, "--", "missing"].fails(127, "command not found");
    exec(socket, &"#".repeat(70_000)).fails(125, "longer than 60 KiB");
    assert_eq!(relog!["exec", socket].input("echo $((6 * 7))").succeeds().text(), "42\n");
}

fn a_shell_gets_a_terminal(socket: &Path) {
    let command = format!("stty rows 33 cols 99; {:?} exec {socket:?}", relog_binary());
    let mut terminal = Run::new("script").args(["-qec", &command, "/dev/null"]).spawn();
    terminal.wait_for("# ");
    terminal.send("stty size; exit 3\n");
    terminal.wait_for("33 99");
    terminal.wait().with_status(3);
}

fn a_stalled_client_holds_up_no_other_and_is_hung_up(socket: &Path) {
    let script =
        "trap 'touch /hung-up; exit' HUP; trap '' PIPE; echo ready; yes & sleep 1000 & wait";
    let mut stalled = exec(socket, script).spawn();
    stalled.wait_for("ready");
    stalled.signal(Signal::STOP);
    assert_eq!(exec(socket, "echo alive").succeeds().text(), "alive\n");
    drop(stalled);
    exec(socket, "until [ -e /hung-up ]; do sleep 0.05; done").succeeds();
}

#[test]
fn commands_run_in_a_recorded_guest_and_its_window_is_saved() {
    let folder = scratch("control");
    let (socket, saved) = (folder.join("socket"), folder.join("saved.rec"));
    // A host's crash leaves the socket behind.
    drop(UnixListener::bind(&socket).unwrap());
    let mut recorder = relog!["record", "-o", folder.join("vm.rec"), "--keep-last", "1h"]
        .args([Path::new("--control"), &socket])
        .args(["--env", "WHO=me", "--workdir", "/srv", "--", "sh", "-c", "echo ready; cat"])
        .spawn();
    recorder.wait_for("ready");
    assert_eq!(socket.metadata().unwrap().mode() & 0o777, 0o600);
    relog!["run", "--control", socket, "--", "true"].fails(125, "in use");

    commands_behave_as_themselves(&socket);
    a_shell_gets_a_terminal(&socket);
    a_stalled_client_holds_up_no_other_and_is_hung_up(&socket);

    relog!["save", socket, "-o", saved].succeeds();
    relog!["save", socket, "-o", saved].fails(1, "--force");
    let mut unfinished = exec(&socket, "echo ready; sleep 1000").spawn();
    unfinished.wait_for("ready");
    assert_eq!(recorder.wait().with_status(0).text(), "ready\n");
    let unfinished = unfinished.wait().with_status(125);
    assert!(unfinished.stderr.contains("the guest ended"), "{unfinished}");
    assert!(!socket.exists());
    exec(&socket, "true").fails(125, "no relog listens");

    let processes = relog!["ps", saved].succeeds().text();
    assert!(processes.contains("echo alive"), "{processes}");
}

#[test]
fn without_a_window_there_is_nothing_to_save_and_no_file_is_replaced_by_a_socket() {
    let folder = scratch("control");
    let (socket, saved) = (folder.join("socket"), folder.join("saved.rec"));
    fs::write(&socket, "mine").unwrap();
    relog!["run", "--control", socket, "--", "true"].fails(125, "is not a socket");
    fs::remove_file(&socket).unwrap();

    let mut guest = relog!["run", "--control", socket, "--", "cat"].spawn();
    guest.wait_until("its socket", |_| socket.exists());
    relog!["save", socket, "-o", saved].fails(1, "--keep-last");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
