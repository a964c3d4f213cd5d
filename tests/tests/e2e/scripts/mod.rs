//! Python and Perl: `stack`, `lines`, `strace --stack` and their debuggers.

mod debugger;
mod tracers;

use std::{fs, path::Path, sync::LazyLock};

use relog_tests::{Mode, Recording, debian_root, relog, scratch, source};
use serde_json::Value;

/// Records a shell command in a root, with `guests/scripts` as /srv and as its folder.
fn record(root: &Path, command: &str) -> Recording {
    Recording::with(Mode::Auto, |record| {
        let scripts = format!("--copy={}:/srv", source("guests/scripts").display());
        let record = record.arg("--rootfs").arg(root).arg(scripts);
        record.args(["--", "/bin/sh", "-ec", &format!("cd /srv; {command}")])
    })
}

/// Both tours on Debian's interpreters, and a Python of a version to come.
static TOURS: LazyLock<Recording> = LazyLock::new(|| {
    let future = "cp /usr/bin/python3 /usr/bin/python3.99; python3.99 -Sc pass";
    record(&debian_root(), &format!("{}; {}; {future}", tracers::PYTHON, tracers::PERL))
});

fn array(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no array"))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string"))
}

/// A frame or a line as `function:line`.
fn place(object: &Value) -> String {
    format!("{}:{}", text(&object["function"]), object["line"])
}

/// The places of the script's frames among some.
fn script_places(frames: &Value) -> Vec<String> {
    array(frames).iter().filter(|frame| frame["language"] != "native").map(place).collect()
}

#[test]
fn a_profile_has_the_functions_of_scripts() {
    // Samples may be 300,000 instructions apart, and each loop takes many millions.
    let command = "printf 'def main():\\n  for it in range(300000): pass\\nmain()' >/tmp/busy.py
        echo 'sub main { my $sum; $sum += $_ for 1 .. 300000 } main()' >/tmp/busy.pl
        python3 -S /tmp/busy.py; perl /tmp/busy.pl";
    let recording = record(&debian_root(), command);
    let output = scratch("profile").join("out.folded");
    relog!["profile", recording.path, "--process=python3", "--process=perl", "-o", output]
        .succeeds();
    let stacks = fs::read_to_string(output).unwrap();
    for part in [";<module> (busy.py);main (busy.py);", ";main::main (busy.pl);", ";Py_BytesMain"] {
        assert!(stacks.contains(part), "no {part} in {stacks}");
    }
}
