//! The programs of `guests/exact` behave as on the host, and replay exactly, whole and as slices.
//!
//! Each mode boots once and runs them all. To add one, put its name in the list at the bottom.

use std::{env, fs, path::PathBuf, sync::OnceLock, thread, time::Duration};

use relog_tests::{Mode, Recording, Run, Signal, compile, relog, scratch, skip_without_kvm};
use serde_json::Value;

const MODES: [Mode; 3] = [Mode::Soft, Mode::Kvm, Mode::Chaos(1)];
/// Programs whose checks hold only on the guest's CPU, with its one core and fixed features.
const GUEST_ONLY: &[&str] = &["preempted", "revealing", "straddle"];

fn index(mode: Mode) -> usize {
    MODES.iter().position(|&known| known == mode).unwrap()
}

pub fn program(name: &str) -> PathBuf {
    compile(&format!("exact/{name}"))
}

fn recording(mode: Mode) -> &'static Recording {
    static RECORDINGS: [OnceLock<Recording>; 3] = [const { OnceLock::new() }; 3];
    RECORDINGS[index(mode)].get_or_init(|| Recording::with(mode, run_all))
}

/// Runs every program, each between its name and its status.
pub fn script() -> String {
    format!("for p in {}; do echo \"== $p\"; $p; echo \"== $?\"; done", ALL.join(" "))
}

/// Adds a guest that runs the script.
fn run_all(record: Run) -> Run {
    let copies = ALL.iter().map(|name| format!("--copy={}:/bin/", program(name).display()));
    record.args(copies).args(crate::vcpus::from_environment()).args(["--", "sh", "-c", &script()])
}

/// One slice of all the programs, from which each is cut again without replaying the boot.
fn slice_of_all(mode: Mode) -> &'static PathBuf {
    static SLICES: [OnceLock<PathBuf>; 3] = [const { OnceLock::new() }; 3];
    SLICES[index(mode)].get_or_init(|| {
        let processes = ALL.iter().flat_map(|name| ["--process", name]);
        recording(mode).stage(&["slice"].into_iter().chain(processes).collect::<Vec<_>>())
    })
}

/// What a program printed in the guest, where it must have succeeded.
fn recorded_output(mode: Mode, name: &str) -> String {
    let all = recording(mode).output.text();
    let (_, rest) = all.split_once(&format!("== {name}\n")).expect("the program started");
    let (output, status) = rest.split_once("== ").expect("the program ended");
    assert!(status.starts_with("0\n"), "{name} failed under {mode:?}:\n{output}");
    output.into()
}

fn stable_lines(output: &str) -> Vec<&str> {
    output.lines().filter(|line| !line.starts_with('~')).collect()
}

fn is_skipped(mode: Mode) -> bool {
    mode == Mode::Kvm && skip_without_kvm()
}

fn check_program(mode: Mode, name: &str) {
    if is_skipped(mode) {
        return;
    }
    let recorded = recorded_output(mode, name);
    if !GUEST_ONLY.contains(&name) {
        let native = Run::new(program(name)).succeeds().text();
        let (recorded, native) = (stable_lines(&recorded), stable_lines(&native));
        recorded.iter().zip(&native).for_each(|(recorded, native)| assert_eq!(recorded, native));
        assert_eq!(recorded.len(), native.len());
    }
    let slice = scratch(name).join("slice.rec");
    relog!["slice", slice_of_all(mode), "--process", name, "-o", slice].succeeds();
    assert_eq!(relog!["replay", slice].succeeds().text(), recorded);
}

#[test]
fn a_soft_recording_replays() {
    recording(Mode::Soft).assert_replays();
    let info = recording(Mode::Soft).info();
    assert!(
        info["kvm_entries"] == 0 && info["landmarks"] == 0 && info["kvm_seconds"] == 0.0,
        "{info}"
    );
}

#[test]
fn a_kvm_recording_replays() {
    if skip_without_kvm() {
        return;
    }
    recording(Mode::Kvm).assert_replays();
    assert_used_kvm(&recording(Mode::Kvm).info());
}

#[test]
fn a_replay_can_run_bursts_in_kvm() {
    if skip_without_kvm() {
        return;
    }
    let recording = recording(Mode::Soft);
    let replay = relog!["replay", recording.path, "--accel=kvm"];
    let replay = replay.env("RUST_LOG", "relog_vmm::kvm=trace").succeeds();
    assert_eq!(replay.text(), recording.output.text());
    assert!(replay.stderr.contains("trips: 1,"), "KVM was never entered");
}

#[test]
fn the_audit_of_kvm_finds_nothing_in_a_computation() {
    if skip_without_kvm() {
        return;
    }
    let script = "seq 60000 | gzip -9 | md5sum; awk 'BEGIN { while (i < 400000) i++; print i }'";
    let audited = Recording::with(Mode::Auto, |record| {
        record.env("RELOG_AUDIT", "1").args(["--memory=128M", "--", "sh", "-c", script])
    });
    assert!(audited.output.text().ends_with("400000\n"));
    assert!(audited.info()["kvm_entries"].as_u64() > Some(0));
}

#[test]
fn kvm_is_used_without_being_asked_for() {
    if skip_without_kvm() {
        return;
    }
    // Chaos has no `--accel`.
    assert_used_kvm(&recording(Mode::Chaos(1)).info());
}

/// Takes what `info --json` says of the programs, whose timers interrupt loops that run in KVM.
#[track_caller]
pub fn assert_used_kvm(info: &Value) {
    for key in ["kvm_entries", "landmarks", "kvm_seconds"] {
        assert!(info[key].as_f64() > Some(0.0), "no {key} in {info}");
    }
}

#[test]
fn a_chaotic_recording_replays_under_other_chaos() {
    let recording = recording(Mode::Chaos(1));
    let replay = Mode::Chaos(2).apply(relog!["replay", recording.path]).succeeds();
    assert_eq!(replay.text(), recording.output.text());
}

#[test]
fn two_runs_of_a_racy_program_differ() {
    for name in ["race", "clock"] {
        assert_ne!(recorded_output(Mode::Soft, name), recorded_output(Mode::Chaos(1), name));
    }
}

/// Each round records one program under a seed of its own, and verifies it under another.
/// `RELOG_ROUNDS` changes their number.
#[test]
#[ignore = "takes many minutes"]
fn a_thousand_rounds_of_chaos_on_a_busy_host_verify() {
    let rounds = env::var("RELOG_ROUNDS").map_or(1000, |rounds| rounds.parse::<usize>().unwrap());
    let first = u64::from(fastrand::u32(..));
    // More jobs than cores keep the host busy.
    let jobs = thread::available_parallelism().unwrap().get() + 1;
    thread::scope(|scope| {
        for job in 0..jobs {
            let own = (job..rounds).step_by(jobs);
            scope.spawn(move || {
                own.for_each(|it| chaotic_round(ALL[it % ALL.len()], first + 2 * it as u64))
            });
        }
    });
    eprintln!("{rounds} rounds, with the seeds from {first} on");
}

fn chaotic_round(name: &str, seed: u64) {
    let (file, copy) =
        (scratch("round").join("vm.rec"), format!("--copy={}:/bin/", program(name).display()));
    let recorder = Mode::Chaos(seed).apply(relog!["record", "-o", file, copy, "--", name]).spawn();
    for _ in 0..3 {
        thread::sleep(Duration::from_millis(fastrand::u64(..500)));
        recorder.signal(Signal::STOP);
        thread::sleep(Duration::from_millis(fastrand::u64(..50)));
        recorder.signal(Signal::CONT);
    }
    recorder.wait().with_status(0);
    Mode::Chaos(seed + 1).apply(relog!["verify", file]).succeeds();
    fs::remove_file(file).unwrap();
}

macro_rules! programs {
    ($($name:ident,)*) => {
        pub const ALL: &[&str] = &[$(stringify!($name)),*];
        $(mod $name {
            use super::{MODES, check_program};
            #[test]
            fn soft() {
                check_program(MODES[0], stringify!($name));
            }
            #[test]
            fn kvm() {
                check_program(MODES[1], stringify!($name));
            }
            #[test]
            fn chaos() {
                check_program(MODES[2], stringify!($name));
            }
        })*
    };
}

programs! {
    clock,
    debug_registers,
    family,
    faults,
    id_flag,
    lost_update,
    preempted,
    race,
    revealing,
    rewrite,
    shared,
    simd_faults,
    straddle,
    timer_heap,
    timer_memory,
    timer_rep,
    timer_vector,
}
