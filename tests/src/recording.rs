//! Records a guest, for many tests to read.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    thread,
};

use crate::{Output, Run, relog, scratch};

/// Which engines record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// KVM wherever /dev/kvm opens. Unlike `--accel auto`, this fails if KVM then does not work.
    Auto,
    /// The translator alone.
    Soft,
    /// KVM, which the host must have: see [`skip_without_kvm`].
    Kvm,
    /// `--accel auto`, switching engines and flushing caches at random from this seed.
    Chaos(u64),
}

impl Mode {
    /// Adds the mode to a `relog run` or `relog record` that has no `--` yet.
    pub fn apply(self, run: Run) -> Run {
        match self {
            Self::Auto if kvm_opens() => Self::Kvm.apply(run),
            Self::Auto => Self::Soft.apply(run),
            Self::Soft => run.args(["--accel", "soft"]),
            Self::Kvm => run.args(["--accel", "kvm"]),
            Self::Chaos(seed) => run.env("RELOG_CHAOS", seed.to_string()),
        }
    }
}

/// A finished recording.
pub struct Recording {
    /// The file, alone in a scratch folder.
    pub path: PathBuf,
    /// What `relog record` printed.
    pub output: Output,
}

impl Recording {
    /// Records a shell script that must succeed, with the `programs` in /usr/local/bin.
    ///
    /// The shell prefers busybox's own programs, so call a copy of `xz` by its whole path.
    #[track_caller]
    pub fn of_script(mode: Mode, programs: &[PathBuf], script: &str) -> Self {
        Self::with(mode, |record| {
            let copies = programs.iter().map(|program| {
                let name = Path::new(program.file_name().expect("a program has a name"));
                format!("--copy={}:/usr/local/bin/{}", program.display(), name.display())
            });
            record.args(copies).args(["--", "sh", "-c", script])
        })
    }

    /// Records a guest that must succeed. `guest` adds its options and command to `relog record`.
    #[track_caller]
    pub fn with(mode: Mode, guest: impl FnOnce(Run) -> Run) -> Self {
        let path = scratch("recording").join("vm.rec");
        let output = guest(mode.apply(relog!["record", "-o", path])).succeeds();
        Self { path, output }
    }

    /// Runs a stage such as `["slice", "--process", "xz"]` on this recording, and returns its output.
    #[track_caller]
    pub fn stage(&self, arguments: &[&str]) -> PathBuf {
        let output = scratch(arguments[0]).join("out.rec");
        relog![arguments[0], self.path, "-o", output].args(&arguments[1..]).succeeds();
        output
    }

    /// What `relog info --json` says of it.
    #[track_caller]
    pub fn info(&self) -> serde_json::Value {
        relog!["info", self.path, "--json"].json()
    }

    /// Asserts that a replay prints what the guest did.
    #[track_caller]
    pub fn assert_replays(&self) {
        let replay = relog!["replay", self.path].succeeds();
        assert!(replay.stdout == self.output.stdout, "{replay}\ndiffers from {}", self.output);
    }
}

/// Says that the current test is skipped, past the test runner's capture of output.
pub fn skip(reason: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    _ = writeln!(io::stderr(), "\n*** SKIPPED {test}: {reason} ***");
}

/// Whether this host lets this user open /dev/kvm. If so, no test may do without KVM.
pub fn kvm_opens() -> bool {
    open_kvm().is_ok()
}

/// Whether the current test has to return because it needs KVM. If so, says it loudly.
///
/// Only a /dev/kvm that does not open excuses a test. One that opens and then fails relog does not.
#[must_use]
pub fn skip_without_kvm() -> bool {
    let Err(error) = open_kvm() else { return false };
    skip(&format!("/dev/kvm cannot be opened: {error}"));
    true
}

fn open_kvm() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/kvm")
}
