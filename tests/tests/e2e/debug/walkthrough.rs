//! Runs the commands of docs/walkthrough.md: an overflow in a CGI program.

use std::{env, fs, path::Path};

use relog_tests::{Run, free_address, relog, relog_binary, scratch, source};

use super::{assert_shows, converse, line_of};

/// The page's commands as a script, and what they must print as a pattern.
fn script_and_pattern(page: &str) -> (String, String) {
    let (mut script, mut pattern) = (String::new(), String::new());
    let blocks = page.split("```console\n").skip(1).filter_map(|rest| rest.split("```").next());
    for line in blocks.flat_map(str::lines) {
        if let Some(command) = line.strip_prefix("$ ") {
            let batch = if command.starts_with("relog debug") { " -- -nx -batch" } else { "" };
            script += &format!("\n{command}{batch}");
        } else if let Some(command) = line.strip_prefix("(gdb) ") {
            script += &format!(" -ex '{command}'");
        } else {
            pattern += &format!("...{line}");
        }
    }
    (script, pattern)
}

/// Runs a page's commands in `folder`, and checks that they print what it shows.
pub fn follow_page(page: &str, folder: &Path) {
    let (script, pattern) = script_and_pattern(page);
    let path =
        format!("{}:{}", relog_binary().parent().unwrap().display(), env::var("PATH").unwrap());
    let script = format!("exec 2>&1; trap 'jobs -p | xargs -r kill' EXIT{script}");
    let shell = Run::new("bash").args(["-ec", &script]).within(folder);
    let output = shell.env("PATH", path).env("no_proxy", "*").env("DEBUGINFOD_URLS", "").succeeds();
    assert_shows(&output.text(), &pattern);
}

#[test]
fn a_crash_in_production_is_traced_to_its_cause() {
    let page = fs::read_to_string(source("../docs/walkthrough.md")).unwrap();
    let folder = scratch("walkthrough");
    fs::copy(source("guests/debug/greet.c"), folder.join("greet.c")).unwrap();
    follow_page(&page.replace("8080", &free_address().port().to_string()), &folder);

    // The same before redaction, where the token can still be read.
    let overflow = line_of("greet.c", "the overflow");
    let start = |file| relog!["debug", folder.join(file), "--sysroot", folder, "--"];
    let show_token = [("break respond", ""), ("continue", ""), ("x/30s environ[0]", "")];
    assert_shows(&converse(start("greet.rec"), &show_token)[2], "Bearer 9f3c1e7ab25d48c6a0e4");
    assert_shows(&converse(start("report.rec"), &show_token)[2], "Cannot access memory");
    let crash = converse(
        start("greet.rec"),
        &[
            ("continue", &format!("SIGSEGV...{}", line_of("greet.c", "the crash"))),
            ("print &request->greeting", "0x"),
            ("watch -l request->greeting", ""),
            ("reverse-continue", &overflow),
            ("bt", &format!("#0...read_name...{overflow}...main")),
        ],
    );

    let index = folder.join("greet.db");
    relog!["index", folder.join("greet.rec"), "-o", index].succeeds();
    let pointer = crash[1].split_whitespace().last().unwrap().to_owned() + ":8";
    let found =
        &relog!["query", index, "last-write", pointer, "--sysroot", folder, "--json"].json()[0];
    let place = format!("{}:{}", found["file"].as_str().unwrap(), found["line"]);
    assert!(place.ends_with(&overflow), "{found}");
    converse(
        start("greet.rec"),
        &[(&format!("monitor goto {}", found["position"].as_str().unwrap()), &overflow)],
    );
}
