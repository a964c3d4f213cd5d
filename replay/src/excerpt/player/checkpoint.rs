//! Starting at a checkpoint, and saying what one must hold.

use relog_cpu::{Frame, PhysAddr, RegisterSet, Registers, Unobserved};
use relog_introspect::ProcessTable;
use relog_recording::wire::v2::ExcerptCheckpoint;
use relog_recording::{ChunkId, IndexEntry, Level, Reader, encode};

use super::{Due, Instant, Player};
use crate::excerpt::cursor::{Cursor, Place};
use crate::excerpt::{Edit, Record, Start, user_system};
use crate::observe::Plain;
use crate::registers::{Delta, still_hidden};
use crate::state::{ReplayState, RunLimit};
use crate::{ByteSet, Error, Result};

/// A piece of a snapshot has this many frames or records. One that stays the same is stored once.
const PIECE_FRAMES: u32 = 64;
const PIECE_RECORDS: usize = 1 << 14;
/// No count can overflow from below this.
const HIGHEST_COUNT: u64 = 1 << 62;

/// The records that give a fresh player the state of another, in pieces.
pub(crate) type Pieces = Vec<Vec<u8>>;

impl Player {
    /// Opens an excerpt at one of its later State chunks.
    pub fn open_at(recording: &Reader, entry: IndexEntry, state: &mut ReplayState) -> Result<Self> {
        let chunk = recording.chunk(entry.id)?;
        let ExcerptCheckpoint { count, time, snapshot } = recording.read_value(&chunk)?;
        if time != entry.time || count > HIGHEST_COUNT {
            return Err(Error::malformed("a checkpoint has the wrong time or count"));
        }
        let mut cursor = Cursor::new(recording.clone(), recording.chunks_from(chunk.next()));
        cursor.prepend(snapshot.into_iter().map(ChunkId));
        let (start, _) = Start::of(recording)?;
        let player = Self::start(recording, start, Instant { count, time }, cursor, state)?;
        match player.playback.cursor.place() {
            Some(Place { chunk: last, is_last: true, .. }) if last < entry.id => Ok(player),
            _ => Err(Error::malformed("a checkpoint's snapshot does not end with its chunks")),
        }
    }

    /// Says whether the stream ends at the next checkpoint.
    pub fn keep_to_segment(&mut self, keeps: bool) {
        self.playback.cursor.keeps_to_segment = keeps;
    }

    /// The segment at whose checkpoint the stream has ended. It then goes on.
    pub fn pass_checkpoint(&mut self) -> Option<usize> {
        self.playback.cursor.reached.take()
    }

    /// Completes the kernel entry that was announced last, and applies no record after it. Returns
    /// where that leaves the stream.
    pub fn complete_entry(&mut self, state: &mut ReplayState) -> Result<Option<Place>> {
        if !matches!(self.playback.due, Some(Due::Entry(_))) {
            return Ok(None);
        }
        self.proceed(RunLimit::unwatched(u64::MAX), state, &mut Plain(&mut Unobserved))?;
        Ok(self.playback.cursor.place())
    }

    /// The present state, at an instant when no thread is in user mode. There is none while it has
    /// something that records cannot say: bytes that were stored but are not yet known, or the
    /// registers of a thread that has ended.
    pub fn restate(&self, state: &ReplayState) -> Result<Option<Pieces>> {
        let ram = self.cpu.ram();
        let is_known = |&frame: &Frame| {
            let stored = ram.page(frame).map_or(ByteSet::EMPTY, ByteSet::nonzero);
            !self.is_data(frame) || (stored & !state.known.held(frame)).is_empty()
        };
        if state.threads.has_departed() || !self.cpu.memory().written().iter().all(is_known) {
            return Ok(None);
        }
        let mut groups: Vec<Vec<Record>> = Vec::new();
        for first in (0..ram.frame_limit() as u32).step_by(PIECE_FRAMES as usize) {
            let frames = (first..first + PIECE_FRAMES).map(Frame);
            groups.push(frames.flat_map(|it| self.edits(it, state)).map(Record::Edit).collect());
        }
        groups.push(self.playback.tables.edits(self.cpu.memory()).map(Record::Edit).collect());
        let events = state.threads.table().catch_up(&ProcessTable::default());
        groups.extend(events.into_iter().map(|event| vec![Record::Process(event)]));
        groups.push(self.processor(state));

        let piece = |records: &[Record]| {
            let mut piece = Vec::new();
            records.iter().try_for_each(|record| encode(record, &mut piece))?;
            Ok(piece)
        };
        let pieces = groups.iter().flat_map(|group| group.chunks(PIECE_RECORDS));
        pieces.map(piece).collect::<Result<_>>().map(Some)
    }

    fn edits(&self, frame: Frame, state: &ReplayState) -> Vec<Edit<'_>> {
        let (held, is_hidden) = (state.known.held(frame), state.known.is_hidden(frame));
        let Some(page) = self.cpu.ram().page(frame) else { return Vec::new() };
        let patch = |run: std::ops::Range<usize>| Edit::Patch {
            frame,
            offset: run.start as u16,
            bytes: &page[run],
        };
        held.runs().map(patch).chain(is_hidden.then_some(Edit::Hide(frame))).collect()
    }

    /// The registers of the processor and of the threads, and the end of the snapshot.
    fn processor(&self, state: &ReplayState) -> Vec<Record<'static>> {
        let since_reset = |registers, hidden| {
            Delta::new(&Registers::default(), RegisterSet::EMPTY, registers, hidden)
        };
        let mut parked: Vec<_> = state.threads.all_parked().collect();
        parked.sort_by_key(|&(thread, _)| thread);
        let mut records: Vec<_> = (parked.into_iter())
            .map(|(thread, it)| Record::Parked(thread, since_reset(&it.registers, it.hidden)))
            .collect();
        let (registers, system) = (self.cpu.registers(), self.cpu.system());
        match self.level {
            Level::Machine => {
                let hidden = still_hidden(registers, state.hidden_registers);
                records.push(Record::Registers(since_reset(registers, hidden)));
                records.push(Record::System(Box::new(system.clone())));
            }
            Level::Process => {
                records.push(Record::System(Box::new(user_system(system, PhysAddr(0)))));
            }
        }
        records.push(Record::Bias(Box::new(self.playback.bias)));
        records.push(Record::Stitched { in_thread: false });
        records
    }
}
