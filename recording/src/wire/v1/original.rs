//! The checkpoints and events of an original.

use serde::{Deserialize, Serialize};

use super::{Board, Bucket, CpuProfile, CpuState, Input};
use crate::at_most;

pub const MOST_HINTS: usize = 4;
pub const MOST_BUCKETS: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineState {
    pub profile: CpuProfile,
    pub ram_size: u64,
    pub cpu: CpuState,
    pub halted: bool,
    pub ticks: u64,
    pub clock: u64,
    pub board: Board,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// The ticks since the event before it in the chunk, or since boot.
    pub elapsed: u64,
    pub progress: Progress,
    pub action: Action,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Progress {
    Kernel,
    Read,
    Count(u64),
    Landmark(Box<Landmark>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Landmark {
    pub rip: u64,
    pub flags: u8,
    #[serde(deserialize_with = "at_most::<MOST_HINTS, _, _>")]
    pub words: Vec<u64>,
    #[serde(deserialize_with = "at_most::<MOST_HINTS, _, _>")]
    pub lanes: Vec<u8>,
    pub digest: u64,
    pub fingerprint: Fingerprint,
    pub ceiling: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    pub registers: u64,
    pub memory: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    Clock(u64),
    Random(u64),
    Input(Input),
    Check(Check),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub fingerprint: Fingerprint,
    pub registers: [u8; 17],
    #[serde(deserialize_with = "at_most::<MOST_BUCKETS, _, _>")]
    pub pages: Vec<Bucket>,
}
