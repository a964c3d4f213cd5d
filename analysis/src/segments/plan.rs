//! How many jobs fit in memory, and which segment each takes next.

use std::collections::BTreeSet;
use std::fs;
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

/// The best of the `free` segments, which are sorted, for a job that stands at the segment `own`.
///
/// Going on spares it loading a checkpoint. Otherwise it starts on a stretch that no job is coming
/// to, or else takes the second half of the longest.
pub(super) fn choose(
    free: &[usize],
    under_way: &BTreeSet<usize>,
    own: Option<usize>,
) -> Option<usize> {
    let stretches = || free.chunk_by(|a, b| a + 1 == *b);
    let is_unmet = |first: &usize| first.checked_sub(1).is_none_or(|it| !under_way.contains(&it));
    own.filter(|own| free.contains(own))
        .or_else(|| stretches().map(|stretch| stretch[0]).find(is_unmet))
        .or_else(|| stretches().max_by_key(|it| it.len()).map(|it| it[it.len() / 2]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_goes_on_or_starts_where_nobody_is_or_takes_half() {
        let (free, under_way) = ([1, 2, 3, 4, 7, 8], BTreeSet::from([0]));
        assert_eq!(choose(&free, &under_way, Some(8)), Some(8));
        assert_eq!(choose(&free, &under_way, Some(5)), Some(7));
        assert_eq!(choose(&free, &BTreeSet::from([0, 6]), None), Some(3));
        assert_eq!(choose(&[], &under_way, Some(1)), None);
    }

    #[test]
    fn a_limit_is_a_number_or_none() {
        assert_eq!(field("MemFree: 1 kB\nMemAvailable:   20 kB\n", "MemAvailable:"), Some(20));
        assert_eq!([field("4096\n", ""), field("max\n", "")], [Some(4096), None]);
    }
}
