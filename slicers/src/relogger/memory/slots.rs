//! The numbers that frames have in the output.

use relog_cpu::{Frame, PAGE_SIZE, Ram};
use relog_recording::{Error, Level, Result};
use relog_replay::excerpt::FIRST_DATA_FRAME;

use crate::excerpt_writer::When;

/// The frames that a processor leaves to devices.
const DEVICE_HOLE: std::ops::Range<u32> = 3 << 18..4 << 18;

pub(crate) enum Slots {
    /// A machine's frames stay where they are.
    Same,
    /// A process slice packs its frames, which says nothing of the machine.
    Packed { used: u32, limit: u32, free: Vec<Frame> },
}

impl Slots {
    /// The slots of an output, and the size of its player's RAM.
    pub fn new(input: Level, input_ram: u64, output: Level) -> (Self, u64) {
        let tables = FIRST_DATA_FRAME.address().0;
        let ram_size = match (input, output) {
            (_, Level::Machine) => return (Self::Same, input_ram),
            (Level::Process, _) => input_ram,
            // An opening takes only slots that were never used, so a frame can cost two.
            (Level::Machine, _) => (tables + 2 * input_ram).min(Ram::MAX_SIZE),
        };
        let limit = (ram_size.saturating_sub(tables) / PAGE_SIZE as u64) as u32;
        (Self::Packed { used: 0, limit, free: Vec::new() }, ram_size)
    }

    pub fn are_renumbered(&self) -> bool {
        matches!(self, Self::Packed { .. })
    }

    pub fn take(&mut self, frame: Frame, when: When) -> Result<Frame> {
        let Self::Packed { free, .. } = self else { return Ok(frame) };
        free.pop_if(|_| when == When::Now).map_or_else(|| self.take_unused(), Ok)
    }

    /// A slot of a process slice that no frame has had.
    pub fn take_unused(&mut self) -> Result<Frame> {
        let Self::Packed { used, limit, .. } = self else {
            unreachable!("a machine's frames are all the guest's")
        };
        Error::check_limit("the number of pages", u64::from(*used) + 1, u64::from(*limit))?;
        let number = FIRST_DATA_FRAME.0 + *used;
        *used += 1;
        Ok(Frame(number + if number < DEVICE_HOLE.start { 0 } else { DEVICE_HOLE.len() as u32 }))
    }

    pub fn give_back(&mut self, slot: Frame) {
        if let Self::Packed { free, .. } = self {
            free.push(slot);
        }
    }
}
