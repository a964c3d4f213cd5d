//! Writing an original recording, in the latest version.

use std::io::Write;

use relog_cpu::{Frame, Page};
use relog_recording::wire::{ToWire, v2};
use relog_recording::{Effort, Error, Header, Kind, Result, Summary, Writer, encoded};

use super::content::Store;
use super::page_map::PageMap;
use super::{STATE_BYTES, batch};
use crate::event::{Batch, MachineState};

/// Appends checkpoints and batches to a file. The first must be a checkpoint.
pub struct LogWriter<W> {
    file: Writer<W>,
    store: Store,
    map: PageMap,
}

impl<W: Write> LogWriter<W> {
    /// Starts a recording in the empty `output`.
    pub fn new(output: W, header: &Header) -> Result<Self> {
        let file = Writer::new(output, header, Effort::Fast)?;
        Ok(Self { file, store: Store::new(), map: PageMap::default() })
    }

    /// Sets what a frame holds in the checkpoints to come.
    pub fn page(&mut self, frame: Frame, page: &Page) -> Result<()> {
        let piece = self.store.put(&mut self.file, Kind::Memory, page)?;
        self.map.set(frame, piece);
        Ok(())
    }

    /// Completes a checkpoint, whose RAM is the last [`page`](Self::page) of each frame.
    pub fn checkpoint(&mut self, state: &MachineState) -> Result<()> {
        self.store.flush(&mut self.file)?;
        let mut payload = encoded::<v2::MachineState>(&state.to_wire());
        self.map.write(&mut self.file, &mut payload)?;
        let bytes = payload.len() as u64;
        Error::check_limit("the size of the devices' state", bytes, STATE_BYTES as u64)?;
        self.file.append(Kind::State, state.time(), &payload).map(drop)
    }

    /// Appends a batch of events.
    pub fn batch(&mut self, batch: Batch) -> Result<()> {
        batch::write(&mut self.file, &mut self.store, batch)
    }

    /// Says that the log breaks off here. A checkpoint must follow.
    pub fn gap(&mut self) -> Result<()> {
        self.store.flush(&mut self.file)?;
        self.file.append(Kind::Events, self.file.time(), &[]).map(drop)
    }

    /// The guest time that the file has reached.
    pub fn time(&self) -> u64 {
        self.file.time()
    }

    /// Completes the recording.
    pub fn finish(self, summary: &Summary) -> Result<()> {
        self.file.finish(summary).map(drop)
    }
}
