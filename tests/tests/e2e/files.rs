//! `files`, `cat`, `connections` and `pcap`, and the descriptors in `strace`.

use std::{fs, path::Path, sync::LazyLock};

use relog_tests::{
    Mode, Recording, Run, compile, free_address, http_get, newer_kernel, relog, scratch,
};
use serde_json::{Value, json};

const SCRIPT: &str = "set -e; mkdir -p /data; mount /dev/vda /data; cd /data
    forget() { sync; echo 3 >/proc/sys/vm/drop_caches; }
    echo first >notes; forget; seq 3000 >notes; forget; echo third >notes; rm notes
    cat old >/dev/null; forget; echo new >draft; mv draft old
    head -c 10 large >/dev/null
    mkdir folder; echo inside >folder/file; ln folder/file link; mv folder moved
    writers; forget
    httpd -h /data; wget -q -O /tmp/fetched http://127.0.0.1/source
    echo serving; read -r done";

/// What the disk's file `source` holds. No two of its pages are alike.
fn source_bytes() -> String {
    (0..1536).map(|number| format!("{number:07}\n")).collect()
}

static LINUX_6_1: LazyLock<Recording> = LazyLock::new(|| record(&[]));

fn record(options: &[&Path]) -> Recording {
    let (tree, folder) = (scratch("tree"), scratch("files"));
    let (disk, path, address) = (folder.join("disk"), folder.join("vm.rec"), free_address());
    fs::write(tree.join("source"), source_bytes()).unwrap();
    fs::write(tree.join("old"), "from before\n").unwrap();
    fs::write(tree.join("large"), vec![b'x'; 4 << 20]).unwrap();
    Run::new("/usr/sbin/mkfs.ext4")
        .args(["-q", "-b4096", "-d"])
        .args([&tree, &disk])
        .arg("32M")
        .succeeds();
    let copy = format!("--copy={}:/bin/writers", compile("files/writers").display());
    let record =
        relog!["record", "-o", path, "--disk", disk, copy, format!("--publish={address}:80")];
    // Calls and connections then span segments.
    let record = record.arg("--checkpoint-every=200ms");
    let mut running =
        Mode::Auto.apply(record).args(options).args(["--", "sh", "-c", SCRIPT]).spawn();
    running.wait_for("serving");
    assert_eq!(http_get(address, "/old"), "new\n");
    running.send("\n");
    Recording { path, output: running.wait().with_status(0) }
}

fn list(verb: &str, file: &Path) -> Vec<Value> {
    serde_json::from_value(relog![verb, file, "--json"].json()).unwrap()
}

static EVENTS: LazyLock<Vec<Value>> = LazyLock::new(|| list("files", &LINUX_6_1.path));

fn events_of(path: &str) -> Vec<&'static Value> {
    EVENTS.iter().filter(|event| event["path"] == path).collect()
}

fn cat(path: &str) -> Run {
    relog!["cat", LINUX_6_1.path, path]
}

fn at(event: &Value) -> String {
    format!("--at={}", event["position"].as_str().unwrap())
}

#[test]
fn a_file_that_was_overwritten_three_times_and_deleted_comes_back_in_each_version() {
    let events = events_of("/data/notes");
    let kinds: Vec<_> = events.chunk_by(|a, b| a["event"] == b["event"]).collect();
    let names: Vec<_> = kinds.iter().map(|run| run[0]["event"].as_str().unwrap()).collect();
    assert_eq!(names, ["create", "write", "truncate", "write", "truncate", "write", "delete"]);
    let [first, second] = [1, 3].map(|place| *kinds[place].last().unwrap());
    assert_eq!((&second["name"], &second["end"]), (&json!("seq"), &json!(13893)));

    let numbers: String = (1..=3000).map(|number| format!("{number}\n")).collect();
    assert_eq!(
        cat("/data/notes").arg(format!("--at={}", first["time"])).succeeds().text(),
        "first\n"
    );
    assert_eq!(cat("/data/notes").arg(at(second)).succeeds().text(), numbers);
    assert_eq!(cat("/data/notes").succeeds().text(), "third\n");
    cat("/data/notes").arg(at(events_of("/data/draft")[0])).fails(1, "was last there at @");
}

#[test]
fn every_way_to_write_is_listed() {
    for name in ["mapped", "sent", "ringed", "direct", "unlinked"] {
        let writes =
            events_of(&format!("/data/{name}")).into_iter().filter(|it| it["event"] == "write");
        let mut ranges: Vec<_> =
            writes.map(|it| ["start", "end"].map(|key| it[key].as_u64().unwrap())).collect();
        ranges.sort();
        let covered = ranges
            .iter()
            .fold(0, |end, range| if range[0] <= end { end.max(range[1]) } else { end });
        assert_eq!(covered, 12288, "{name}: {ranges:?}");
    }
    let rename = events_of("/data/moved")[0];
    assert_eq!([&rename["event"], &rename["from"]], ["rename", "/data/folder"]);
    assert_eq!(events_of("/data/link")[0]["event"], "create");
    assert!(events_of("/bin/busybox").is_empty(), "what the guest starts with is no event");
}

fn check_writers(file: &Path) {
    let source = source_bytes();
    for name in ["mapped", "sent", "ringed", "direct", "unlinked"] {
        let recalled = relog!["cat", file, format!("/data/{name}")].succeeds();
        assert!(recalled.text() == source, "{recalled}");
    }
    let sparse = relog!["cat", file, "/data/sparse"].succeeds();
    assert!(sparse.text() == "\0".repeat(12288) + &source[4096..], "{sparse}");
}

#[test]
#[ignore = "takes six replays"]
fn every_way_to_write_comes_back() {
    check_writers(&LINUX_6_1.path);
    assert_eq!(cat("/data/moved/file").succeeds().text(), "inside\n");
}

#[test]
fn a_file_from_before_the_recording_comes_back_as_far_as_it_was_read() {
    // The guest has not opened it yet, and will replace it.
    assert_eq!(
        cat("/data/old").arg(at(events_of("/data/notes")[0])).succeeds().text(),
        "from before\n"
    );
    let failure = cat("/data/large").fails(1, "..4194304 of the 4194304 in /data/large");
    assert!(failure.stdout.is_empty());
    cat("/absent/large").fails(1, "as in: /data/large, ");
    cat("/data/large").arg("--bytes=5..5").fails(2, "that range is empty");
}

fn check_network(recording: &Recording) {
    let connections = list("connections", &recording.path);
    let [client, server, outside] = &connections[..] else { panic!("{connections:#?}") };
    assert_eq!([&client["name"], &server["name"], &outside["name"]], ["wget", "httpd", "httpd"]);
    assert_eq!([&client["remote"], &server["local"]], ["127.0.0.1:80"; 2]);
    assert_eq!(
        [&client["peer"], &server["peer"], &outside["peer"]],
        [&json!(2), &json!(1), &Value::Null]
    );
    assert_eq!([&client["sent"], &client["received"]], [&server["received"], &server["sent"]]);
    assert_eq!(outside["local"], "10.0.2.15:80");
    assert_eq!(outside["received"], "GET /old HTTP/1.0\r\n\r\n".len());
    assert!(client["start"].as_f64() < client["end"].as_f64(), "{client}");

    let pcap = scratch("pcap").join("vm.pcap");
    relog!["pcap", recording.path, "-o", pcap].succeeds();
    let fields = ["frame.time_epoch", "ip.src", "http.request.uri", "http.content_length"];
    let tshark = Run::new("tshark").arg("-r").arg(&pcap).args(["-Yhttp", "-Tfields"]);
    let printed = tshark.args(fields.map(|field| format!("-e{field}"))).succeeds().text();
    let (times, messages): (Vec<_>, Vec<_>) =
        printed.lines().map(|line| line.split_once('\t').unwrap()).unzip();
    assert_eq!(
        messages,
        ["127.0.0.1\t/source\t", "127.0.0.1\t\t12288", "10.0.2.2\t/old\t", "10.0.2.15\t\t4"]
    );
    let started = humantime::parse_rfc3339(recording.info()["started"].as_str().unwrap()).unwrap();
    let started = started.duration_since(std::time::UNIX_EPOCH).unwrap().as_secs_f64();
    let request = times[0].parse::<f64>().unwrap() - started;
    let [start, end] = ["start", "end"].map(|key| client[key].as_f64().unwrap());
    assert!((start - 1e-6..end + 1e-6).contains(&request), "{request} in {client}");
}

#[test]
fn connections_and_packets_on_loopback_and_the_network() {
    check_network(&LINUX_6_1);
}

#[test]
fn strace_says_what_descriptors_are() {
    let calls = list("strace", &LINUX_6_1.path);
    let described = |name: &str, start: &str| {
        let each = calls.iter().filter(|call| call["name"] == name);
        let mut each =
            each.filter_map(|call| call["descriptors"].as_object()).flat_map(|it| it.values());
        assert!(each.any(|what| what.as_str().unwrap().starts_with(start)), "{name} on {start}");
    };
    described("openat", "/data/source");
    described("sendfile", "/data/sent");
    described("write", "/data/unlinked (deleted)");
    described("write", "pipe:[");
    described("connect", "tcp:[127.0.0.1:");
    described("io_uring_enter", "anon_inode:[io_uring]");
}

#[test]
fn a_slice_shows_what_it_holds() {
    let process = LINUX_6_1.stage(&["slice", "--process", "writers"]);
    relog!["files", process].fails(1, "it is a process slice");

    let position = |path| events_of(path)[0]["position"].as_str().unwrap();
    let range = format!("--time={}..{}", position("/data/draft"), position("/data/link"));
    let machine = LINUX_6_1.stage(&["slice", &range]);
    assert_eq!(relog!["cat", machine, "/data/folder/file"].succeeds().text(), "inside\n");
    relog!["cat", machine, "/data/notes"].fails(1, "used no file /data/notes");
}

#[test]
#[ignore = "takes a boot and eight replays"]
fn a_newer_kernel_shows_the_same() {
    let recording = record(&[Path::new("--kernel"), &newer_kernel().image]);
    check_writers(&recording.path);
    check_network(&recording);
}
