//! A wrong figure in a report: `guests/lineage/report.sh`.

use std::{collections::BTreeSet, fs, sync::LazyLock};

use relog_tests::{Mode, Recording, Run, relog, source};

use super::{copies, items, lineage, offsets, places, range};

pub static REPORT: LazyLock<Recording> = LazyLock::new(|| {
    let script = fs::read_to_string(source("guests/lineage/report.sh")).unwrap();
    Recording::with(Mode::Auto, |record| {
        record.args(copies(["curl", "gzip", "sort", "mawk"])).args(["--", "sh", "-c", &script])
    })
});

/// The report has three times the figure that the second response has.
pub const WRONG: &str = "297519";
pub const FIGURE: &str = "99173";
/// curl's end of that connection.
pub const RESPONSE: &str = "received:3";

#[test]
fn a_figure_is_traced_back_to_its_bytes_in_one_response() {
    let answer = lineage(&REPORT.path, &["--of=file:/out/report", "--matching", WRONG]);
    assert_eq!(places(&answer, "received:"), [RESPONSE].into(), "{answer:#}");
    assert_eq!(places(&answer, "file:/tmp/"), ["file:/tmp/south.gz"].into(), "{answer:#}");
    assert_eq!(places(&answer, "file:/www/"), ["file:/www/south"].into(), "{answer:#}");
    let figure = "gears 42\naxles ".len();
    assert!(offsets(&answer, "file:/www/south").is_superset(&(figure..figure + 5).collect()));

    let mut writers: Vec<_> =
        items(&answer["steps"]).iter().map(|it| it["name"].as_str().unwrap()).collect();
    writers.dedup();
    assert_eq!(writers, ["httpd", "curl", "gzip", "sort", "mawk"], "{answer:#}");
    assert!(items(&answer["gaps"]).is_empty());
}

#[test]
fn forwards_all_that_got_the_figure_is_named_and_nothing_else() {
    let answer = lineage(&REPORT.path, &["--from", RESPONSE, "--matching", FIGURE]);
    let files = ["/tmp/south.gz", "/out/report", "/out/axles", "/out/collected"]
        .map(|it| format!("file:{it}"));
    assert_eq!(places(&answer, "file:"), files.iter().map(String::as_str).collect(), "{answer:#}");
    assert_eq!(places(&answer, "sent:"), ["sent:7"].into());
    assert_eq!(places(&answer, "received:"), ["received:8"].into());
    let wrong = REPORT.output.text().find(WRONG).unwrap();
    assert!(offsets(&answer, "stdout").is_superset(&(wrong..wrong + 6).collect()));
    assert_eq!(range(&answer["asked"]).len(), FIGURE.len());
}

#[test]
#[ignore = "takes eight replays"]
fn the_story_and_the_graph_tell_of_each_step_and_its_position() {
    let question = ["--of=stdout", "--bytes=0..5", "--linkage=copy"];
    let story = relog!["lineage", REPORT.path].args(question).succeeds().text();
    for part in [
        "Where stdout 0..5 \"axles\" came from",
        "written by mawk (",
        "file:/out/report 0..5 \"axles\"",
    ] {
        assert!(story.contains(part), "no {part:?} in:\n{story}");
    }
    let answer = lineage(&REPORT.path, &question);
    let step = items(&answer["steps"]).iter().find(|it| it["name"] == "mawk").unwrap();
    let position = step["position"].as_str().unwrap();
    assert!(story.contains(position), "{story}");
    let stack = relog!["stack", REPORT.path, "--process=mawk", "--at", position].succeeds();
    assert!(stack.text().contains("write"), "{stack}");

    let graph = relog!["lineage", REPORT.path, "--dot"].args(question).succeeds().stdout;
    let plain = Run::new("dot").arg("-Tplain").input(graph).succeeds().text();
    let edges = plain.lines().filter(|line| line.starts_with("edge "));
    assert_eq!(
        edges.count(),
        items(&answer["steps"]).len() + items(&answer["made"]).len(),
        "{plain}"
    );
}

#[test]
#[ignore = "takes seven replays"]
fn a_bad_question_is_told_what_would_work() {
    let ask = |arguments: &[&str]| relog!["lineage", REPORT.path].args(arguments);
    ask(&["--of=file:/report"]).fails(1, "as in: /out/report, ");
    ask(&["--of=sent:99"]).fails(1, "lists the ids 1 to 10");
    ask(&["--of=sent:8"]).fails(1, "sent:8 has no bytes; `relog connections` lists");
    ask(&["--of=file:/out/axles", "--bytes=13.."]).fails(1, "has only the bytes 0..13");
    ask(&["--of=file:/out/axles", "--matching=belts"]).fails(1, r#"begins with "axles 297519\n""#);
    ask(&["--of=file:/out/axles", "--matching=9"]).fails(1, "with one of: 7..8, 11..12");
    ask(&["--of=memory:gzip:0x1000"]).fails(1, "more than one process gzip; choose one of");
}

#[test]
#[ignore = "takes eight replays"]
fn each_linkage_includes_those_before_it() {
    let files = ["copy", "data", "index", "control"].map(|linkage| {
        let answer = lineage(&REPORT.path, &["--from=file:/out/report", "--linkage", linkage]);
        places(&answer, "file:").into_iter().map(str::to_owned).collect::<BTreeSet<_>>()
    });
    assert!(files.is_sorted_by(|narrow, wide| narrow.is_subset(wide)), "{files:#?}");
    // Lines are counted by a branch on each byte, or by a sum of comparisons.
    assert!(
        !files[0].contains("file:/out/count") && files[3].contains("file:/out/count"),
        "{files:#?}"
    );
}
