//! The ways into a recording, and the parts of a file, that hold text beside the guest's memory.

use std::{fs, path::Path, path::PathBuf, sync::LazyLock};

use relog_recording::Reader;
use relog_tests::{Mode, debian_root, relog, scratch};

use super::{redact, search::Fragments, slice};

const IN_COMMAND: &str = "Cm7xQw2Lp9Zt4Kd";
const IN_ENVIRONMENT: &str = "Ev3nRk8Ys5Hb6Wq";
const IN_EXEC_INPUT: &str = "Xi9fTg4Nc7Jm2Pz";
const IN_EXEC_COMMAND: &str = "Xa5vBd8Uq3Ln6Gy";
const IN_SOURCE: &str = "Sr2kWz7Fh4Mx9Dt";
const IN_COMMENT: &str = "Co8jYp3Vs6Qe5Rb";
const LIVE: [&str; 5] = [IN_COMMAND, IN_ENVIRONMENT, IN_EXEC_INPUT, IN_EXEC_COMMAND, IN_SOURCE];

/// A form that no search recognises, so that only its taint removes it.
fn rot13(text: &str) -> String {
    let turn = |byte: u8, first: u8| (byte - first + 13) % 26 + first;
    let turned = text.bytes().map(|byte| match byte {
        b'a'..=b'z' => turn(byte, b'a'),
        b'A'..=b'Z' => turn(byte, b'A'),
        _ => byte,
    });
    turned.map(char::from).collect()
}

/// A script that makes a title and a name of one secret and a variable of another, and then waits.
fn script() -> String {
    format!(
        "# {IN_COMMENT}
        $| = 1;
        sub turn {{ $_[0] =~ tr/A-Za-z/N-ZA-Mn-za-m/r }}
        sub serve {{ my $key = shift; print qq(ready\\n); <STDIN>; print qq(done\\n) for 1..2000 }}
        $0 = turn($ENV{{TOKEN}});
        fork ? wait : exit;
        serve(turn('{IN_SOURCE}'));"
    )
}

static MACHINE: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = scratch("carriers");
    let [path, socket, job] = ["vm.rec", "socket", "job.pl"].map(|name| folder.join(name));
    fs::write(&job, script()).unwrap();
    let mut recorder = Mode::Auto
        .apply(relog!["record", "-o", path, "--control", socket, "--rootfs", debian_root()])
        .args([format!("--env=TOKEN={IN_ENVIRONMENT}"), format!("--copy={}:/job", job.display())])
        .args(["--memory=256M", "--", "perl", "/job", IN_COMMAND])
        .spawn();
    recorder.wait_for("ready");
    let turn = "{ cat; echo $0; } | tr A-Za-z N-ZA-Mn-za-m";
    let exec = relog!["exec", socket, "--", "sh", "-c", turn, IN_EXEC_COMMAND].input(IN_EXEC_INPUT);
    assert_eq!(exec.succeeds().text(), rot13(&format!("{IN_EXEC_INPUT}{IN_EXEC_COMMAND}\n")));
    recorder.send("\n");
    recorder.wait().with_status(0);
    path
});

/// All that the verbs which describe a file say of it.
fn descriptions(file: &Path) -> String {
    let ask = |verb| relog![verb, file, "--json"].succeeds().text();
    ["info", "ps"].map(ask).concat()
}

fn naming<'a>(secrets: &[&'a str]) -> Vec<&'a str> {
    secrets.iter().flat_map(|&secret| ["--string", secret]).collect()
}

#[test]
fn the_command_the_environment_exec_titles_and_the_header_give_nothing_away() {
    // This also leaves the original's processes in the cache of answers.
    let before = descriptions(&MACHINE);
    for text in [IN_COMMAND, IN_EXEC_COMMAND, &rot13(IN_ENVIRONMENT)] {
        assert!(before.contains(text), "no {text} in {before}");
    }
    let processes = relog!["ps", *MACHINE, "--json"].json();
    let is_job = |process: &&serde_json::Value| process["argv"][0] == "perl";
    let job = processes.as_array().unwrap().iter().find(is_job).unwrap();
    let since = format!("{}..", job["start"]);
    let (output, _) = redact(&MACHINE, &[&naming(&LIVE)[..], &["--time", &since]].concat());

    let all = Fragments::of(LIVE.into_iter().flat_map(|secret| [secret.into(), rot13(secret)]));
    assert_eq!(all.find(&output), None);
    assert_eq!(all.first_in(descriptions(&output).as_bytes()), None);
    let output = Reader::open(output).unwrap();
    let header = output.header();
    assert!(header.command.is_empty() && header.kernel_btf.is_empty());
    assert_eq!((&header.root, header.started, &output.summary().costs), (&None, None, &None));
}

#[test]
fn a_slice_loses_the_source_and_the_variables_of_its_script() {
    let processes = relog!["ps", *MACHINE, "--json"].json();
    let named = |name: &str| processes.as_array().unwrap().iter().find(|it| it["argv"][0] == name);
    let (job, since) = (named("perl").unwrap(), format!("{}..", named("tr").unwrap()["end"]));
    let input = slice(&MACHINE, &["--process", &job["pid"].to_string(), "--time", &since]);
    let (output, report) = redact(&input, &naming(&[IN_COMMENT]));
    assert_eq!(report["secrets"][0]["found"], true);
    // Nothing that the slice runs reads either, so they go even if they are not named.
    Fragments::of([IN_COMMENT]).assert_removed(&input, &output);
    Fragments::of([rot13(IN_SOURCE)]).assert_removed(&input, &output);
}
