//! The file as users meet it: `info`, `dump`, damage, forgery and limits.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use relog_introspect::KernelLayout;
use relog_recording::wire::v2;
use relog_recording::{Effort, Header, Kind, Reader, Writer, encoded, limits, take};
use relog_tests::{Mode, Recording, Run, compile, relog, relog_binary, scratch, source};

const NAME: &str = "someone\n";

/// Without KVM it has no landmark, which a forgery would fail at before any check.
fn record_tiny_guest() -> Recording {
    Recording::with(Mode::Soft, |record| {
        record
            .args(["--memory=32M", "--checkpoint-every=30ms", "--initrd=/dev/null", "--kernel"])
            .arg(compile("tiny/kernel"))
            .input(NAME)
    })
}

pub static TINY: LazyLock<Recording> = LazyLock::new(record_tiny_guest);

pub fn save(bytes: &[u8]) -> PathBuf {
    let path = scratch("altered").join("vm.rec");
    fs::write(&path, bytes).unwrap();
    path
}

/// A copy of a recording with valid checksums, in which `alter` has had its way with each payload.
pub fn forge(path: &Path, mut alter: impl FnMut(Kind, &mut Vec<u8>)) -> PathBuf {
    let original = Reader::open(path).unwrap();
    // Chunks keep their offsets if they are compressed as they were.
    let is_excerpt = original.header().origin == relog_recording::Origin::Excerpt;
    let effort = if is_excerpt { Effort::Small } else { Effort::Fast };
    let mut copy = Writer::like(Vec::new(), &original, effort).unwrap();
    for chunk in original.chunks().map(Result::unwrap) {
        let mut payload = original.read(&chunk).unwrap();
        alter(chunk.kind, &mut payload);
        copy.append(chunk.kind, chunk.time, &payload).unwrap();
    }
    save(&copy.finish(original.summary()).unwrap())
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text.as_bytes())
}

/// `relog verify` with its heap and private mappings limited to 1 GiB.
fn verify_under_a_cap(path: &Path) -> Run {
    Run::new("prlimit").arg("--data=1073741824").arg(relog_binary()).arg("verify").arg(path)
}

#[test]
fn info_accounts_for_the_whole_file() {
    let info = relog!["info", TINY.path, "--json"].json();
    assert_eq!((&info["format_version"], &info["level"]), (&2.into(), &"machine".into()));
    assert!(info["complete"] == true && info["stages"] == serde_json::json!([]), "{info}");
    assert!(info["duration"].as_f64() > Some(0.08), "{info}");
    assert!(info["translator_seconds"].as_f64() > Some(0.0) && info["kvm_seconds"].is_f64());
    assert!(info["snapshot_bytes"].as_u64() > Some(0) && info["log_bytes"].as_u64() > Some(0));
    let parts = info["bytes"].as_object().unwrap().values().map(|bytes| bytes.as_u64().unwrap());
    assert_eq!(parts.sum::<u64>(), fs::metadata(&TINY.path).unwrap().len());
    assert!(relog!["info", TINY.path].succeeds().text().contains("machine (original)"));
}

#[test]
fn info_lists_the_intervals_and_stages_of_an_excerpt() {
    let slice = TINY.stage(&["slice", "--time", "10ms..20ms", "--time", "50ms..70ms"]);
    let info = relog!["info", slice, "--json"].json();
    assert_eq!(info["intervals"].as_array().unwrap().len(), 2, "{info}");
    assert!(info["stages"][0].as_str().unwrap().starts_with("slice"), "{info}");
    assert!(info.get("kvm_seconds").is_none());
}

#[test]
fn dump_shows_memory_and_input() {
    let dump = relog!["dump", TINY.path].succeeds().stdout;
    assert!(find(&dump, "0123456789abcdef").is_some() && find(&dump, NAME).is_some());
}

#[test]
fn an_altered_input_is_a_divergence_with_a_position() {
    relog!["verify", forge(&TINY.path, |_, _| {})].succeeds();
    let mut altered = 0;
    let forged = forge(&TINY.path, |kind, payload| {
        if let Some(at) = find(payload, NAME).filter(|_| kind == Kind::Events) {
            payload[at] = b'S';
            altered += 1;
        }
    });
    assert_eq!(altered, 1);
    let output = relog!["verify", forged].fails(1, "diverged");
    for part in ["at position", "last matched at position", "the physical page"] {
        assert!(output.stderr.contains(part), "{output}");
    }
}

#[test]
fn flipped_bits_are_reported() {
    let (bytes, mut rng) = (fs::read(&TINY.path).unwrap(), fastrand::Rng::with_seed(0));
    for at in (0..40).map(|_| rng.usize(12..bytes.len())).chain([bytes.len() - 1]) {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1 << (at % 8);
        relog!["verify", save(&damaged)].fails(1, "damaged at byte");
    }
}

#[test]
fn other_files_and_newer_versions_are_refused_by_name() {
    let mut newer = fs::read(&TINY.path).unwrap();
    newer[8] = 3;
    for verb in ["info", "dump", "verify"] {
        relog![verb, save(&newer)].fails(1, "format version 3");
        relog![verb, save(b"")].fails(1, "not a recording");
        relog![verb, source("guests")].fails(1, "not a recording");
    }
}

#[test]
fn another_vendors_recording_gets_a_warning() {
    let original = Reader::open(&TINY.path).unwrap();
    let header = Header { host_cpu: "OtherVendor 1".into(), ..original.header().clone() };
    let empty = Writer::new(Vec::new(), &header, Effort::Fast).unwrap().finish(original.summary());
    let output = relog!["verify", save(&empty.unwrap())].output();
    assert!(output.stderr.contains("another vendor's CPU (OtherVendor 1)"), "{output}");
    assert!(!relog!["verify", TINY.path].succeeds().stderr.contains("vendor"));
}

#[test]
fn sizes_and_counts_are_refused_under_a_cap_on_memory() {
    verify_under_a_cap(&TINY.path).succeeds();
    // Three million events of five zeros each, and a disk read of 2^62 bytes.
    let many_events = vec![0; limits::CHUNK_BYTES];
    let huge_disk_read = [&[0, 0, 0, 0, 2, 4, 0, 0, 1, 0][..], &[0xff; 8], &[0x3f]].concat();
    let cases = [
        (Kind::Events, many_events),
        (Kind::Events, huge_disk_read),
        (Kind::State, vec![0; limits::CHUNK_BYTES]),
    ];
    for (victim, bomb) in cases {
        let forged = forge(&TINY.path, |kind, payload| {
            if kind == victim {
                payload.clone_from(&bomb);
            }
        });
        verify_under_a_cap(&forged).fails(1, "over the limit");
    }
}

#[test]
fn forged_payloads_end_in_an_answer() {
    for seed in 0..40 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // A committed file, so that each seed always makes the same forgery.
        let forged = forge(&source("recordings/original.rec"), |kind, payload| {
            if kind != Kind::Memory && rng.u8(..4) == 0 {
                let at = rng.usize(..payload.len());
                payload[at] = rng.u8(..);
            }
        });
        let output = verify_under_a_cap(&forged).output();
        assert!(matches!(output.status, 0 | 1), "seed {seed}: {output}");
    }
}

/// The tiny guest from a checkpoint in its run, with a change to the state there.
fn with_altered_state(alter: impl FnOnce(&mut v2::MachineState)) -> PathBuf {
    let original = Reader::open(&TINY.path).unwrap();
    let end = original.summary().extent().end;
    let start = original.states().iter().rfind(|state| state.time + 10_000_000 < end).unwrap().id;
    assert_ne!(start, original.states()[0].id, "the guest has yet to set up its tables there");
    let mut copy = Writer::like(Vec::new(), &original, Effort::Fast).unwrap();
    // What comes before becomes mere data, which keeps the pages at their offsets.
    for chunk in original.chunks().map(Result::unwrap).take_while(|chunk| chunk.id < start) {
        let is_replayed = matches!(chunk.kind, Kind::State | Kind::Events);
        let kind = if is_replayed { Kind::Data } else { chunk.kind };
        copy.append(kind, chunk.time, &original.read(&chunk).unwrap()).unwrap();
    }
    let chunk = original.chunk(start).unwrap();
    let payload = original.read(&chunk).unwrap();
    let mut page_map = &payload[..];
    let mut state = take(&mut page_map).unwrap();
    alter(&mut state);
    copy.append(Kind::State, chunk.time, &[&encoded(&state), page_map].concat()).unwrap();
    let later = original.chunks_from(start).map(Result::unwrap);
    for chunk in later.filter(|chunk| chunk.kind == Kind::Events) {
        copy.append(chunk.kind, chunk.time, &original.read(&chunk).unwrap()).unwrap();
    }
    save(&copy.finish(original.summary()).unwrap())
}

#[test]
fn verify_names_a_changed_system_register_msr_or_device_register() {
    /// The bit of CR3 that asks for write-through caching, which has no other effect.
    const WRITE_THROUGH: u64 = 1 << 3;
    type Change = fn(&mut v2::MachineState);
    let changes: [(&str, Change); 5] = [
        ("cr3", |state| state.cpu.system.cr3 ^= WRITE_THROUGH),
        ("the MSR pat", |state| state.cpu.system.pat ^= 1),
        ("serial.scratch", |state| state.board.serial.scratch ^= 1),
        ("apic.divide", |state| state.board.processors.all[0].apic.divide ^= 1),
        ("console.queue3", |state| state.board.console.registers.queues[3].next_used ^= 1),
    ];
    relog!["verify", with_altered_state(|_| {})].succeeds();
    for (name, change) in changes {
        let output = relog!["verify", with_altered_state(change)].fails(1, "diverged at position");
        assert!(output.stderr.contains(&format!(" in {name};")), "{name}: {output}");
    }
}

#[test]
fn optional_events_are_skipped() {
    let field = encoded(&v2::Field { tag: 999, value: b"from a later relog" });
    let original = Reader::open(&TINY.path).unwrap();
    let last = original.chunks().map(Result::unwrap).filter(|c| c.kind == Kind::Events).count();
    let mut batches = 0;
    let forged = forge(&TINY.path, |kind, payload| {
        batches += usize::from(kind == Kind::Events);
        // A change to an earlier batch would move the chunks of a checkpoint.
        if kind == Kind::Events && batches == last {
            payload.push(v2::OPTIONAL);
            payload.extend(&field);
        }
    });
    assert_eq!(relog!["replay", forged].succeeds().stdout, TINY.output.stdout);
}

#[test]
fn a_header_with_other_vcpus_than_the_machine_is_refused() {
    let original = Reader::open(&TINY.path).unwrap();
    let header = Header { cpus: 4, ..original.header().clone() };
    let snapshot = original.chunk(original.states()[0].id).unwrap();
    let mut copy = Writer::new(Vec::new(), &header, Effort::Fast).unwrap();
    copy.append(Kind::State, snapshot.time, &original.read(&snapshot).unwrap()).unwrap();
    let path = save(&copy.finish(original.summary()).unwrap());
    assert_eq!(relog!["info", path, "--json"].json()["cpus"], 4);
    relog!["verify", path].fails(1, "other vCPUs than the header says");
}

#[test]
fn the_command_and_the_btf_reach_neither_a_process_slice_nor_a_redacted_file() {
    const SCRIPT: &str = "program # only-in-the-command";
    let before = SystemTime::now() - Duration::from_secs(1);
    let linux = Recording::of_script(Mode::Auto, &[compile("tiny/program")], SCRIPT);
    let info = linux.info();
    assert_eq!(info["command"], serde_json::json!(["sh", "-c", SCRIPT]));
    let started = humantime::parse_rfc3339(info["started"].as_str().unwrap()).unwrap();
    assert!(before < started && started < SystemTime::now(), "{info}");
    assert!(info["cpus"] == 1 && info["kvm_entries"].is_u64() && info["landmarks"].is_u64());

    let header = |path: &Path| Reader::open(path).unwrap().header().clone();
    let original = header(&linux.path);
    let layout = KernelLayout::of(&original).unwrap();
    assert!(layout.offset("task_struct.files").is_some(), "only the BTF has this");

    let process = header(&linux.stage(&["slice", "--process", "program"]));
    assert_eq!(process.started, original.started);
    assert!(process.command.is_empty() && process.kernel_btf.is_empty());

    let machine = linux.stage(&["slice", "--last", "10ms"]);
    let kept = header(&machine);
    assert!(kept.command == original.command && kept.kernel_btf == original.kernel_btf);

    let redacted = scratch("redact").join("out.rec");
    relog!["redact", machine, "-o", redacted, "--string", "only-in-the-command"].succeeds();
    assert!(Reader::open(&linux.path).unwrap().summary().costs.is_some());
    assert_eq!(Reader::open(&redacted).unwrap().summary().costs, None);
    let redacted = header(&redacted);
    assert!(redacted.command.is_empty() && redacted.kernel_btf.is_empty());
    assert_eq!(redacted.started, None);
}
