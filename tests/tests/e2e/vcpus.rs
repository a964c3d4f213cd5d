//! Guests with several vCPUs. The tests share one recording with four, and one with two under chaos.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_machine::{
    event::{Action, Progress, Scope},
    log::Checkpoint,
};
use relog_recording::Reader;
use relog_tests::{
    Mode, Recording, Run, compile, kvm_opens, newer_kernel, relog, relog_binary, scratch, skip,
    skip_without_kvm, workloads::last_core,
};
use serde_json::Value;

use crate::{debug::debug, exact};

/// The programs of `guests/vcpus` that print the same on the host.
const PROGRAMS: [&str; 7] = ["spinlock", "queue", "under", "siblings", "buffer", "fight", "apart"];
/// What `migrate` reads, and keeps in two registers.
const SECRET: &str = "k7Qx2mZp9Lw4Tv8R";

/// Takes the second vCPU offline and back, and sends NMIs to all.
const HOTPLUG: &str = "cd /sys/devices/system/cpu; cat online
    echo 0 >cpu1/online; cat offline; echo 1 >cpu1/online; cat online
    echo l >/proc/sysrq-trigger; dmesg | grep -c 'NMI backtrace for cpu'
    dmesg | grep -c -e 'Firmware Bug' -e WARNING:; true";

static FOUR: LazyLock<Recording> = LazyLock::new(|| record(Mode::Auto, &["--cpus=4"]));
static CHAOTIC: LazyLock<Recording> = LazyLock::new(|| record(Mode::Chaos(3), &["--cpus=2"]));

/// The option with which other topics record, if `RELOG_TEST_CPUS` asks for several vCPUs.
pub fn from_environment() -> Option<String> {
    std::env::var("RELOG_TEST_CPUS").ok().map(|count| format!("--cpus={count}"))
}

/// relog, on a host that seems to have one core.
fn on_one_core() -> Run {
    Run::new("taskset").args(["--cpu-list", &last_core().to_string()]).arg(relog_binary())
}

fn program(name: &str) -> PathBuf {
    compile(&format!("vcpus/{name}"))
}

/// Runs each program after a line with its name.
fn record(mode: Mode, options: &[&str]) -> Recording {
    let names = PROGRAMS.join(" ");
    let script = format!(
        "echo '== hotplug'; {HOTPLUG}; for p in {names} migrate; do echo \"== $p\"; $p || exit; done
        echo '== end'"
    );
    let programs = PROGRAMS.into_iter().chain(["migrate"]).map(program);
    Recording::with(mode, |record| {
        let copies = programs.map(|program| format!("--copy={}:/bin/", program.display()));
        let record = record.args(options).args(["--memory=256M", "--checkpoint-every=300ms"]);
        record.args(copies).input(SECRET).args(["--", "sh", "-c", &script])
    })
}

fn printed_by(recording: &Recording, name: &str) -> String {
    let all = recording.output.text();
    let (_, rest) = all.split_once(&format!("== {name}\n")).expect("it started");
    rest.split_once("== ").expect("it ended").0.into()
}

fn stable_lines(output: &str) -> Vec<String> {
    output.lines().filter(|line| !line.starts_with('~')).map(Into::into).collect()
}

#[track_caller]
fn stage(input: &Path, arguments: &[&str]) -> PathBuf {
    let output = scratch(arguments[0]).join("out.rec");
    relog![arguments[0], input, "-o", output].args(&arguments[1..]).succeeds();
    output
}

fn process(file: &Path, name: &str) -> Value {
    let processes = relog!["ps", file, "--json"].json();
    processes.as_array().unwrap().iter().find(|it| it["name"] == name).expect(name).clone()
}

/// The machine from the start of a program on.
fn machine_since(name: &str) -> PathBuf {
    FOUR.stage(&["slice", &format!("--time={}..", process(&FOUR.path, name)["start"])])
}

static MIGRATING: LazyLock<PathBuf> = LazyLock::new(|| machine_since("migrate"));

fn assert_is_right(recording: &Recording, cpus: usize) {
    let last = cpus - 1;
    assert_eq!(printed_by(recording, "hotplug"), format!("0-{last}\n1\n0-{last}\n{cpus}\n0\n"));
    let visits: String = (0..cpus).map(|cpu| format!("on {cpu}, APIC {cpu}\n")).collect();
    assert_eq!(printed_by(recording, "migrate"), format!("{visits}{SECRET}\n"));
    for name in PROGRAMS {
        let native = Run::new(program(name)).succeeds().text();
        assert_eq!(stable_lines(&printed_by(recording, name)), stable_lines(&native));
    }
    assert_eq!(recording.info()["cpus"], cpus);
}

/// Each program alone, without the kernel, prints what it did.
fn assert_slices(recording: &Recording) {
    let names = PROGRAMS.into_iter().chain(["migrate"]);
    let options = names.clone().flat_map(|name| ["--process", name]);
    let slice =
        recording.stage(&["slice", "--children"].into_iter().chain(options).collect::<Vec<_>>());
    let printed: String = names.map(|name| printed_by(recording, name)).collect();
    assert_eq!(relog!["replay", slice].succeeds().text(), printed);
}

#[test]
fn four_vcpus_run_threads_go_offline_and_take_nmis() {
    assert_is_right(&FOUR, 4);
    if kvm_opens() {
        exact::assert_used_kvm(&FOUR.info());
    }
}

/// The events of a recording that only bursts on workers make.
#[derive(Debug, Default)]
struct Landings {
    all: usize,
    by_registers: usize,
    beside_another: usize,
}

fn landings(file: &Path) -> Landings {
    let (mut found, snapshot) =
        (Landings::default(), Checkpoint::before(&Reader::open(file).unwrap(), 0).unwrap());
    for event in snapshot.batches().flat_map(|batch| batch.unwrap().events) {
        found.all += usize::from(event.action == Action::Defer);
        match event.point.progress {
            Progress::Landmark(it) if it.scope == Scope::Registers => found.by_registers += 1,
            Progress::Landmark(it) if it.scope != Scope::ALL => found.beside_another += 1,
            _ => {}
        }
    }
    found
}

fn skip_without_workers() -> bool {
    let has_one_core = std::thread::available_parallelism().unwrap().get() == 1;
    if has_one_core {
        skip("this host has one core");
    }
    has_one_core || skip_without_kvm()
}

#[test]
fn bursts_run_on_workers_and_end_in_every_way() {
    if skip_without_workers() {
        return;
    }
    for recording in [&*FOUR, &*CHAOTIC] {
        let found = landings(&recording.path);
        assert!(found.all.min(found.by_registers).min(found.beside_another) > 0, "{found:?}");
    }
}

#[test]
fn a_disk_reads_into_a_buffer_that_a_worker_is_summing() {
    if skip_without_workers() {
        return;
    }
    let disk = scratch("disk").join("random.img");
    std::fs::write(&disk, (0..8 << 20).map(|_| fastrand::u8(..)).collect::<Vec<_>>()).unwrap();
    let recording = Recording::with(Mode::Kvm, |record| {
        let copy = format!("--copy={}:/bin/", program("direct").display());
        record.args(["--cpus=2", &copy, "--disk"]).arg(&disk).args(["--", "direct", "/dev/vda"])
    });
    assert!(landings(&recording.path).all > 0);
    recording.assert_replays();
}

#[test]
fn on_one_host_core_the_vcpus_take_turns_and_a_parallel_recording_replays() {
    let file = scratch("turns").join("vm.rec");
    let copy = format!("--copy={}:/bin/", program("apart").display());
    let guest = ["--cpus=2", &copy, "--", "apart"];
    let recorded = on_one_core().args(["record", "-o"]).arg(&file).args(guest).succeeds();
    assert_eq!(recorded.text(), printed_by(&FOUR, "apart"));
    assert_eq!(landings(&file).all, 0);
    let replayed = on_one_core().arg("replay").arg(&FOUR.path).succeeds();
    assert_eq!(replayed.text(), FOUR.output.text());
}

#[test]
fn their_recording_verifies_from_each_checkpoint_and_slices() {
    relog!["verify", FOUR.path].succeeds();
    let slice = FOUR.stage(&["slice", "--process=migrate"]);
    assert_eq!(relog!["replay", slice].succeeds().text(), printed_by(&FOUR, "migrate"));
}

#[test]
#[ignore = "takes two minutes"]
fn threads_that_contend_on_four_vcpus_slice() {
    assert_slices(&FOUR);
}

#[test]
fn two_vcpus_under_chaos_replay_under_other_chaos() {
    assert_is_right(&CHAOTIC, 2);
    let replay = Mode::Chaos(4).apply(relog!["replay", CHAOTIC.path]).succeeds();
    assert_eq!(replay.text(), CHAOTIC.output.text());
}

#[test]
fn a_time_slice_can_be_pruned_and_shows_the_calls_of_a_thread_that_migrates() {
    let pruned = stage(&MIGRATING, &["prune"]);
    assert!(relog!["replay", pruned].succeeds().text().contains(&printed_by(&FOUR, "migrate")));
    let calls = relog!["strace", pruned, "--process", "migrate"].succeeds().text();
    let moves = calls.lines().filter(|line| line.contains("sched_setaffinity"));
    assert!(moves.count() >= 4 && calls.contains("on 1, APIC 1"), "{calls}");
}

#[test]
fn a_secret_in_the_registers_of_a_waiting_vcpu_is_redacted() {
    let redacted = stage(&MIGRATING, &["redact", "--string", SECRET]);
    let stored = relog!["dump", redacted].succeeds().stdout;
    for half in SECRET.as_bytes().chunks(8) {
        assert!(memchr::memmem::find(&stored, half).is_none());
    }
    let printed = relog!["replay", redacted].succeeds().text();
    assert!(
        printed.contains(&format!("on 3, APIC 3\n{}\n", "*".repeat(SECRET.len()))),
        "{printed}"
    );
    relog!["audit", redacted, "--string", SECRET].succeeds();
}

#[test]
fn gdb_shows_the_vcpus_as_threads_and_steps_each_by_itself() {
    let start = process(&FOUR.path, "migrate")["start"].clone();
    let answers = debug(
        &FOUR.path,
        &[
            (&format!("monitor goto {start}"), "time "),
            ("break *__x64_sys_sched_setaffinity", ""),
            ("continue", "hit Breakpoint 1"),
            ("continue", "hit Breakpoint 1"),
            ("delete", ""),
            ("info threads", "CPU 0...CPU 1...CPU 2...CPU 3"),
            ("thread 3", "Switching to thread 3"),
            ("print/x $pc", "= 0x"),
            ("stepi", ""),
            ("print $_thread", "= 3"),
            ("print/x $pc", "= 0x"),
            ("stepi", ""),
            ("reverse-stepi", ""),
            ("print/x $pc", "= 0x"),
        ],
    );
    let address = |index: usize| answers[index].split("= ").nth(1).unwrap().to_owned();
    assert_ne!(address(7), address(10));
    assert_eq!(address(10), address(13));
}

#[test]
fn a_number_of_vcpus_that_no_guest_can_have_is_refused() {
    for count in ["0", "17", "two"] {
        relog!["run", "--cpus", count, "--", "true"].fails(125, "from 1 to 16 vCPUs");
    }
}

#[test]
#[ignore = "takes minutes"]
fn sixteen_vcpus_work_with_both_kernels_and_more_than_the_kernel_takes_stay_off() {
    let newer = format!("--kernel={}", newer_kernel().image.display());
    for options in [&["--cpus=16"][..], &["--cpus=16", &newer]] {
        let recording = record(Mode::Auto, options);
        assert_is_right(&recording, 16);
        relog!["verify", recording.path].succeeds();
        assert_slices(&recording);
    }
    let limited = relog!["run", "--cpus=8", "--cmdline=nr_cpus=3", "--", "nproc"].succeeds();
    assert_eq!(limited.text(), "3\n");
}

/// `RELOG_ROUNDS` changes the number of rounds.
#[test]
#[ignore = "takes minutes"]
fn rounds_of_chaos_with_several_vcpus_verify_and_slice() {
    let rounds = std::env::var("RELOG_ROUNDS").map_or(10, |rounds| rounds.parse().unwrap());
    for round in 0..rounds {
        let (seed, cpus) = (fastrand::u64(..1 << 32), 2 << (round % 2));
        let (count, provoking) = (format!("--cpus={cpus}"), format!("--chaos-seed={seed}"));
        let options = [count.as_str(), &provoking];
        let recording = record(Mode::Chaos(seed), &options[..1 + round / 2 % 2]);
        assert_is_right(&recording, cpus);
        Mode::Chaos(seed + 1).apply(relog!["verify", recording.path]).succeeds();
        assert_slices(&recording);
    }
}
