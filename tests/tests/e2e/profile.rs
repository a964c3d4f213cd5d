//! Profiles: known shares come back, in each format and with any number of jobs.

use std::{fs, path::Path, sync::LazyLock};

use relog_tests::{Mode, Recording, Run, compile, relog, scratch};

/// What would run, or end the page's data, if the guest's text became markup.
pub const MARKUP: &str = "</script><img src=x onerror=alert(1)><!--";

/// A program that spends known shares of its time in three functions, and one that crashes.
pub static SHARES: LazyLock<Recording> = LazyLock::new(|| {
    let copy = format!("--copy={}:/usr/local/bin/shares", compile("profile/shares").display());
    let script = format!(
        "httpd -h /usr/local/bin; wget -qO /dev/null http://127.0.0.1/shares; \
         shares; cp /usr/local/bin/shares /tmp/server; /tmp/server '{MARKUP}'; echo survived"
    );
    Recording::with(Mode::Auto, |record| {
        record.args([&copy, "--memory=128M", "--checkpoint-every=400ms", "--", "sh", "-c", &script])
    })
});

pub fn sysroot() -> String {
    format!("--sysroot={}", compile("profile/shares").parent().unwrap().display())
}

fn profile(file: &Path, name: &str, options: &[&str]) -> Vec<u8> {
    let output = scratch("profile").join(name);
    relog!["profile", file, "-o", output, sysroot()].args(options).succeeds();
    fs::read(output).unwrap()
}

fn folded(file: &Path, options: &[&str]) -> String {
    String::from_utf8(profile(file, "out.folded", options)).unwrap()
}

/// The microseconds of the stacks that hold `part`.
fn time_in(folded: &str, part: &str) -> f64 {
    let stacks = folded.lines().map(|line| line.rsplit_once(' ').unwrap());
    let within = stacks.filter(|(stack, _)| format!("{stack};").contains(part));
    within.map(|(_, time)| time.parse::<f64>().unwrap()).sum()
}

#[test]
fn three_known_shares_come_back_within_three_points() {
    let printed = SHARES.output.text();
    let lines = printed.lines().filter_map(|line| line.split_once(' '));
    let spent: Vec<(&str, f64)> = lines.map(|(name, time)| (name, time.parse().unwrap())).collect();
    assert_eq!(spent.len(), 3, "{printed}");
    let total: f64 = spent.iter().map(|(_, time)| time).sum();

    let stacks = folded(&SHARES.path, &["--process=shares", "--jobs=2"]);
    for (name, time) in spent {
        let share = time_in(&stacks, &format!(";main;spend;{name};")) / time_in(&stacks, ";spend;");
        assert!((share - time / total).abs() < 0.03, "{name}: {share} in\n{stacks}\n{printed}");
    }
    assert!((time_in(&stacks, ";spend;") / total - 1.0).abs() < 0.1, "{stacks}\n{printed}");
    assert!(
        stacks.contains(";sys_execve_[k];") || stacks.contains("[page fault]_[k];"),
        "{stacks}"
    );
}

#[test]
fn a_profile_is_the_same_with_any_number_of_jobs_and_has_three_formats() {
    let processes = relog!["ps", SHARES.path, "--json"].json();
    let shares = processes.as_array().unwrap().iter().find(|it| it["name"] == "shares").unwrap();
    let end = shares["end"].as_f64().unwrap();
    let range = format!("--time={:.6}..", end - 0.25);
    let stacks = folded(&SHARES.path, &[&range, "--jobs=1"]);
    assert_eq!(stacks, folded(&SHARES.path, &[&range, "--jobs=3"]));
    assert!(time_in(&stacks, ";add;") > 0.0 && time_in(&stacks, ";divide;") == 0.0, "{stacks}");

    let graph = String::from_utf8(profile(&SHARES.path, "out.svg", &[&range])).unwrap();
    assert!(graph.contains("<svg") && graph.contains("<title>add ("), "{graph}");
    // protoc needs no schema to say whether these are messages. Field 9 is 1 or 2, begin or end.
    let trace = profile(&SHARES.path, "out.pftrace", &[&range]);
    let fields = Run::new("protoc").arg("--decode_raw").input(trace).succeeds().text();
    let count = |field| fields.lines().filter(|line| line.trim() == field).count();
    assert!(count(r#"23: "spend""#) > 0 && count(r#"6: "shares""#) > 0, "{fields}");
    assert_eq!(count("9: 1"), count("9: 2"));

    relog!["profile", SHARES.path, "-o", "out.png"].fails(2, ".svg, .folded or .pftrace");
}
