//! Damage costs at most the interval to the next good checkpoint.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_recording::wire::v2;
use relog_recording::{Chunk, Kind, Reader, encoded, take};
use relog_tests::{Mode, Recording, relog, scratch, skip, source};
use serde_json::{Value, json};

use crate::compatibility::outcome;
use crate::format::{TINY, forge, save};

/// An offset in a chunk's payload.
const PAYLOAD: u64 = 29;

/// Linux, which prints rising numbers across many checkpoints while `sleep` runs.
static COUNTING: LazyLock<Recording> = LazyLock::new(|| {
    let script = "sleep 60 & for i in $(seq 12); do echo line-$i; usleep 200000; done; echo end";
    Recording::with(Mode::Auto, |record| {
        record.args(["--memory=128M", "--checkpoint-every=300ms", "--", "sh", "-c", script])
    })
});

fn chunks(path: &Path) -> Vec<Chunk> {
    Reader::open(path).unwrap().chunks().map(Result::unwrap).collect()
}

/// The chunks after the snapshot.
fn later_chunks(path: &Path) -> Vec<Chunk> {
    chunks(path).into_iter().skip_while(|chunk| chunk.kind != Kind::Events).collect()
}

/// The batch that follows the checkpoint with this number, and the times of it and of the next.
fn batch_after(path: &Path, checkpoint: usize) -> (Chunk, [f64; 2]) {
    let states = Reader::open(path).unwrap().states()[checkpoint..][..2].to_vec();
    let is_next = |chunk: &Chunk| chunk.kind == Kind::Events && chunk.id > states[0].id;
    let batch = chunks(path).into_iter().find(is_next).unwrap();
    (batch, [0, 1].map(|index| states[index].time as f64 / 1e9))
}

fn flipped(path: &Path, at: u64) -> PathBuf {
    let mut bytes = fs::read(path).unwrap();
    bytes[at as usize] ^= 4;
    save(&bytes)
}

fn lost(path: &Path) -> Vec<[f64; 2]> {
    let verdict = relog!["verify", path, "--json"].output().with_status(1).json();
    assert!(verdict["ok"] == false && verdict["error"].is_string(), "{verdict}");
    let times = |loss: &Value| ["start", "end"].map(|key| loss[key].as_f64().unwrap());
    verdict["lost"].as_array().unwrap().iter().map(times).collect()
}

/// A repaired file, which has verified.
fn repaired(path: &Path) -> PathBuf {
    let output = scratch("repaired").join("out.rec");
    relog!["repair", path, "-o", output].succeeds();
    assert_eq!(relog!["verify", output, "--json"].json()["lost"], json!([]));
    output
}

fn intervals(path: &Path) -> Vec<[f64; 2]> {
    serde_json::from_value(relog!["info", path, "--json"].json()["intervals"].take()).unwrap()
}

#[test]
fn a_flipped_bit_in_a_later_checkpoint_or_in_any_frame_costs_nothing() {
    let chunks = later_chunks(&TINY.path);
    let first = |kind| chunks.iter().find(|chunk| chunk.kind == kind).unwrap().id.0;
    let payloads = [Kind::Memory, Kind::Map, Kind::State].map(|kind| first(kind) + PAYLOAD);
    let frames = [12, first(Kind::Events) + 10, first(Kind::State), first(Kind::Memory) + 20];
    let summary = chunks.last().unwrap().next().0 + PAYLOAD;
    let end = fs::metadata(&TINY.path).unwrap().len() - 1;
    for at in payloads.into_iter().chain(frames).chain([summary, end]) {
        let damaged = flipped(&TINY.path, at);
        let replay = relog!["replay", damaged].succeeds();
        assert!(
            replay.stdout == TINY.output.stdout && replay.stderr.contains("damaged"),
            "{replay}"
        );
        assert!(lost(&damaged).is_empty(), "byte {at}");
        // This starts before the damaged checkpoint.
        relog!["slice", damaged, "--last", "10ms", "-o", scratch("slice").join("out")].succeeds();

        let whole = repaired(&damaged);
        assert_eq!(relog!["replay", whole].succeeds().stdout, TINY.output.stdout);
        assert_eq!(
            relog!["info", whole, "--json"].json()["checkpoints"],
            TINY.info()["checkpoints"]
        );
    }
}

#[test]
fn a_destroyed_frame_in_an_incomplete_file_costs_one_interval() {
    let (batch, interval) = batch_after(&TINY.path, 0);
    let mut bytes = fs::read(&TINY.path).unwrap();
    bytes.truncate(bytes.len() - 40);
    bytes[batch.id.0 as usize..][..20].fill(0);
    let damaged = save(&bytes);

    let info = relog!["info", damaged, "--json"].succeeds();
    assert!(info.stderr.contains(&format!("damaged at byte {}", batch.id.0)), "{info}");
    assert_eq!(info.json()["checkpoints"], TINY.info()["checkpoints"]);
    assert_eq!(lost(&damaged), [interval]);
    let rest = relog!["replay", damaged].fails(1, "skipping from").stdout;
    assert!(!rest.is_empty() && TINY.output.stdout.ends_with(&rest));
    assert_eq!(relog!["replay", repaired(&damaged)].succeeds().stdout, rest);
}

#[test]
fn a_damaged_snapshot_costs_the_time_up_to_the_first_checkpoint() {
    let snapshot = Reader::open(&TINY.path).unwrap().states()[0];
    let damaged = flipped(&TINY.path, snapshot.id.0 + PAYLOAD);
    let (_, interval) = batch_after(&TINY.path, 0);
    assert_eq!(lost(&damaged), [interval]);
    assert_eq!(intervals(&repaired(&damaged))[0][0], interval[1]);
}

#[test]
fn a_divergence_costs_the_time_up_to_the_next_checkpoint() {
    let forged = forge(&TINY.path, |kind, payload| {
        let at = payload.windows(7).position(|text| text == b"someone");
        if let Some(at) = at.filter(|_| kind == Kind::Events) {
            payload[at] = b'S';
        }
    });
    let [[start, end]] = lost(&forged)[..] else { panic!("there is not one loss") };
    let checkpoints: Vec<f64> = serde_json::from_value(TINY.info()["checkpoints"].take()).unwrap();
    assert_eq!(checkpoints.into_iter().find(|&time| time > start), Some(end));
    let last_line = TINY.output.text().lines().last().unwrap().to_owned();
    assert!(relog!["replay", forged].fails(1, "diverged").text().contains(&last_line));
    assert!(relog!["replay", repaired(&forged)].succeeds().text().contains(&last_line));
}

/// The tiny guest, with a change to the state or to the page map of its last checkpoint.
fn with_last_checkpoint(alter: impl Fn(&mut v2::MachineState, &mut &[u8])) -> PathBuf {
    let mut left = Reader::open(&TINY.path).unwrap().states().len();
    forge(&TINY.path, |kind, payload| {
        left -= usize::from(kind == Kind::State);
        if kind == Kind::State && left == 0 {
            let mut page_map = &payload[..];
            let mut state = take(&mut page_map).unwrap();
            alter(&mut state, &mut page_map);
            *payload = [&encoded(&state), page_map].concat();
        }
    })
}

#[test]
fn verify_compares_each_checkpoint_with_the_replay() {
    type Change = fn(&mut v2::MachineState, &mut &[u8]);
    let changes: [(&str, Change); 5] = [
        ("rbx", |state, _| state.cpu.registers.gpr[3] ^= 1),
        ("the MSR pat", |state, _| state.cpu.system.pat ^= 1),
        ("serial.scratch", |state, _| state.board.serial.scratch ^= 1),
        ("the ticks", |state, _| state.ticks += 1),
        ("the physical page", |_, page_map| *page_map = &[]),
    ];
    relog!["verify", with_last_checkpoint(|_, _| {})].succeeds();
    for (name, change) in changes {
        let forged = with_last_checkpoint(change);
        let message = format!("does not match the replay: there is a difference in {name}");
        relog!["verify", forged].fails(1, &message);
        assert_eq!(relog!["replay", repaired(&forged)].succeeds().stdout, TINY.output.stdout);
    }
}

#[test]
fn the_other_verbs_work_on_both_sides_of_a_loss() {
    let path = &COUNTING.path;
    let checkpoints = Reader::open(path).unwrap().states().len();
    let (batch, [start, end]) = batch_after(path, checkpoints - 4);
    let damaged = flipped(path, batch.id.0 + PAYLOAD);
    assert_eq!(lost(&damaged), [[start, end]]);
    let printed = relog!["replay", damaged].fails(1, "damaged at byte").text();
    assert!(printed.starts_with("line-1\n") && printed.ends_with("end\n"), "{printed}");

    let whole = repaired(&damaged);
    let kept = intervals(&whole);
    assert_eq!((kept.len(), kept[0][1], kept[1][0]), (2, start, end));
    let processes = relog!["ps", damaged, "--json"].json();
    let sleepers = processes.as_array().unwrap().iter().filter(|it| it["argv"][1] == "60");
    assert_eq!(sleepers.count(), 1, "{processes}");

    let range = format!("{:.6}..", start - 0.1);
    let calls = relog!["strace", whole, "--time", range].succeeds().text();
    assert!(calls.contains(r#""end\n""#), "{calls}");
    for (input, selection) in [(&damaged, &[][..]), (&whole, &["--process", "sh"])] {
        let slice = scratch("slice").join("out.rec");
        relog!["slice", input, "--time", range, "-o", slice].args(selection).succeeds();
        assert_eq!(intervals(&slice).len(), 2);
        assert!(relog!["replay", slice].succeeds().text().ends_with("end\n"));
    }
    // These answer for every byte.
    relog!["audit", damaged, "--string", "a secret"].fails(1, "damaged at byte");
    relog!["dump", damaged].fails(1, "damaged at byte");
}

#[test]
fn an_excerpt_is_kept_up_to_its_damage() {
    let slice = TINY.stage(&["slice", "--time", "10ms..20ms", "--time", "50ms..70ms"]);
    let last = *chunks(&slice).last().unwrap();
    let damaged = flipped(&slice, last.id.0 + PAYLOAD);
    let [[start, end]] = lost(&damaged)[..] else { panic!("there is not one loss") };
    assert_eq!(end, intervals(&slice)[1][1]);
    assert!(intervals(&repaired(&damaged)).last().unwrap()[1] <= start);
}

#[test]
fn sound_files_of_version_1_are_repaired_whole() {
    for name in ["original", "machine", "process"] {
        let path = source(&format!("recordings/{name}.rec"));
        let refusal = relog!["verify", path].output().stderr;
        if refusal.contains("this host's CPU lacks") {
            return skip(&refusal);
        }
        assert_eq!(outcome(&repaired(&path)), outcome(&path));
    }
}
