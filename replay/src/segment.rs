//! Segments: the parts of a recording that can be replayed apart.
//!
//! A segment starts at a checkpoint of the file's index, has that checkpoint's
//! number, and ends at the next one that the log reaches. That need not be the next number: a
//! segment runs on through a gap or a loss. An excerpt is one segment unless it was
//! [given checkpoints](crate::excerpt::add_checkpoints).

use relog_machine::log::Checkpoint;
use relog_recording::wire::v2::ExcerptCheckpoint;
use relog_recording::{IndexEntry, Origin, Reader, Version};

use crate::Result;
use crate::excerpt::Start;

/// How many segments a recording has at most.
pub fn count(recording: &Reader) -> usize {
    match (recording.header().origin, recording.version()) {
        (Origin::Excerpt, Version::V1) => 1,
        _ => recording.states().len().max(1),
    }
}

/// The number of the last segment that starts at or before `time`, or else of the first.
pub fn at_time(recording: &Reader, time: u64) -> usize {
    let started = recording.states().partition_point(|state| state.time <= time);
    started.clamp(1, count(recording)) - 1
}

/// The size of the guest's RAM, which a replay of a segment may fill.
pub fn ram_size(recording: &Reader) -> Result<u64> {
    Ok(match recording.header().origin {
        Origin::Original => Checkpoint::before(recording, 0)?.state.ram_size,
        Origin::Excerpt => Start::of(recording)?.0.ram_size,
    })
}

/// The count at which a later segment of an excerpt starts, unless its checkpoint is damaged.
pub fn start_count(recording: &Reader, segment: usize) -> Option<u64> {
    let chunk = recording.chunk(recording.states().get(segment)?.id).ok()?;
    Some(recording.read_value::<ExcerptCheckpoint>(&chunk).ok()?.count)
}

/// The guest time at which to open a recording for a segment.
pub(crate) fn start_time(recording: &Reader, segment: usize) -> u64 {
    recording.states().get(segment).filter(|_| segment > 0).map_or(0, |state| state.time)
}

/// The segment that a replay is in which was opened for `wanted`, and found itself at `time`.
pub(crate) fn opened(recording: &Reader, wanted: usize, time: u64) -> usize {
    match recording.states().get(wanted) {
        Some(state) if state.time == time => wanted,
        _ => at_time(recording, time),
    }
}

/// The segment that starts at `checkpoint`. Of checkpoints with one time, the last starts it.
pub(crate) fn starting_at(recording: &Reader, checkpoint: IndexEntry) -> Option<usize> {
    let segment = at_time(recording, checkpoint.time);
    (recording.states().get(segment) == Some(&checkpoint)).then_some(segment)
}
