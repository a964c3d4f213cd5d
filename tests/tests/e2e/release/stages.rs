//! Today's stages make of the release's files what the release's stages do.
//!
//! The outputs are in different versions of the format, so each build reads its own.

use serde_json::Value;

use super::{
    Build, Pair,
    compare::{Allowed, Comparison, in_json},
    files::{COMPUTING, DEVICES, File, Kind, PROCESS, PRUNED, SECRET, TIME_SLICE, WINDOW},
    gdb::Session,
};

/// The keys of `info --json` that do not depend on the encoding.
const DESCRIPTION: [&str; 7] =
    ["level", "original", "complete", "duration", "intervals", "stages", "host_cpu"];

/// Runs a stage with both builds, and compares its report and what its output holds.
fn compare_stage(comparison: &mut Comparison, input: &File, stage: &[&str], kind: Kind) {
    let (verb, options, output) = (stage[0], &stage[1..], Pair::named("out.rec"));
    comparison.run(0, Allowed::Nothing, |build| {
        build.run(verb, &input.path).args(options).arg("-o").arg(output.of(build))
    });
    if !output.today.exists() {
        // The comparison has noted the failure.
        return;
    }

    let read = |build: Build, verb| build.run(verb, output.of(build));
    let [old, new] = [Build::Release, Build::Today].map(|build| {
        let info = read(build, "info").arg("--json").json();
        Value::from_iter(DESCRIPTION.map(|key| (key, info[key].clone())))
    });
    comparison.note(format!("the output of {stage:?}"), in_json(&old, &new, ""));
    comparison.run(0, Allowed::Nothing, |build| read(build, "replay"));
    for verb in ["verify", "strace"] {
        comparison.run(0, Allowed::NewKeys, |build| read(build, verb).arg("--json"));
    }
    comparison.run(0, Allowed::NewKeysOfPs, |build| read(build, "ps").arg("--json"));
    let session = Session::on(&File { path: output.release.clone(), kind });
    session.compare(comparison, &output.release, &output.today);
}

#[test]
#[ignore = "builds the release"]
fn process_slices_are_the_same() {
    let mut comparison = Comparison::default();
    let overflow = ["slice", "--process=overflow"];
    for input in [&*DEVICES, &*WINDOW, &*TIME_SLICE, &*PRUNED, &*PROCESS] {
        compare_stage(&mut comparison, input, &overflow, Kind::ProcessSlice);
    }
    let with_landmarks = ["slice", "--process=overflow", "--process=timer_heap"];
    compare_stage(&mut comparison, &COMPUTING, &with_landmarks, Kind::ProcessSlice);
    comparison.assert_alike();
}

#[test]
#[ignore = "builds the release"]
fn time_slices_and_pruned_files_are_the_same() {
    let mut comparison = Comparison::default();
    for input in [&*COMPUTING, &*WINDOW] {
        let [first, second] = input.two_ranges();
        compare_stage(&mut comparison, input, &["slice", &first, &second], Kind::MachineExcerpt);
    }
    for input in [&*WINDOW, &*TIME_SLICE] {
        compare_stage(&mut comparison, input, &["prune"], Kind::MachineExcerpt);
    }
    comparison.assert_alike();
}

/// Redaction follows more than the release did, and keeps the calls in its cuts, so the cuts differ.
#[test]
#[ignore = "builds the release"]
fn redacted_files_are_clean_and_have_the_same_output_and_processes() {
    let mut comparison = Comparison::default();
    for input in [&*WINDOW, &*PRUNED, &*PROCESS] {
        let output = Pair::named("out.rec");
        for build in [Build::Release, Build::Today] {
            let redact = build.run("redact", &input.path).args(["--string", SECRET]);
            redact.arg("-o").arg(output.of(build)).succeeds();
            build.run("audit", output.of(build)).args(["--string", SECRET]).succeeds();
        }
        let read = |build: Build, verb| build.run(verb, output.of(build));
        comparison.run(0, Allowed::Nothing, |build| read(build, "replay"));
        comparison.run(0, Allowed::NewKeysOfPs, |build| read(build, "ps").arg("--json"));
    }
    comparison.assert_alike();
}
