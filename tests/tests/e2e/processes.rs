//! `ps`, `strace` and the tracker behind them, on both kernels and at both levels.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_cpu::{Trap, Unobserved, gpr};
use relog_images::{Cache, Kernel};
use relog_introspect::{Mapping, Process, Symbols};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};
use relog_tests::{Mode, Recording, Run, compile, newer_kernel, relog, scratch};
use serde_json::{Value, json};

const SCRIPT: &str =
    "family; calls; titles --in a-db; mappings >&2; many_mappings || exit; sleep 0.3; true";

static LINUX_6_1: LazyLock<Recording> = LazyLock::new(|| record(&default_kernel()));
static LINUX_6_12: LazyLock<Recording> = LazyLock::new(|| record(&newer_kernel()));

fn default_kernel() -> Kernel {
    Kernel::from_package(&Cache::from_environment().unwrap(), Kernel::DEFAULT_PACKAGE).unwrap()
}

/// Records the guest that [`check_all`] expects.
pub fn record(kernel: &Kernel) -> Recording {
    Recording::with(Mode::Auto, |run| workload(run.arg("--kernel").arg(&kernel.image)))
}

fn workload(record: Run) -> Run {
    let copy = |name| {
        let program = compile(&format!("processes/{name}"));
        format!("--copy={}:/usr/local/bin/{name}", program.display())
    };
    let copies = ["family", "calls", "titles", "mappings", "many_mappings"].map(copy);
    let options = ["--memory", "256M", "--checkpoint-every", "100ms"];
    record.args(copies).args(options).args(["--", "sh", "-c", SCRIPT])
}

pub fn check_all(recording: &Recording) {
    check_ps(recording);
    check_mappings(recording);
    assert_trace_of_calls(&relog!["strace", recording.path].succeeds().text());
}

fn ps(file: &Path) -> Vec<Value> {
    serde_json::from_value(relog!["ps", file, "--json"].json()).unwrap()
}

fn check_ps(recording: &Recording) {
    let processes = ps(&recording.path);
    let printed = recording.output.text();
    let pid = |name: &str| -> u32 {
        let line = printed.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        line.unwrap().parse().unwrap()
    };
    let find = |key: &str, value: Value| {
        let found: Vec<_> = processes.iter().filter(|process| process[key] == value).collect();
        assert_eq!(found.len(), 1, "{key} {value} in {processes:#?}");
        found[0]
    };
    let family = find("pid", json!(pid("family")));
    assert_eq!(family["path"], "/usr/local/bin/family");
    assert_eq!(find("argv", json!(["sh", "-c", SCRIPT]))["ppid"], 1);
    assert_eq!(find("pid", json!(1))["end"], Value::Null);

    let statuses = [
        ("fails", 42),
        ("crashes", 139),
        ("killed", 137),
        ("outlives", 9),
        ("first-owner", 42),
        ("second-owner", 137),
    ];
    for (name, status) in statuses {
        let process = find("name", json!(name));
        assert_eq!((&process["pid"], &process["status"]), (&json!(pid(name)), &json!(status)));
        assert_eq!(process["ppid"], family["pid"]);
        let times = [&family["start"], &process["start"], &process["end"], &family["end"]];
        assert!(times.map(|time| time.as_f64().unwrap()).is_sorted(), "{process}");
    }
    assert_eq!(pid("first-owner"), pid("second-owner"));

    for (name, argv) in [
        ("exec-thread", json!(["second", "--exit", "a b"])),
        ("vforked", json!(["vforked", "--exit"])),
    ] {
        let process = find("pid", json!(pid(name)));
        assert_eq!(
            [&process["name"], &process["argv"], &process["status"]],
            [&json!("family"), &argv, &json!(7)]
        );
    }
    let inner = find("name", json!("inner-init"));
    assert_eq!(
        [&inner["pid"], &inner["ppid"], &inner["status"]],
        [pid("inner-init"), pid("unshares"), 11]
    );
    assert!(find("name", json!("spins"))["cpu"].as_f64().unwrap() >= 0.05);
    find("name", json!("\x1b[2J\n\u{fffd}"));

    let titled = processes.iter().filter(|process| !process["title"].is_null());
    let titles: Vec<_> = titled.map(|process| json!([process["title"], process["argv"]])).collect();
    let expected = json!([
        ["db: main", ["titles", "--in", "a-db"]],
        ["db: writer, which has a long title", ["db: main"]],
        ["db: main", ["db: main"]],
    ]);
    assert_eq!(json!(titles), expected);
}

/// Compares the tracked mappings with what the guest read from /proc/self/maps.
fn check_mappings(recording: &Recording) {
    let line = |mapping: &Mapping| {
        let Mapping { range, rights, offset, path, .. } = mapping;
        format!("{:08x}-{:08x} {rights} {offset:08x} {path}", range.start, range.end)
    };
    let without_inode = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().chain([""]).collect();
        [fields[0], fields[1], fields[2], fields[5]].join(" ")
    };
    let printed = recording.output.stderr.to_string();
    let mut lists = printed.split_terminator("\n\n");
    let notes = Run::new("readelf").arg("-n").arg(compile("processes/mappings")).succeeds().text();

    let mut replay = Replay::open(&Reader::open(&recording.path).unwrap(), 0).unwrap();
    while let Some(process) = run_to_mark(&mut replay) {
        let list = lists
            .next()
            .unwrap()
            .lines()
            .filter(|line| line.contains('-') && !line.contains("vsyscall"));
        let expected: Vec<_> =
            list.skip_while(|line| !line.contains(" r--p ")).map(without_inode).collect();
        assert_eq!(process.mappings.values().map(line).collect::<Vec<_>>(), expected);
        let own = process.mappings.values().find(|mapping| mapping.path == process.program.path);
        let build_id: String =
            own.unwrap().build_id.iter().map(|byte| format!("{byte:02x}")).collect();
        assert!(notes.contains(&format!("Build ID: {build_id}\n")), "{build_id} in {notes}");
    }
    assert_eq!(lists.next(), None);
}

fn run_to_mark(replay: &mut Replay) -> Option<Process> {
    loop {
        match replay.run(u64::MAX, &mut Unobserved).unwrap() {
            Stop::End => return None,
            Stop::Entering(Trap::Syscall)
                if replay.cpu().registers().gpr[gpr::RAX] == libc::SYS_getppid as u64 =>
            {
                let process = replay.processes().get(replay.running()?.process)?;
                if process.name == "mappings".into() {
                    return Some(process.clone());
                }
            }
            _ => {}
        }
    }
}

#[track_caller]
fn assert_trace_of_calls(trace: &str) {
    let mut lines =
        trace.lines().map(|line| line.split_once("  # ").map_or(line, |(call, _)| call));
    for expected in [
        r#"openat(AT_FDCWD, "/no/such file", O_RDONLY|O_CLOEXEC) = -1 ENOENT (No such file or directory)"#,
        "pipe2([3, 4], O_NONBLOCK) = 0",
        r#"writev(4, ["one ", "two\n"], 2) = 8"#,
        r#"read(3, "one two\n", 64) = 8"#,
        "pause() = -1 EINTR (Interrupted system call)",
        "--- SIGALRM ---",
        "--- SIGSEGV at 0x1000 ---",
        "+++ killed by SIGSEGV +++",
    ] {
        assert!(
            lines.any(|line| line.ends_with(expected)),
            "{expected} is not in order in\n{trace}"
        );
    }
}

#[test]
fn follows_linux_6_1() {
    check_ps(&LINUX_6_1);
    check_mappings(&LINUX_6_1);
}

#[test]
fn follows_linux_6_12() {
    check_all(&LINUX_6_12);
}

#[test]
fn a_title_takes_the_place_of_the_command() {
    let tree = relog!["ps", LINUX_6_1.path].succeeds().text();
    assert!(
        tree.contains("  db: writer, which has a long title\n") && !tree.contains("''"),
        "{tree}"
    );
}

#[test]
fn a_change_to_one_of_many_mappings_does_not_make_the_tracker_read_them_all() {
    // This makes one replay. One in segments reads all mappings at each checkpoint.
    let trace = relog!["strace", LINUX_6_1.path, "--jobs=1"];
    let log = trace.env("RUST_LOG", "relog_introspect::tracker=trace").succeeds().stderr;
    let count = |line: &str| line.split_once(": read ")?.1.split(' ').next()?.parse().ok();
    let reads: Vec<usize> = log.lines().filter_map(count).collect();
    assert!(reads.len() > 1000, "{log}");
    assert_eq!(reads.iter().find(|&&mappings| mappings >= 2000), None);
}

#[test]
fn a_replay_from_a_checkpoint_finds_the_same_processes() {
    compare_last_checkpoints(&LINUX_6_1, 6);
    compare_last_checkpoints(&LINUX_6_12, 6);
}

#[test]
fn a_checkpoint_in_the_middle_of_a_call_misses_no_change_of_mappings() {
    let copy = format!("--copy={}:/bin/", compile("processes/toggles").display());
    let recording = Recording::with(Mode::Soft, |record| {
        record.args([&copy, "--memory=128M", "--checkpoint-every=20ms", "--", "toggles"])
    });
    compare_last_checkpoints(&recording, 16);
}

/// Compares the replays from some checkpoints with the one from the start.
fn compare_last_checkpoints(recording: &Recording, count: usize) {
    let reader = Reader::open(&recording.path).unwrap();
    let mut whole = Replay::open(&reader, 0).unwrap();
    let mut compared = 0;
    let states = &reader.states()[1..];
    for state in &states[states.len().saturating_sub(count)..] {
        let mut late = Replay::open(&reader, state.time).unwrap();
        // Only at a return to user mode has a tracker caught up with the kernel.
        let run_to_return = |replay: &mut Replay, earliest| loop {
            match replay.run(u64::MAX, &mut Unobserved).unwrap() {
                Stop::Returned if replay.position() >= earliest => break true,
                Stop::End => break false,
                _ => {}
            }
        };
        let checkpoint = late.position();
        if whole.position() >= checkpoint || !run_to_return(&mut late, checkpoint) {
            continue;
        }
        assert!(run_to_return(&mut whole, checkpoint));
        assert_eq!((late.position(), late.running()), (whole.position(), whole.running()));
        let id = whole.running().unwrap().process;
        let (found, seen) = (late.processes().get(id).unwrap(), whole.processes().get(id).unwrap());
        assert_eq!((&found.name, &found.threads), (&seen.name, &seen.threads));
        let mut program = found.program.clone();
        if seen.name.to_string() == "titles" {
            // It overwrites its arguments, which a later replay then cannot find.
            program.argv.clone_from(&seen.program.argv);
        }
        assert_eq!(program, seen.program);
        assert_eq!(found.mappings, seen.mappings);
        let all = late.processes().processes();
        assert!(all.iter().any(|process| process.id.pid == 1));
        for found in all {
            // The start is converted from the kernel's clock, and precedes the first sight.
            let seen = whole.processes().get(found.id).unwrap().start;
            assert!(found.start > 0 && found.start < seen + 50_000_000, "{seen}: {found:?}");
        }
        compared += 1;
    }
    assert!(compared > 0);
}

#[test]
fn the_tree_shows_guest_text_as_text_and_says_how_to_choose_a_reused_pid() {
    let group = LINUX_6_1.stage(&["slice", "--process", "family", "--children"]);
    let tree = relog!["ps", group].succeeds().text();
    for part in
        ["SIGSEGV  ├─ crashes", "│  └─ inner-init", r"├─ \u{1b}[2J\n\xff", "second --exit 'a b'"]
    {
        assert!(tree.contains(part), "{part} is not in\n{tree}");
    }

    let row = tree.lines().find(|row| row.contains("second-owner")).unwrap();
    let choice = row.split_whitespace().next().unwrap();
    let (pid, _) = choice.split_once('@').unwrap();
    relog!["strace", group, "--process", pid].fails(1, &format!("{choice} (second-owner)"));
    let trace = relog!["strace", group, "--process", choice].succeeds().text();
    assert!(trace.ends_with("+++ killed by SIGKILL +++\n") && !trace.contains("exited"), "{trace}");
    relog!["strace", group, "--process", "99999"]
        .fails(1, "has no process 99999; the processes are listed by: relog ps");
}

#[test]
fn a_process_slice_has_the_same_trace_as_its_machine() {
    let slice = LINUX_6_1.stage(&["slice", "--process", "calls"]);
    assert_trace_of_calls(&relog!["strace", slice].succeeds().text());

    let lines = relog!["strace", slice, "--json"].json();
    let of_machine = relog!["strace", LINUX_6_1.path, "--process", "calls", "--json"].json();
    // Each file numbers its own positions, and only a machine has descriptors.
    let without_positions = |mut lines: Value| {
        for line in lines.as_array_mut().unwrap() {
            assert!(line.as_object_mut().unwrap().remove("position").is_some());
            line.as_object_mut().unwrap().remove("descriptors");
        }
        lines
    };
    assert_eq!(without_positions(lines.clone()), without_positions(of_machine));
    let call =
        |name: &str| lines.as_array().unwrap().iter().rfind(|line| line["name"] == name).unwrap();
    let (open, read) = (call("openat"), call("read"));
    assert_eq!(
        [&open["args"][1], &open["result"], &open["error"]],
        [&json!("/no/such file"), &json!(-1), &json!("ENOENT")]
    );
    assert_eq!([&read["args"], &read["result"]], [&json!([3, "one two\n", 64]), &json!(8)]);

    let seconds = |line: &Value| format!("{:.9}", line["time"].as_f64().unwrap());
    let range = format!("{}..{}", seconds(call("pipe2")), seconds(read));
    assert_eq!(
        relog!["strace", slice, "--time", range, "--json"].json(),
        json!([call("pipe2"), call("writev")])
    );
    relog!["strace", slice, "--time", "1h.."].fails(2, "within");
}

/// The default kernel with its BTF and its kallsyms out of sight, a BTF file, and an ELF file with
/// its symbols.
fn kernel_in_parts() -> [PathBuf; 3] {
    let (stock, folder) = (default_kernel(), scratch("parts"));
    let [kernel, btf, symbols] = ["vmlinux", "btf", "symbols"].map(|name| folder.join(name));
    let section = ["-O", "binary", "--only-section=.BTF"];
    Run::new("objcopy").args(section).args([&stock.vmlinux, &btf]).succeeds();

    let mut image = fs::read(stock.vmlinux).unwrap();
    let table = Symbols::decode(&relog_introspect::describe(&image).symbols);
    let lines =
        table.iter().map(|symbol| format!(".set \"{}\", {}\n", symbol.name, symbol.address));
    Run::new("as").arg("-o").arg(&symbols).input(lines.collect::<String>()).succeeds();

    for section in [&b"\0.BTF\0"[..], b"\0.rodata\0"] {
        let name = image.windows(section.len()).rposition(|name| name == section).unwrap();
        image[name + 2] = b'X';
    }
    fs::write(&kernel, image).unwrap();
    [kernel, btf, symbols]
}

#[test]
fn a_kernel_without_btf_and_kallsyms_shows_processes_once_they_are_supplied() {
    let [vmlinux, btf, symbols] = kernel_in_parts();
    let guest = |record: Run| {
        let record = record.arg("--kernel").arg(&vmlinux);
        record.arg("--modules").arg(default_kernel().modules.unwrap()).args(["--", "echo", "hello"])
    };
    let recording = Recording::with(Mode::Auto, guest);
    assert!(recording.output.stderr.contains("will show no processes"), "{}", recording.output);
    recording.assert_replays();
    relog!["ps", recording.path].fails(1, "CONFIG_DEBUG_INFO_BTF");

    let (repaired, again) =
        (vmlinux.with_file_name("repaired.rec"), vmlinux.with_file_name("again.rec"));
    let repair =
        |file: &Path| relog!["repair", recording.path, "-o", repaired, "--kernel-info", file];
    repair(&btf).fails(1, "would still show no processes: its kernel has no symbol table");
    repair(&recording.path).fails(1, "neither a vmlinux");
    repair(&newer_kernel().vmlinux).fails(1, "of another build");
    repair(&btf).arg("--kernel-info").arg(&symbols).succeeds();
    guest(relog!["record", "-o", again, "--kernel-info", btf, "--kernel-info", symbols]).succeeds();
    for file in [repaired, again] {
        assert!(ps(&file).iter().any(|process| process["argv"] == json!(["echo", "hello"])));
    }
}
