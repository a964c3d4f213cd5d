//! What an excerpt can say. Nothing else reaches a stage's output.

use relog_cpu::bits::cr4;
use relog_cpu::{Frame, PhysAddr, Profile, System, Trap, VirtAddr};
use relog_introspect::{ProcessEvent, SpaceId, Tid};
use relog_recording::wire::{FromWire, ToWire, v1, v2};
use relog_recording::{Chunks, Error, Kind, Reader, Result, mirror};
use serde::{Serialize, Serializer};

use super::{Check, MemorySum};
use crate::Stream;
use crate::registers::Delta;

/// The most ranges in a [`Record::Output`].
pub const OUTPUT_RANGES: usize = v1::MOST_OUTPUT_RANGES;

/// The first chunk.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    /// The guest's CPU.
    pub profile: Profile,
    /// The amount of RAM, in bytes.
    pub ram_size: u64,
    /// The guest's time, in nanoseconds.
    pub time: u64,
}

/// One step of an excerpt. `Enter`, `Supply` and `Gap` each count as an instruction.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Record<'a> {
    /// Run this many instructions. Then this much time has passed.
    Advance { instructions: u64, nanos: u64 },
    /// The processor enters the kernel, with these arithmetic flags. If the trap is `raised`, the
    /// next instruction must cause it.
    Enter { trap: Trap, flags: u8, raised: bool },
    /// Machine level: the last instruction returned to user mode.
    Returned,
    /// Process level: the running thread goes on, with these changes to the registers that it
    /// left, or to those after a reset if it left none.
    Resume(Delta),
    /// The next instruction reads this from outside. A clock's value is relative to the time.
    Supply(i64),
    /// Memory changes, or what is known of it.
    Edit(Edit<'a>),
    /// The guest prints what these ranges of RAM hold, each within a page.
    Output { stream: Stream, ranges: Vec<(PhysAddr, u16)> },
    /// Something happens to a process.
    Process(ProcessEvent),
    /// The state must be this one.
    Check(Box<Check>),
    /// Add this to the memory fingerprint of each later check. It stands for the pages that went
    /// into the snapshot or stitch after those checks were written.
    Bias(Box<MemorySum>),
    /// Instructions are missing here, and so is this much time.
    Gap { nanos: u64 },
    /// Machine level: the processor's registers change.
    Registers(Delta),
    /// The processor's system state changes. A process slice takes only what user mode can see.
    System(Box<System>),
    /// A thread that is not running has these registers, relative to those after a reset.
    Parked(Tid, Delta),
    /// The snapshot or stitch is complete. A machine may be in the table's running thread there, or
    /// in the kernel, or in user mode with the return still to be reported.
    Stitched { in_thread: bool },
    /// Bytes are copied from within one frame to within another, as if those were patched.
    Transfer { from: PhysAddr, to: PhysAddr, length: u16 },
}

/// A change to memory. Unknown bytes are zero, except in a hidden frame.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Edit<'a> {
    /// A frame is known to hold these bytes, and zeros after them.
    Page { frame: Frame, bytes: &'a [u8] },
    /// Part of a frame is known to hold these bytes.
    Patch { frame: Frame, offset: u16, bytes: &'a [u8] },
    /// Part of a frame is known, as kept instructions wrote it.
    Learn { frame: Frame, offset: u16, length: u16 },
    /// Part of a frame is unknown.
    Forget { frame: Frame, offset: u16, length: u16 },
    /// A frame is out of date.
    Hide(Frame),
    /// A hidden frame is up to date again.
    Show(Frame),
    /// A frame is known to hold what another does.
    Copy { from: Frame, to: Frame },
    /// The patches that follow for this frame were made for a process that has it at this page.
    Address { space: SpaceId, page: VirtAddr, frame: Frame },
    /// Process level: a page of an address space is this frame, or none.
    Map { space: SpaceId, page: VirtAddr, frame: Option<Frame> },
    /// Process level: an address space is gone.
    Drop(SpaceId),
}

/// The part of the system state that a process can see, with nothing of the kernel.
pub fn user_system(system: &System, page_tables: PhysAddr) -> System {
    let &System { ds, es, fs, gs, tsc_aux, step_trap_due, .. } = system;
    let plain = System::user(page_tables);
    let cr4 = plain.cr4 | system.cr4 & cr4::TSD;
    let mut visible = System { ds, es, fs, gs, tsc_aux, step_trap_due, cr4, ..plain };
    visible.set_seat(system.seat());
    visible
}

impl Record<'_> {
    /// Whether the next instruction must fail to complete by itself.
    pub fn blocks(&self) -> bool {
        matches!(self, Self::Enter { raised: true, .. } | Self::Supply(_))
    }

    /// Whether the record counts as an instruction.
    pub fn counts(&self) -> bool {
        matches!(self, Self::Enter { .. } | Self::Supply(_) | Self::Gap { .. })
    }
}

mirror! {
    enum Record<'a> = v2::Record {
        Advance { instructions, nanos },
        Enter { trap, flags, raised },
        Returned,
        Resume(delta),
        Supply(value),
        Edit(edit),
        Output { stream, ranges },
        Process(event),
        Check(check),
        Bias(bias),
        Gap { nanos },
        Registers(delta),
        System(system),
        Parked(thread, delta),
        Stitched { in_thread },
        Transfer { from, to, length },
    }
    enum Edit<'a> = v1::Edit {
        Page { frame, bytes },
        Patch { frame, offset, bytes },
        Learn { frame, offset, length },
        Forget { frame, offset, length },
        Hide(frame),
        Show(frame),
        Copy { from, to },
        Address { space, page, frame },
        Map { space, page, frame },
        Drop(space),
    }
}

/// A record is written as its wire type.
impl Serialize for Record<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        v2::Record::serialize(&self.to_wire(), serializer)
    }
}

/// The start is written as its wire type.
impl Serialize for Start {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let &Self { profile, ram_size, time } = self;
        v1::Start { profile: profile.to_wire(), ram_size, time }.serialize(serializer)
    }
}

impl Start {
    /// Reads an excerpt's first chunk, and returns the others too.
    pub(crate) fn of(recording: &Reader) -> Result<(Self, Chunks)> {
        let mut chunks = recording.chunks();
        let first = chunks.next().transpose()?.filter(|chunk| chunk.kind == Kind::State);
        let first = first.ok_or(Error::CutShort("snapshot"))?;
        let v1::Start { profile, ram_size, time } = recording.read_value(&first)?;
        let profile = Profile::from_wire((recording.header().model, profile));
        Ok((Self { profile, ram_size, time }, chunks))
    }
}
