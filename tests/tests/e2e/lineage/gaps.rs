//! Slices, pruned files and redacted ones.

use relog_tests::relog;
use serde_json::json;

use super::report::{FIGURE, REPORT, WRONG};
use super::{items, lineage, offsets, places, range};

#[test]
fn a_process_slice_is_followed_from_edge_to_edge_and_keeps_its_secret() {
    let slice = REPORT.stage(&["slice", "--process=sort"]);
    let answer = lineage(&slice, &["--of=stdout", "--matching", FIGURE, "--linkage=copy"]);
    let at = "nuts 120\nbolts 75\nwashers 310\ngears 42\naxles ".len();
    assert_eq!(answer["places"], json!([{ "place": "stdin", "start": at, "end": at + 5 }]));
    let answer = lineage(&slice, &["--from=stdin", "--matching", FIGURE, "--linkage=copy"]);
    assert_eq!(offsets(&answer, "stdout"), (6..11).collect());

    let ask = |arguments: &[&str]| relog!["lineage", slice].args(arguments);
    ask(&["--of=file:/out/report"]).fails(1, "work without the kernel: stdout, stderr, memory:");
    ask(&["--of=report"]).fails(2, "a place is stdin, stdout, stderr, file:PATH");
    ask(&["--of=stdout", "--bytes=5..5"]).fails(2, "that range is empty; 5..6 is one byte");
    ask(&["--of=stdout", "--bytes=500.."]).fails(1, "stdout has only the bytes 0..");
    ask(&["--of=stdout", "--matching=screws"]).fails(1, "it begins with \"axles 99173");
    ask(&["--of=stdout", "--matching=lts"])
        .fails(1, "2 times; give more of it, or --bytes with one of: 14..17, 23..26");

    let redacted = slice.with_file_name("redacted.rec");
    relog!["redact", slice, "-o", redacted, "--string=axles 99173"].succeeds();
    for question in ["--of=stdout", "--from=stdin"] {
        let story = relog!["lineage", redacted, question].succeeds().text();
        assert!(story.contains("stops at a gap wherever instructions were redacted"), "{story}");
        assert!(!story.contains("axles") && !story.contains(FIGURE), "{story}");
    }
    relog!["lineage", redacted, "--of=stdout", "--matching", FIGURE]
        .fails(1, "which the recording lacks");
}

#[test]
#[ignore = "takes a slice, a pruning and nine replays"]
fn a_trail_stops_at_a_gap_in_a_machines_slice() {
    let events = relog!["files", REPORT.path, "--json"].json();
    let position = |path: &str, event: &str| {
        let found = items(&events).iter().find(|it| it["path"] == path && it["event"] == event);
        found.unwrap()["position"].as_str().unwrap()
    };
    // The gap has all of the first download and of the second.
    let before =
        format!("--time={}..{}", position("/www/north", "create"), position("/www/west", "write"));
    let after = format!("--time={}..", position("/tmp/west.gz", "write"));
    let slice = REPORT.stage(&["slice", &before, &after]);

    let answer = lineage(&slice, &["--of=file:/out/report", "--matching", WRONG]);
    assert_eq!(places(&answer, "file:"), ["file:/tmp/south.gz"].into(), "{answer:#}");
    assert_eq!(items(&answer["gaps"]).len(), 2, "{answer:#}");
    let answer = lineage(&slice, &["--from=file:/www/south"]);
    assert!(items(&answer["places"]).is_empty() && items(&answer["gaps"]).len() == 1, "{answer:#}");

    let pruned = slice.with_file_name("pruned.rec");
    relog!["prune", slice, "-o", pruned].succeeds();
    let question = ["--of=stdout", "--matching", WRONG];
    assert_eq!(range(&lineage(&pruned, &question)["asked"]), 6..12);
    let story = relog!["lineage", pruned].args(question).succeeds().text();
    assert!(story.contains("The answer stops at a gap") && !story.contains("received:"), "{story}");
}
