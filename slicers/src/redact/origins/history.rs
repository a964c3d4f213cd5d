//! A replay that can go back, so that a step of tracing does not start from the beginning.

use relog_cpu::{Frame, Unobserved};
use relog_recording::Reader;
use relog_replay::{Replay, Snapshot, Stop};
use rustc_hash::FxHashSet;

use crate::error::Result;
use crate::stages::{ProgressSink, Task};

/// How many stretches there are if memory allows, and the fewest instructions in one.
const STRETCHES: u64 = 64;
const SHORTEST: u64 = 1 << 18;

/// What happens after the count `start`, up to and including the count `end`. The first stretch
/// also has what happens at its start.
pub(super) struct Stretch {
    pub start: u64,
    pub end: u64,
    /// The frames that may be written in it.
    pub written: FxHashSet<Frame>,
    snapshot: Snapshot,
}

/// A recording up to some count, in stretches that can each be replayed alone.
pub(super) struct History {
    pub replay: Replay,
    /// In order, and not empty.
    pub stretches: Vec<Stretch>,
}

impl History {
    /// Replays up to the count `end`.
    pub fn new(input: &Reader, end: u64, progress: &mut dyn ProgressSink) -> Result<Self> {
        progress.begin(Task::Tracing, input.summary().extent());
        let mut history = Self { replay: Replay::open(input, 0)?, stretches: Vec::new() };
        let memory = history.replay.cpu_mut().memory_mut();
        let (dirty, budget) = (memory.new_dirty_set(), memory.ram().size() / 4 * 3);
        memory.take_dirty(&dirty);
        let mut length = SHORTEST.max(end / STRETCHES);
        loop {
            let replay = &mut history.replay;
            let (start, snapshot) = (replay.count(), replay.snapshot());
            let mut written = FxHashSet::default();
            let last = loop {
                let stop = replay.run(end.min(start.saturating_add(length)), &mut Unobserved)?;
                written.extend(replay.injected().iter().map(|each| each.phys.frame()));
                progress.advance(replay.time());
                if matches!(stop, Stop::Limit | Stop::End) {
                    break stop;
                }
            };
            written.extend(replay.cpu_mut().memory_mut().take_dirty(&dirty));
            let (count, size) = (replay.count(), replay.snapshot_bytes() as u64);
            history.stretches.push(Stretch { start, end: count, written, snapshot });
            if last == Stop::End || count >= end {
                return Ok(history);
            }
            if size > budget {
                history.join_pairs();
                length = length.saturating_mul(2);
            }
        }
    }

    fn join_pairs(&mut self) {
        let mut stretches = std::mem::take(&mut self.stretches).into_iter();
        while let Some(mut first) = stretches.next() {
            if let Some(second) = stretches.next() {
                first.end = second.end;
                first.written.extend(second.written);
            }
            self.stretches.push(first);
        }
    }

    /// The count at which the recording starts.
    pub fn start(&self) -> u64 {
        self.stretches[0].start
    }

    /// The index of the stretch that has a count.
    pub fn stretch_of(&self, count: u64) -> usize {
        self.stretches.partition_point(|stretch| stretch.start < count).saturating_sub(1)
    }

    /// Goes to the start of a stretch.
    pub fn rewind(&mut self, stretch: usize) {
        self.replay.rewind(&self.stretches[stretch].snapshot);
    }
}
