//! What a running process uses, from /proc.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use crate::Running;

impl Running {
    /// The memory that the program has now, in bytes.
    pub fn resident_bytes(&self) -> u64 {
        self.status_bytes("VmRSS:")
    }

    /// The most memory that the program has had, in bytes.
    pub fn peak_bytes(&self) -> u64 {
        self.status_bytes("VmHWM:")
    }

    /// The disk space of the files that the program has open in `folder`.
    pub fn open_file_bytes(&self, folder: &Path) -> u64 {
        let open = fs::read_dir(format!("/proc/{}/fd", self.pid())).expect("the program runs");
        open.flatten()
            .filter(|fd| fs::read_link(fd.path()).is_ok_and(|file| file.starts_with(folder)))
            .filter_map(|fd| fs::metadata(fd.path()).ok())
            .map(|file| file.blocks() * 512)
            .sum()
    }

    fn status_bytes(&self, field: &str) -> u64 {
        status_bytes(self.pid(), field).expect("the program runs")
    }
}

/// A size from a process's status, such as `VmHWM:`, while it runs.
pub fn status_bytes(pid: u32, field: &str) -> Option<u64> {
    bytes_in(&format!("/proc/{pid}/status"), field)
}

/// The memory of a running process, with each page counted once.
pub fn proportional_bytes(pid: u32) -> Option<u64> {
    bytes_in(&format!("/proc/{pid}/smaps_rollup"), "Pss:")
}

fn bytes_in(file: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
    Some(value.trim().parse::<u64>().ok()? << 10)
}
