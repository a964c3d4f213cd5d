//! `relog hunt`, on the programs of `guests/races`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use relog_tests::{Run, Signal, compile, relog, scratch, source};
use serde_json::Value;

use crate::debug::walkthrough::follow_page;

const RACES: [&str; 10] = [
    "deposit",
    "last_seat",
    "merge",
    "publish",
    "refcount",
    "shutdown",
    "singleton",
    "torn_pair",
    "transfer",
    "wake_up",
];

/// A hunt with small guests, and the file that it is to write.
fn hunt(options: &[&str]) -> (Run, PathBuf) {
    let file = scratch("hunt").join("race.rec");
    (relog!["hunt", "-o", file, "--memory=128M", "--json"].args(options), file)
}

fn is_alone_in_its_folder(file: &Path) -> bool {
    let folder = fs::read_dir(file.parent().unwrap()).unwrap();
    folder.map(|entry| entry.unwrap().path()).all(|path| path == *file)
}

#[test]
fn a_race_is_hunted_and_traced_to_its_cause_as_the_docs_say() {
    let folder = scratch("races");
    for file in ["deposit.c", "race.h"] {
        fs::copy(source(&format!("guests/races/{file}")), folder.join(file)).unwrap();
    }
    follow_page(&fs::read_to_string(source("../docs/races.md")).unwrap(), &folder);
}

#[test]
fn a_hang_is_a_failure_and_the_file_holds_only_its_run() {
    let script = "echo >>/runs; n=$(wc -l </runs); echo run $n; [ $n -lt 3 ] || sleep 100";
    let (run, file) = hunt(&["--jobs=1", "--cpus=2", "--timeout=2s", "--chaos-seed=40"]);
    let failure = &run.args(["--", "sh", "-c", script]).json()["failure"];
    assert!(failure["run"] == 3 && failure["seed"] == 42 && failure["status"] == 124, "{failure}");
    assert_eq!(relog!["replay", file].succeeds().text(), "run 3\n");
    assert!(is_alone_in_its_folder(&file));
}

#[test]
fn a_hunt_that_finds_nothing_leaves_nothing() {
    let (run, file) = hunt(&["--jobs=2", "--cpus=1", "--runs=7", "--", "true"]);
    let report = run.output().with_status(1).json();
    assert!(report["runs"] == 7 && report["failure"].is_null(), "{report}");
    assert!(!file.exists() && is_alone_in_its_folder(&file));
}

#[test]
fn what_cannot_be_hunted_is_refused() {
    hunt(&[]).0.fails(125, "needs a command");
    hunt(&["--publish=8080:80", "--", "true"]).0.fails(125, "cannot take --publish");
    hunt(&["--runs=0", "--", "true"]).0.fails(125, "--runs");
}

#[test]
#[ignore = "boots two more guests"]
fn a_missing_command_and_a_signal_leave_nothing() {
    let (run, file) = hunt(&["--jobs=1", "--", "missing"]);
    run.fails(127, "command not found");
    assert!(!file.exists() && is_alone_in_its_folder(&file));

    let (run, file) = hunt(&["--jobs=1", "--console", "--", "sleep", "100"]);
    let mut running = run.spawn();
    running.wait_for("Run /.relog/init");
    running.signal(Signal::INT);
    running.wait().with_status(130);
    assert!(!file.exists() && is_alone_in_its_folder(&file));
}

/// The share of native runs that fail or hang.
fn native_failures(program: &Path) -> f64 {
    const RUNS: u32 = 1000;
    let script = format!(r#"for i in $(seq {RUNS}); do timeout 1 "$0" || echo; done 2>/dev/null"#);
    let failures = Run::new("sh").args(["-c", &script]).arg(program).succeeds().stdout.len();
    failures as f64 / f64::from(RUNS)
}

/// Whether a hunt finds a race in 200 runs. Its file must then replay to the failure.
fn is_found(name: &str) -> bool {
    let program = compile(&format!("races/{name}"));
    let native = native_failures(&program);
    let (run, file) = hunt(&["--runs=200", "--timeout=3s"]);
    let output = run.arg(format!("--copy={}:/bin/", program.display())).args(["--", name]).output();
    let report = output.json();
    println!("{name:<10} fails natively in {:.1}% of runs; {report}", 100.0 * native);
    if output.status == 0 {
        relog!["verify", file].succeeds();
        let processes = relog!["ps", file, "--json"].json();
        let is_killed = |process: &Value| process["name"] == name && !process["signal"].is_null();
        assert!(processes.as_array().unwrap().iter().any(is_killed), "{processes}");
    }
    output.status == 0 && native < 0.01
}

#[test]
#[ignore = "takes minutes"]
fn eight_of_ten_rare_races_are_found_in_200_runs() {
    let missed: Vec<_> = RACES.into_iter().filter(|name| !is_found(name)).collect();
    assert!(missed.len() <= 2, "{missed:?} were not found, or are not rare on this host");
}
