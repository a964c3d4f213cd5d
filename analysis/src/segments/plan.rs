//! How many jobs fit in memory, and which segments each takes at a time.

use std::fs;
use std::ops::Range;
use std::path::Path;

use relog_recording::Reader;
use relog_replay::segment;

/// What a replay takes besides the guest's RAM: translated code, tables and its parts.
const JOB_OVERHEAD: u64 = 256 << 20;

/// As many of the `wanted` jobs as fit in the memory that is free, and at least one.
pub(super) fn jobs(recording: &Reader, wanted: usize) -> usize {
    if wanted <= 1 {
        return 1;
    }
    // If the snapshot cannot be read, the replay will say why.
    let each = segment::ram_size(recording).unwrap_or(0);
    let fitting = free_memory() / each.saturating_add(JOB_OVERHEAD);
    let jobs = wanted.min(fitting.try_into().unwrap_or(usize::MAX)).max(1);
    if jobs < wanted {
        tracing::warn!("running {jobs} of {wanted} jobs, since memory is short or limited");
    }
    jobs
}

/// What the host has available, within the limits of this process's control groups.
fn free_memory() -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    // These limits also count what a replay only reserves, which is many times what it uses.
    let limits = read(Path::new("/proc/self/limits"));
    if field(&limits, "Max data size").or(field(&limits, "Max address space")).is_some() {
        return 0;
    }
    let host = field(&read(Path::new("/proc/meminfo")), "MemAvailable:").map(|kib| kib << 10);
    let groups = read(Path::new("/proc/self/cgroup"));
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let in_groups = Path::new(own).ancestors().filter_map(|group| {
        let folder = Path::new("/sys/fs/cgroup").join(group);
        let limit = field(&read(&folder.join("memory.max")), "")?;
        let used = field(&read(&folder.join("memory.stat")), "anon ").unwrap_or(0);
        Some(limit.saturating_sub(used))
    });
    in_groups.chain(host).min().unwrap_or(u64::MAX)
}

/// The number on the line that starts with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

/// Cuts segments into runs. Long ones load few checkpoints, and short ones at the end let all jobs
/// finish together.
pub(super) fn shrinking_runs(
    mut segments: Range<usize>,
    jobs: usize,
    longest: usize,
) -> Vec<Range<usize>> {
    let mut runs = Vec::new();
    while !segments.is_empty() {
        let end = segments.start + segments.len().div_ceil(2 * jobs).min(longest);
        runs.push(segments.start..end);
        segments.start = end;
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_the_segments_and_shrink_to_one() {
        assert_eq!(shrinking_runs(3..13, 2, 16), [3..6, 6..8, 8..10, 10..11, 11..12, 12..13]);
        assert_eq!(shrinking_runs(0..1000, 2, 16)[0], 0..16);
    }

    #[test]
    fn a_limit_is_a_number_or_none() {
        assert_eq!(field("MemFree: 1 kB\nMemAvailable:   20 kB\n", "MemAvailable:"), Some(20));
        assert_eq!([field("4096\n", ""), field("max\n", "")], [Some(4096), None]);
    }
}
