//! What an excerpt says of processes.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessEvent {
    pub process: ProcessId,
    pub change: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    pub birth: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    Started {
        parent: Option<ProcessId>,
        name: ByteBuf,
        program: Box<Program>,
        threads: Vec<u32>,
        since: Option<u64>,
    },
    ThreadStarted(u32),
    ThreadNamed(u32, ByteBuf),
    ThreadExited(u32),
    Running {
        thread: u32,
        space: u64,
    },
    Exec {
        caller: u32,
        name: ByteBuf,
        program: Box<Program>,
    },
    Renamed(ByteBuf),
    Mappings {
        range: Range<u64>,
        mappings: Vec<Mapping>,
    },
    Signal(Signal),
    CpuTime(u64),
    Exited(Option<ExitStatus>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub path: ByteBuf,
    pub argv: Vec<ByteBuf>,
    pub auxv: Vec<(u64, u64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mapping {
    pub range: Range<u64>,
    pub rights: Rights,
    pub path: ByteBuf,
    pub offset: u64,
    pub build_id: ByteBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
    pub shared: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Signal {
    pub thread: u32,
    pub number: u8,
    pub code: i32,
    pub address: Option<u64>,
    pub handled: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ExitStatus {
    Code(u8),
    Killed(u8),
}
