//! Other ways to connect, and clients that misbehave.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    time::Duration,
};

use relog_tests::{Run, Running, compile, relog, scratch, target_folder};

use super::{LEDGER, RECORDING, TOUR, assert_shows, converse, debug, transcript};

/// A server on a free port, and its address.
fn serve(recording: &Path) -> (Running, String) {
    let mut server = relog!["replay", recording, "--gdb", "0"].spawn();
    server.wait_for("target remote 127.0.0.1:");
    server.wait_for("\n");
    let address = server.stderr().split_whitespace().last().unwrap().to_owned();
    (server, address)
}

fn packet(body: &str) -> String {
    format!("${body}#{:02x}", body.bytes().fold(0, u8::wrapping_add))
}

/// Reads up to the end of a packet that contains `text`.
fn expect(client: &mut TcpStream, text: &str) {
    let mut seen = Vec::new();
    while !(matches!(seen[..], [.., b'#', _, _]) && String::from_utf8_lossy(&seen).contains(text)) {
        let mut byte = [0];
        let length = client.read(&mut byte).unwrap();
        assert_eq!(length, 1, "no {text:?} in {:?}", String::from_utf8_lossy(&seen));
        seen.extend(byte);
    }
}

#[test]
fn a_plain_gdb_gets_the_files_through_the_connection_and_no_others() {
    let (server, address) = serve(&TOUR);
    let private = scratch("private").join("file");
    fs::write(&private, "private").unwrap();
    converse(
        Run::new("gdb"),
        &[
            (&format!("target remote {address}"), "Reading symbols from target:...tour"),
            ("break count", ""),
            ("continue", "count () at"),
            (&format!("remote get {0} {0}.copy", private.display()), "No such file"),
            ("monitor goto end", ""),
            ("monitor sync", ""),
            ("continue", "_exit"),
        ],
    );
    server.wait().with_status(0);
}

#[test]
fn lldb_attaches_breaks_and_prints_a_backtrace() {
    let (server, address) = serve(&TOUR);
    let commands = [&format!("gdb-remote {address}"), "b triple", "continue", "bt", "detach"];
    let lldb = Run::new("lldb").args(["--no-lldbinit", "--batch"]).arg(compile("debug/tour"));
    let text = transcript(lldb.args(commands.iter().flat_map(|command| ["-o", command])));
    assert_shows(
        &text,
        "(lldb) bt...breakpoint 1.1...triple(number=1) at tour.c...main(argc=1...libc.so.6`",
    );
    server.wait().with_status(0);
}

#[test]
#[ignore = "fetches lldb 21 with micromamba"]
fn lldb_goes_backwards_from_a_crash() {
    let prefix = target_folder().join("lldb-21");
    if !prefix.exists() {
        let create = ["create", "--yes", "--channel", "conda-forge", "lldb=21", "--prefix"];
        Run::new("micromamba")
            .args(create)
            .arg(&prefix)
            .limit(Duration::from_secs(1200))
            .succeeds();
    }
    let (server, address) = serve(&RECORDING.stage(&["slice", "--process", "ledger"]));
    let commands =
        format!("gdb-remote {address}\ncontinue\nb post\nprocess continue -R\nbt\ndetach\n");
    let lldb = Run::new(prefix.join("bin/lldb")).arg("--no-lldbinit").arg(&*LEDGER);
    let script = scratch("lldb").join("commands");
    fs::write(&script, commands).unwrap();
    let text = transcript(
        lldb.args(["-o", &format!("command source -c false -e false {}", script.display())]),
    );
    assert_shows(&text, "SIGSEGV...continue -R...(lldb) bt...breakpoint 1.1...post");
    server.wait().with_status(0);
}

#[test]
fn ctrl_c_stops_a_run_in_either_direction() {
    let (server, address) = serve(&RECORDING.path);
    let mut client = TcpStream::connect(address).unwrap();
    for run in ["vCont;c", "bc"] {
        // In one write, so that the interrupt is there before the run can end by itself.
        client.write_all((packet(run) + "\x03").as_bytes()).unwrap();
        expect(&mut client, "$T02");
    }
    client.write_all(packet("D").as_bytes()).unwrap();
    server.wait().with_status(0);
}

#[test]
fn a_client_that_vanishes_or_talks_nonsense_gets_a_message() {
    let talk = |bytes: &str| relog!["replay", *TOUR, "--gdb", "stdio"].input(bytes);
    for last_words in ["", "$qSuppor", &packet("vCont;c"), &packet("m0,ffffffffffffffff")] {
        talk(last_words).fails(1, "the debugger went away");
    }
    for nonsense in ["GET / HTTP/1.0\r\n", "$g#00", &packet("Z0,x"), &"$".repeat(70000)] {
        talk(nonsense).fails(1, "does not speak gdb's remote protocol");
    }
}

#[test]
fn what_is_missing_is_named() {
    let nowhere = scratch("empty").join("nowhere");
    relog!["debug", *TOUR].env("PATH", &nowhere).fails(1, "install gdb");
    relog!["debug", nowhere].fails(1, "nowhere");
    relog!["debug", *TOUR, "--sysroot", nowhere].fails(1, "nowhere");
    relog!["replay", RECORDING.path, "--gdb", "stdio", "--process", "tour"].fails(1, "relog slice");
    relog!["replay", *TOUR, "--process", "tour"].fails(2, "--gdb");
    let (_server, address) = serve(&TOUR);
    relog!["replay", *TOUR, "--gdb", address].fails(1, &format!("cannot listen on {address}"));
}

#[test]
fn any_file_name_reaches_the_server() {
    let path = scratch("names").join("-a 'b' \"c\" $(d) é\n.rec");
    fs::copy(&*TOUR, &path).unwrap();
    debug(&path, &[("continue", "SIGUSR1")]);
}
