//! Compares one checkpoint after another with a replayed machine.
//!
//! A frame that agreed at the last checkpoint still does, unless the replay has written it or the
//! new checkpoint names another piece for it. So each comparison reads only what changed.

use std::collections::BTreeSet;

use relog_cpu::{DirtySet, Frame, GuestRam, Ram};
use relog_recording::{Error, Result};

use super::content::{self, PieceId, is_zero};
use super::reader::{Checkpoint, outside_ram};
use crate::Vm;
use crate::event::MachineState;
use crate::model::restore_board;
use crate::system_check::differing_registers;

/// A message names at most this many pages.
const NAMED_PAGES: usize = 8;

/// What is known from the checkpoints that were compared so far.
pub struct Comparison {
    /// The piece of each frame in the last checkpoint that could be read.
    pieces: Vec<PieceId>,
    /// The frames that may not hold those pieces, apart from the ones in `dirty`.
    doubtful: BTreeSet<Frame>,
    dirty: DirtySet,
}

impl Comparison {
    /// Starts to follow the writes to `memory`.
    pub fn new(memory: &mut GuestRam) -> Self {
        let pieces = vec![PieceId::ZERO; memory.ram().frame_limit()];
        Self { pieces, doubtful: BTreeSet::new(), dirty: memory.new_dirty_set() }
    }

    /// Names the parts of the state in which `checkpoint` differs from `vm`.
    pub fn differences(&mut self, checkpoint: &Checkpoint, vm: &mut Vm) -> Result<Vec<String>> {
        let mut parts = state_differences(&checkpoint.state, vm)?;
        self.doubtful.extend(vm.cpu.memory_mut().take_dirty(&self.dirty));
        self.compare_pages(checkpoint, vm.cpu.ram())?;
        let name = |frame: &Frame| format!("the physical page {:#x}", frame.address().0);
        parts.extend(self.doubtful.iter().take(NAMED_PAGES).map(name));
        if self.doubtful.len() > NAMED_PAGES {
            parts.push(format!("{} more pages", self.doubtful.len() - NAMED_PAGES));
        }
        Ok(parts)
    }

    /// Leaves doubtful only the frames that differ. After an error, nothing has changed.
    fn compare_pages(&mut self, checkpoint: &Checkpoint, ram: &Ram) -> Result<()> {
        let mut pieces = vec![PieceId::ZERO; self.pieces.len()];
        for (piece, frame) in checkpoint.frames()? {
            *pieces.get_mut(frame.0 as usize).ok_or_else(|| outside_ram(frame))? = piece;
        }
        let moved = (0..pieces.len()).filter(|&index| pieces[index] != self.pieces[index]);
        let mut frames = self.doubtful.clone();
        frames.extend(moved.map(|index| Frame(index as u32)));
        let (zero, stored): (Vec<_>, Vec<_>) = frames
            .into_iter()
            .map(|frame| (pieces[frame.0 as usize], frame))
            .partition(|&(piece, _)| piece == PieceId::ZERO);

        let zero = zero.into_iter().map(|(_, frame)| frame);
        let mut differing: BTreeSet<_> =
            zero.filter(|&frame| !ram.page(frame).is_none_or(is_zero)).collect();
        content::fetch(&checkpoint.file, stored, |frame, page| {
            if ram.page(frame) != Some(page) {
                differing.insert(frame);
            }
            Ok(())
        })?;
        (self.pieces, self.doubtful) = (pieces, differing);
        Ok(())
    }
}

fn state_differences(stored: &MachineState, vm: &Vm) -> Result<Vec<String>> {
    let replayed = vm.state();
    let board = restore_board(stored.profile.model, stored.board.clone());
    let mut parts = stored.cpu.registers.differences(&replayed.cpu.registers);
    parts.extend(differing_registers(&stored.cpu.system, &board.map_err(Error::malformed)?, vm));
    let rest = [
        ("the CPU profile", stored.profile != replayed.profile),
        ("the size of RAM", stored.ram_size != replayed.ram_size),
        ("whether the processor is halted", stored.halted != replayed.halted),
        ("the ticks", stored.ticks != replayed.ticks),
        ("the clock", stored.clock != replayed.clock),
    ];
    parts.extend(rest.into_iter().filter(|&(_, differs)| differs).map(|(name, _)| name.into()));
    Ok(parts)
}
