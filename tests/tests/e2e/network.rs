//! `--publish` and `--tap`.

use std::{
    io::{ErrorKind, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener},
    thread,
};

use relog_tests::{
    Recording, Run, compile, connect, free_address, relog, relog_binary, scratch, skip, source,
};

/// Sends `bytes` and the end of input to an echo server, and checks what comes back.
fn echo(address: SocketAddr, bytes: &[u8]) {
    let stream = connect(address);
    let mut answer = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(bytes).and(stream.shutdown(Shutdown::Write)).unwrap());
        (&stream).read_to_end(&mut answer).unwrap();
    });
    assert!(answer == bytes, "{} bytes came back for {}", answer.len(), bytes.len());
}

#[test]
fn published_ports_carry_streams_and_lead_nowhere_else() {
    let unpublished = TcpListener::bind("127.0.0.1:0").unwrap();
    let (open, closed) = (free_address(), free_address());
    let path = scratch("publish").join("vm.rec");
    let script = format!(
        "nc 10.0.2.2 {} </dev/null || echo refused; /echo-server & cat",
        unpublished.local_addr().unwrap().port()
    );
    let mut recorder = relog!["record", "-o", path]
        .args([format!("--publish={open}:7"), format!("--publish={closed}:8")])
        .arg(format!("--copy={}:/echo-server", compile("echo_server").display()))
        .args(["--", "sh", "-c", &script])
        .spawn();
    recorder.wait_for("listening");

    let mut noise = vec![0; 8 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    // A client that leaves in the middle disturbs nobody.
    connect(open).write_all(&noise[..100_000]).unwrap();
    echo(open, &noise);
    thread::scope(|scope| {
        for piece in noise.chunks(1000).take(32) {
            scope.spawn(move || (0..20).for_each(|length| echo(open, &piece[..length * 50])));
        }
    });
    assert_eq!(connect(closed).read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);

    let output = recorder.wait().with_status(0);
    assert_eq!(output.text(), "refused\nlistening\n");
    unpublished.set_nonblocking(true).unwrap();
    assert_eq!(unpublished.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    Recording { path, output }.assert_replays();
}

#[test]
fn a_port_in_use_and_a_missing_tap_are_refused_by_name() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    relog!["run", format!("--publish={address}:80"), "--", "true"]
        .fails(125, &format!("{address}: the port is in use"));
    relog!["run", "--tap", "relog-absent", "--", "true"].fails(125, "no tap device relog-absent");
}

#[test]
fn a_tap_device_connects_the_guest_to_its_network() {
    let in_namespace = || Run::new("unshare").args(["--user", "--map-root-user", "--net"]);
    let probe = in_namespace().args(["ip", "tuntap", "add", "mode", "tap"]).output();
    if probe.status != 0 {
        return skip(&format!("this user cannot make a tap device: {}", probe.stderr.trim()));
    }
    let path = scratch("tap").join("vm.rec");
    let output = in_namespace()
        .arg(source("guests/network/tap.sh"))
        .args([relog_binary(), path.clone()])
        .succeeds();
    assert!(output.text().contains("3 packets received"), "{output}");
    Recording { path, output }.assert_replays();
}
