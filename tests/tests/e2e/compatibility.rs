//! The committed recordings of format version 1 still replay. `RELOG_REMAKE=1` makes them again.

use std::{fs, path::Path};

use relog_tests::{Mode, Recording, compile, relog, skip, source};

use crate::format::record_tiny_guest;

/// What a replay prints, and how many instructions it takes.
fn outcome(recording: &Path) -> String {
    let instructions = &relog!["verify", recording, "--json"].json()["instructions"];
    format!("{}{instructions} instructions\n", relog!["replay", recording].succeeds().text())
}

/// Copies a recording into the repository, beside its outcome.
fn keep(name: &str, recording: &Path) {
    let path = source("recordings").join(name);
    fs::create_dir_all(source("recordings")).unwrap();
    fs::write(path.with_extension("rec"), fs::read(recording).unwrap()).unwrap();
    fs::write(path.with_extension("txt"), outcome(recording)).unwrap();
}

fn remake() {
    let machine = record_tiny_guest();
    machine.assert_replays();
    keep("original", &machine.path);
    keep("machine", &machine.stage(&["slice", "--time", "..25ms", "--time", "55ms.."]));
    let linux = Recording::of_script(Mode::Auto, &[compile("tiny/program")], "program");
    keep("process", &linux.stage(&["slice", "--process", "program", "--last", "900ms"]));
}

#[test]
fn recordings_of_format_version_1_replay() {
    if std::env::var_os("RELOG_REMAKE").is_some() {
        remake();
    }
    for (name, level) in [("original", "machine"), ("machine", "machine"), ("process", "process")] {
        let path = source("recordings").join(name).with_extension("rec");
        let info = relog!["info", path, "--json"].json();
        assert!(info["format_version"] == 1 && info["level"] == level, "{info}");
        // Nothing of Linux or of a C library would fit.
        assert!(info["file_bytes"].as_u64() < Some(16 << 10), "{info}");

        let refusal = relog!["verify", path].output().stderr;
        if refusal.contains("this host's CPU lacks") {
            return skip(&refusal);
        }
        assert_eq!(outcome(&path), fs::read_to_string(path.with_extension("txt")).unwrap());
    }
}
