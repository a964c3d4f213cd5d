//! The records and the checkpoints of an excerpt.

use serde::{Deserialize, Serialize};

use crate::at_most;
use crate::wire::v1::{
    Delta, Edit, ExcerptCheck, MOST_OUTPUT_RANGES, MemorySum, ProcessEvent, Stream, System, Trap,
};

/// Version 1's records under the same tags, and then `Transfer`. So this reads either version.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the live type explains each record")]
pub enum Record<'a> {
    Advance {
        instructions: u64,
        nanos: u64,
    },
    Enter {
        trap: Trap,
        flags: u8,
        raised: bool,
    },
    Returned,
    Resume(Delta),
    Supply(i64),
    Edit(#[serde(borrow)] Edit<'a>),
    Output {
        stream: Stream,
        #[serde(deserialize_with = "at_most::<MOST_OUTPUT_RANGES, _, _>")]
        ranges: Vec<(u64, u16)>,
    },
    Process(ProcessEvent),
    Check(Box<ExcerptCheck>),
    Bias(Box<MemorySum>),
    Gap {
        nanos: u64,
    },
    Registers(Delta),
    System(Box<System>),
    Parked(u32, Delta),
    Stitched {
        in_thread: bool,
    },
    Transfer {
        from: u64,
        to: u64,
        length: u16,
    },
}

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
