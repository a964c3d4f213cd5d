//! Slices of scripts, under `debug --script` and under an editor's client.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_tests::{Recording, Run, debian_root, relog, relog_binary, scratch, source};
use serde_json::Value;

use super::{array, record, script_places, text};

/// Runs a CGI script as a gateway does, `count` times. The request in the middle is an attack.
pub fn requests(command: &str, count: u32) -> String {
    format!(
        r#"mkdir -p /var/notes; for n in $(seq {count}); do
        name=note$n; [ $n != {} ] || name=../../tmp/owned
        QUERY_STRING="name=$name&text=hello" {command}; done"#,
        count.div_ceil(2)
    )
}

pub const LATE: &str = "python3 -S /srv/late.py";
const PYTHON_CGI: &str = "python3 -S /srv/note.py";
pub const PERL_CGI: &str = "perl /srv/note.pl";

static SERVER: LazyLock<Recording> = LazyLock::new(|| {
    record(
        &debian_root(),
        &[requests(PYTHON_CGI, 3), requests(PERL_CGI, 3), LATE.into()].join("\n"),
    )
});

fn debug(slice: &Path, commands: &str) -> String {
    let output = relog!["debug", slice, "--script"].input(commands.replace("; ", "\n")).succeeds();
    assert!(output.stderr.is_empty(), "{output}");
    output.text()
}

#[track_caller]
fn assert_in_order(output: &str, parts: &[&str]) {
    let mut rest = output;
    for part in parts {
        rest = rest
            .split_once(part)
            .unwrap_or_else(|| panic!("no {part:?} in its place:\n{output}"))
            .1;
    }
}

/// The slice of the request that wrote in /tmp, and the call by which it did.
fn find_attack(recording: &Recording, language: &str) -> (PathBuf, Value) {
    let calls = relog!["strace", recording.path, "--stack", "--json"].json();
    let is_attack = |call: &&Value| {
        call["args"][1] == "/var/notes/../../tmp/owned"
            && array(&call["frames"]).iter().any(|frame| frame["language"] == language)
    };
    let call = array(&calls).iter().find(is_attack).unwrap();
    (recording.stage(&["slice", "--process", &call["pid"].to_string()]), call.clone())
}

/// Only the guest has /srv/note.*, so the source can come from nowhere but the slice.
fn trace_python_attack(recording: &Recording) -> PathBuf {
    let (slice, call) = find_attack(recording, "python");
    assert_eq!(script_places(&call["frames"]), ["save:12", "<module>:21"]);
    let commands = "b 12; c; locals; bt; rn; rfin; p form; p form['name']; catch; rc; delete; \
                    b parse; rc; p query";
    assert_in_order(
        &debug(&slice, commands),
        &[
            "<module> at /srv/note.py:1",
            "breakpoint 1, save at /srv/note.py:12",
            r#"with open(path, "w")"#,
            "path = '/var/notes/../../tmp/owned'",
            "#1 <module> at /srv/note.py:21",
            "save at /srv/note.py:11",
            "<module> at /srv/note.py:21",
            "{'name': '../../tmp/owned', 'text': 'hello'}\n'../../tmp/owned'",
            "ValueError, in <module> at /srv/note.py:18",
            "parse at /srv/note.py:7",
            "'name=../../tmp/owned&text=hello'",
        ],
    );
    let ends = debug(&slice, "b parse; c; rfin; delete; n; c; rc");
    assert_in_order(
        &ends,
        &[
            r#"form = parse(os.environ["QUERY_STRING"])"#,
            "note.py:17",
            "saved",
            "the last line",
            "the first line, <module> at /srv/note.py:1",
        ],
    );
    slice
}

pub fn trace_perl_attack(recording: &Recording) -> PathBuf {
    let (slice, call) = find_attack(recording, "perl");
    assert_eq!(script_places(&call["frames"]), ["main::save:12", "(main):21"]);
    let commands = "b note.pl:12; c; locals; rfin; p $form; p $form->{name}; catch; rc; delete; \
                    b parse; rc; p @_; rs; p $ENV{QUERY_STRING}; delete; n; s; c";
    assert_in_order(
        &debug(&slice, commands),
        &[
            "(main) at /srv/note.pl:16",
            "breakpoint 1, main::save at /srv/note.pl:12",
            "open my $file",
            r#"$path = "/var/notes/../../tmp/owned""#,
            "(main) at /srv/note.pl:21",
            r#"{"name" => "../../tmp/owned", "text" => "hello"}"#,
            "\n\"../../tmp/owned\"",
            r#"die "not a number", in (main) at /srv/note.pl:18"#,
            "main::parse at /srv/note.pl:6",
            r#"("name=../../tmp/owned&text=hello")"#,
            "my $form = parse($ENV{QUERY_STRING});",
            "\"name=../../tmp/owned&text=hello\"",
            "note.pl:17",
            "note.pl:18",
            "saved",
            "the last line",
        ],
    );
    slice
}

#[test]
fn an_attack_on_python_is_traced_back_to_its_request() {
    trace_python_attack(&SERVER);
}

#[test]
fn an_attack_on_perl_is_traced_back_by_hand_and_by_an_editor() {
    let (slice, client) = (trace_perl_attack(&SERVER), scratch("dap"));
    for file in ["package.json", "session.js"] {
        fs::copy(source("dap").join(file), client.join(file)).unwrap();
    }
    Run::new("npm")
        .args(["install", "--ignore-scripts", "--no-audit", "--no-fund"])
        .within(&client)
        .succeeds();
    let session = Run::new("node").arg("session.js").args([relog_binary(), slice]).within(&client);
    assert_eq!(session.succeeds().text(), "done\n");
    relog!["dap"].input("hello\r\n").fails(1, "Debug Adapter Protocol");
}

#[test]
#[ignore = "starts 400 interpreters"]
fn one_attack_is_found_among_200_requests() {
    trace_python_attack(&record(&debian_root(), &requests(PYTHON_CGI, 200)));
    trace_perl_attack(&record(&debian_root(), &requests(PERL_CGI, 200)));
}

/// The last second of the forked worker, which has neither compiled its script nor read it.
pub fn check_last_second(recording: &Recording) -> PathBuf {
    let slice = recording.stage(&["slice", "--process", "worker", "--last", "1s"]);
    let threads = relog!["stack", slice, "--json"].json();
    assert_eq!(script_places(&threads[0]["frames"]), ["work:25", "<module>:31"]);
    let lines = relog!["lines", slice, "--json"].json();
    assert_eq!(
        array(&lines).iter().map(super::place).collect::<Vec<_>>(),
        ["work:22", "work:23", "divide:14", "work:25"]
    );
    assert_eq!(text(&lines[2]["file"]), "/srv/late.py");
    let output = recording.output.text();
    let values = output.lines().find_map(|line| line.strip_prefix("values ")).unwrap();
    assert_in_order(
        &debug(&slice, "catch; c; p values; up; p point.x[1]; p point; p pause"),
        &[
            "ZeroDivisionError, in divide at /srv/late.py:14",
            "return len(values)",
            values,
            "'two'",
            "<Point object at 0x",
            "\n3\n",
        ],
    );
    slice
}

#[test]
fn a_short_slice_has_its_stack_and_its_source_and_redaction_still_holds() {
    let slice = check_last_second(&SERVER);
    let (again, redacted) = (scratch("again").join("out.rec"), scratch("redact").join("out.rec"));
    relog!["slice", slice, "--process", "worker", "-o", again].succeeds();
    assert!(debug(&again, "list").contains("divide(values, point)"));

    let secret = ["--string", "correct-horse-battery"];
    assert_eq!(relog!["audit", slice].args(secret).output().status, 1);
    relog!["redact", slice, "-o", redacted].args(secret).succeeds();
    relog!["audit", redacted].args(secret).succeeds();
    relog!["debug", SERVER.path, "--script"].fails(1, "relog slice --process");
}
