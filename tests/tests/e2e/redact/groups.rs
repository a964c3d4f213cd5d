//! Slices of several processes, of which only some see the secret.

use std::fs;

use relog_tests::{Mode, Recording, compile, scratch};

use super::{redact, replay, search::Fragments, slice};

const SECRET: &str = "Gq4ZtX7mK2vNb9RwL5cJy8Hd";

#[test]
fn taint_passes_to_a_child_and_not_to_the_next_owner_of_a_frame() {
    let file = scratch("group").join("secret");
    fs::write(&file, SECRET).unwrap();
    let recording = Recording::with(Mode::Auto, |record| {
        record
            .arg(format!("--copy={}:/group", compile("secrets/group").display()))
            .arg(format!("--copy={}:/secret", file.display()))
            .args(["--", "/group", "/secret"])
    });
    let group = slice(&recording.path, &["--process", "group", "--children"]);
    assert_eq!(replay(&group), "inherited <Gq4Z>\ncounted 1\n");

    let (output, report) = redact(&group, &["--string", SECRET]);
    Fragments::of([SECRET]).assert_removed(&group, &output);
    let cut_from = report["processes"].as_array().unwrap();
    assert!(cut_from.iter().all(|process| process["name"] == "keeper"), "{report}");
    assert_eq!(replay(&output), "inherited <****>\ncounted 1\n");
}
