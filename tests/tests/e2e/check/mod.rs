//! `relog check`, on the programs of `guests/check`.

mod real_programs;
mod valgrind;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use relog_tests::{Mode, Recording, Run, relog, scratch, source};
use serde_json::Value;

/// A way to build the programs.
#[derive(Clone, Copy)]
struct Toolchain {
    c: &'static str,
    /// Without this, those in C++ are left out.
    cpp: Option<&'static str>,
    options: &'static [&'static str],
}

const PLAIN: Toolchain = Toolchain { c: "cc", cpp: Some("c++"), options: &["-O0"] };

const MUSL_LOADER: &str = "--copy=/usr/lib/x86_64-linux-musl/libc.so:/lib/ld-musl-x86_64.so.1";

/// A faulty program, which is its corrected twin if it is given an argument.
struct Program {
    /// The kind of its fault.
    kind: String,
    source: PathBuf,
    path: PathBuf,
}

impl Program {
    fn name(&self) -> String {
        self.source.strip_prefix(source("guests/check")).unwrap().display().to_string()
    }

    /// The line with the comment `// mark`.
    fn line(&self, mark: &str) -> Option<u64> {
        let (text, mark) = (fs::read_to_string(&self.source).unwrap(), format!("// {mark}"));
        text.lines().position(|line| line.contains(&mark)).map(|index| index as u64 + 1)
    }

    /// The lines of this program in the stack of a finding, or of what is related to one.
    fn lines_in(&self, scene: &Value) -> Vec<u64> {
        let frames = scene["frames"].as_array().unwrap().iter();
        let own = frames.filter(|frame| frame["file"].as_str() == self.source.to_str());
        own.filter_map(|frame| frame["line"].as_u64()).collect()
    }

    fn is_found_by(&self, finding: &Value) -> bool {
        let mut related = finding["related"].as_array().unwrap().iter();
        finding["kind"] == *self.kind
            && self.lines_in(finding).contains(&self.line("fault").unwrap())
            && self
                .line("related")
                .is_none_or(|line| related.any(|it| self.lines_in(it).contains(&line)))
    }
}

impl Toolchain {
    fn build(self, source: &Path, output: &Path) -> Option<()> {
        let compiler = if source.extension()? == "cc" { self.cpp? } else { self.c };
        Run::new(compiler)
            .args(["-g", "-Wall", "-Wextra", "-Werror", "-Wno-maybe-uninitialized", "-pthread"])
            .args(self.options)
            .args([source, Path::new("-o"), output])
            .succeeds();
        Some(())
    }

    fn programs(self) -> Vec<Program> {
        let list = |folder: PathBuf| {
            let entries = fs::read_dir(folder).into_iter().flatten();
            entries.map(|entry| entry.unwrap().path()).collect::<BTreeSet<_>>()
        };
        let folder = scratch("faulty");
        let sources = list(source("guests/check")).into_iter().flat_map(list);
        let build = |(index, source): (usize, PathBuf)| {
            let path = folder.join(format!("faulty{index}"));
            self.build(&source, &path)?;
            Some(Program { kind: source.parent()?.file_name()?.to_str()?.into(), source, path })
        };
        sources.enumerate().filter_map(build).collect()
    }
}

/// One guest that runs every program under the name `faulty`, and then its twin under `twin`.
struct Suite {
    programs: Vec<Program>,
    recording: Recording,
}

impl Suite {
    fn record(toolchain: Toolchain) -> Self {
        let (programs, correct) = (toolchain.programs(), scratch("correct").join("correct"));
        let musl = toolchain.c.starts_with("musl");
        // musl's compiler has no headers of the kernel's.
        let headers = ["-idirafter/usr/include", "-idirafter/usr/include/x86_64-linux-gnu"];
        let options = [toolchain.options, if musl { &headers } else { &[] }].concat().leak();
        Toolchain { options, ..toolchain }.build(&source("guests/check/correct.c"), &correct);
        let script = r#"ln -s "$0" /tmp/twin; /tmp/twin || exit
            for program; do
                ln -sf "$program" /tmp/faulty; /tmp/faulty
                ln -sf "$program" /tmp/twin; /tmp/twin fixed || exit
            done"#;
        let paths = || [&correct].into_iter().chain(programs.iter().map(|program| &program.path));
        let recording = Recording::with(Mode::Auto, |record| {
            let copies = paths().flat_map(|path| [Path::new("--copy"), path]);
            record
                .args(copies)
                .args(musl.then_some(MUSL_LOADER))
                .args(["--", "sh", "-c", script])
                .args(paths())
        });
        Self { programs, recording }
    }

    /// Asserts that each fault is found at its lines, and nothing else.
    fn assert_faults_found(&self, check: Run) -> Vec<Value> {
        let output = check.arg("--json").output().with_status(1);
        let findings = output.json().as_array().unwrap().clone();
        let is_missed = |program: &&Program| !findings.iter().any(|it| program.is_found_by(it));
        let missed: Vec<_> = self.programs.iter().filter(is_missed).map(Program::name).collect();
        let is_false = |finding: &&Value| {
            let mut same_kind = self.programs.iter().filter(|it| finding["kind"] == *it.kind);
            same_kind.all(|program| program.lines_in(finding).is_empty())
        };
        let invented: Vec<_> = findings.iter().filter(is_false).map(Value::to_string).collect();
        let file = self.recording.path.display();
        assert!(
            missed.is_empty() && invented.is_empty(),
            "{file}: missed {missed:?}, invented {invented:#?}"
        );
        findings
    }
}

#[track_caller]
fn assert_clean(check: Run) {
    let output = check.succeeds();
    assert_eq!(output.text(), "", "{output}");
}

static SUITE: LazyLock<Suite> = LazyLock::new(|| Suite::record(PLAIN));
static FAULTY: LazyLock<PathBuf> =
    LazyLock::new(|| SUITE.recording.stage(&["slice", "--process", "faulty"]));

#[test]
fn each_fault_is_found_with_both_stacks_and_repeats_are_folded() {
    assert!(SUITE.programs.len() >= 40);
    let findings = SUITE.assert_faults_found(relog!["check", *FAULTY]);
    let of = |name: &str| {
        let program = SUITE.programs.iter().find(|program| program.name() == name).unwrap();
        let found: Vec<_> = findings.iter().filter(|it| program.is_found_by(it)).collect();
        assert_eq!(found.len(), 1, "{found:?}");
        (program, found[0])
    };
    let (_, leak) = of("leak/loop.c");
    assert_eq!((&leak["count"], &leak["bytes"]), (&20.into(), &320.into()));
    let (program, finding) = of("use-after-free/list.c");
    assert_eq!(finding["count"], 5);

    let at = format!("--at={}", finding["position"].as_str().unwrap());
    let stack = relog!["stack", *FAULTY, at, "--json", "--process", finding["pid"].to_string()];
    assert_eq!(program.lines_in(&stack.json()[0]), [program.line("fault").unwrap()]);
}

#[test]
fn correct_programs_raise_no_alarm() {
    assert_clean(relog!["check", SUITE.recording.stage(&["slice", "--process", "twin"])]);
}

#[test]
fn a_check_that_could_look_at_nothing_fails() {
    let old = source("recordings/process.rec");
    relog!["check", old].fails(1, "nothing was checked");
    relog!["check", *FAULTY, "--process", "nobody"].fails(1, "relog ps");
}

fn assert_original_is_checked(toolchain: Toolchain) {
    let suite = Suite::record(toolchain);
    suite.assert_faults_found(relog!["check", suite.recording.path, "--process", "faulty"]);
    assert_clean(relog!["check", suite.recording.path, "--process", "twin"]);
}

#[test]
#[ignore = "builds, records and checks all the programs again"]
fn optimized_programs() {
    assert_original_is_checked(Toolchain { options: &["-O2"], ..PLAIN });
}

#[test]
#[ignore = "builds, records and checks all the programs again"]
fn static_programs() {
    assert_original_is_checked(Toolchain { options: &["-O1", "-static"], ..PLAIN });
}

#[test]
#[ignore = "builds, records and checks all the programs again"]
fn programs_with_musl() {
    assert_original_is_checked(Toolchain { c: "musl-gcc", cpp: None, ..PLAIN });
}
