//! `relog redact` and `relog audit`.

mod carriers;
mod cases;
mod flow;
mod groups;
mod hiding;
mod leaks;
mod pipelines;
mod search;
mod services;
mod volumes;

use std::path::{Path, PathBuf};

use relog_tests::{relog, scratch};
use serde_json::Value;

/// Redacts a file, and returns the output and the report.
#[track_caller]
fn redact(input: &Path, arguments: &[&str]) -> (PathBuf, Value) {
    let output = scratch("redact").join("out.rec");
    let report = relog!["redact", input, "-o", output, "--json"].args(arguments).json();
    (output, report)
}

#[track_caller]
fn slice(input: &Path, arguments: &[&str]) -> PathBuf {
    let output = scratch("slice").join("out.rec");
    relog!["slice", input, "-o", output].args(arguments).succeeds();
    output
}

/// The processes whose first argument is this, as `ps` lists them.
#[track_caller]
fn processes(file: &Path, first_argument: &str) -> Vec<Value> {
    let processes = relog!["ps", file, "--json"].json();
    let starts = |process: &&Value| process["argv"][0] == first_argument;
    processes.as_array().unwrap().iter().filter(starts).cloned().collect()
}

/// The machine from a process's start on, which is quicker to redact than its whole boot.
#[track_caller]
fn machine_since(file: &Path, process: &Value) -> PathBuf {
    slice(file, &["--time", &format!("{}..", process["start"])])
}

#[track_caller]
fn replay(file: &Path) -> String {
    relog!["replay", file].succeeds().text()
}

fn kept(report: &Value) -> f64 {
    report["kept"].as_f64().unwrap()
}
