//! Reading an original recording from any of its checkpoints.

use std::collections::BTreeSet;

use relog_cpu::{Frame, PAGE_SIZE, Page};
use relog_recording::wire::v1;
use relog_recording::{
    ChunkId, Chunks, Error, IndexEntry, Kind, Level, Origin, Reader, Result, Version, take,
};

use super::content::PieceId;
use super::{STATE_BYTES, batch, content, page_map};
use crate::event::{Batch, MachineState};

/// A place where replay can start.
pub struct Checkpoint {
    /// Everything but RAM.
    pub state: MachineState,
    pub(super) file: Reader,
    leaves: Vec<ChunkId>,
    next: ChunkId,
}

impl Checkpoint {
    /// The last checkpoint at or before the guest time `time`, or else the snapshot. A tolerant
    /// reader passes over those whose state is damaged.
    pub fn before(file: &Reader, time: u64) -> Result<Self> {
        Self::nearest(file, time, |_| Ok(()))
    }

    /// Like [`before`](Self::before), but a tolerant reader also passes over those whose pages are
    /// damaged. If that leaves none at or before `time`, this is the first one after it.
    pub fn sound_near(file: &Reader, time: u64) -> Result<Self> {
        let mut sound = BTreeSet::new();
        Self::nearest(file, time, |checkpoint| checkpoint.check_pages(&mut sound))
    }

    fn nearest(
        file: &Reader,
        time: u64,
        mut check: impl FnMut(&Self) -> Result<()>,
    ) -> Result<Self> {
        if (file.header().origin, file.header().level) != (Origin::Original, Level::Machine) {
            return Err(Error::malformed("it is not an original recording of a machine"));
        }
        let states = file.states();
        let (earlier, later) = states.split_at(states.partition_point(|state| state.time <= time));
        let mut failure = Error::CutShort("snapshot");
        for &entry in earlier.iter().rev().chain(later) {
            match Self::at(file, entry).and_then(|found| check(&found).map(|()| found)) {
                Err(error @ Error::Damaged { offset, problem }) => {
                    file.forgive(error)?;
                    failure = Error::Damaged { offset, problem };
                }
                other => return other,
            }
        }
        Err(failure)
    }

    /// The checkpoint of one State chunk of an original.
    pub fn at(file: &Reader, entry: IndexEntry) -> Result<Self> {
        let chunk = file.chunk(entry.id)?;
        let payload = file.read_at_most(&chunk, STATE_BYTES)?;
        let mut rest = &payload[..];
        let stored = match file.version() {
            Version::V1 => take::<v1::MachineState>(&mut rest)?.into(),
            Version::V2 => take(&mut rest)?,
        };
        let state = MachineState::from_wire(file.header().model, stored);
        if chunk.kind != Kind::State || state.time() != entry.time {
            return Err(Error::malformed("a checkpoint is not where the index says"));
        }
        if state.board.cpus() != file.header().cpus {
            return Err(Error::malformed("a checkpoint has other vCPUs than the header says"));
        }
        let leaves = page_map::read_root(rest)?;
        Ok(Self { state, file: file.clone(), leaves, next: chunk.next() })
    }

    /// The frames that are not zero, in order, with their pieces.
    pub(super) fn frames(&self) -> Result<Vec<(PieceId, Frame)>> {
        let most = self.state.ram_size / PAGE_SIZE as u64;
        page_map::read_leaves(&self.file, &self.leaves, most)
    }

    /// Compares the chunks that hold its pages with their checksums, unless they are known `sound`.
    fn check_pages(&self, sound: &mut BTreeSet<ChunkId>) -> Result<()> {
        for (piece, _) in self.frames()? {
            if !sound.contains(&piece.chunk()) {
                self.file.check_chunk(&self.file.chunk(piece.chunk())?)?;
                sound.insert(piece.chunk());
            }
        }
        Ok(())
    }

    /// Gives `store` each page that is not zero. It answers whether the frame is RAM.
    pub fn load_pages(&self, mut store: impl FnMut(Frame, &Page) -> bool) -> Result<()> {
        content::fetch(&self.file, self.frames()?, |frame, page| {
            if store(frame, page) { Ok(()) } else { Err(outside_ram(frame)) }
        })
    }

    /// The batches from here to the end of the recording.
    pub fn batches(&self) -> Batches {
        Batches {
            file: self.file.clone(),
            chunks: self.file.chunks_from(self.next),
            last: self.next,
        }
    }
}

pub(super) fn outside_ram(frame: Frame) -> Error {
    Error::Malformed(format!("the page at {} is outside RAM", frame.address()))
}

/// What a log holds.
pub enum Entry {
    /// Events.
    Batch(Batch),
    /// A checkpoint of the state that the batches have reached.
    Checkpoint(IndexEntry),
    /// The log breaks off, and goes on from the next checkpoint.
    Gap,
}

/// A position among the batches of a recording, which is cheap to clone.
#[derive(Clone)]
pub struct Batches {
    file: Reader,
    chunks: Chunks,
    /// The chunk that was last read, or could not be.
    last: ChunkId,
}

impl Batches {
    /// The recording.
    pub fn file(&self) -> &Reader {
        &self.file
    }

    /// What comes next, unless the log has ended.
    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        loop {
            self.last = self.chunks.position();
            let Some(chunk) = self.chunks.next().transpose()? else { return Ok(None) };
            if chunk.kind == Kind::Events {
                let is_gap = chunk.is_empty() && self.file.version() >= Version::V2;
                let entry = if is_gap {
                    Entry::Gap
                } else {
                    Entry::Batch(batch::read(&self.file, &chunk)?)
                };
                return Ok(Some(entry));
            }
            // Replay has no use for later checkpoints, and still reports damage in them.
            self.file.check_chunk(&chunk).or_else(|error| self.file.forgive(error))?;
            if chunk.kind == Kind::State {
                return Ok(Some(Entry::Checkpoint(IndexEntry { time: chunk.time, id: chunk.id })));
            }
        }
    }

    /// The first checkpoint ahead that can be read whole.
    pub fn next_sound_checkpoint(&self) -> Result<Option<Checkpoint>> {
        let (states, mut sound) = (self.file.states(), BTreeSet::new());
        for &entry in &states[states.partition_point(|state| state.id <= self.last)..] {
            let found = Checkpoint::at(&self.file, entry);
            match found.and_then(|found| found.check_pages(&mut sound).map(|()| found)) {
                Ok(checkpoint) => return Ok(Some(checkpoint)),
                Err(error) => self.file.forgive(error)?,
            }
        }
        Ok(None)
    }
}

/// The batches alone, on both sides of any gap.
impl Iterator for Batches {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        loop {
            match self.next_entry().transpose()? {
                Ok(Entry::Batch(batch)) => return Some(Ok(batch)),
                Ok(Entry::Checkpoint(_) | Entry::Gap) => {}
                Err(error) => return Some(Err(error)),
            }
        }
    }
}
