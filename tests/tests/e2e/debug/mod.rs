//! Debugging recordings with the real gdb and lldb.

mod clients;
mod events;
mod machine;
mod origin;
mod process;
mod redacted;
mod symbols;
mod travel;
pub mod walkthrough;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_cpu::Unobserved;
use relog_introspect::{Change, ProcessEvent};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};
use relog_tests::{Mode, Recording, Run, compile, relog, scratch, source};

static LEDGER: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = scratch("rust").join("ledger");
    let file = source("guests/debug/ledger.rs");
    Run::new("rustc").args(["-g", "-o"]).args([&program, &file]).succeeds();
    program
});

/// Every program of `guests/debug` but the CGI one, each at the path that it has on the host.
static RECORDING: LazyLock<Recording> = LazyLock::new(|| {
    let [tour, spin, workers, plugin, vault, family] =
        ["tour", "spin", "workers", "plugin", "vault", "family"]
            .map(|name| compile(&format!("debug/{name}")));
    let script = r#""$1"; "$1" "$2" 1; "$3" "$4"; "$5"; "$6"; "$7"
        mkdir /tmp/guest-only; cp "$1" /tmp/guest-only/elsewhere; /tmp/guest-only/elsewhere; true"#;
    let programs = [&tour, &spin, &workers, &plugin, &LEDGER, &vault, &family];
    Recording::with(Mode::Auto, |record| {
        let copies = programs.iter().flat_map(|program| [Path::new("--copy"), program]);
        record.args(copies).args(["--", "sh", "-c", script, "sh"]).args(programs)
    })
});

/// `tour` from its fork to its exit.
static TOUR: LazyLock<PathBuf> = LazyLock::new(|| RECORDING.stage(&["slice", "--process", "tour"]));
/// Another `tour`, which goes on to become `spin`.
static SPIN: LazyLock<PathBuf> = LazyLock::new(|| RECORDING.stage(&["slice", "--process", "spin"]));

/// `tour` without its rounds 5 to 7.
static STITCHED: LazyLock<PathBuf> = LazyLock::new(|| {
    let times = [format!("--time=..{}", round_time(5)), format!("--time={}..", round_time(8))];
    RECORDING.stage(&["slice", "--process=tour", &times[0], &times[1]])
});

/// The machine during two rounds of `tour`, with only the memory that those use.
static PRUNED: LazyLock<PathBuf> = LazyLock::new(|| {
    let time = |round| format!("--time={}..{}", round_time(round), round_time(round + 1));
    let slice = RECORDING.stage(&["slice", &time(4), &time(7)]);
    let pruned = slice.with_file_name("pruned.rec");
    relog!["prune", slice, "-o", pruned].succeeds();
    pruned
});

/// The time at which `tour` raises the signal that starts one of its rounds, from 1 to 10.
fn round_time(round: usize) -> f64 {
    static SIGNALS: LazyLock<Vec<u64>> = LazyLock::new(|| {
        let mut replay = Replay::open(&Reader::open(&*TOUR).unwrap(), 0).unwrap();
        let mut times = Vec::new();
        loop {
            match replay.run(u64::MAX, &mut Unobserved).unwrap() {
                Stop::Process(ProcessEvent { change: Change::Signal(_), .. }) => {
                    times.push(replay.time())
                }
                Stop::End => return times,
                _ => {}
            }
        }
    });
    SIGNALS[round - 1] as f64 / 1e9
}

/// `file:line` of the line in `guests/debug/file` that contains `text`.
fn line_of(file: &str, text: &str) -> String {
    let code = fs::read_to_string(source(&format!("guests/debug/{file}"))).unwrap();
    format!("{file}:{}", 1 + code.lines().position(|line| line.contains(text)).unwrap())
}

/// Whether `text` has the parts of `pattern` in order. They are separated by `...`.
fn shows(text: &str, pattern: &str) -> bool {
    pattern.split("...").try_fold(text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

#[track_caller]
fn assert_shows(text: &str, pattern: &str) {
    assert!(shows(text, pattern), "no {pattern:?} in:\n{text}");
}

/// What a program prints on both streams, in order. It must not panic, but may fail.
fn transcript(program: Run) -> String {
    let command = program.into_command();
    let shell = Run::new("sh").args(["-c", r#"exec "$@" 2>&1"#, "sh"]).env("DEBUGINFOD_URLS", "");
    let variables = command.get_envs().filter_map(|(name, value)| Some((name.to_str()?, value?)));
    let shell = variables.fold(shell, |shell, (name, value)| shell.env(name, value));
    let text = shell.arg(command.get_program()).args(command.get_args()).output().text();
    assert!(!text.contains("panicked") && !text.contains("internal-error"), "{text}");
    text
}

/// Has the gdb that `start` starts run each command, and checks that it prints the pattern beside it.
#[track_caller]
fn converse(start: Run, dialogue: &[(&str, &str)]) -> Vec<String> {
    const PROMPT: &str = "(prompt) ";
    let commands = dialogue.iter().flat_map(|(command, _)| {
        [
            "-ex".into(),
            format!(r"echo {PROMPT}{}\n", command.replace('\\', "")),
            "-ex".into(),
            command.to_string(),
        ]
    });
    let text = transcript(
        start.args(["-nx", "-batch"]).args(commands).args(["-ex", &format!(r"echo {PROMPT}\n")]),
    );
    let answer = |part: &str| part.split_once('\n').map_or("", |(_, rest)| rest).to_owned();
    let answers: Vec<String> = text.split(PROMPT).skip(1).map(answer).collect();
    assert_eq!(answers.len(), dialogue.len() + 1, "{text}");
    for (answer, (command, pattern)) in answers.iter().zip(dialogue) {
        assert!(shows(answer, pattern), "{command:?} does not print {pattern:?} in:\n{text}");
    }
    answers
}

/// As [`converse`], under `relog debug`.
#[track_caller]
pub fn debug(recording: &Path, dialogue: &[(&str, &str)]) -> Vec<String> {
    converse(relog!["debug", recording, "--"], dialogue)
}
