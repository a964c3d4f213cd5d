//! Recording for a long time: checkpoints, the flight recorder, and a recorder or disk that fails.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::PathBuf,
    thread::{self, sleep},
    time::Duration,
};

use relog_cpu::Unobserved;
use relog_recording::Reader;
use relog_replay::{Replay, Stop};
use relog_tests::{Run, Running, Signal, compile, relog, scratch};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

/// A recorder whose guest flushes a rising number to a disk, and prints it.
struct Ledger {
    recorder: Running,
    file: PathBuf,
    disk: PathBuf,
}

impl Ledger {
    fn start(options: &[&str]) -> Self {
        let folder = scratch("ledger");
        let (file, disk, program) =
            (folder.join("vm.rec"), folder.join("disk.img"), compile("log/ledger"));
        fs::write(&disk, vec![0; 1 << 20]).unwrap();
        let record = relog!["record", "-o", file, "--disk", disk, "--copy", program];
        let mut recorder = record.args(options).arg("--").arg(program).spawn();
        recorder.wait_for("entry 1\n");
        Self { recorder, file, disk }
    }

    /// Waits for `count` more entries, which take at least 30 ms each.
    fn run_for(&mut self, count: u64) {
        let entry = last_entry(&self.recorder.stdout()) + count;
        self.recorder.wait_for(&format!("entry {entry}\n"));
    }
}

fn last_entry(output: &str) -> u64 {
    let mut lines = output.split_inclusive('\n').rev();
    lines
        .find_map(|line| line.strip_prefix("entry ")?.strip_suffix('\n')?.parse().ok())
        .unwrap_or(0)
}

/// What the guest printed before `wait` must replay.
fn kill_at_a_random_moment(seed: u64, wait: fn(&mut Ledger)) {
    let mut ledger = Ledger::start(&["--checkpoint-every", "700ms"]);
    sleep(Duration::from_millis(fastrand::Rng::with_seed(seed).u64(..1500)));
    ledger.run_for(1);
    let logged = last_entry(&ledger.recorder.stdout());
    wait(&mut ledger);
    ledger.recorder.signal(Signal::KILL);
    let printed = ledger.recorder.wait().text();

    let flushed = (1..=last_entry(&printed)).flat_map(u64::to_le_bytes).collect::<Vec<_>>();
    assert!(fs::read(&ledger.disk).unwrap().starts_with(&flushed), "seed {seed}");
    assert_eq!(relog!["info", ledger.file, "--json"].json()["complete"], false);
    let replay = relog!["replay", ledger.file].succeeds();
    assert!(replay.stderr.contains("cut short"), "{replay}");
    assert!(last_entry(&replay.text()) >= logged, "seed {seed}: {replay}");
}

#[test]
fn a_killed_recorder_leaves_a_file_that_replays_and_every_flushed_write() {
    kill_at_a_random_moment(0, |ledger| ledger.run_for(80));
}

#[test]
#[ignore = "long, and needs an idle host"]
fn a_killed_recorder_loses_at_most_a_second() {
    for seed in 1..=10 {
        kill_at_a_random_moment(seed, |_| sleep(Duration::from_secs(1)));
    }
}

#[test]
fn when_the_disk_fills_the_guest_runs_on_and_what_was_written_replays() {
    let mut ledger = Ledger::start(&[]);
    ledger.run_for(80);
    // To the recorder, a limit on the size of files is a disk that fills in the middle of a chunk.
    let room = Some(fs::metadata(&ledger.file).unwrap().len() + 100);
    let recorder = Pid::from_raw(ledger.recorder.pid() as i32);
    prlimit(recorder, Resource::Fsize, Rlimit { current: room, maximum: room }).unwrap();
    ledger.recorder.wait_for("recording stopped");
    ledger.run_for(20);
    ledger.recorder.signal(Signal::TERM);
    let recorded = ledger.recorder.wait().with_status(125);

    let replay = relog!["replay", ledger.file].succeeds();
    assert!(last_entry(&replay.text()) > 0 && recorded.stdout.starts_with(&replay.stdout));
}

#[test]
#[ignore = "long"]
fn on_a_slow_disk_memory_stays_bounded() {
    let folder = scratch("slow-disk");
    let (file, disk) = (folder.join("vm.rec"), folder.join("disk.img"));
    let mut blocks = vec![0; 600 << 20];
    fastrand::Rng::with_seed(0).fill(&mut blocks);
    fs::write(&disk, blocks).unwrap();
    let pipe = folder.join("pipe");
    Run::new("mkfifo").arg(&pipe).succeeds();
    let mut recorder = relog!["record", "-o", pipe, "--memory=128M", "--disk", disk]
        .args(["--", "sh", "-c", "dd if=/dev/vda of=/dev/null bs=1M && echo done && cat"])
        .spawn();
    let mut copy = File::create(&file).unwrap();
    let twenty_megabytes_a_second = thread::spawn(move || {
        let mut pipe = File::open(pipe).unwrap();
        while io::copy(&mut (&mut pipe).take(1 << 20), &mut copy).unwrap() > 0 {
            sleep(Duration::from_millis(50));
        }
    });
    recorder.wait_for("done");
    assert!(recorder.peak_bytes() < (128 << 20) + 300_000_000, "{}", recorder.peak_bytes());
    recorder.wait().with_status(0);
    twenty_megabytes_a_second.join().unwrap();
    relog!["verify", file].succeeds();
    fs::remove_dir_all(folder).unwrap();
}

#[test]
fn replay_from_any_checkpoint_reaches_the_same_end() {
    let mut ledger = Ledger::start(&["--checkpoint-every", "250ms"]);
    ledger.run_for(40);
    ledger.recorder.signal(Signal::TERM);
    ledger.recorder.wait();
    fs::remove_file(&ledger.disk).unwrap();

    let file = Reader::open(&ledger.file).unwrap();
    let checkpoints = &file.states()[1..];
    assert!(checkpoints.len() >= 4, "{checkpoints:?}");
    let mut ends = checkpoints.iter().rev().take(4).map(|checkpoint| {
        let mut replay = Replay::open(&file, checkpoint.time).unwrap();
        assert_eq!(replay.time(), checkpoint.time);
        while !matches!(replay.run(u64::MAX, &mut Unobserved).unwrap(), Stop::End) {}
        (replay.time(), replay.cpu().registers().gpr)
    });
    let end = ends.next().unwrap();
    assert!(ends.all(|other| other == end));
}

#[test]
fn a_killed_flight_recorder_leaves_a_window_that_repair_saves() {
    let mut ledger = Ledger::start(&["--keep-last", "1s"]);
    let (folder, saved) =
        (ledger.file.with_extension("rec.window"), scratch("saved").join("a.rec"));
    ledger.run_for(50);
    let logged = last_entry(&ledger.recorder.stdout());
    relog!["repair", folder, "-o", saved].fails(1, "still runs");
    ledger.run_for(40);
    ledger.recorder.signal(Signal::KILL);
    let printed = ledger.recorder.wait().text();

    let repair = relog!["repair", ledger.file, "-o", saved].succeeds();
    assert_eq!(repair.stderr.lines().count(), 1, "nothing was wrong with the window: {repair}");
    let info = relog!["info", saved, "--json"].json();
    assert!(info["complete"] == true && info["duration"].as_f64() >= Some(1.0), "{info}");
    assert!(info["intervals"][0][0].as_f64() > Some(0.0), "nothing was forgotten: {info}");
    let replayed = relog!["replay", saved].succeeds().text();
    assert!(printed.contains(&replayed) && last_entry(&replayed) >= logged, "{replayed}");

    // A host that crashes may leave zeros where it had not written the last segment back.
    let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let number = |path: &PathBuf| path.to_str()?.rsplit_once("/segment-")?.1.parse::<u64>().ok();
    fs::write(files.max_by_key(number).unwrap(), [0; 4096]).unwrap();
    let repair = relog!["repair", folder, "-o", saved, "--force"].succeeds();
    assert!(repair.stderr.contains("ends early"), "{repair}");
    assert!(last_entry(&relog!["replay", saved].succeeds().text()) > 0);

    // A service that restarts does not overwrite the incident.
    let again = relog!["record", "-o", ledger.file, "--keep-last=1s", "--memory=32M", "--kernel"];
    let again = again.arg(compile("tiny/kernel")).arg("--initrd=/dev/null").input("\n").succeeds();
    assert!(again.stderr.contains("holds an unsaved window"), "{again}");
    assert!(folder.exists() && !folder.with_added_extension("2").exists());
}

#[test]
fn a_flight_recorder_saves_windows_that_stand_alone() {
    let mut ledger = Ledger::start(&["--keep-last", "1s"]);
    let windows = ["rec.1", "rec.2", "rec"].map(|extension| ledger.file.with_extension(extension));
    let mut entries = Vec::new();
    for (window, signal) in windows.iter().zip([Signal::USR1, Signal::USR1, Signal::TERM]) {
        ledger.run_for(50);
        entries.push(last_entry(&ledger.recorder.stdout()));
        ledger.recorder.signal(signal);
        if signal == Signal::USR1 {
            ledger.recorder.wait_for(&format!("saved {}", window.display()));
        }
    }
    let printed = ledger.recorder.wait().text();
    fs::remove_file(&ledger.disk).unwrap();
    assert_eq!(fs::read_dir(ledger.file.parent().unwrap()).unwrap().count(), windows.len());

    for (window, entry) in windows.iter().zip(entries) {
        let info = relog!["info", window, "--json"].json();
        assert!(info["complete"] == true && info["duration"].as_f64() >= Some(1.0), "{info}");
        assert!(info["intervals"][0][0].as_f64() > Some(0.0), "nothing was forgotten: {info}");
        let replayed = relog!["replay", window].succeeds().text();
        assert!(printed.contains(&replayed) && last_entry(&replayed) >= entry, "{replayed}");
    }
}
