//! When today's answer counts as the release's.

use relog_tests::{Output, Run};
use serde_json::Value;

use super::Build;

/// How far today's standard output may differ.
#[derive(Clone, Copy)]
pub enum Allowed {
    Nothing,
    /// In JSON, an object may have more keys.
    NewKeys,
    /// The same for `ps`, where init may also start later, and others by as much. Where the release
    /// found a running process in the kernel's first second, it gave its start on the kernel's clock.
    NewKeysOfPs,
    /// Each line may have more words.
    NewColumns,
    /// The same for `ps`, where init may also start later.
    NewColumnsOfPs,
    /// There may be more lines, and more words in each.
    NewRows,
}

/// Gathers differences, so that one run of these slow tests shows them all.
#[derive(Default)]
pub struct Comparison {
    differences: Vec<String>,
}

impl Comparison {
    /// Runs a command with both builds, expects `status` from both, and returns the release's output.
    #[track_caller]
    pub fn run(&mut self, status: i32, allowed: Allowed, command: impl Fn(Build) -> Run) -> Output {
        let old = command(Build::Release).output().with_status(status);
        let new = command(Build::Today).output();
        let difference = match allowed {
            _ if new.status != status => Some(format!("the release's status was {status}")),
            Allowed::Nothing => in_bytes(&old.stdout, &new.stdout),
            Allowed::NewKeys => in_json(&old.json(), &new.json(), ""),
            Allowed::NewColumns => in_lines(&old.text(), &new.text(), has_words),
            Allowed::NewKeysOfPs => in_processes(old.json(), &new.json()),
            Allowed::NewColumnsOfPs => in_lines(&old.text(), &new.text(), is_same_process),
            Allowed::NewRows => missing_row(&old.text(), &new.text()),
        };
        self.note(&new, difference);
        old
    }

    /// Notes a difference in `subject`, if there is one.
    pub fn note(&mut self, subject: impl std::fmt::Display, difference: Option<String>) {
        self.differences.extend(difference.map(|difference| format!("{difference}\nin {subject}")));
    }

    #[track_caller]
    pub fn assert_alike(self) {
        let (count, list) = (self.differences.len(), self.differences.join("\n\n"));
        assert!(count == 0, "{count} answers differ from the release's:\n\n{list}");
    }
}

pub fn in_bytes(old: &[u8], new: &[u8]) -> Option<String> {
    let common = old.iter().zip(new).take_while(|(old, new)| old == new).count();
    let (old_size, new_size) = (old.len(), new.len());
    (old != new).then(|| format!("{old_size} bytes became {new_size}, and differ from {common} on"))
}

/// The first value that has changed or gone, under its path.
pub fn in_json(old: &Value, new: &Value, path: &str) -> Option<String> {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().find_map(|(key, old)| {
            let path = format!("{path}.{key}");
            match new.get(key) {
                Some(new) => in_json(old, new, &path),
                None => Some(format!("{path} is gone")),
            }
        }),
        (Value::Array(old), Value::Array(new)) => {
            let mut pairs = old.iter().zip(new).enumerate();
            let changed =
                pairs.find_map(|(at, (old, new))| in_json(old, new, &format!("{path}[{at}]")));
            changed.or_else(|| in_length(path, old.len(), new.len()))
        }
        _ => (old != new).then(|| format!("{path} was {old} and is {new}")),
    }
}

fn in_processes(mut old: Value, new: &Value) -> Option<String> {
    let start = |process: &Value| process["start"].as_f64();
    let delay = |old: &Value, new: &Value| Some(start(new)? - start(old)?);
    let is_oldest = start(&new[1]).is_none_or(|next| start(&new[0]) <= Some(next));
    let of_init = delay(&old[0], &new[0]).filter(|&it| old[0]["pid"] == 1 && it > 0.0 && is_oldest);
    if let (Some(of_init), Some(old), Some(new)) = (of_init, old.as_array_mut(), new.as_array()) {
        for (old, new) in old.iter_mut().zip(new) {
            if delay(old, new).is_some_and(|it| (it - of_init).abs() < 1e-5) {
                old["start"] = new["start"].clone();
            }
        }
    }
    in_json(&old, new, "")
}

fn is_same_process(old: &str, new: &str) -> bool {
    let [old_start, new_start] = [old, new].map(|row| row.split_whitespace().nth(1));
    let seconds = |start: Option<&str>| start?.parse::<f64>().ok();
    let mut words: Vec<_> = old.split_whitespace().collect();
    if let ["1", start, ..] = &mut words[..]
        && seconds(old_start) < seconds(new_start)
    {
        *start = "";
    }
    has_words(&words.join(" "), new)
}

/// The first pair of lines that is not `alike`.
pub fn in_lines(old: &str, new: &str, alike: impl Fn(&str, &str) -> bool) -> Option<String> {
    match old.lines().zip(new.lines()).find(|(old, new)| !alike(old, new)) {
        Some((old, new)) => Some(format!("{old:?} became {new:?}")),
        None => in_length("the list of lines", old.lines().count(), new.lines().count()),
    }
}

fn in_length(what: &str, old: usize, new: usize) -> Option<String> {
    (old != new).then(|| format!("{what} had {old} entries and has {new}"))
}

fn missing_row(old: &str, new: &str) -> Option<String> {
    let mut rows = new.lines();
    let missing = old.lines().find(|old| !rows.any(|new| has_words(old, new)));
    missing.map(|row| format!("{row:?} is gone"))
}

/// Whether `new` has all the words of `old`, in their order.
fn has_words(old: &str, new: &str) -> bool {
    let mut words = new.split_whitespace();
    old.split_whitespace().all(|old| words.any(|new| new == old))
}

#[test]
fn only_additions_pass_for_the_same_answer() {
    use serde_json::json;

    let old = json!([{"pid": 1, "end": null}]);
    assert_eq!(in_json(&old, &json!([{"pid": 1, "end": null, "position": "@5"}]), ""), None);
    for changed in [json!([{"pid": 2, "end": null}]), json!([{"pid": 1}]), json!([])] {
        assert!(in_json(&old, &changed, "").is_some(), "{changed}");
    }
    assert_eq!(in_lines("1 read\n", "1 @5 read\n", has_words), None);
    for changed in ["read 1\n", "1 write\n", "1 read\n2 read\n", ""] {
        assert!(in_lines("1 read\n", changed, has_words).is_some(), "{changed}");
    }
    assert_eq!(missing_row("a\nc\n", "a\nb\nc\n"), None);
    assert!(missing_row("a\nc\n", "c\na\n").is_some());
}

#[test]
fn a_start_may_be_later_only_by_as_much_as_that_of_init() {
    use serde_json::json;

    let starts = |init, sh| json!([{"pid": 1, "start": init}, {"pid": 80, "start": sh}]);
    for corrected in [starts(0.4, 0.9), starts(0.4, 1.2)] {
        assert_eq!(in_processes(starts(0.1, 0.9), &corrected), None);
    }
    for changed in [starts(0.0, 0.9), starts(1.0, 0.9), starts(0.1, 1.0), starts(0.4, 1.1)] {
        assert!(in_processes(starts(0.1, 0.9), &changed).is_some(), "{changed}");
    }
    assert!(is_same_process("1 0.100 - init", "1 0.400 - init"));
    assert!(!is_same_process("1 0.100 - init", "1 0.050 - init"));
    assert!(!is_same_process("80 0.900 - sh", "80 1.000 - sh"));
}
