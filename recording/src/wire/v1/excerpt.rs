//! The start and the records of an excerpt.

use serde::{Deserialize, Serialize};

use super::{Bucket, CpuProfile, ProcessEvent, System, Trap};
use crate::at_most;

pub const MOST_OUTPUT_RANGES: usize = 256;
pub const REGISTER_WORDS: usize = 96;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub profile: CpuProfile,
    pub ram_size: u64,
    pub time: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Edit<'a> {
    Page {
        frame: u32,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    Patch {
        frame: u32,
        offset: u16,
        #[serde(with = "serde_bytes")]
        bytes: &'a [u8],
    },
    Learn {
        frame: u32,
        offset: u16,
        length: u16,
    },
    Forget {
        frame: u32,
        offset: u16,
        length: u16,
    },
    Hide(u32),
    Show(u32),
    Copy {
        from: u32,
        to: u32,
    },
    Address {
        space: u64,
        page: u64,
        frame: u32,
    },
    Map {
        space: u64,
        page: u64,
        frame: Option<u32>,
    },
    Drop(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
    Kernel,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delta {
    pub changed: u128,
    #[serde(deserialize_with = "at_most::<REGISTER_WORDS, _, _>")]
    pub words: Vec<u64>,
    pub hidden: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExcerptCheck {
    pub memory: MemorySum,
    pub registers: Option<RegisterCheck>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemorySum {
    #[serde(with = "postcard::fixint::le")]
    pub fingerprint: u64,
    pub buckets: [Bucket; 16],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RegisterCheck {
    pub hidden: u64,
    #[serde(with = "postcard::fixint::le")]
    pub fingerprint: u64,
    pub short_hashes: [u8; 17],
}
