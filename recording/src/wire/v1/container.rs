//! The payloads of the Header and Summary chunks.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::at_most;

pub const MOST_STAGES: usize = 1 << 10;
pub const MOST_INTERVALS: usize = 1 << 18;
pub const MOST_INDEX_ENTRIES: usize = 1 << 19;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Level {
    Machine,
    Process,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Origin {
    Original,
    Excerpt,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub level: Level,
    pub origin: Origin,
    pub host_cpu: String,
    /// A [`CpuProfile`](super::CpuProfile).
    pub cpu_profile: ByteBuf,
    /// Empty, or a [`StoredProfile`](super::StoredProfile).
    pub kernel_profile: ByteBuf,
    /// Empty, or [`Symbols`](super::Symbols).
    pub kernel_symbols: ByteBuf,
    #[serde(deserialize_with = "at_most::<MOST_STAGES, _, _>")]
    pub stages: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    #[serde(deserialize_with = "at_most::<MOST_INTERVALS, _, _>")]
    pub intervals: Vec<Range<u64>>,
    pub kvm_nanos: u64,
    pub translator_nanos: u64,
    pub index: Index,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Index {
    #[serde(deserialize_with = "at_most::<MOST_INDEX_ENTRIES, _, _>")]
    pub states: Vec<IndexEntry>,
    pub usage: Usage,
    pub end_time: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IndexEntry {
    pub time: u64,
    pub id: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub snapshot: u64,
    pub later_state: u64,
    pub events: u64,
    pub data: u64,
}
