//! Files that the first release wrote give today's build the answers that they gave the release.
//!
//! The release is built from git history, records real guests, and runs its stages on them. Both
//! builds then run each reading verb. Today's may add keys, columns and rows, and may number the
//! positions of an original differently, and corrects the start of init. All else must be equal.

mod build;
mod compare;
mod files;
mod gdb;
mod stages;

use std::{
    fs,
    path::{Path, PathBuf},
};

use relog_machine::{event::Progress, log::Checkpoint};
use relog_recording::Reader;
use relog_tests::{Run, relog_binary, scratch, skip_without_kvm};

use self::{
    compare::{Allowed, Comparison, in_bytes},
    files::{COMPUTING, Kind, PROCESS, REDACTED_MACHINE, REDACTED_PROCESS, SECRET},
};

#[derive(Clone, Copy)]
enum Build {
    Release,
    Today,
}

impl Build {
    fn binary(self) -> PathBuf {
        match self {
            Self::Release => build::RELEASE.clone(),
            Self::Today => relog_binary(),
        }
    }

    fn run(self, verb: &str, file: &Path) -> Run {
        Run::new(self.binary()).arg(verb).arg(file)
    }
}

/// A file that each build writes for itself.
struct Pair {
    release: PathBuf,
    today: PathBuf,
}

impl Pair {
    fn named(name: &str) -> Self {
        Self { release: scratch("release").join(name), today: scratch("today").join(name) }
    }

    fn of(&self, build: Build) -> &Path {
        match build {
            Build::Release => &self.release,
            Build::Today => &self.today,
        }
    }
}

#[test]
#[ignore = "builds the release"]
fn the_release_recorded_landmarks() {
    if skip_without_kvm() {
        return;
    }
    // Version 1 does not store how many there are, so `info` cannot say.
    let snapshot = Checkpoint::before(&Reader::open(&COMPUTING.path).unwrap(), 0).unwrap();
    let mut events = snapshot.batches().flat_map(|batch| batch.unwrap().events);
    assert!(events.any(|event| matches!(event.point.progress, Progress::Landmark(_))));
}

#[test]
#[ignore = "builds the release"]
fn info_and_dump_show_the_same_files() {
    let mut comparison = Comparison::default();
    for file in files::all() {
        let info = comparison
            .run(0, Allowed::NewKeys, |build| build.run("info", &file.path).arg("--json"));
        assert_eq!(info.json()["format_version"], 1);
        comparison.run(0, Allowed::NewRows, |build| build.run("info", &file.path));
        comparison.run(0, Allowed::Nothing, |build| build.run("dump", &file.path));
    }
    comparison.assert_alike();
}

#[test]
#[ignore = "builds the release"]
fn replays_are_the_same() {
    let mut comparison = Comparison::default();
    for file in files::all() {
        let replay = comparison.run(0, Allowed::Nothing, |build| build.run("replay", &file.path));
        assert!(file.kind != Kind::Original || replay.text().ends_with("status 139\n"), "{replay}");
        comparison.run(0, Allowed::NewKeys, |build| build.run("verify", &file.path).arg("--json"));
    }
    comparison.assert_alike();
}

#[test]
#[ignore = "builds the release"]
fn ps_and_strace_list_the_same() {
    let mut comparison = Comparison::default();
    for file in files::all() {
        for (verb, expected, columns, keys) in [
            ("ps", "overflow", Allowed::NewColumnsOfPs, Allowed::NewKeysOfPs),
            ("strace", "clock_nanosleep(", Allowed::NewColumns, Allowed::NewKeys),
        ] {
            let text = comparison.run(0, columns, |build| build.run(verb, &file.path));
            assert!(text.text().contains(expected), "{text}");
            comparison.run(0, keys, |build| build.run(verb, &file.path).arg("--json"));
        }
        let [range, _] = file.two_ranges();
        comparison.run(0, Allowed::NewKeys, |build| {
            build.run("strace", &file.path).args(["--json", "--process=overflow", &range])
        });
    }
    comparison.assert_alike();
}

#[test]
#[ignore = "builds the release"]
fn audits_find_the_secret_in_the_same_kinds_of_place() {
    for file in files::all() {
        let is_redacted = [&REDACTED_MACHINE.path, &REDACTED_PROCESS.path].contains(&&file.path);
        // The release reported an old copy again, for whichever process next changed its page.
        let [old, new] = [Build::Release, Build::Today].map(|build| {
            let audit = build.run("audit", &file.path).args(["--json", "--string", SECRET]);
            let report = audit.output().with_status(if is_redacted { 0 } else { 1 }).json();
            let kind = |finding: &serde_json::Value| {
                finding["place"].as_str().unwrap().split(' ').next().map(String::from)
            };
            report["findings"].as_array().unwrap().iter().map(kind).collect::<Vec<_>>()
        });
        assert!(old.iter().all(|it| new.contains(it)), "{:?}: {old:?} became {new:?}", file.path);
    }
}

#[test]
#[ignore = "builds the release"]
fn core_files_are_the_same() {
    let mut comparison = Comparison::default();
    for file in files::all() {
        let core = Pair::named("core");
        for build in [Build::Release, Build::Today] {
            build
                .run("core", &file.path)
                .args(["--process=overflow", "-o"])
                .arg(core.of(build))
                .succeeds();
        }
        let [old, new] = [&core.release, &core.today].map(|path| fs::read(path).unwrap());
        comparison.note(format!("the core of {}", file.path.display()), in_bytes(&old, &new));
    }
    comparison.assert_alike();
}

#[test]
#[ignore = "builds the release"]
fn an_old_index_and_a_new_one_give_the_same_answers() {
    let questions = [
        ["writes", "neighbours+4:4"],
        ["last-write", "neighbours:4"],
        ["last-write", "from_thread"],
        ["calls", "milestone"],
    ];
    let mut comparison = Comparison::default();
    for file in [&*PROCESS, &*REDACTED_PROCESS] {
        let index = Pair::named("index.db");
        for build in [Build::Release, Build::Today] {
            build.run("index", &file.path).arg("-o").arg(index.of(build)).succeeds();
        }
        for question in questions {
            let query = |build: Build, index: &Path| {
                build.run("query", index).arg(files::sysroot()).args(question)
            };
            let answer = comparison.run(0, Allowed::Nothing, |build| query(build, &index.release));
            assert!(answer.text().starts_with('@'), "{answer}");
            comparison.run(0, Allowed::NewKeys, |build| query(build, &index.release).arg("--json"));
            comparison
                .run(0, Allowed::NewKeys, |build| query(build, index.of(build)).arg("--json"));
        }
    }
    comparison.assert_alike();
}
