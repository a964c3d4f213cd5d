//! What a scan of the body learns, and what the summary chunk stores to save that scan.

use crate::wire::v1;
use crate::{Chunk, ChunkId, Error, Kind, Result, limits, mirror, mirror_newtypes};

/// A [`Kind::State`] chunk, as the index lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexEntry {
    /// The chunk's guest time.
    pub time: u64,
    /// The chunk.
    pub id: ChunkId,
}

/// Where the bytes of a file's body go, as stored, frames included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// State, memory and maps before the first events or data.
    pub snapshot: u64,
    /// Later state, memory and maps: checkpoints in an original, stitches in an excerpt.
    pub later_state: u64,
    /// Events.
    pub events: u64,
    /// Bulk data that events refer to.
    pub data: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Index {
    pub states: Vec<IndexEntry>,
    pub usage: Usage,
    /// The latest time of any state or events.
    pub end_time: u64,
}

mirror_newtypes!(ChunkId = u64);

mirror! {
    struct IndexEntry = v1::IndexEntry { time, id }
    struct Usage = v1::Usage { snapshot, later_state, events, data }
    struct Index = v1::Index { states, usage, end_time }
}

impl Index {
    /// Takes account of the next chunk of the body.
    pub fn add(&mut self, chunk: &Chunk) -> Result<()> {
        let usage = &mut self.usage;
        let total = match chunk.kind {
            Kind::Header | Kind::Summary | Kind::End => {
                return Err(Error::damaged(chunk.id, "a chunk is out of place"));
            }
            Kind::Events => &mut usage.events,
            Kind::Data => &mut usage.data,
            _ if usage.events == 0 && usage.data == 0 => &mut usage.snapshot,
            _ => &mut usage.later_state,
        };
        *total += chunk.file_bytes();
        if matches!(chunk.kind, Kind::State | Kind::Events) {
            self.end_time = self.end_time.max(chunk.time);
        }
        if chunk.kind == Kind::State {
            self.add_state(IndexEntry { time: chunk.time, id: chunk.id })?;
        }
        Ok(())
    }

    fn add_state(&mut self, entry: IndexEntry) -> Result<()> {
        if self.states.last().is_some_and(|last| last.time > entry.time) {
            return Err(Error::malformed("a state is older than the one before it"));
        }
        if self.states.len() == limits::INDEX_ENTRIES {
            self.states = self.states.iter().copied().step_by(2).collect();
        }
        self.states.push(entry);
        Ok(())
    }

    /// Checks a stored index as far as can be done without a scan.
    pub fn validate(&self, body_bytes: u64) -> Result<()> {
        let Usage { snapshot, later_state, events, data } = self.usage;
        let total = [snapshot, later_state, events, data].into_iter().try_fold(0, u64::checked_add);
        let in_order = self.states.is_sorted_by(|a, b| a.time <= b.time && a.id < b.id);
        if in_order && total == Some(body_bytes) {
            Ok(())
        } else {
            Err(Error::malformed("the index does not describe the file"))
        }
    }
}
