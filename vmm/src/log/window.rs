//! Reading a flight recorder's window: from a live spool, or from the folder that a dead one left.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use relog_cpu::{Frame, PAGE_SIZE};
use relog_machine::event::{Batch, Event, MachineState};
use relog_recording::wire::v2;
use relog_recording::{Chunk, Costs, Error, Kind, Reader, Result};

use super::Message;
use super::encoder::Encoder;
use super::folder::{Base, Folder, Slot, ZERO_SLOT, extent, holds_window, read_slots};

const PAGES_IN_MESSAGE: usize = 256;

/// The entry flags, and events that each count their ticks from boot and hold their own data.
pub type StoredBatch = (Vec<u8>, Vec<v2::Event>);

/// Is told of each range of whole pages in the spool's files that will not be read again.
pub type Release<'a> = dyn FnMut(&File, Range<u64>) + 'a;

/// A view of the spool that later writes do not disturb.
pub struct Window {
    pub pages: Arc<File>,
    pub base: Base,
    pub segments: Vec<(Arc<File>, Reader)>,
    pub costs: Costs,
    pub _in_use: Arc<()>,
}

impl Window {
    /// Writes a recording that starts where the window does.
    pub fn encode(&self, mut encoder: Encoder<impl Write>, release: &mut Release) -> Result<()> {
        self.play(&mut |message| encoder.write(message), release)?;
        encoder.add_costs(&self.costs);
        encoder.finish()
    }

    fn play(
        &self,
        sink: &mut dyn FnMut(Message) -> Result<()>,
        release: &mut Release,
    ) -> Result<()> {
        self.play_pages(&self.base.slots, sink, release)?;
        sink(Message::Checkpoint(self.base.state.clone()))?;
        let whole_pages = |offset: u64| offset - offset % PAGE_SIZE as u64;
        for (file, segment) in &self.segments {
            let last_state = segment.states().last().map(|state| state.id);
            for chunk in segment.chunks() {
                let chunk = chunk?;
                match chunk.kind {
                    Kind::State => {
                        let stored = segment.read_value(&chunk)?;
                        let state = MachineState::from_wire(self.base.state.profile.model, stored);
                        sink(Message::Checkpoint(Box::new(state)))?;
                    }
                    Kind::Events => {
                        sink(Message::Batch(read_batch(segment, &chunk)?, Costs::default()))?;
                    }
                    // These were copied ahead for a checkpoint that has not been taken.
                    _ if Some(chunk.id) > last_state => {}
                    _ => self.play_pages(&read_slots(segment, &chunk)?, sink, release)?,
                }
                release(file, whole_pages(chunk.id.0)..whole_pages(chunk.next().0));
            }
        }
        Ok(())
    }

    fn play_pages(
        &self,
        slots: &[(Frame, Slot)],
        sink: &mut dyn FnMut(Message) -> Result<()>,
        release: &mut Release,
    ) -> Result<()> {
        for slots in slots.chunks(PAGES_IN_MESSAGE) {
            let mut pages = Vec::with_capacity(slots.len());
            for &(frame, slot) in slots {
                let mut page = [0; PAGE_SIZE];
                if slot != ZERO_SLOT {
                    self.pages.read_exact_at(&mut page, extent(slot).start)?;
                    release(&self.pages, extent(slot));
                }
                pages.push((frame, page));
            }
            sink(Message::Pages(pages))?;
        }
        Ok(())
    }
}

fn read_batch(segment: &Reader, chunk: &Chunk) -> Result<Batch> {
    let (entry_flags, events): StoredBatch = segment.read_value(chunk)?;
    let events = events.into_iter().map(|event| Event::from_wire_after(0, event));
    Ok(Batch { time: chunk.time, events: events.collect::<Result<_>>()?, entry_flags })
}

/// Why a window could not be recovered.
#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    /// The folder holds no window that can be read.
    #[error(transparent)]
    Folder(#[from] Error),
    /// The output cannot be written.
    #[error(transparent)]
    Output(Error),
}

/// Writes the window that a dead flight recorder left in `folder` into the empty `output`, as a
/// recording that was cut short. After a host's crash its later checkpoints may have stale pages,
/// so only a replay can say that it is sound.
pub fn recover(folder: &Path, output: impl Write) -> std::result::Result<(), RecoveryError> {
    let files = Folder(folder.into());
    // A recorder that has only just started holds its lock, and has no window yet.
    files.require_no_recorder()?;
    if !holds_window(folder) {
        let problem = io::Error::other("it is neither a recording nor a flight recorder's window");
        return Err(Error::from(problem).into());
    }
    let header = files.read_header()?;
    let (base, pages) = (files.read_base(&header)?, Arc::new(files.open_pages()?));
    let ends_early = |error| tracing::warn!("{}: the window ends early: {error}", folder.display());
    let segments = (base.first_segment..u64::MAX)
        .map_while(|number| files.open_segment(number).map_err(ends_early).ok().flatten())
        .map(|(file, segment)| (Arc::new(file), segment))
        .collect();
    let window = Window { pages, base, segments, costs: Costs::default(), _in_use: Arc::default() };

    let mut encoder = Encoder::new(output, &header).map_err(RecoveryError::Output)?;
    let mut output_failed = false;
    let mut sink = |message| encoder.write(message).inspect_err(|_| output_failed = true);
    match window.play(&mut sink, &mut |_, _| {}) {
        Err(error) if output_failed => return Err(RecoveryError::Output(error)),
        Err(error) => ends_early(error),
        Ok(()) => {}
    }
    Ok(())
}
