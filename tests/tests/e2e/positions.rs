//! Positions: one name for an instant, in every verb and from every checkpoint.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_cpu::{Access, AccessKind, Accessor, Interest, Observer, Ram, Unobserved, Verdict};
use relog_recording::Reader;
use relog_replay::{Both, Moment, Position, Replay, Stop, opening_time};
use relog_tests::{Mode, Recording, Run, relog, scratch};
use serde_json::Value;

/// One shell that computes, prints a word and sleeps, four times over.
const SCRIPT: &str = "for word in one two three four; do
    i=0; while [ $i -lt 3000 ]; do i=$((i + 1)); done; echo $word; sleep 0.3
done";

static RECORDING: LazyLock<Recording> = LazyLock::new(|| {
    Recording::with(Mode::Auto, |record| {
        record.args(["--memory=256M", "--checkpoint-every=100ms", "--", "sh", "-c", SCRIPT])
    })
});
static TRACE: LazyLock<Vec<Value>> = LazyLock::new(|| strace(&RECORDING.path, &[]));
/// The shell's process slice.
static SHELL: LazyLock<PathBuf> = LazyLock::new(|| RECORDING.stage(&["slice", &the_shell()]));

fn strace(file: &Path, options: &[&str]) -> Vec<Value> {
    serde_json::from_value(relog!["strace", file, "--json"].args(options).json()).unwrap()
}

/// The call that prints `word`.
fn write_of<'a>(trace: &'a [Value], word: &str) -> &'a Value {
    let found = trace.iter().find(|line| word_of(line) == Some(word) && line["args"][0] == 1);
    found.unwrap_or_else(|| panic!("nothing prints {word}"))
}

fn word_of(line: &Value) -> Option<&str> {
    line["args"][1].as_str().filter(|_| line["name"] == "write")?.strip_suffix('\n')
}

fn position(line: &Value) -> Position {
    line["position"].as_str().unwrap().parse().unwrap()
}

fn at(word: &str) -> Position {
    position(write_of(&TRACE, word))
}

/// The position this many instructions from another in user mode.
fn nudged(position: Position, by: i128) -> Position {
    format!("@{}", position.to_string()[1..].parse::<i128>().unwrap() + by).parse().unwrap()
}

fn the_shell() -> String {
    format!("--process={}", write_of(&TRACE, "one")["pid"])
}

/// What the shell of a file prints, by its system calls.
fn words(file: &Path) -> Vec<String> {
    let trace = strace(file, &[]);
    let printed = trace.iter().filter(|line| line["args"][0] == 1);
    printed.filter_map(word_of).map(String::from).collect()
}

fn open(file: &Path) -> Reader {
    Reader::open(file).unwrap()
}

fn gdb(start: Run, commands: &[&str]) -> String {
    let commands = commands.iter().flat_map(|command| ["-ex", command]);
    let output = start.env("DEBUGINFOD_URLS", "").args(["-nx", "-batch"]).args(commands).succeeds();
    output.to_string()
}

/// The position, the registers and all RAM.
fn state(replay: &mut Replay) -> (Position, u64, u64) {
    let memory = replay.cpu_mut().memory_mut().fingerprint();
    (replay.position(), replay.cpu().registers().fingerprint(), memory)
}

#[test]
fn a_call_has_the_same_position_from_a_later_checkpoint() {
    let (recording, call) = (open(&RECORDING.path), write_of(&TRACE, "three"));
    let from = opening_time(&recording, Moment::Position(at("three"))).unwrap();
    let (time, earlier) = (call["time"].as_f64().unwrap(), &write_of(&TRACE, "two")["time"]);
    assert!((earlier.as_f64().unwrap()..time).contains(&(from as f64 / 1e9)), "opens at {from}");

    let later = strace(&RECORDING.path, &[&format!("--time={:.6}..", time - 0.001)]);
    assert_eq!(write_of(&later, "three"), call);
    assert_eq!(write_of(&later, "four"), write_of(&TRACE, "four"));

    let range = at("three")..at("four");
    let part = strace(&RECORDING.path, &[&format!("--time={}..{}", range.start, range.end)]);
    let positions = |lines: &[Value]| {
        let mut positions: Vec<_> = lines.iter().map(position).collect();
        positions.sort();
        positions
    };
    let mut expected = positions(&TRACE);
    expected.retain(|position| range.contains(position));
    assert_eq!(positions(&part), expected);
}

#[test]
fn text_has_positions_only_on_request() {
    let range = format!("--time={}..{}", at("four"), nudged(at("four"), 1));
    let plain = relog!["strace", RECORDING.path, range].succeeds().text();
    let marked = relog!["strace", RECORDING.path, range, "--positions"].succeeds().text();
    assert!(plain.contains(r#"write(1, "four\n", 5)"#), "{plain}");
    assert_eq!(marked, format!("{} {plain}", at("four")));

    let processes = relog!["ps", *SHELL, "--json"].json();
    let exit = strace(&SHELL, &[]).into_iter().find(|line| line["type"] == "exit").unwrap();
    assert_eq!(processes[0]["end_position"], exit["position"]);
    assert!(position(&processes[0]) < position(&exit));
    let table = relog!["ps", *SHELL, "--positions"].succeeds().text();
    let row: Vec<&str> = table.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!([row[0], row[1]], [&processes[0]["position"], &exit["position"]].map(text_of));
    assert!(!relog!["ps", *SHELL].succeeds().text().contains('@'));
}

fn text_of(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
fn monitor_goto_lands_on_the_call() {
    let in_slice = strace(&SHELL, &[]);
    for (file, trace) in [(&RECORDING.path, &*TRACE), (&*SHELL, &in_slice)] {
        // The second is behind, and in the original before the checkpoint that the first opened.
        let [far, near] = ["four", "two"].map(|word| position(write_of(trace, word)));
        let show = r#"printf "call %d at %#x prints %.3s\n", $rax, *(short *)$pc, $rsi"#;
        let (first, second) = (format!("monitor goto {far}"), format!("monitor goto {near}"));
        let text = gdb(relog!["debug", file, "--"], &[&first, show, &second, show]);
        for (position, word) in [(far, "fou"), (near, "two")] {
            assert!(text.contains(&format!("position {position}\n")), "{text}");
            assert!(text.contains(&format!("call 1 at 0x50f prints {word}")), "{text}");
        }
    }
}

#[test]
fn a_slice_is_cut_at_the_instruction() {
    let slice = |options: &[&str]| RECORDING.stage(&[&["slice"], options].concat());
    let range = |start, end| format!("--time={start}..{end}");
    let (two, four) = (at("two"), at("four"));
    let machine = slice(&[&range(two, four)]);
    assert_eq!(words(&machine), ["two", "three"]);
    assert_eq!(position(write_of(&strace(&machine, &[]), "two")), Position::START);
    let shifted = range(nudged(two, 1), nudged(four, 1));
    assert_eq!(words(&slice(&[&shifted, &the_shell()])), ["three", "four"]);

    // No time passes in these ranges, nor between them.
    let [first, second] = [-9, -4].map(|by| range(nudged(four, by), nudged(four, by + 3)));
    let tiny = slice(&[&first, &second, &the_shell()]);
    assert_eq!(relog!["verify", tiny, "--json"].json()["instructions"], 3 + 1 + 3);

    let trace = strace(&SHELL, &[]);
    let [two, four] = ["two", "four"].map(|word| position(write_of(&trace, word)));
    let again = scratch("slice").join("out.rec");
    relog!["slice", *SHELL, range(two, four), "-o", again].succeeds();
    assert_eq!(words(&again), ["two", "three"]);
}

#[test]
fn a_core_is_of_the_call() {
    let core = scratch("core").join("core");
    relog!["core", RECORDING.path, "-o", core, the_shell(), "--at", at("three").to_string()]
        .succeeds();
    let show = r#"printf "call %d prints %.5s\n", $rax, $rsi"#;
    let text = gdb(Run::new("gdb").arg("-c").arg(&core), &[show]);
    assert!(text.contains("call 1 prints three"), "{text}");
}

#[test]
fn bad_positions_are_explained() {
    let (file, out) = (&RECORDING.path, scratch("bad").join("out"));
    let far = "@99999999999999999999999999999";
    for (position, status, message) in [
        (far, 1, "is not in the recording, which ends at @"),
        ("@1234", 1, "position @1234 is too small for an original recording"),
        ("@1.5", 2, "a position looks like @81234"),
    ] {
        let range = format!("--time={position}..");
        relog!["strace", file, range].fails(status, message);
        relog!["slice", file, range, "-o", out].fails(status, message);
        relog!["core", file, "--at", position, "-o", out].fails(status, message);
    }
    relog!["core", *SHELL, "--at", far, "-o", out].fails(1, "which ends at @");
    relog!["strace", file, "--time=@9..@8"].fails(2, "a range must end after it starts");
    let backwards = format!("--time={}..{}", at("four"), write_of(&TRACE, "three")["time"]);
    relog!["slice", file, backwards, "-o", out].fails(2, "is empty");
    assert!(!out.exists());
}

#[test]
fn any_client_can_seek_and_rewind() {
    let in_slice = strace(&SHELL, &[]);
    for (file, trace) in [(&RECORDING.path, &*TRACE), (&*SHELL, &in_slice)] {
        let [two, four] = ["two", "four"].map(|it| Moment::Position(position(write_of(trace, it))));
        let mut replay = Replay::at(&open(file), two).unwrap();
        let (snapshot, at_two) = (replay.snapshot(), state(&mut replay));
        assert_eq!(Moment::Position(at_two.0), two);
        replay.stop_at(Some(four));
        while replay.run(u64::MAX, &mut Unobserved).unwrap() != Stop::Time {}
        let at_four = state(&mut replay);

        replay.rewind(&snapshot);
        assert_eq!(state(&mut replay), at_two);
        replay.seek(four).unwrap();
        assert_eq!(state(&mut replay), at_four);
        replay.seek(two).unwrap();
        assert_eq!(state(&mut replay), at_two);
        replay.seek(four).unwrap();
        replay.rewind(&snapshot);
        assert_eq!(state(&mut replay), at_two);
        while replay.run(u64::MAX, &mut Unobserved).unwrap() != Stop::End {}
    }
}

/// Collects the addresses of all accesses of one kind in user mode.
struct Collector {
    kind: AccessKind,
    interest: Interest,
    seen: BTreeSet<u64>,
}

impl Collector {
    fn of(kind: AccessKind) -> Self {
        Self { kind, interest: Interest::fresh(), seen: BTreeSet::new() }
    }
}

impl Observer for Collector {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        if (access.kind, access.accessor) == (self.kind, Accessor::User) {
            self.seen.insert(access.virt.0);
        }
        // Caching a write would hide reads too.
        if access.kind == self.kind || access.kind == AccessKind::Write {
            Verdict::Once
        } else {
            Verdict::Cache
        }
    }

    fn interest(&self) -> Interest {
        self.interest
    }
}

#[test]
fn an_observer_sees_the_same_alone_in_a_pair_and_after_another() {
    const STRETCH: u64 = 20_000;
    // The shell is in its loop there.
    let start = position(write_of(&strace(&SHELL, &[]), "two")).count() - 10 * STRETCH;
    let run = |replay: &mut Replay, end, observer: &mut dyn Observer| {
        while replay.run(end, observer).unwrap() != Stop::Limit {}
    };
    let before = Moment::Position(Position::from_count(start - STRETCH));
    let mut replay = Replay::at(&open(&SHELL), before).unwrap();
    let snapshot = replay.snapshot();
    let mut observe = |first: &mut dyn Observer, second: &mut dyn Observer| {
        replay.rewind(&snapshot);
        run(&mut replay, start, first);
        run(&mut replay, start + STRETCH, second);
    };
    let collectors = || [AccessKind::Read, AccessKind::Write].map(Collector::of);

    // Nothing is cached that these two want, so they need no flush.
    let [mut reads, mut writes] = collectors();
    observe(&mut Collector::of(AccessKind::Read), &mut reads);
    observe(&mut Collector::of(AccessKind::Write), &mut writes);
    assert!(reads.seen.len() > 50 && writes.seen.len() > 20);

    let [mut late_reads, _] = collectors();
    observe(&mut Collector::of(AccessKind::Write), &mut late_reads);
    let [mut paired_reads, mut paired_writes] = collectors();
    observe(&mut Unobserved, &mut Both(&mut paired_writes, &mut paired_reads));
    assert_eq!(late_reads.seen, reads.seen);
    assert_eq!(paired_reads.seen, reads.seen);
    assert_eq!(paired_writes.seen, writes.seen);
}
