//! `lineage`.

mod gaps;
mod heartbleed;
mod pipelines;
mod report;

use std::{collections::BTreeSet, ops::Range, path::Path};

use relog_tests::relog;
use serde_json::Value;

#[track_caller]
fn lineage(recording: &Path, arguments: &[&str]) -> Value {
    relog!["lineage", recording, "--json"].args(arguments).json()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn range(object: &Value) -> Range<usize> {
    let [start, end] = ["start", "end"].map(|key| object[key].as_u64().unwrap() as usize);
    start..end
}

/// The places of an answer whose names start with `kind`.
fn places<'a>(answer: &'a Value, kind: &str) -> BTreeSet<&'a str> {
    let names = items(&answer["places"]).iter().map(|it| it["place"].as_str().unwrap());
    names.filter(|name| name.starts_with(kind)).collect()
}

/// The offsets that an answer has for a place.
fn offsets(answer: &Value, place: &str) -> BTreeSet<usize> {
    items(&answer["places"]).iter().filter(|it| it["place"] == place).flat_map(range).collect()
}

/// Options that copy some of the host's programs to /usr/local/bin.
fn copies<const N: usize>(programs: [&str; N]) -> [String; N] {
    programs.map(|name| format!("--copy=/usr/bin/{name}:/usr/local/bin/{name}"))
}
