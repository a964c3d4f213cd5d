//! `core`, `index` and `query`, on a program that overflows a buffer and crashes later.

use std::{
    collections::BTreeMap,
    fs,
    ops::Range,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_cpu::{Access, AccessKind, Accessor, Observer, Ram, Verdict};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};
use relog_tests::{Mode, Recording, Run, compile, relog, scratch, source};
use serde_json::{Value, json};

const PROGRAM: &str = "history/overflow";
const REQUEST: &str = "sixteen-bytes-ofAAAAAA";

static MACHINE: LazyLock<Recording> = LazyLock::new(|| {
    let script = format!("overflow {REQUEST}; true");
    Recording::of_script(Mode::Auto, &[compile(PROGRAM)], &script)
});
static SLICE: LazyLock<PathBuf> =
    LazyLock::new(|| MACHINE.stage(&["slice", "--process", "overflow"]));
static INDEX: LazyLock<PathBuf> = LazyLock::new(|| index(&SLICE));

/// A time in the middle of each of the program's two long sleeps.
static ASLEEP: LazyLock<[String; 2]> = LazyLock::new(|| {
    let calls = relog!["strace", *SLICE, "--json"].json();
    let mut sleeps =
        calls.as_array().unwrap().iter().filter(|call| call["args"][2]["tv_nsec"] == 100_000_000);
    [(); 2].map(|()| format!("{:.6}", sleeps.next().unwrap()["time"].as_f64().unwrap() + 0.05))
});

/// The number of the line with the comment `// @mark`.
fn line(mark: &str) -> usize {
    let text = fs::read_to_string(source(&format!("guests/{PROGRAM}.c"))).unwrap();
    1 + text.lines().position(|line| line.ends_with(&format!("// @{mark}"))).unwrap()
}

fn sysroot() -> PathBuf {
    compile(PROGRAM).parent().unwrap().into()
}

/// Writes a core file, and returns what gdb prints for the commands.
fn examine(recording: &Path, options: &[&str], commands: &[&str]) -> String {
    let core = scratch("core").join("core");
    relog!["core", recording, "-o", core, "--sysroot", sysroot()].args(options).succeeds();
    let gdb = Run::new("gdb").args(["-nx", "-batch"]).arg(compile(PROGRAM)).arg(core);
    let output = gdb.args(commands.iter().flat_map(|command| ["-ex", command])).output();
    output.text() + &output.stderr
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in\n{text}");
    }
}

fn index(slice: &Path) -> PathBuf {
    let database = scratch("index").join("history.db");
    relog!["index", slice, "-o", database].succeeds();
    database
}

fn query(question: &str, target: &str, options: &[&str]) -> Vec<Value> {
    let run = relog!["query", *INDEX, question, target, "--json", "--sysroot", sysroot()];
    serde_json::from_value(run.args(options).json()).unwrap()
}

fn column(answers: &[Value], key: &str) -> Value {
    answers.iter().map(|answer| answer[key].clone()).collect()
}

fn position(answer: &Value) -> &str {
    answer["position"].as_str().unwrap()
}

#[test]
fn an_index_that_is_built_in_segments_gives_the_same_answers() {
    let split = MACHINE.stage(&["slice", "--process=overflow", "--checkpoint-every=1us"]);
    assert!(Reader::open(&split).unwrap().states().len() > 10);
    for jobs in ["--jobs=1", "--jobs=2"] {
        let database = scratch("index").join("history.db");
        relog!["index", split, "-o", database, jobs].succeeds();
        for (question, target) in [("writes", "session"), ("calls", "read"), ("calls", "main")] {
            let run = relog!["query", database, question, target, "--json", "--sysroot", sysroot()];
            let expected = query(question, target, &[]);
            assert!(!expected.is_empty(), "{question} {target}");
            assert_eq!(run.json(), json!(expected), "{question} {target} {jobs}");
        }
    }
}

#[test]
fn gdb_opens_the_core_of_a_crash_at_both_levels() {
    let commands = [
        "bt",
        "p session",
        "p $_siginfo._sifields._sigfault",
        "p $ymm1.v2_int128",
        "up",
        "p heap",
        "p local",
        "thread 2",
        "bt",
    ];
    let (crash, caller) =
        (format!("overflow.c:{}", line("crash")), format!("overflow.c:{}", line("caller")));
    for recording in [&MACHINE.path, &*SLICE] {
        assert_has(
            &examine(recording, &[], &commands),
            &[
                "Program terminated with signal SIGSEGV",
                &crash,
                &caller,
                r#"name = "sixteen-bytes-of", visits = 0x414141414141"#,
                "si_addr = 0x414141414141",
                "$3 = {",
                r#""on the heap""#,
                "$5 = 6",
                "in helper (",
            ],
        );
    }
}

#[test]
fn a_core_can_be_of_any_time() {
    for recording in [&MACHINE.path, &*SLICE] {
        let options = ["--process", "overflow", "--at", &ASLEEP[0]];
        let text = examine(recording, &options, &["bt", "p neighbours", "p session.visits"]);
        assert_has(&text, &["usleep", "hot = 0, cold = 7", "<visits>"]);
    }
}

#[test]
fn the_core_of_a_short_slice_has_libraries_and_no_invented_memory() {
    let last =
        MACHINE.stage(&["slice", "--process", "overflow", "--time", &format!("{}..", ASLEEP[1])]);
    let text = examine(&last, &[], &["bt", "info sharedlibrary", "x/gx $sp - 0x10000"]);
    assert_has(&text, &["in main (", "libc.so.6", "Cannot access memory"]);
}

#[test]
fn core_says_what_it_needs_and_leaves_nothing_when_it_fails() {
    let folder = scratch("core");
    let core = |options: &[&str]| relog!["core", *SLICE, "-o", folder.join("core")].args(options);
    core(&["--process", "99999"]).fails(1, "has no process 99999");
    core(&["--at", "1h"]).fails(1, "is not in the recording");
    relog!["core", MACHINE.path, "-o", folder.join("core"), "--at", ASLEEP[0]]
        .fails(2, "choose one with --process");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn last_write_names_the_line_of_the_overflow() {
    let [overflow] = &query("last-write", "session+16:8", &[])[..] else { panic!() };
    assert_eq!(
        [&overflow["function"], &overflow["line"]],
        [&json!("remember"), &json!(line("overflow"))]
    );
    assert!(overflow["via"].is_string(), "{overflow}");

    let writes = query("writes", "session+16:8", &[]);
    assert_eq!(writes.last(), Some(overflow));
    let first_of_strcpy = writes.iter().find(|write| write["line"] == line("overflow")).unwrap();
    let healthy = query("last-write", "session+16:8", &["--before", position(first_of_strcpy)]);
    assert_eq!(column(&healthy, "line"), json!([line("healthy")]));
    let by_address = format!("{}:8", healthy[0]["address"].as_str().unwrap());
    assert_eq!(query("writes", &by_address, &[]), writes);

    let text =
        relog!["query", *INDEX, "last-write", by_address, "--sysroot", sysroot()].succeeds().text();
    assert_has(
        &text,
        &[position(overflow), "in remember at ", &format!("overflow.c:{}", line("overflow"))],
    );
}

#[test]
fn writes_count_when_they_change_nothing_or_come_from_threads_and_the_kernel() {
    let own = |target| -> Vec<Value> {
        query("writes", target, &[])
            .into_iter()
            .filter(|write| write["file"].as_str().is_some_and(|file| file.ends_with("overflow.c")))
            .collect()
    };
    let cold = own("neighbours+4:4");
    assert_eq!(column(&cold, "line"), json!([line("cold"), line("silent")]));
    assert_eq!(column(&cold, "value"), json!(["0x7", "0x7"]));

    let hot = query("last-write", "neighbours:4", &["--before", position(&cold[1])]);
    assert_eq!(
        [&hot[0]["line"], &hot[0]["value"]],
        [&json!(line("hot")), &json!(format!("{:#x}", 1_000_000))]
    );
    assert_eq!(query("last-write", "neighbours+4:4", &["--before", &ASLEEP[0]]), cold[..1]);

    let thread = &own("from_thread")[0];
    assert_eq!(thread["value"], format!("{:#x}", thread["tid"].as_u64().unwrap()));
    assert_ne!(thread["tid"], thread["pid"]);

    let read = &query("last-write", "request", &[])[0];
    assert_eq!([&read["kernel"], &read["line"]], [&json!(true), &json!(line("read"))]);
    assert_eq!(read["value"], format!("{REQUEST:?}"));
}

/// Reports each write of user code to `verdict`, which may stop the replay before it.
struct Writes<F>(F);

impl<F: FnMut(Range<u64>) -> Verdict> Observer for Writes<F> {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        match (access.accessor, access.kind) {
            (Accessor::User, AccessKind::Write) => {
                self.0(access.virt.0..access.virt.0 + access.length as u64)
            }
            _ => Verdict::Cache,
        }
    }
}

/// The positions of the writes to some bytes that are seldom written, from plain replays.
fn sample_writes(slice: &Path, seed: u64) -> BTreeMap<u64, Vec<String>> {
    let open = || Replay::open(&Reader::open(slice).unwrap(), 0).unwrap();
    let mut counts = BTreeMap::<u64, u32>::new();
    let (mut replay, mut count) = (open(), |write: Range<u64>| {
        *counts.entry(write.start).or_default() += 1;
        Verdict::Once
    });
    while replay.run(u64::MAX, &mut Writes(&mut count)).unwrap() != Stop::End {}
    let seldom = counts.into_iter().filter(|&(_, count)| count < 100);
    let sample =
        fastrand::Rng::with_seed(seed).choose_multiple(seldom.map(|(address, _)| address), 8);

    let mut positions = BTreeMap::<u64, Vec<String>>::new();
    let mut replay = open();
    let hits =
        |write: Range<u64>| sample.iter().copied().filter(move |address| write.contains(address));
    let mut watch = Writes(|write| hits(write).next().map_or(Verdict::Once, |_| Verdict::Stop));
    loop {
        match replay.run(u64::MAX, &mut watch).unwrap() {
            Stop::End => return positions,
            Stop::Stopped => {
                let position = format!("@{}", replay.count());
                let note = |write| {
                    hits(write).for_each(|address| {
                        positions.entry(address).or_default().push(position.clone())
                    });
                    Verdict::Once
                };
                replay.step(&mut Writes(note)).unwrap();
            }
            _ => {}
        }
    }
}

#[test]
fn the_index_agrees_with_a_plain_replay_across_epochs_and_gaps() {
    let ranges = [format!("..{}", ASLEEP[0]), format!("{}..", ASLEEP[1])];
    let stitched = MACHINE.stage(&[
        "slice",
        "--process",
        "overflow",
        "--time",
        &ranges[0],
        "--time",
        &ranges[1],
    ]);
    let stitched_index = index(&stitched);
    for (slice, database) in [(&*SLICE, &*INDEX), (&stitched, &stitched_index)] {
        let sample = sample_writes(slice, 1);
        assert_eq!(sample.len(), 8);
        for (address, expected) in sample {
            let ask = |question| -> Vec<Value> {
                let answers =
                    relog!["query", database, question, format!("{address:#x}"), "--json"].json();
                serde_json::from_value(answers).unwrap()
            };
            let mut writes = ask("writes");
            assert_eq!(ask("last-write").last(), writes.last(), "{address:#x}");
            writes.retain(|write| write["kernel"] == false);
            assert_eq!(column(&writes, "position"), json!(expected), "{address:#x}");
        }
    }
    let calls =
        relog!["query", stitched_index, "calls", "milestone", "--json", "--sysroot", sysroot()]
            .json();
    assert_eq!(
        [&calls[0]["arguments"][0], &calls[1]["arguments"][0], &calls[2]],
        [&json!("0x1"), &json!("0x11"), &Value::Null]
    );
}

#[test]
fn calls_are_found_with_their_callers_and_arguments() {
    let calls = query("calls", "milestone", &[]);
    let arguments: Vec<_> = calls.iter().map(|call| &call["arguments"][0]).collect();
    assert_eq!(arguments, ["0x1", "0x2", "0x11"]);
    assert_eq!(column(&calls[..2], "line"), json!([line("first"), line("second")]));
    assert_eq!(query("calls", "milestone", &["--before", position(&calls[2])]), calls[..2]);
    assert_eq!(column(&query("calls", "pipe", &[]), "function"), json!(["main"]));
}

#[test]
fn bad_questions_and_bad_indexes_get_clear_messages() {
    let folder = scratch("bad-index");
    let ask = |database: &Path, target: &str| {
        relog!["query", database, "last-write", target, "--sysroot", sysroot()]
    };
    ask(&INDEX, "no_such_symbol").fails(1, "has a symbol no_such_symbol");
    ask(&INDEX, "0x10").fails(1, "nothing in the slice wrote there");
    ask(&INDEX, "session:0").fails(2, "a target looks like");
    ask(&SLICE, "session").fails(1, "this is not an index");
    ask(&folder.join("absent"), "session").fails(1, "No such file");
    relog!["index", MACHINE.path, "-o", folder.join("db")].fails(1, "relog slice --process");

    let slice = folder.join("slice.rec");
    fs::copy(&*SLICE, &slice).unwrap();
    let database = index(&slice);
    fs::copy(&MACHINE.path, &slice).unwrap();
    ask(&database, "session").fails(1, "does not belong to");
    fs::remove_file(&slice).unwrap();
    ask(&database, "session").succeeds();

    let alter = |sql: &str| Run::new("sqlite3").arg(&database).arg(sql).succeeds();
    alter("UPDATE slices SET slice = zeroblob(100)");
    ask(&database, "session").fails(1, "recording");
    alter("DROP TABLE epochs; CREATE VIEW epochs AS SELECT 1");
    ask(&database, "session").fails(1, "another schema");
}
