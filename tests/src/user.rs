//! Runs programs without privileges, even if the tests have them.

use std::{ffi::OsStr, fs, os::unix::fs::PermissionsExt, path::Path};

use tempfile::TempDir;

use crate::{Run, relog_binary};

const NOBODY: &str = "65534";

/// An ordinary user with an empty home, which dropping this removes.
pub struct OrdinaryUser(TempDir);

impl OrdinaryUser {
    /// That is nobody, or else the user who runs the tests.
    pub fn with_new_home() -> Self {
        // Root's build folder may be closed to other users.
        let home = tempfile::tempdir().expect("a temporary folder");
        fs::set_permissions(&home, PermissionsExt::from_mode(0o777)).expect("it is ours");
        Run::new("cp").arg(relog_binary()).arg(home.path().join("relog")).succeeds();
        Self(home)
    }

    /// The user's folder.
    pub fn home(&self) -> &Path {
        self.0.path()
    }

    /// A program that runs there, with `cache` for its cache.
    pub fn run(&self, program: impl AsRef<OsStr>) -> Run {
        let run = if rustix::process::geteuid().is_root() {
            Run::new("setpriv")
                .args(["--reuid", NOBODY, "--regid", NOBODY, "--clear-groups"])
                .arg(program)
        } else {
            Run::new(program)
        };
        run.env("XDG_CACHE_HOME", self.home().join("cache")).within(self.home())
    }

    /// The same for relog.
    pub fn relog(&self) -> Run {
        self.run(self.home().join("relog"))
    }
}
