//! Segments: the same answers with any number of jobs, and the cache of answers.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::LazyLock,
    thread,
};

use relog_analysis::{overview::Overview, segments::Workers};
use relog_cpu::Unobserved;
use relog_recording::{Kind, Reader, decode, encoded, wire::v2::ExcerptCheckpoint};
use relog_replay::{Examiner, Replay, Stop};
use relog_tests::{Mode, Output, Recording, Run, Signal, compile, relog, scratch};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, kill_process, pidfd_open};
use serde_json::{Value, json};

use crate::format::{TINY, forge, save};

const SECRET: &str = "hunter2-4711";

/// So many processes and checkpoints that some of those fall in the middle of an exec, an exit or
/// a write.
pub static BUSY: LazyLock<Recording> = LazyLock::new(|| {
    let script = format!(
        "for i in $(seq 150); do /bin/busybox expr $i + 1 >/tmp/sum; done; \
         dd if=/dev/zero of=/tmp/zeros bs=8M count=4; \
         basename {SECRET}; sleep 0.3"
    );
    Recording::with(Mode::Auto, |record| {
        record.args(["--memory=128M", "--checkpoint-every=20ms", "--", "sh", "-c", &script])
    })
});

/// A run with a cache of its own, which says what it replays.
pub fn cached_in(cache: &Path, run: Run) -> Run {
    run.env("XDG_CACHE_HOME", cache).env("RUST_LOG", "warn,relog_analysis=debug")
}

pub fn segments_replayed(output: &Output) -> usize {
    output.stderr.matches("replaying a segment").count()
}

fn entries(cache: &Path) -> Vec<PathBuf> {
    fs::read_dir(cache.join("relog/answers")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn segments_show_the_processes_that_one_replay_does() {
    let recording = Reader::open(&BUSY.path).unwrap();
    let mut replay = Replay::open(&recording, 0).unwrap();
    while replay.run(u64::MAX, &mut Unobserved).unwrap() != Stop::End {}
    let workers = Workers::new(1.try_into().unwrap(), &|_| {});
    let merged = Overview::of(&recording, workers).unwrap().table();

    let whole = replay.processes().processes();
    assert!(whole.len() > 150 && recording.states().len() > 20);
    assert_eq!(merged.processes().len(), whole.len());
    for seen in whole {
        let it = merged.get(seen.id).unwrap();
        assert_eq!(
            (it.parent, &it.name, &it.program, it.end, it.status),
            (seen.parent, &seen.name, &seen.program, seen.end, seen.status)
        );
        assert!(it.end.is_none() || it.cpu_time == seen.cpu_time, "{it:?} and {seen:?}");
    }
}

#[test]
fn a_replay_that_goes_to_another_segment_shows_what_a_new_one_does() {
    let recording = Reader::open(&BUSY.path).unwrap();
    let story = |replay: &mut Replay| {
        let mut story = vec![format!("{:?}", replay.processes().processes())];
        loop {
            match replay.run(u64::MAX, &mut Unobserved).unwrap() {
                Stop::End => return story,
                stop => story.push(format!("{:?} {stop:?}", replay.now())),
            }
        }
    };
    let last = recording.states().len() - 1;
    let (mut replay, _) = Replay::open_segment(&recording, last / 2).unwrap();
    let (mut examiner, _) = Examiner::open(&recording, last / 2).unwrap();
    // It leaves the middle of a segment, the ends of some, and the end of the recording.
    replay.run(1000, &mut Unobserved).unwrap();
    for segment in [last, 1, last - 1, 0, last / 2, last / 2, last / 3] {
        let (mut new, opened) = Replay::open_segment(&recording, segment).unwrap();
        assert_eq!(replay.reopen_segment(segment), Some(opened));
        let (told, expected) = (story(&mut replay), story(&mut new));
        let difference = told.iter().zip(&expected).find(|(one, other)| one != other);
        assert_eq!((difference, told.len()), (None, expected.len()), "segment {segment}");
        assert_eq!(replay.next_segment(), new.next_segment());

        assert_eq!(examiner.reopen(&recording, segment), Some(opened));
        let (report, next) = examiner.examine(&mut |_| {}).unwrap();
        assert_eq!((report.faults, next), (vec![], (opened < last).then_some(opened + 1)));
    }
}

#[test]
fn one_replay_answers_until_the_file_changes() {
    let (cache, file) = (scratch("cache"), save(&fs::read(&BUSY.path).unwrap()));
    let ps = |jobs| cached_in(&cache, relog!["ps", file, "--json", "--jobs", jobs]).succeeds();
    let slice = |cache: &Path| {
        let slice = scratch("slice").join("out.rec");
        let run = relog!["slice", file, "--process=basename", "--jobs=1", "-o", slice];
        (cached_in(cache, run).succeeds(), fs::read(slice).unwrap())
    };
    let (first, second) = (ps("3"), ps("3"));
    assert_eq!(segments_replayed(&first), Reader::open(&file).unwrap().states().len());
    assert_eq!((segments_replayed(&second), &second.stdout), (0, &first.stdout));
    let (warm, sliced) = slice(&cache);
    assert!(warm.stderr.contains("the answer is in the cache"), "{warm}");
    assert!(sliced == slice(&scratch("cache")).1, "the cache changes a slice");

    let [entry] = &entries(&cache)[..] else { panic!("there is not one entry") };
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!([mode(entry.parent().unwrap()), mode(entry)], [0o700, 0o600]);
    let mut sealed = fs::read(entry).unwrap();
    assert!(first.text().contains(SECRET));
    assert_eq!(memchr::memmem::find(&sealed, SECRET.as_bytes()), None);

    sealed[100] ^= 1;
    fs::write(entry, sealed).unwrap();
    let rebuilt = ps("1");
    assert!(segments_replayed(&rebuilt) > 0 && rebuilt.stdout == first.stdout, "{rebuilt}");

    // Another recording in the same inode takes the entry's place.
    fs::write(&file, sliced).unwrap();
    assert_eq!(ps("2").json().as_array().unwrap().len(), 1);
    assert_eq!(entries(&cache).len(), 1);
}

#[test]
fn every_change_to_a_file_is_listed_once_with_any_number_of_jobs() {
    let cache = scratch("cache");
    let files = |cache: &Path, jobs| {
        cached_in(cache, relog!["files", BUSY.path, "--json", "--jobs", jobs]).succeeds()
    };
    let (first, again) = (files(&cache, "3"), files(&cache, "3"));
    assert_eq!((segments_replayed(&again), &again.stdout), (0, &first.stdout));
    assert_eq!(files(&scratch("cache"), "1").text(), first.text());

    let events: Vec<Value> = serde_json::from_value(first.json()).unwrap();
    let count = |path: &str, kind: &str| {
        events.iter().filter(|event| event["path"] == path && event["event"] == kind).count()
    };
    assert_eq!(["create", "truncate", "write"].map(|it| count("/tmp/sum", it)), [1, 149, 150]);
    assert_eq!(count("/tmp/zeros", "write"), 4);
}

#[test]
fn a_job_goes_on_without_its_helper_and_no_helper_outlives_its_verb() {
    if thread::available_parallelism().unwrap().get() == 1 {
        return eprintln!("skipped: one core has no use for a helper");
    }
    let ps = |jobs| cached_in(&scratch("cache"), relog!["ps", BUSY.path, "--json", "--jobs", jobs]);
    let halt_with_helper = || {
        let mut verb = ps("2").spawn();
        verb.wait_until("a helper's part", |it| it.stderr().contains("a helper has delivered"));
        verb.signal(Signal::STOP);
        let helper = fs::read_to_string(format!("/proc/{0}/task/{0}/children", verb.pid()));
        (verb, Pid::from_raw(helper.unwrap().trim().parse().unwrap()).unwrap())
    };

    let (verb, helper) = halt_with_helper();
    kill_process(helper, Signal::KILL).unwrap();
    verb.signal(Signal::CONT);
    assert_eq!(verb.wait().with_status(0).json(), ps("1").json());

    // A stopped helper cannot notice that its line has closed.
    let (verb, helper) = halt_with_helper();
    let end = pidfd_open(helper, PidfdFlags::empty()).unwrap();
    kill_process(helper, Signal::STOP).unwrap();
    verb.signal(Signal::KILL);
    let limit = Timespec { tv_sec: 60, tv_nsec: 0 };
    assert_eq!(poll(&mut [PollFd::new(&end, PollFlags::IN)], Some(&limit)), Ok(1));
}

#[test]
fn a_trace_in_segments_is_that_of_one_replay() {
    // The shell goes by the name of its last command.
    let split = BUSY.stage(&["slice", "--process=sleep", "--children", "--checkpoint-every=10ms"]);
    let processes = relog!["ps", BUSY.path, "--json"].json();
    let processes = processes.as_array().unwrap().iter();
    let sums: Vec<_> = processes.filter(|process| process["argv"][1] == "expr").collect();
    let range = format!("--time={}..{}", sums[10]["start"], sums[140]["start"]);
    let questions: [&[&str]; 3] = [&["--json"], &["--process=sleep"], &[&range]];
    for file in [&BUSY.path, &split] {
        questions.iter().for_each(|question| assert_one_trace(file, question));
    }
}

#[test]
fn a_checkpoint_among_the_signals_of_a_call_loses_no_result() {
    let copy = format!("--copy={}:/bin/", compile("processes/stacked").display());
    let recording = Recording::with(Mode::Soft, |record| {
        record.args([&copy, "--memory=128M", "--checkpoint-every=5ms", "--", "stacked"])
    });
    assert_one_trace(&recording.path, &[]);
}

/// Compares the trace of two jobs with that of one.
fn assert_one_trace(file: &Path, question: &[&str]) {
    let trace = |jobs| {
        let run = relog!["strace", file, "--positions", "--jobs", jobs].args(question);
        cached_in(&scratch("cache"), run).succeeds()
    };
    let (whole, parts) = (trace("1"), trace("2"));
    assert!(whole.text().lines().count() > 20 && segments_replayed(&parts) > 2, "{parts}");
    let (whole, parts) = (whole.text(), parts.text());
    let difference = whole.lines().zip(parts.lines()).find(|(one, other)| one != other);
    assert_eq!((difference, parts.len()), (None, whole.len()), "{question:?}");
}

#[test]
fn an_audit_in_segments_misses_nothing_in_memory_or_across_a_checkpoint() {
    // Each character is gone from memory before the next is made.
    let script = "i=0; while [ $i -lt 12 ]; do printf \"\\\\$((141 + i * 5 % 7 + i % 3 * 10))\"; \
                  usleep 30000; i=$((i + 1)); done >/dev/null";
    let record = |script: &str| {
        Recording::with(Mode::Auto, |record| {
            record.args(["--memory=128M", "--checkpoint-every=50ms", "--", "sh", "-c", script])
        })
    };
    let spelt = record(script.trim_end_matches(">/dev/null")).output.text();
    let recording = record(&format!("{script}; a=Vn3q b=Rk8x c=Hd5w; s=$c$a$b; usleep 200000"));
    let audit = |secret: &str, jobs| {
        let run = relog!["audit", recording.path, "--json", "--string", secret, "--jobs", jobs];
        cached_in(&scratch("cache"), run).output()
    };
    let (one, two) = (audit(&spelt, "1").with_status(1), audit(&spelt, "2").with_status(1));
    assert_eq!(one.json(), two.json());
    assert_eq!(one.json()["findings"][0]["place"], "the data of descriptor 1", "{one}");
    assert_eq!(one.json()["findings"].as_array().unwrap().len(), 1, "{one}");

    let unprinted = audit("Hd5wVn3qRk8x", "2").with_status(1);
    assert_eq!(unprinted.json(), audit("Hd5wVn3qRk8x", "1").json());

    let clean = audit("Zq7vXk2PbLw9", "2").with_status(0);
    assert_eq!(segments_replayed(&clean), Reader::open(&recording.path).unwrap().states().len());
}

#[test]
fn a_slice_with_checkpoints_replays_in_segments_and_can_do_without_one() {
    let all = relog!["ps", BUSY.path, "--json"].json();
    let time = |index: usize| all[index]["start"].as_f64().unwrap();
    let range = format!("--time={:.6}..{:.6}", time(10), time(30));
    let period = format!("--checkpoint-every={:.6}", (time(30) - time(10)) / 5.0);
    for processes in [&[][..], &["--process=sh", "--children"]] {
        let plain = BUSY.stage(&[&["slice", &range], processes].concat());
        let split = BUSY.stage(&[&["slice", &range, &period], processes].concat());
        let recording = Reader::open(&split).unwrap();
        assert!(recording.states().len() > 2);
        let answer = |verb, file: &Path| {
            cached_in(&scratch("cache"), relog![verb, file, "--json", "--jobs=2"]).output()
        };
        for verb in ["verify", "ps"] {
            let (whole, parts) = (answer(verb, &plain), answer(verb, &split).with_status(0));
            assert_eq!(whole.json(), parts.json());
            assert_eq!(segments_replayed(&parts), recording.states().len());
        }

        let mut states = 0;
        let wrong = forge(&split, |kind, payload| {
            states += usize::from(kind == Kind::State);
            if kind == Kind::State && states == recording.states().len() {
                let mut checkpoint: ExcerptCheckpoint = decode(payload).unwrap();
                checkpoint.snapshot.remove(0);
                *payload = encoded(&checkpoint);
            }
        });
        let report = answer("verify", &wrong).with_status(1).json();
        assert_eq!(report["lost"], json!([]), "{report}");
        assert!(report["error"].as_str().unwrap().contains("gives another state"), "{report}");
        let repaired = wrong.with_file_name("repaired.rec");
        relog!["repair", wrong, "-o", repaired].succeeds();
        assert_eq!(answer("verify", &repaired).json(), answer("verify", &plain).json());
    }
}

#[test]
fn verify_says_the_same_with_any_number_of_jobs_whatever_is_wrong() {
    let bytes = fs::read(&TINY.path).unwrap();
    let recording = Reader::open(&TINY.path).unwrap();
    let second = recording.states()[1].id;
    let mut files = vec![TINY.path.clone(), save(&bytes[..bytes.len() * 9 / 10])];
    for chunk in recording.chunks().map(Result::unwrap).filter(|chunk| chunk.next() > second) {
        let mut damaged = bytes.clone();
        damaged[chunk.next().0 as usize - 1] ^= 4;
        files.push(save(&damaged));
    }
    files.truncate(10);
    let mut states = 0;
    files.push(forge(&TINY.path, |kind, payload| {
        states += usize::from(kind == Kind::State);
        if kind == Kind::State && states == 2 {
            payload[30] ^= 1;
        }
    }));
    for file in files {
        let [one, three] =
            ["1", "3"].map(|jobs| relog!["verify", file, "--json", "-j", jobs].output());
        assert_eq!((one.status, one.json()), (three.status, three.json()));
    }
}

#[test]
fn a_recording_can_be_read_while_it_is_written() {
    let (cache, file) = (scratch("cache"), scratch("growing").join("vm.rec"));
    let script = "echo early; read word; basename $word; read word";
    let record = Mode::Auto.apply(relog!["record", "-o", file, "--memory=128M"]);
    let mut recorder = record.args(["--checkpoint-every=500ms", "--", "sh", "-c", script]).spawn();
    recorder.wait_for("early");
    recorder.send("late\n");
    recorder.wait_for("late");
    let written = || relog!["info", file, "--json"].json()["duration"].as_f64().unwrap();
    let before = written();
    // What the guest has done reaches the file within a second of its time.
    recorder.wait_until("the log", |_| written() > before + 2.0);

    let listed = cached_in(&cache, relog!["ps", file]).succeeds();
    assert!(listed.text().contains("└─ basename"), "{listed}");
    assert!(listed.stderr.contains("still being written"), "{listed}");
    let slice = file.with_file_name("slice.rec");
    cached_in(&cache, relog!["slice", file, "--process=basename", "-o", slice]).succeeds();
    assert_eq!(relog!["replay", slice].succeeds().text(), "late\n");
    recorder.send("enough\n");
    recorder.wait().with_status(0);
}
