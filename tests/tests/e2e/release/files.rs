//! What the release records, and what its stages make of that.
//!
//! Every guest ends by running `overflow`, so that the same questions suit every file.

use std::{
    fs,
    io::{Read, Write},
    net::Shutdown,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_tests::{Mode, Run, compile, connect, free_address, kvm_opens, scratch};

use super::Build::Release;

/// The start of `overflow`'s argument.
pub const SECRET: &str = "sixteen-bytes-of";

/// The option that tells `debug` and `query` where `overflow`'s symbols are.
pub fn sysroot() -> String {
    format!("--sysroot={}", compile("history/overflow").parent().unwrap().display())
}

/// What a file holds, which decides what can be asked of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Original,
    MachineExcerpt,
    ProcessSlice,
}

/// A recording that the release wrote.
pub struct File {
    pub path: PathBuf,
    pub kind: Kind,
}

impl File {
    /// When `overflow` started and ended, in seconds.
    pub fn life_of_overflow(&self) -> (f64, f64) {
        let processes = Release.run("ps", &self.path).arg("--json").json();
        let mut processes = processes.as_array().unwrap().iter();
        let overflow = processes.find(|process| process["name"] == "overflow").unwrap();
        (overflow["start"].as_f64().unwrap(), overflow["end"].as_f64().unwrap())
    }

    /// Options of `slice` for all of `overflow`, a gap, and a little of what follows.
    pub fn two_ranges(&self) -> [String; 2] {
        let (start, end) = self.life_of_overflow();
        [
            format!("--time={start}..{}", end + 0.01),
            format!("--time={}..{}", end + 0.03, end + 0.05),
        ]
    }

    fn stage(&self, verb: &str, options: &[&str], name: &str, kind: Kind) -> Self {
        let path = scratch("release").join(name);
        Release.run(verb, &self.path).args(options).arg("-o").arg(&path).succeeds();
        Self { path, kind }
    }
}

/// Timers interrupt loops that make no system call, which in KVM takes landmarks.
pub static COMPUTING: LazyLock<File> = LazyLock::new(|| {
    let script = "timer_heap; timer_vector; awk 'BEGIN { while (i < 500000) i++; print i }'";
    let (record, file) = record("computing.rec", &["--checkpoint-every=500ms"], script);
    record.succeeds();
    file
});

/// Reads and writes a disk, and serves a client through a published port.
pub static DEVICES: LazyLock<File> = LazyLock::new(|| {
    let mut noise = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let (disk, address) = (scratch("disk").join("disk.raw"), free_address());
    fs::write(&disk, &noise).unwrap();
    let options = [&format!("--disk={}", disk.display()), &*format!("--publish={address}:7")];
    let script = "md5sum </dev/vda; echo written | dd of=/dev/vda conv=fsync; echo_server & cat";
    let (record, file) = record("devices.rec", &options, script);

    let mut recorder = record.spawn();
    recorder.wait_for("listening");
    let (mut client, request, mut answer) = (connect(address), &noise[..20_000], Vec::new());
    client.write_all(request).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    client.read_to_end(&mut answer).unwrap();
    assert!(answer == request);
    recorder.send("from standard input\n");
    recorder.wait().with_status(0);
    assert!(fs::read(&disk).unwrap().starts_with(b"written\n"));
    fs::remove_file(disk).unwrap();
    file
});

/// A flight recorder's window, which has lost the boot.
pub static WINDOW: LazyLock<File> = LazyLock::new(|| {
    let (record, file) = record("window.rec", &["--keep-last=4s"], "sleep 8");
    record.succeeds();
    let info = Release.run("info", &file.path).arg("--json").json();
    assert!(info["intervals"][0][0].as_f64() > Some(0.0), "nothing was forgotten: {info}");
    file
});

pub static TIME_SLICE: LazyLock<File> = LazyLock::new(|| {
    let [first, second] = DEVICES.two_ranges();
    DEVICES.stage("slice", &[&first, &second], "times.rec", Kind::MachineExcerpt)
});

pub static PRUNED: LazyLock<File> =
    LazyLock::new(|| TIME_SLICE.stage("prune", &[], "pruned.rec", Kind::MachineExcerpt));

pub static PROCESS: LazyLock<File> = LazyLock::new(|| {
    COMPUTING.stage("slice", &["--process=overflow"], "process.rec", Kind::ProcessSlice)
});

pub static REDACTED_MACHINE: LazyLock<File> = LazyLock::new(|| {
    PRUNED.stage("redact", &["--string", SECRET], "redacted-machine.rec", Kind::MachineExcerpt)
});

pub static REDACTED_PROCESS: LazyLock<File> = LazyLock::new(|| {
    PROCESS.stage("redact", &["--string", SECRET], "redacted-process.rec", Kind::ProcessSlice)
});

pub fn all() -> [&'static File; 8] {
    [
        &COMPUTING,
        &DEVICES,
        &WINDOW,
        &TIME_SLICE,
        &PRUNED,
        &PROCESS,
        &REDACTED_MACHINE,
        &REDACTED_PROCESS,
    ]
}

/// The command that records `script` and then `overflow`, and the file that it will write.
fn record(name: &str, options: &[&str], script: &str) -> (Run, File) {
    let path = scratch("release").join(name);
    let programs = ["history/overflow", "exact/timer_heap", "exact/timer_vector", "echo_server"];
    let copies = programs.map(|name| format!("--copy={}:/bin/", compile(name).display()));
    let script = format!("{script}; overflow {SECRET}AAAAAA; echo status $?; usleep 100000");
    let mode = if kvm_opens() { Mode::Kvm } else { Mode::Soft };
    let record = Run::new(Release.binary()).args([Path::new("record"), Path::new("-o"), &path]);
    let record = mode.apply(record).arg("--memory=128M").args(options).args(copies);
    (record.args(["--", "sh", "-c", &script]), File { path, kind: Kind::Original })
}
