//! Checkpoints in an excerpt.

use serde::{Deserialize, Serialize};

/// A State chunk after an excerpt's first. Replay can start here, and goes on with the next Memory
/// or Events chunk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExcerptCheckpoint {
    /// The instructions that the records before this chunk count.
    pub count: u64,
    /// The guest time that they lead to.
    pub time: u64,
    /// The offsets of earlier Data chunks. Their payloads, in this order, are a snapshot's records.
    pub snapshot: Vec<u64>,
}

/// An optional field among the records: a script that ran, and was read before the excerpt began.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScriptSource<'a> {
    /// The path under which its interpreter opened it.
    #[serde(with = "serde_bytes")]
    pub path: &'a [u8],
    /// What that read.
    #[serde(with = "serde_bytes")]
    pub text: &'a [u8],
}

impl ScriptSource<'_> {
    /// The tag of its field.
    pub const TAG: u32 = 1;
}
