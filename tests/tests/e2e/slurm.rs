//! `--slurm`, on Debian's own Slurm with two nodes, which `scripts/slurm` starts and stops.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use relog_tests::{Run, Running, Signal, relog, relog_binary, scratch, skip, source};

use crate::profile::{SHARES, sysroot};
use crate::segments::{cached_in, segments_replayed};

const TEST: &str = "slurm::a_cluster_gives_the_same_answers_whatever_befalls_it";
/// The recording, for the copy of the test that runs on the cluster.
const RECORDING: &str = "RELOG_SLURM_RECORDING";

#[test]
#[ignore = "takes minutes, and needs root and Slurm"]
fn a_cluster_gives_the_same_answers_whatever_befalls_it() {
    if let Some(file) = env::var_os(RECORDING) {
        let file = PathBuf::from(file);
        answers_are_equal(&file);
        an_index_has_the_same_answers(&file);
        an_interrupted_run_is_cancelled_and_resumes(&file);
        the_task_of_a_killed_node_runs_again(&file);
        a_node_that_lacks_features_is_named(&file);
        return failures_are_named(&file);
    }
    if !rustix::process::geteuid().is_root() {
        return skip("the cluster needs root");
    }
    let test = cluster().arg(env::current_exe().unwrap()).args([TEST, "--exact", "--ignored"]);
    let test = test.env(RECORDING, &SHARES.path).env("SYSROOT_OPTION", sysroot());
    let test = test.env("RELOG_TEST_RUNS", scratch("cluster"));
    let output = test.arg("--nocapture").limit(Duration::from_secs(1800)).succeeds();
    assert!(output.text().contains("1 passed"), "{output}");
    eprint!("{}", output.stderr);
}

fn cluster() -> Run {
    Run::new(source("../scripts/slurm"))
}

fn verify(file: &Path, option: &str) -> Run {
    relog!["verify", file, "--json", option].limit(Duration::from_secs(600))
}

fn queue() -> String {
    Run::new("squeue").args(["--noheader", "--format=%t %N"]).succeeds().text()
}

fn shared(file: &Path) -> PathBuf {
    file.with_extension("rec.slurm")
}

fn has_a_part(file: &Path) -> bool {
    let questions = fs::read_dir(shared(file)).into_iter().flatten().flatten();
    let mut files =
        questions.flat_map(|question| fs::read_dir(question.path())).flatten().flatten();
    files.any(|file| file.path().extension().is_some_and(|extension| extension == "part"))
}

fn answers_are_equal(file: &Path) {
    let answers = ["--jobs=1", "--jobs=2", "--slurm=--comment 'two words'"].map(|option| {
        let (folder, sysroot) = (scratch("answers"), env::var("SYSROOT_OPTION").unwrap());
        let stacks = folder.join("out.folded");
        let runs = [
            verify(file, option),
            relog!["ps", file, "--json", option],
            relog!["files", file, "--json", option],
            relog!["strace", file, "--positions", option],
            relog!["connections", file, "--json", option],
            relog!["profile", file, "-o", stacks, sysroot, option],
        ];
        let outputs = runs.map(|run| cached_in(&folder, run).succeeds());
        let is_local = outputs.iter().any(|output| segments_replayed(output) > 0);
        assert_eq!(is_local, option.starts_with("--jobs"));
        (outputs.map(|output| output.text()), fs::read_to_string(stacks).unwrap())
    });
    assert_eq!([&answers[1], &answers[2]], [&answers[0]; 2]);
    // This asks the cluster three questions.
    let folder = scratch("view");
    let view = cached_in(&folder, relog!["view", file, "--slurm", "-o", folder.join("page.html")]);
    assert_eq!(segments_replayed(&view.limit(Duration::from_secs(900)).succeeds()), 0);
    assert!(!shared(file).exists());
}

fn an_index_has_the_same_answers(file: &Path) {
    let (slice, sysroot) = (scratch("slice").join("out.rec"), env::var("SYSROOT_OPTION").unwrap());
    relog!["slice", file, "--process=shares", "--checkpoint-every=400ms", "-o", slice].succeeds();
    let [local, remote] = ["--jobs=1", "--slurm"].map(|option| {
        let (folder, database) = (scratch("cache"), scratch("index").join("history.db"));
        let built = cached_in(&folder, relog!["index", slice, "-o", database, option]).succeeds();
        assert_eq!(segments_replayed(&built) > 0, option != "--slurm");
        relog!["query", database, "calls", "printf", "--json", sysroot].json()
    });
    assert!(local[0].is_object() && local == remote, "{local} and {remote}");
}

fn finishes_as_on_one_core(running: Running, file: &Path) -> String {
    let output = running.wait().with_status(0);
    assert_eq!(output.json(), verify(file, "--jobs=1").json());
    assert!(!shared(file).exists());
    output.stderr
}

fn an_interrupted_run_is_cancelled_and_resumes(file: &Path) {
    let mut running = verify(file, "--slurm").spawn();
    running.wait_until("a part", |_| has_a_part(file));
    running.signal(Signal::INT);
    let interrupted = running.wait();
    assert!(interrupted.stderr.contains("is cancelled"), "{interrupted}");
    assert!(queue().lines().all(|job| job.starts_with("CG")), "{}", queue());
    let said = finishes_as_on_one_core(verify(file, "--slurm").spawn(), file);
    assert!(said.contains("tasks were done earlier"), "{said}");
}

/// Starts node2 again, with a script in the place of relog, which finds the real one as `$real`.
fn restart_node2_with(script: &str) {
    let folder = scratch("node2");
    let (wrapper, real) = (folder.join("wrapper"), folder.join("relog"));
    fs::hard_link(relog_binary(), &real).unwrap();
    fs::write(&wrapper, format!("#!/bin/sh\nreal='{}'\n{script}\n", real.display())).unwrap();
    fs::set_permissions(&wrapper, PermissionsExt::from_mode(0o755)).unwrap();
    cluster().args(["--restart", "node2"]).arg(wrapper).arg(relog_binary()).succeeds();
}

fn the_task_of_a_killed_node_runs_again(file: &Path) {
    // Its task is sure to be unfinished when the node dies.
    restart_node2_with("sleep 600");
    let mut running = verify(file, "--slurm").spawn();
    running.wait_until("a task on node2", |_| has_a_part(file) && queue().contains("R node2"));
    cluster().args(["--kill", "node2"]).succeeds();
    let said = finishes_as_on_one_core(running, file);
    assert!(said.contains("they are run again"), "{said}");
}

/// valgrind's processor has no SHA instructions.
fn a_node_that_lacks_features_is_named(file: &Path) {
    if !is_x86_feature_detected!("sha") {
        return skip("this host has no feature that valgrind lacks");
    }
    restart_node2_with(r#"exec valgrind --quiet --tool=none "$real" "$@""#);
    let said = finishes_as_on_one_core(verify(file, "--slurm").spawn(), file);
    assert!(said.contains("node node2 is left out: this host's CPU lacks"), "{said}");
}

fn failures_are_named(file: &Path) {
    verify(file, "--slurm=--partition=none").fails(1, "invalid partition");
    restart_node2_with("echo no luck; exit 1");
    verify(file, "--slurm=--exclude=node1").fails(1, "said no luck");
    assert!(!shared(file).exists());
}
