//! The payloads of the Header and Summary chunks.
//!
//! Each is a value and then, to the chunk's end, [`Field`](super::Field)s. The summary's value is
//! a [`v1::Summary`].

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::at_most;
use crate::wire::v1;

/// What every reader must understand of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    /// What the recording replays.
    pub level: v1::Level,
    /// Who wrote it.
    pub origin: v1::Origin,
    /// The number of the machine model.
    pub model: u32,
    /// The number of vCPUs.
    pub cpus: u8,
    /// The CPU that the original was recorded on.
    pub host_cpu: String,
    /// A [`v1::CpuProfile`].
    pub cpu_profile: ByteBuf,
    /// The stages that made the file.
    #[serde(deserialize_with = "at_most::<MOST_STAGES, _, _>")]
    pub stages: Vec<String>,
}

const MOST_STAGES: usize = v1::MOST_STAGES;

/// The tags of a header's fields. A tag is never used again for something else.
pub mod header_field {
    /// A [`StoredProfile`](crate::wire::v2::StoredProfile).
    pub const KERNEL_PROFILE: u32 = 1;
    /// [`Symbols`](crate::wire::v1::Symbols).
    pub const KERNEL_SYMBOLS: u32 = 2;
    /// The kernel's `.BTF` section, as a zstd frame.
    pub const KERNEL_BTF: u32 = 3;
    /// A `u64`: the clock time at guest time zero, in nanoseconds since 1970.
    pub const STARTED: u32 = 4;
    /// The command's words, each followed by a zero byte.
    pub const COMMAND: u32 = 5;
    /// The absolute path of the host's folder that the guest's root was made from.
    pub const ROOT: u32 = 6;
}

/// The tags of a summary's fields.
pub mod summary_field {
    /// A `u64`: how often the recorder entered KVM.
    pub const KVM_ENTRIES: u32 = 1;
    /// A `u64`: how many events are at landmarks.
    pub const LANDMARKS: u32 = 2;
    /// [`Costs`](super::Costs).
    pub const COSTS: u32 = 3;
}

/// The most entries in [`Costs::kept_out`].
pub const MOST_KEPT_OUT: usize = 4096;

/// What it cost to record an original. Times are nanoseconds of the host's clock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Costs {
    /// How often KVM was entered.
    pub kvm_entries: u64,
    /// In KVM, in translated user code, in kernel code, in checks and in checkpoints.
    pub spent: [u64; 5],
    /// The translated user code, by process and reason.
    #[serde(deserialize_with = "at_most::<MOST_KEPT_OUT, _, _>")]
    pub kept_out: Vec<KeptOut>,
}

/// How long the processes of one name were kept out of KVM for one reason.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeptOut {
    /// Empty if it is unknown.
    pub name: ByteBuf,
    /// The reason.
    pub obstacle: Obstacle,
    /// The time.
    pub nanos: u64,
}

/// Why user code ran in the translator.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Obstacle {
    /// KVM was not used.
    NoKvm,
    /// Its bursts were short.
    ShortBursts,
    /// Much memory was being written.
    LargeWrites,
    /// Its instructions, or writes to code.
    Code,
    /// Its flags or segments.
    State,
    /// A checkpoint braked it.
    Checkpoint,
}
