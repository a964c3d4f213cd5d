//! The host's own programs give their native output when recorded, replayed and sliced.

use std::{fs, path::PathBuf, sync::LazyLock};

use relog_tests::{Mode, Recording, Run, relog, scratch};

/// Each program's name, and a command in which it alone writes to standard output.
const JOBS: [(&str, &str); 4] = [
    ("xz", "seq 30000 | /usr/bin/xz -2 -T1"),
    ("openssl", "seq 30000 | /usr/bin/openssl enc -aes-128-cbc -K $KEY -iv $KEY"),
    (
        "perl",
        r#"/usr/bin/perl -e '$n{$_ % 97} += sqrt for 1..50000; print "$_ $n{$_}\n" for sort keys %n'"#,
    ),
    (
        "sqlite3",
        "/usr/bin/sqlite3 :memory: 'CREATE TABLE t AS SELECT value * 7919 % 1009 AS k \
         FROM generate_series(1, 20000); SELECT k % 10, count(*), avg(k) FROM t GROUP BY 1'",
    ),
];
const PRELUDE: &str = "set -e; KEY=000102030405060708090a0b0c0d0e0f";

fn script(commands: &[&str]) -> String {
    format!("{PRELUDE}\n{}", commands.join("\n"))
}

fn native(commands: &[&str]) -> Vec<u8> {
    Run::new("sh").args(["-c", &script(commands)]).succeeds().stdout
}

static RECORDING: LazyLock<Recording> = LazyLock::new(|| {
    Recording::with(Mode::Auto, |record| {
        let copies = JOBS.map(|(name, _)| format!("--copy=/usr/bin/{name}"));
        record.args(copies).args(["--", "sh", "-c", &script(&JOBS.map(|(_, command)| command))])
    })
});

#[test]
fn the_recorded_and_replayed_output_is_the_native_one() {
    assert!(RECORDING.output.stdout == native(&JOBS.map(|(_, command)| command)));
    RECORDING.assert_replays();
}

#[test]
fn each_slice_stands_alone_and_gives_the_native_output() {
    let processes = JOBS.iter().flat_map(|(name, _)| ["--process", name]);
    let all = RECORDING.stage(&["slice"].into_iter().chain(processes).collect::<Vec<_>>());
    let folder = scratch("slices");
    let slices: Vec<PathBuf> = JOBS.iter().map(|(name, _)| folder.join(name)).collect();
    for ((name, _), slice) in JOBS.iter().zip(&slices) {
        relog!["slice", all, "--process", name, "-o", slice].succeeds();
    }
    fs::remove_file(all).unwrap();
    for ((name, command), slice) in JOBS.iter().zip(&slices) {
        let replay = relog!["replay", slice].env("XDG_CACHE_HOME", "/nonexistent").succeeds();
        assert!(replay.stdout == native(&[command]), "{name} differs");
    }
    let verified = relog!["verify", slices[0], "--json"].json();
    assert!(verified["ok"] == true && verified["instructions"].as_u64() > Some(1_000_000));
}
