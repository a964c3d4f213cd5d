//! What an original recording holds: everything that the machine cannot compute by itself.
//!
//! A recording is a checkpoint, then batches of events, with further checkpoints between batches.

use std::ops::Range;

use relog_cpu::{Bucket, Frame, LandmarkFilter, PhysAddr, Profile, Registers, State, VirtAddr};
use relog_devices::{BoardState, Input};

pub use crate::system_check::SystemCheck;

/// The unit of corrections to the clock, in nanoseconds.
pub const CLOCK_STEP: u64 = 1 << 14;
/// No stretch of user mode between two ticks has more instructions than this.
pub const MAX_BURST: u64 = 1 << 33;
/// No batch has more ticks than this.
pub const MAX_BATCH_TICKS: u64 = 1 << 33;

/// The instant of the machine's execution at which an event happens.
///
/// KVM counts nothing, so a point counts only *ticks*: kernel instructions, kernel entries,
/// values read from outside, idle periods and events in user mode. The translator runs them all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExecutionPoint {
    /// The number of the vCPU that was running.
    pub vcpu: u8,
    /// The ticks since boot. They never fall from one event to the next.
    pub ticks: u64,
    /// How far the machine had come since the last tick.
    pub progress: Progress,
}

/// Where between two ticks an event lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// In kernel mode, right after the tick.
    Kernel,
    /// At the instruction that reads the clock or a random number, which makes the next tick.
    Read,
    /// In user mode, after this many instructions.
    Count(u64),
    /// In user mode, at the first instant that matches.
    Landmark(Box<Landmark>),
}

/// Names an instant by the state that the machine had.
///
/// Two instants with equal registers and RAM and no input between them have the same future, so
/// replay may stop at the first one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Landmark {
    /// The address of the next instruction.
    pub rip: u64,
    /// The arithmetic flags, which replay adopts.
    pub flags: u8,
    /// Words of RAM that were changing. They let translated code reject most candidates.
    pub words: Vec<PhysAddr>,
    /// The same for the 64-bit lanes of the vector registers, numbered from 0 to 63.
    pub lanes: Vec<u8>,
    /// The digest of the general registers, `words` and `lanes` that translated code computes.
    pub digest: u64,
    /// The state, as far as `scope` covers it.
    pub fingerprint: Fingerprint,
    /// What that is.
    pub scope: Scope,
    /// The binary logarithm of the recorder's estimate of the most instructions since the last tick.
    pub ceiling: u8,
}

/// How much of the state a landmark covers. The rest cannot tell two instants of its burst apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The registers, and RAM but for these frames, which the burst cannot write. They are in order.
    AllBut(Vec<Range<Frame>>),
    /// The registers alone, since they make the next instruction do what the burst has not yet done.
    Registers,
}

impl Scope {
    /// The whole state.
    pub const ALL: Self = Self::AllBut(Vec::new());
}

impl Landmark {
    /// The instructions since the last tick after which replay gives up the search. That is four
    /// times the ceiling, since the newest processors outrun the estimate in a short loop.
    pub fn reach(&self) -> u64 {
        2u64.saturating_pow(u32::from(self.ceiling) + 2).min(MAX_BURST)
    }

    /// The part that translated code can test.
    pub fn sought(&self) -> LandmarkFilter {
        let (lanes, words) = (self.lanes.clone(), self.words.clone());
        LandmarkFilter { rip: VirtAddr(self.rip), lanes, words, digest: self.digest }
    }
}

/// Hashes of the machine's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    /// Of the registers.
    pub registers: u64,
    /// Of RAM.
    pub memory: u64,
}

/// Something that came from outside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// The guest's clock jumps ahead by this many units of [`CLOCK_STEP`].
    Clock(u64),
    /// The result of `rdrand` or `rdseed`.
    Random(u64),
    /// A device gets input.
    Input(Input),
    /// Nothing changes, and replay checks that the state is this one.
    Check(Check),
    /// The turn passes to this vCPU, by a [`Trap::Switch`](relog_cpu::Trap::Switch).
    Switch(u8),
    /// This vCPU, which has had a start-up IPI, comes through its start-up code.
    Start(u8),
    /// No interrupt is delivered before the next tick. It comes before a burst that ran on another
    /// thread, and so knew nothing of the interrupts that have become due.
    Defer,
    /// The displacement of a call, at this address, takes this value. It makes no tick. Two of these
    /// enclose each call that the first release sent to an old target.
    Retarget(PhysAddr, u32),
}

/// The state at a point, in a form that is small and still says what differs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    /// The frames that it covers, unless that is all of RAM.
    pub frames: Option<Range<Frame>>,
    /// The registers and those frames.
    pub fingerprint: Fingerprint,
    /// A short hash of each general register and of `rip`, to name those that differ.
    pub registers: [u8; 17],
    /// The same for the pages of RAM.
    pub pages: Vec<Bucket>,
    /// The system registers and the devices. Format version 1 does not check them.
    pub system: Option<SystemCheck>,
}

impl Check {
    /// The short hashes of `registers`.
    pub fn short_hashes(registers: &Registers) -> [u8; 17] {
        let hash = |value: u64| (value.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
        std::array::from_fn(|i| hash(*registers.gpr.get(i).unwrap_or(&registers.rip)))
    }

    /// The names of the registers whose short hashes differ.
    pub fn differing_registers(one: &[u8; 17], other: &[u8; 17]) -> Vec<&'static str> {
        (0..one.len()).filter(|&i| one[i] != other[i]).map(|i| Registers::NAMES[i]).collect()
    }
}

/// An action and when it happened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    /// When.
    pub point: ExecutionPoint,
    /// What.
    pub action: Action,
}

/// The log of a stretch of execution, under a second long. Its last event is a check.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// The guest's time at the end, in nanoseconds.
    pub time: u64,
    /// The events, in order.
    pub events: Vec<Event>,
    /// The arithmetic flags at each kernel entry, in order. Vendors differ in the undefined ones,
    /// and the kernel stores them in RAM, so replay takes them from here.
    pub entry_flags: Vec<u8>,
}

/// Everything but RAM that a checkpoint holds. Checkpoints lie between batches.
#[derive(Clone, Debug)]
pub struct MachineState {
    /// The guest's CPU model.
    pub profile: Profile,
    /// The amount of RAM, in bytes.
    pub ram_size: u64,
    /// The running vCPU. The others are in RAM.
    pub cpu: State,
    /// Whether the vCPU waits for an interrupt.
    pub halted: bool,
    /// The ticks since boot.
    pub ticks: u64,
    /// The guest's clock, in quarters of a nanosecond.
    pub clock: u64,
    /// The devices.
    pub board: BoardState,
}

impl MachineState {
    /// The guest's time, in nanoseconds since boot.
    pub fn time(&self) -> u64 {
        self.clock / 4
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_reaches_past_the_ceiling_but_not_past_a_burst() {
        let reach = |ceiling| {
            let fingerprint = Fingerprint { registers: 0, memory: 0 };
            let (words, lanes, scope) = (Vec::new(), Vec::new(), Scope::ALL);
            Landmark { rip: 0, flags: 0, words, lanes, digest: 0, fingerprint, scope, ceiling }
                .reach()
        };
        // 4 ms in KVM gets this ceiling, and here the processor ran 64 instructions a nanosecond.
        assert!(reach(27) > 4_000_000 * 64);
        assert_eq!([reach(31), reach(u8::MAX)], [MAX_BURST; 2]);
    }
}
