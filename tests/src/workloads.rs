//! The workloads of `workloads.sh`, natively and in a guest, on the same Debian root.
//!
//! Each prints [`START`], and then one line with its name and checksum.

use std::fs;

use crate::{Run, chroot, debian_root, scratch, source};

/// The names of the workloads.
pub const WORKLOADS: [&str; 8] =
    ["xz", "sha", "python", "sqlite", "compile", "files", "spawn", "web"];
/// The line that a measured job prints before its work, so that the boot can be told apart.
pub const START: &str = "start";
/// Where a root has the script.
pub const SCRIPT: &str = "/tmp/workloads.sh";

/// The shell command that runs a workload in its root.
pub fn command(name: &str) -> String {
    format!("echo {START}; sh {SCRIPT} {name}")
}

/// Adds the guest's options and the workload to a `relog run` or `relog record`.
pub fn in_guest(run: Run, name: &str) -> Run {
    in_debian(run, &command(name))
}

/// Like [`in_guest`], with any shell command.
pub fn in_debian(run: Run, command: &str) -> Run {
    run.arg("--rootfs")
        .arg(debian_root())
        .arg(format!("--copy={}:{SCRIPT}", source("workloads.sh").display()))
        .args(["--memory=1G", "--", "sh", "-c", command])
}

/// The workload in a chroot.
pub fn native(name: &str) -> Run {
    let tmp = scratch("tmp");
    fs::copy(source("workloads.sh"), tmp.join("workloads.sh")).expect("a writable folder");
    chroot(&debian_root(), &tmp, &command(name))
}
