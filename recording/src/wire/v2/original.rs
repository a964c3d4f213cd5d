//! The checkpoints and events of an original.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Board, Input};
use crate::at_most;
use crate::wire::v1;

/// The most vCPUs in a machine.
pub const MOST_VCPUS: usize = 16;
/// The most buckets in a [`SystemCheck`].
pub const MOST_SYSTEM_BUCKETS: usize = 16;
/// The most runs of frames that a landmark leaves out.
pub const MOST_EXCLUDED_RUNS: usize = 1 << 21;

/// Everything but RAM that a checkpoint holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MachineState {
    /// The extensions of every vCPU.
    pub profile: v1::CpuProfile,
    /// The amount of RAM, in bytes.
    pub ram_size: u64,
    /// The running vCPU. The others are in RAM.
    pub cpu: v1::CpuState,
    /// Whether it waits for an interrupt.
    pub halted: bool,
    /// The ticks since boot.
    pub ticks: u64,
    /// The guest's clock, in quarters of a nanosecond.
    pub clock: u64,
    /// The devices.
    pub board: Board,
}

/// An action and when it happened.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// The vCPU that was running. It comes first, so it can be told from [`OPTIONAL`](super::OPTIONAL).
    pub vcpu: u8,
    /// The ticks since the event before it in the chunk, or since boot.
    pub elapsed: u64,
    /// How far that vCPU had come since the last tick.
    pub progress: Progress,
    /// What happened.
    pub action: Action,
}

/// Where between two ticks an event lies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Progress {
    /// In kernel mode.
    Kernel,
    /// At a read of the clock or of a random number.
    Read,
    /// After this many instructions of user code.
    Count(u64),
    /// At a landmark that covers all of RAM.
    Landmark(Box<v1::Landmark>),
    /// At one that leaves out some runs of frames. Each is given by the frames since the end of the
    /// last, and by its length.
    PartialLandmark(
        Box<v1::Landmark>,
        #[serde(deserialize_with = "at_most::<MOST_EXCLUDED_RUNS, _, _>")] Vec<(u32, u32)>,
    ),
    /// At one that covers only the registers.
    RegisterLandmark(Box<v1::Landmark>),
}

/// Something that came from outside.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// The clock jumps.
    Clock(u64),
    /// A random number.
    Random(u64),
    /// Input to a device.
    Input(Input),
    /// The state must be this one. Only events that came from version 1 lack the second part.
    Check(v1::Check, Option<SystemCheck>),
    /// The same, but of RAM it covers only the frames with these numbers.
    RangeCheck(v1::Check, Option<SystemCheck>, Range<u32>),
    /// The turn passes to this vCPU.
    Switch(u8),
    /// This vCPU comes through its start-up code.
    Start(u8),
    /// No interrupt is delivered before the next tick.
    Defer,
    /// The four bytes at this physical address take this value.
    Retarget(u64, u32),
}

/// Hashes of the values that [`visit_system_registers`](super::visit_system_registers) lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SystemCheck {
    /// The wrapping sum of their hashes.
    #[serde(with = "postcard::fixint::le")]
    pub fingerprint: u64,
    /// They fall into buckets by their place in the list, as pages do by their frame.
    #[serde(deserialize_with = "at_most::<MOST_SYSTEM_BUCKETS, _, _>")]
    pub buckets: Vec<v1::Bucket>,
}

impl From<v1::MachineState> for MachineState {
    fn from(old: v1::MachineState) -> Self {
        let v1::MachineState { profile, ram_size, cpu, halted, ticks, clock, board } = old;
        Self { profile, ram_size, cpu, halted, ticks, clock, board: board.into() }
    }
}

impl From<v1::Event> for Event {
    #[inline]
    fn from(v1::Event { elapsed, progress, action }: v1::Event) -> Self {
        let action = match action {
            v1::Action::Clock(steps) => Action::Clock(steps),
            v1::Action::Random(value) => Action::Random(value),
            v1::Action::Input(input) => Action::Input(input.into()),
            v1::Action::Check(check) => Action::Check(check, None),
        };
        let progress = match progress {
            v1::Progress::Kernel => Progress::Kernel,
            v1::Progress::Read => Progress::Read,
            v1::Progress::Count(count) => Progress::Count(count),
            v1::Progress::Landmark(landmark) => Progress::Landmark(landmark),
        };
        Self { vcpu: 0, elapsed, progress, action }
    }
}
