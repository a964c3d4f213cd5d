//! How checkpoints and events are stored. Those of version 1 become version 2's on their way in.

use std::ops::Range;

use relog_cpu::{Frame, MachineModel, PhysAddr, Profile};
use relog_recording::wire::{FromWire, ToWire, v1, v2};
use relog_recording::{Error, Result, mirror};

use crate::event::{
    Action, Check, Event, ExecutionPoint, Fingerprint, Landmark, MachineState, Progress, Scope,
    SystemCheck,
};

mirror! {
    struct Fingerprint = v1::Fingerprint { registers, memory }
    struct SystemCheck = v2::SystemCheck { fingerprint, buckets }
}

impl ToWire<v2::Progress> for Progress {
    fn to_wire(&self) -> v2::Progress {
        let landmark = match self {
            Self::Kernel => return v2::Progress::Kernel,
            Self::Read => return v2::Progress::Read,
            Self::Count(count) => return v2::Progress::Count(*count),
            Self::Landmark(landmark) => &**landmark,
        };
        let &Landmark { rip, flags, digest, ceiling, .. } = landmark;
        let (words, lanes) = (landmark.words.to_wire(), landmark.lanes.clone());
        let fingerprint = landmark.fingerprint.to_wire();
        let stored =
            Box::new(v1::Landmark { rip, flags, words, lanes, digest, fingerprint, ceiling });
        match &landmark.scope {
            Scope::Registers => v2::Progress::RegisterLandmark(stored),
            Scope::AllBut(excluded) if excluded.is_empty() => v2::Progress::Landmark(stored),
            Scope::AllBut(excluded) => {
                let ends = [0].into_iter().chain(excluded.iter().map(|run| run.end.0));
                let runs = excluded.iter().zip(ends);
                let runs = runs.map(|(run, end)| (run.start.0 - end, run.end.0 - run.start.0));
                v2::Progress::PartialLandmark(stored, runs.collect())
            }
        }
    }
}

impl FromWire<v2::Progress> for Progress {
    #[inline]
    fn from_wire(wire: v2::Progress) -> Self {
        let (stored, scope) = match wire {
            v2::Progress::Kernel => return Self::Kernel,
            v2::Progress::Read => return Self::Read,
            v2::Progress::Count(count) => return Self::Count(count),
            v2::Progress::Landmark(stored) => (stored, Scope::ALL),
            v2::Progress::RegisterLandmark(stored) => (stored, Scope::Registers),
            v2::Progress::PartialLandmark(stored, runs) => {
                let excluded = runs.into_iter().scan(0_u32, |end, (gap, length)| {
                    let start = end.saturating_add(gap);
                    *end = start.saturating_add(length);
                    Some(Frame(start)..Frame(*end))
                });
                (stored, Scope::AllBut(excluded.collect()))
            }
        };
        let v1::Landmark { rip, flags, words, lanes, digest, fingerprint, ceiling } = *stored;
        let (words, fingerprint) = (FromWire::from_wire(words), FromWire::from_wire(fingerprint));
        let landmark = Landmark { rip, flags, words, lanes, digest, fingerprint, scope, ceiling };
        Self::Landmark(Box::new(landmark))
    }
}

impl ToWire<v2::Action> for Action {
    fn to_wire(&self) -> v2::Action {
        match self {
            Self::Clock(steps) => v2::Action::Clock(*steps),
            Self::Random(value) => v2::Action::Random(*value),
            Self::Switch(vcpu) => v2::Action::Switch(*vcpu),
            Self::Start(vcpu) => v2::Action::Start(*vcpu),
            Self::Defer => v2::Action::Defer,
            Self::Retarget(at, displacement) => v2::Action::Retarget(at.0, *displacement),
            Self::Input(input) => v2::Action::Input(input.to_wire()),
            Self::Check(Check { frames, fingerprint, registers, pages, system }) => {
                let (fingerprint, pages) = (fingerprint.to_wire(), pages.to_wire());
                let check = v1::Check { fingerprint, registers: *registers, pages };
                match frames {
                    None => v2::Action::Check(check, system.to_wire()),
                    Some(Range { start, end }) => {
                        v2::Action::RangeCheck(check, system.to_wire(), start.0..end.0)
                    }
                }
            }
        }
    }
}

impl FromWire<v2::Action> for Action {
    #[inline]
    fn from_wire(wire: v2::Action) -> Self {
        match wire {
            v2::Action::Clock(steps) => Self::Clock(steps),
            v2::Action::Random(value) => Self::Random(value),
            v2::Action::Switch(vcpu) => Self::Switch(vcpu),
            v2::Action::Start(vcpu) => Self::Start(vcpu),
            v2::Action::Defer => Self::Defer,
            v2::Action::Retarget(at, displacement) => Self::Retarget(PhysAddr(at), displacement),
            v2::Action::Input(input) => Self::Input(FromWire::from_wire(input)),
            v2::Action::Check(check, system) => live_check(check, system, None),
            v2::Action::RangeCheck(check, system, Range { start, end }) => {
                live_check(check, system, Some(Frame(start)..Frame(end)))
            }
        }
    }
}

fn live_check(
    v1::Check { fingerprint, registers, pages }: v1::Check,
    system: Option<v2::SystemCheck>,
    frames: Option<Range<Frame>>,
) -> Action {
    Action::Check(Check {
        frames,
        fingerprint: FromWire::from_wire(fingerprint),
        registers,
        pages: FromWire::from_wire(pages),
        system: FromWire::from_wire(system),
    })
}

impl Event {
    /// The stored form, after an event at `previous` ticks.
    pub fn to_wire_after(&self, previous: u64) -> v2::Event {
        let Self { point: ExecutionPoint { vcpu, ticks, progress }, action } = self;
        let elapsed = ticks.wrapping_sub(previous);
        v2::Event { vcpu: *vcpu, elapsed, progress: progress.to_wire(), action: action.to_wire() }
    }

    /// The live form of what was stored after an event at `previous` ticks.
    #[inline]
    pub fn from_wire_after(previous: u64, wire: v2::Event) -> Result<Self> {
        let v2::Event { vcpu, elapsed, progress, action } = wire;
        let ticks =
            previous.checked_add(elapsed).ok_or_else(|| Error::malformed("ticks overflow"))?;
        let point = ExecutionPoint { vcpu, ticks, progress: Progress::from_wire(progress) };
        Ok(Self { point, action: Action::from_wire(action) })
    }
}

impl ToWire<v2::MachineState> for MachineState {
    fn to_wire(&self) -> v2::MachineState {
        let &Self { profile, ram_size, ref cpu, halted, ticks, clock, ref board } = self;
        v2::MachineState {
            profile: profile.to_wire(),
            ram_size,
            cpu: cpu.to_wire(),
            halted,
            ticks,
            clock,
            board: board.to_wire(),
        }
    }
}

impl MachineState {
    /// The live form of a state from a file that names `model`.
    pub fn from_wire(model: MachineModel, wire: v2::MachineState) -> Self {
        let v2::MachineState { profile, ram_size, cpu, halted, ticks, clock, board } = wire;
        Self {
            profile: Profile::from_wire((model, profile)),
            ram_size,
            cpu: FromWire::from_wire(cpu),
            halted,
            ticks,
            clock,
            board: FromWire::from_wire(board),
        }
    }
}
