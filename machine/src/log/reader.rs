//! Reading an original recording from any of its checkpoints.

use relog_cpu::{Frame, PAGE_SIZE, Page};
use relog_recording::wire::v1;
use relog_recording::{ChunkId, Chunks, Error, Kind, Level, Origin, Reader, Result, Version, take};

use super::{STATE_BYTES, batch, content, page_map};
use crate::event::{Batch, MachineState};

/// A place where replay can start.
pub struct Checkpoint {
    /// Everything but RAM.
    pub state: MachineState,
    file: Reader,
    leaves: Vec<ChunkId>,
    next: ChunkId,
}

impl Checkpoint {
    /// The last checkpoint at or before the guest time `time`, or else the snapshot.
    pub fn before(file: &Reader, time: u64) -> Result<Self> {
        if (file.header().origin, file.header().level) != (Origin::Original, Level::Machine) {
            return Err(Error::malformed("it is not an original recording of a machine"));
        }
        file.require_one_cpu()?;
        let entry = file.state_before(time).ok_or(Error::CutShort("snapshot"))?;
        let chunk = file.chunk(entry.id)?;
        let payload = file.read_at_most(&chunk, STATE_BYTES)?;
        let mut rest = &payload[..];
        let stored = match file.version() {
            Version::V1 => take::<v1::MachineState>(&mut rest)?.into(),
            Version::V2 => take(&mut rest)?,
        };
        let state = MachineState::from_wire(file.header().model, stored)?;
        if chunk.kind != Kind::State || state.time() != entry.time {
            return Err(Error::malformed("a checkpoint is not where the index says"));
        }
        let leaves = page_map::read_root(rest)?;
        Ok(Self { state, file: file.clone(), leaves, next: chunk.next() })
    }

    /// Gives `store` each page that is not zero. It answers whether the frame is RAM.
    pub fn load_pages(&self, mut store: impl FnMut(Frame, &Page) -> bool) -> Result<()> {
        let most = self.state.ram_size / PAGE_SIZE as u64;
        let frames = page_map::read_leaves(&self.file, &self.leaves, most)?;
        content::fetch(&self.file, frames, |frame, page| {
            if store(frame, page) {
                Ok(())
            } else {
                Err(Error::Malformed(format!("the page at {} is outside RAM", frame.address())))
            }
        })
    }

    /// The batches from here to the end of the recording.
    pub fn batches(&self) -> Batches {
        Batches { file: self.file.clone(), chunks: self.file.chunks_from(self.next) }
    }
}

/// A position among the batches of a recording, which is cheap to clone.
#[derive(Clone)]
pub struct Batches {
    file: Reader,
    chunks: Chunks,
}

impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        self.chunks.find_map(|chunk| match chunk {
            Ok(chunk) if chunk.kind == Kind::Events => Some(batch::read(&self.file, &chunk)),
            // Replay has no use for later checkpoints, and still reports damage in them.
            other => other.and_then(|chunk| self.file.check_chunk(&chunk)).err().map(Err),
        })
    }
}
