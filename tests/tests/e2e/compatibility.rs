//! The committed recordings of each format version still replay.
//!
//! They are of the guests in `guests/tiny`, and nothing may replace them.

use std::{fs, path::Path};

use relog_cpu::MachineModel;
use relog_recording::{Reader, Version};
use relog_tests::{relog, scratch, skip, source};

/// What a replay prints, and how many instructions it takes.
pub fn outcome(recording: &Path) -> String {
    let instructions = &relog!["verify", recording, "--json"].json()["instructions"];
    format!("{}{instructions} instructions\n", relog!["replay", recording].succeeds().text())
}

#[test]
fn recordings_of_format_version_1_replay() {
    for (name, level) in [("original", "machine"), ("machine", "machine"), ("process", "process")] {
        let path = source("recordings").join(name).with_extension("rec");
        let info = relog!["info", path, "--json"].json();
        assert!(info["format_version"] == 1 && info["level"] == level, "{info}");
        assert!(info["cpus"] == 1 && info["started"].is_null() && info["landmarks"].is_null());
        assert!(relog!["info", path].succeeds().text().contains("version 1\n"));
        // Nothing of Linux or of a C library would fit.
        assert!(info["file_bytes"].as_u64() < Some(16 << 10), "{info}");
        assert_outcome(&path);
    }
}

#[test]
fn recordings_of_format_version_2_replay() {
    for name in ["original", "pair", "repaired", "jit", "machine", "redacted", "process"] {
        let path = source("recordings/v2").join(name).with_extension("rec");
        assert_eq!(relog!["info", path, "--json"].json()["format_version"], 2);
        assert_outcome(&path);
    }
}

#[test]
fn repair_recovers_the_calls_that_the_first_release_sent_to_old_targets() {
    let (input, folder) = (source("recordings/jit.rec"), scratch("stale-calls"));
    let refusal = relog!["verify", input].output().with_status(1).stderr;
    if refusal.contains("this host's CPU lacks") {
        return skip(&refusal);
    }
    assert!(refusal.contains("rewritten call to its old target; repair recovers"), "{refusal}");

    let (repaired, sliced) = (folder.join("repaired.rec"), folder.join("sliced.rec"));
    relog!["repair", input, "-o", repaired].succeeds();
    // This is what the release printed, when it replayed and verified its own file.
    let expected = fs::read_to_string(input.with_extension("txt")).unwrap();
    assert_eq!(outcome(&repaired), expected);

    // An excerpt keeps no serial output, but runs the same instructions.
    relog!["slice", repaired, "-o", sliced, "--time", "0.."].succeeds();
    assert_eq!(outcome(&sliced).lines().last(), expected.lines().last());
}

#[test]
fn an_index_of_a_slice_of_version_2_gives_its_answers() {
    let query = relog!["query", source("recordings/v2/process.db"), "calls", "0x401000", "--json"];
    let calls = query.json();
    let printed = calls.as_array().unwrap().iter().map(|call| {
        format!("{:0>16}\n", call["arguments"][0].as_str().unwrap().trim_start_matches("0x"))
    });
    let expected = fs::read_to_string(source("recordings/v2/process.txt")).unwrap();
    assert_eq!(printed.collect::<String>() + "16000827 instructions\n", expected);
}

#[track_caller]
fn assert_outcome(path: &Path) {
    let refusal = relog!["verify", path].output().stderr;
    if refusal.contains("this host's CPU lacks") {
        return skip(&refusal);
    }
    assert_eq!(outcome(path), fs::read_to_string(path.with_extension("txt")).unwrap());
}

#[test]
fn an_excerpt_of_version_1_is_in_version_2_and_keeps_its_machine() {
    let (input, output) = (source("recordings/original.rec"), scratch("slice").join("out.rec"));
    let sliced = relog!["slice", input, "-o", output, "--time", "10ms.."].output();
    if sliced.stderr.contains("this host's CPU lacks") {
        return skip(&sliced.stderr);
    }
    let excerpt = Reader::open(&output).unwrap();
    assert_eq!((excerpt.version(), excerpt.header().model), (Version::V2, MachineModel::V1));
    let replay = relog_replay::Replay::open(&excerpt, 0).unwrap();
    assert_eq!(replay.cpu().profile().model, MachineModel::V1);
    relog!["verify", output].succeeds();
}
