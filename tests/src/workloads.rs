//! The jobs of `workloads.sh` and `services.sh`, natively and in a guest, on the same Debian root.
//!
//! Each prints [`START`], and then one line with its name and checksum.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{Run, chroot, debian_root, debian_root_with, scratch, source};

/// The names of the workloads.
pub const WORKLOADS: [&str; 8] =
    ["xz", "sha", "python", "sqlite", "compile", "files", "spawn", "web"];
/// The names of the services.
pub const SERVICES: [&str; 4] = ["postgres", "redis", "java", "node"];
/// The line that a measured job prints before its work, so that the boot can be told apart.
pub const START: &str = "start";

const SERVICE_PACKAGES: &str =
    "postgresql,redis-server,default-jre-headless,nodejs,apache2-utils,util-linux";

/// A script of jobs, with the Debian root that they need.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Suite {
    /// The [`WORKLOADS`]: short programs, measured from their start.
    Workloads,
    /// The [`SERVICES`]: servers under load, measured once they are warm.
    Services,
}

impl Suite {
    /// The script's name in `tests`, and in the /tmp of a root.
    pub fn script(self) -> &'static str {
        match self {
            Self::Workloads => "workloads.sh",
            Self::Services => "services.sh",
        }
    }

    /// The Debian tree, which the first call builds.
    pub fn root(self) -> PathBuf {
        match self {
            Self::Workloads => debian_root(),
            Self::Services => debian_root_with(SERVICE_PACKAGES),
        }
    }

    /// The shell command that runs a job in its root.
    pub fn command(self, job: &str) -> String {
        let run = format!("sh /tmp/{} {job}", self.script());
        match self {
            Self::Workloads => format!("echo {START}; {run}"),
            // A service prints the line itself, after it has warmed up.
            Self::Services => run,
        }
    }

    /// Adds the guest's options and the job to a `relog run` or `relog record`.
    pub fn in_guest(self, run: Run, job: &str) -> Run {
        self.in_root(run, &self.command(job))
    }

    /// Like [`Self::in_guest`], with any shell command.
    pub fn in_root(self, run: Run, command: &str) -> Run {
        run.arg("--rootfs")
            .arg(self.root())
            .arg(format!("--copy={}:/tmp/{}", source(self.script()).display(), self.script()))
            .args(["--memory=1G", "--", "sh", "-c", command])
    }

    /// The job in a chroot, pinned to one core because a guest has only one.
    pub fn native(self, job: &str) -> Run {
        let tmp = scratch("tmp");
        fs::set_permissions(&tmp, PermissionsExt::from_mode(0o1777)).expect("our own folder");
        fs::copy(source(self.script()), tmp.join(self.script())).expect("a writable folder");
        let pin = format!("taskset --cpu-list --pid {} $$ >/dev/null", last_core());
        chroot(&self.root(), &tmp, &format!("set -e; {pin}; {}", self.command(job)))
    }
}

/// The last core that this process may use. The first tends to take the host's interrupts.
pub fn last_core() -> usize {
    let allowed = sched_getaffinity(None).expect("a process may ask about itself");
    (0..CpuSet::MAX_CPU).rfind(|&core| allowed.is_set(core)).expect("this runs on some core")
}
