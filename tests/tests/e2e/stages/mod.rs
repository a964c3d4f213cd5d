//! `slice` and `prune`. The tests share one recording, which has a disk and a network client.

mod chains;
mod divergences;
mod messages;
mod processes;
mod random_gaps;
mod refusals;
mod supported_api;
mod times;

use std::{
    env,
    fs::File,
    io::{Read, Write},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_cpu::Unobserved;
use relog_introspect::{Process, ProcessTable};
use relog_recording::Reader;
use relog_replay::{Replay, Seconds, Stop};
use relog_tests::{Recording, compile, connect, free_address, relog, scratch};

/// Each prints a line `== NAME` before it runs.
const PROGRAMS: [&str; 8] =
    ["uring", "remap", "copies", "mapped_file", "swapping", "traced", "thread_exec", "pids"];

/// The shell makes this text up as it runs, so that it is in no file or argument.
const GAP_TEXT: &str = "only-in-the-gap-1234321";

static RECORDING: LazyLock<Recording> = LazyLock::new(|| {
    let script = format!(
        "mkswap /dev/vda >/dev/null; swapon /dev/vda; mount -t cgroup2 none /sys/fs/cgroup
        for p in {}; do echo \"== $p\"; $p || exit; done; echo '== others'
        canaries; timer_heap; dd if=/dev/vda of=/dev/null bs=4k count=40 iflag=direct 2>/dev/null
        echo_server & read done; kill $!
        echo early; sleep 0.03; sh -c 'echo only-in-the-gap-$((1111 * 1111))'; sleep 0.03; echo late
        cold_heap 2 150; echo \"crashed with $?\"",
        PROGRAMS.join(" ")
    );
    let (folder, address) = (scratch("stages"), free_address());
    let (path, disk) = (folder.join("vm.rec"), folder.join("swap.raw"));
    File::create(&disk).and_then(|file| file.set_len(16 << 20)).unwrap();
    let others = ["slices/canaries", "slices/cold_heap", "exact/timer_heap", "echo_server"]
        .map(String::from);
    let programs = PROGRAMS.map(|name| format!("slices/{name}")).into_iter().chain(others);
    let copies = programs.map(|name| {
        let file_name = name.rsplit('/').next().unwrap();
        format!("--copy={}:/usr/local/bin/{file_name}", compile(&name).display())
    });
    let mut recorder = relog!["record", "-o", path, "--disk", disk, "--checkpoint-every", "200ms"]
        .args(["--memory=256M".into(), format!("--publish={address}:7")])
        .args(copies)
        .args(crate::vcpus::from_environment())
        .args(["--", "sh", "-c", &script])
        .spawn();
    recorder.wait_for("listening");
    let (mut client, mut echoed) = (connect(address), [0; 3000]);
    for round in 0..10 {
        client.write_all(&[round; 3000]).and_then(|()| client.read_exact(&mut echoed)).unwrap();
    }
    recorder.send("\n");
    Recording { path, output: recorder.wait().with_status(0) }
});

/// The machine from just before the first program, so that few tests replay the boot.
static AFTER_BOOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let start = Seconds(process("mkswap").start);
    stage(&RECORDING.stage(&["slice", "--time", &format!("{start}..")]), &["prune"])
});

static PROCESSES: LazyLock<ProcessTable> = LazyLock::new(|| processes_of(&RECORDING.path));

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

fn open(file: &Path) -> Reader {
    Reader::open(file).unwrap()
}

fn processes_of(file: &Path) -> ProcessTable {
    let mut replay = Replay::open(&open(file), 0).unwrap();
    while replay.run(u64::MAX, &mut Unobserved).unwrap() != Stop::End {}
    replay.processes().clone()
}

fn names_in(file: &Path) -> Vec<String> {
    processes_of(file).processes().iter().map(|process| process.name.to_string()).collect()
}

/// The recording's first process of this name.
fn process(name: &str) -> &'static Process {
    PROCESSES.processes().iter().find(|process| process.name == name.into()).expect(name)
}

/// What one of the [`PROGRAMS`] printed.
fn printed_by(name: &str) -> String {
    let all = RECORDING.output.text();
    let (_, rest) = all.split_once(&format!("== {name}\n")).unwrap();
    rest.split_once("== ").unwrap().0.into()
}

#[track_caller]
fn stage(input: &Path, arguments: &[&str]) -> PathBuf {
    let output = scratch(arguments[0]).join("out.rec");
    relog![arguments[0], input, "-o", output].args(&arguments[1..]).succeeds();
    output
}

#[track_caller]
fn replayed(file: &Path) -> String {
    relog!["replay", file].succeeds().text()
}

fn stores(file: &Path, text: &str) -> bool {
    let found = |payload: Vec<u8>| memchr::memmem::find(&payload, text.as_bytes()).is_some();
    open(file).payloads().any(|payload| found(payload.unwrap()))
}
