//! Data that one kept process sends to another.

use std::fs;

use relog_tests::{Mode, Recording, compile, relog};

use super::{replayed, stage, stores};

/// plumbing.c puts this into what it sends.
const TOKEN: &str = "Fj6Qz2XwN8rTk4Vb";

#[test]
fn what_passes_through_a_pipe_or_a_socket_is_copied_and_not_stored() {
    let recording = Recording::of_script(Mode::Auto, &[compile("slices/plumbing")], "plumbing");
    let group = recording.stage(&["slice", "--process", "plumbing"]);
    let again = stage(&group, &["slice", "--process", "plumbing"]);
    for file in [&group, &again] {
        assert_eq!(replayed(file), recording.output.text());
        let size = fs::metadata(file).unwrap().len();
        assert!(size < 1 << 20, "{size} bytes, where 12 MiB were sent");
    }

    let reader = relog!["ps", group, "--json"].json()[1]["pid"].to_string();
    assert_eq!(replayed(&stage(&group, &["slice", "--process", &reader])), recording.output.text());

    // Its bytes are sent in another order, so only their taint tells them.
    let redacted = stage(&group, &["redact", "--string", TOKEN]);
    let shuffled: String = TOKEN.chars().step_by(2).collect();
    assert!(recording.output.text().contains(&format!("note {shuffled}\n")));
    assert!(replayed(&redacted).contains("note ********\n") && !stores(&redacted, &shuffled));
}
