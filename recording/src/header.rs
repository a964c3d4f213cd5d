//! What a recording says about itself, at its start and at its end.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{ChunkId, Error, Result, at_most, limits};

/// The version of the format that this crate writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;

/// The high first byte and the line ending show up transfers that treated the file as text.
const MAGIC: [u8; 8] = *b"\x89RELOG\r\n";

/// The length of the magic and the version.
pub(crate) const PRELUDE_BYTES: usize = MAGIC.len() + size_of::<u32>();

/// The first bytes of every file.
pub(crate) fn prelude() -> Vec<u8> {
    [&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat()
}

/// Checks as much of the prelude as the file has.
pub(crate) fn check_prelude(bytes: &[u8]) -> Result<()> {
    let version = bytes.strip_prefix(&MAGIC).ok_or(Error::NotARecording)?;
    match u32::from_le_bytes(version.try_into().map_err(|_| Error::CutShort("header"))?) {
        FORMAT_VERSION => Ok(()),
        0 => Err(Error::damaged(ChunkId(MAGIC.len() as u64), "there is no format version 0")),
        newer => Err(Error::NewerVersion(newer)),
    }
}

/// What a recording replays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    /// A whole machine, kernel included.
    Machine,
    /// The user-mode code of some processes.
    Process,
}

impl fmt::Display for Level {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Machine => "machine",
            Self::Process => "process",
        })
    }
}

/// Who wrote a recording, which decides what its chunks hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    /// The recorder, from a running guest.
    Original,
    /// A stage, from another recording.
    Excerpt,
}

/// The first chunk of a recording.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// What the recording replays.
    pub level: Level,
    /// Who wrote it.
    pub origin: Origin,
    /// The model of the CPU that the original was recorded on.
    pub host_cpu: String,
    /// The CPU that the guest saw, encoded by its owner.
    #[serde(with = "serde_bytes")]
    pub cpu_profile: Vec<u8>,
    /// The guest kernel's type profile, encoded by its owner. Empty if there is none.
    #[serde(with = "serde_bytes")]
    pub kernel_profile: Vec<u8>,
    /// The guest kernel's symbols, encoded by their owner. Empty if there are none.
    #[serde(with = "serde_bytes")]
    pub kernel_symbols: Vec<u8>,
    /// The stages that made this file from the original, oldest first, as in `slice --time 1..2`.
    #[serde(deserialize_with = "at_most::<{ limits::STAGES }, _, _>")]
    pub stages: Vec<String>,
}

impl Header {
    /// A header with no profiles and no stages.
    pub fn new(level: Level, origin: Origin) -> Self {
        let (host_cpu, cpu_profile, kernel_profile, kernel_symbols, stages) = Default::default();
        Self { level, origin, host_cpu, cpu_profile, kernel_profile, kernel_symbols, stages }
    }
}

/// What is known only when a recording is finished. All times are in nanoseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// The kept intervals of guest time, in order, counted from the start of the original.
    #[serde(deserialize_with = "at_most::<{ limits::INTERVALS }, _, _>")]
    pub intervals: Vec<Range<u64>>,
    /// How long the recorder ran the guest in KVM. Zero in an excerpt.
    pub kvm_nanos: u64,
    /// How long the recorder ran the guest in the translator. Zero in an excerpt.
    pub translator_nanos: u64,
}

impl Summary {
    /// The guest time that the recording covers, without its gaps.
    pub fn duration(&self) -> u64 {
        let lengths = self.intervals.iter().map(|kept| kept.end.saturating_sub(kept.start));
        lengths.fold(0, u64::saturating_add)
    }

    /// The times from the recording's start to its end, gaps included.
    pub fn extent(&self) -> Range<u64> {
        let (first, last) = (self.intervals.first(), self.intervals.last());
        first.map_or(0, |first| first.start)..last.map_or(0, |last| last.end)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let count = self.intervals.len() as u64;
        Error::check_limit("the number of kept intervals", count, limits::INTERVALS as u64)?;
        if self.intervals.iter().flat_map(|kept| [kept.start, kept.end]).is_sorted() {
            Ok(())
        } else {
            Err(Error::malformed("the kept intervals are out of order"))
        }
    }
}
