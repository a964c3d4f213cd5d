//! What relog reads from outside equals what each interpreter says of itself.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use relog_images::Cache;
use relog_tests::{Recording, Run, relog};
use serde_json::Value;

use super::debugger::{LATE, PERL_CGI, check_last_second, requests, trace_perl_attack};
use super::{TOURS, array, place, record, script_places, text};

/// Each runs its tour by itself under a name of its own, and then under its tracer.
pub const PYTHON: &str = r#"ln -s "$(command -v python3)" /tmp/py; /tmp/py -S /srv/tour.py
    python3 -S /srv/tour.py trace"#;
pub const PERL: &str = r#"ln -s "$(command -v perl)" /tmp/pl; /tmp/pl tour.pl
    PERL5DB='BEGIN { $DB::trace = 1 } sub DB::DB { my (undef, $file, $line) = caller;
        print "statement $line\n" if $file eq $0 }' perl -d tour.pl"#;

/// The rest of each line that the guest printed after `word`.
fn printed(recording: &Recording, word: &str) -> Vec<String> {
    let output = recording.output.text();
    output.lines().filter_map(|line| line.strip_prefix(word)).map(str::to_owned).collect()
}

#[track_caller]
fn assert_same(found: &[String], expected: &[String]) {
    let same = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
    let near = |all: &[String]| all[same.saturating_sub(4)..all.len().min(same + 4)].join("\n");
    assert!(found == expected, "at {same}, found:\n{}\nexpected:\n{}", near(found), near(expected));
}

fn check_python_lines(recording: &Recording, file: &Path) {
    // What threads do as they wait for each other differs from run to run.
    let is_steady = |line: &str| !line.contains("threading.py") && !line.contains("_weakrefset");
    let mut expected = BTreeMap::<_, Vec<_>>::new();
    for line in printed(recording, "line ").iter().filter(|line| is_steady(line)) {
        let (thread, rest) = line.split_once(' ').unwrap();
        expected.entry(thread.to_owned()).or_default().push(rest.to_owned());
    }
    let lines = relog!["lines", file, "--process", "py", "--json"].json();
    let is_main = |line: &Value| line["function"] == "main" && line["file"] == "/srv/tour.py";
    let lines = array(&lines);
    let tour = lines.iter().position(is_main).unwrap()..=lines.iter().rposition(is_main).unwrap();
    let mut found = BTreeMap::<_, Vec<_>>::new();
    for line in &lines[tour] {
        let described = format!("{} {}", text(&line["file"]), place(line));
        found
            .entry(line["tid"].as_u64())
            .or_default()
            .extend(Some(described).filter(|it| is_steady(it)));
    }
    assert_eq!((found.len(), expected.len()), (3, 3));
    found
        .values()
        .zip(expected.values())
        .for_each(|(found, expected)| assert_same(found, expected));
}

fn check_perl_lines(recording: &Recording, file: &Path) {
    let lines = relog!["lines", file, "--process", "pl", "--json"].json();
    let own = array(&lines).iter().filter(|line| line["file"] == "tour.pl");
    let found: Vec<_> = own.map(|line| line["line"].to_string()).collect();
    assert!(found.len() > 50);
    // Each `use` has an empty statement, which exists only under Perl's debugger.
    let mut expected = printed(recording, "statement ");
    for line in ["2", "3"] {
        expected.remove(expected.iter().position(|it| it == line).unwrap());
    }
    assert_same(&found, &expected);
}

/// Compares the stack at the call that prints a traceback with that traceback.
fn check_stack(recording: &Recording, file: &Path, process: &str, root: &Path) {
    let ask = |verb| relog![verb, file, "--process", process, "--json", "--sysroot", root];
    let calls = ask("strace").args(["--stack", "-s200"]).json();
    let traceback =
        |call: &Value| Some(call["args"][1].as_str()?.strip_prefix("stack ")?.trim().to_owned());
    let call = array(&calls).iter().find(|call| traceback(call).is_some()).unwrap();
    // Only under its debugger does Perl know the line of a call that is alone in a block.
    let (found, tracebacks) =
        (script_places(&call["frames"])[1..].join(" "), printed(recording, "stack "));
    assert!(tracebacks.contains(&found), "{found} is none of {tracebacks:#?}");
    let frames = array(&call["frames"]);
    let in_libc = |frame: &Value| frame["module"].as_str().is_some_and(|it| it.contains("/lib"));
    let is_outermost = |frame: &Value| in_libc(frame) || frame["function"] == "_start";
    assert!(in_libc(&frames[0]) && is_outermost(frames.last().unwrap()), "{frames:#?}");
    let threads = ask("stack").args(["--at", text(&call["position"])]).json();
    assert_eq!(threads[0]["frames"], call["frames"]);
}

#[test]
fn python_agrees_with_its_tracer_and_its_traceback() {
    check_python_lines(&TOURS, &TOURS.path);
    check_stack(&TOURS, &TOURS.path, "py", &relog_tests::debian_root());
}

#[test]
fn perl_agrees_with_its_debugger_and_its_traceback() {
    let slice = TOURS.stage(&["slice", "--process", "pl"]);
    check_perl_lines(&TOURS, &slice);
    check_stack(&TOURS, &slice, "pl", &relog_tests::debian_root());
}

#[test]
fn an_unknown_version_is_named_and_not_read() {
    let output = relog!["lines", TOURS.path, "--process", "python3.99"].succeeds();
    assert!(
        output.stdout.is_empty() && output.stderr.contains("python3.99 is not a version"),
        "{output}"
    );
}

/// The files of a Debian suite's interpreters, with a package of conda-forge in /usr/local instead
/// if one is named.
fn root_with(suite: &str, conda: Option<&str>) -> PathBuf {
    let cache = Cache::from_environment().unwrap();
    let entry = cache.entry(
        "test-roots",
        &format!("scripts-{suite}-{}", conda.unwrap_or("own")),
        |draft| {
            let (root, limit) = (draft.join("root"), Duration::from_secs(1200));
            let packages = if conda.is_some() { "libcrypt1" } else { "python3-minimal,perl-base" };
            let include = format!("--include=base-files,dash,coreutils,{packages}");
            Run::new("mmdebstrap")
                .args(["--variant=extract", &include, suite])
                .arg(&root)
                .limit(limit)
                .succeeds();
            if let Some(package) = conda {
                let prefix = root.join("usr/local");
                _ = fs::remove_dir_all(&prefix);
                let create =
                    Run::new("micromamba").args(["create", "-y", "--no-deps", "-c", "conda-forge"]);
                create
                    .args(["--relocate-prefix=/usr/local", package, "-p"])
                    .arg(prefix)
                    .limit(limit)
                    .succeeds();
            }
            Ok(())
        },
    );
    entry.unwrap().join("root")
}

fn check_python(root: &Path) {
    let recording = record(root, &format!("{PYTHON}; {LATE}"));
    check_last_second(&recording);
    let slice = recording.stage(&["slice", "--process", "py"]);
    check_python_lines(&recording, &slice);
    check_stack(&recording, &slice, "py", root);
}

fn check_perl(root: &Path) {
    let recording = record(root, &format!("{PERL}; {}", requests(PERL_CGI, 1)));
    trace_perl_attack(&recording);
    let slice = recording.stage(&["slice", "--process", "pl"]);
    check_perl_lines(&recording, &slice);
    check_stack(&recording, &slice, "pl", root);
}

macro_rules! builds {
    ($($name:ident: $check:ident($suite:literal, $conda:expr);)*) => {$(
        #[test]
        #[ignore = "fetches an interpreter; those of conda-forge need micromamba"]
        fn $name() {
            $check(&root_with($suite, $conda));
        }
    )*};
}

builds! {
    other_build_python_3_9: check_python("bullseye", None);
    other_build_python_3_10: check_python("bookworm", Some("python=3.10"));
    other_build_python_3_12: check_python("bookworm", Some("python=3.12"));
    other_build_python_3_13: check_python("trixie", None);
    other_build_python_3_14: check_python("bookworm", Some("python=3.14"));
    other_build_perl_5_32: check_perl("bullseye", None);
    other_build_perl_5_32_as_a_library: check_perl("bookworm", Some("perl=5.32"));
    other_build_perl_5_40: check_perl("trixie", None);
}

#[test]
#[ignore = "fetches an interpreter with micromamba"]
fn other_build_perl_5_44_is_named() {
    let recording = record(&root_with("bookworm", Some("perl=5.44")), "perl -e 'print 1'");
    let output = relog!["lines", recording.path].succeeds();
    assert!(output.stdout.is_empty() && output.stderr.contains("perl 5.44 is not"), "{output}");
}
