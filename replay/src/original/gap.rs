//! Going on at a later checkpoint, where the log has a gap, is damaged or has diverged.
//!
//! To a client this looks as a gap in an excerpt does: [`Stop::Gap`], one count in which memory is
//! written from outside, and [`Stop::Stitched`]. The player keeps its processor, and so the client
//! its breakpoints and snapshots.

use std::sync::Arc;

use relog_cpu::{
    Access, AccessKind, Accessor, Frame, GuestRam, Observer, PAGE_SIZE, Page, PhysAddr, VirtAddr,
};
use relog_machine::log::Checkpoint;

use super::cursor::Cursor;
use super::{Player, timestamp};
use crate::{Error, Position, Result, Stop};

const NO_CONTINUATION: &str = "a checkpoint does not continue the machine before it";

/// A gap, and the checkpoint that ends it.
#[derive(Clone)]
pub(super) enum Gap {
    Due(Arc<Checkpoint>),
    Announced(Arc<Checkpoint>),
}

impl Player {
    /// Drops the log up to the next sound checkpoint, or else all the rest.
    #[cold]
    pub(super) fn break_off(&mut self) -> Result<()> {
        self.playback.entering = None;
        self.end_search();
        if let Some(rest) = self.playback.cursor.break_off() {
            self.playback.gap = rest.next_sound_checkpoint()?.map(|it| Gap::Due(Arc::new(it)));
        }
        Ok(())
    }

    /// Breaks off at a batch that cannot be read, if the reader forgives that.
    #[cold]
    pub(super) fn pass_damage(&mut self, error: relog_recording::Error) -> Result<()> {
        let cause = error.to_string();
        match &self.playback.cursor.batches {
            Some(batches) => batches.file().forgive(error)?,
            None => return Err(error.into()),
        }
        self.break_off()?;
        match &self.playback.gap {
            // What could not be read held no events.
            Some(Gap::Due(checkpoint)) if checkpoint.state.ticks == self.vm.ticks() => {
                self.playback.cursor = Cursor::new(checkpoint.batches());
                self.playback.gap = None;
            }
            _ => self.playback.loss = Some(cause.into()),
        }
        Ok(())
    }

    /// The next stop, once the cursor has no more events.
    #[cold]
    pub(super) fn after_last_event(&mut self, observer: &mut dyn Observer) -> Result<Stop> {
        match self.playback.gap.take() {
            None => Ok(Stop::End),
            Some(Gap::Due(checkpoint)) => {
                let end = checkpoint.state.time();
                self.playback.gap = Some(Gap::Announced(checkpoint));
                Ok(Stop::Gap(self.vm.time().min(end)..end))
            }
            Some(Gap::Announced(checkpoint)) => {
                self.jump(&checkpoint, observer).map(|()| Stop::Stitched)
            }
        }
    }

    /// Makes the machine that of a later checkpoint, which counts as one instruction.
    pub(super) fn jump(&mut self, to: &Checkpoint, observer: &mut dyn Observer) -> Result<()> {
        if Position::from_ticks(to.state.ticks, 0) < self.playback.matched.position {
            return Err(Error::malformed(NO_CONTINUATION));
        }
        self.load(to, observer)?;
        self.playback.cursor = Cursor::new(to.batches());
        self.playback.entering = None;
        self.playback.matched = timestamp(&self.vm);
        Ok(())
    }

    /// Makes the machine that of any of its checkpoints, and leaves the log to the caller.
    pub(super) fn load(&mut self, from: &Checkpoint, observer: &mut dyn Observer) -> Result<()> {
        let (state, cpu) = (&from.state, &mut self.vm.cpu);
        if state.profile != cpu.profile() || state.ram_size != cpu.ram().size() {
            return Err(Error::malformed(NO_CONTINUATION));
        }
        cpu.set_count(cpu.count() + 1);
        load_ram(cpu.memory_mut(), from, observer)?;
        self.vm.set_state(state)?;
        self.end_search();
        Ok(())
    }
}

fn load_ram(memory: &mut GuestRam, from: &Checkpoint, observer: &mut dyn Observer) -> Result<()> {
    let mut loaded = vec![false; memory.ram().frame_limit()];
    from.load_pages(|frame, page| {
        let is_ram = memory.ram().contains(frame);
        if is_ram {
            loaded[frame.0 as usize] = true;
            inject(memory, frame, page, observer);
        }
        is_ram
    })?;
    let ever_written = memory.new_dirty_set();
    for frame in memory.take_dirty(&ever_written) {
        if !loaded[frame.0 as usize] {
            inject(memory, frame, &[0; PAGE_SIZE], observer);
        }
    }
    memory.flush_tlb();
    Ok(())
}

/// Writes a page that differs, as a device would.
fn inject(memory: &mut GuestRam, frame: Frame, page: &Page, observer: &mut dyn Observer) {
    if memory.ram().page(frame).is_none_or(|present| present == page) {
        return;
    }
    let access = Access {
        kind: AccessKind::Write,
        reads: false,
        accessor: Accessor::Device,
        page_tables: PhysAddr(0),
        virt: VirtAddr::default(),
        phys: frame.address(),
        length: PAGE_SIZE,
        value: None,
    };
    observer.access(memory.ram(), &access);
    while let Some(frame) = observer.next_eviction() {
        memory.evict(frame);
    }
    memory.write(frame.address(), page);
}
