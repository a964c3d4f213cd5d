//! Copies an excerpt, and adds checkpoints from which its segments can be replayed.
//!
//! They are taken from a replay of the excerpt itself, and so hold nothing that it does not.

use std::io::Write;
use std::iter::Peekable;

use relog_recording::wire::v2::ExcerptCheckpoint;
use relog_recording::{Chunks, Effort, Kind, Origin, Reader, Version, Writer};
use rustc_hash::FxHashMap;

use super::{Pieces, Place, is_of_checkpoint};
use crate::{Error, Replay, Result, Stop, Timestamp};

/// After an instant that a checkpoint cannot describe, the next try waits for this part of a period.
const RETRIES_IN_PERIOD: u64 = 64;

/// Writes `excerpt` into the empty `output`, with a checkpoint whenever `period` guest nanoseconds
/// have passed and a thread enters the kernel. `progress` is told the guest's time as it passes.
pub fn add_checkpoints(
    excerpt: &Reader,
    period: u64,
    output: impl Write,
    progress: &mut dyn FnMut(u64),
) -> Result<()> {
    if excerpt.header().origin != Origin::Excerpt || excerpt.version() < Version::V2 {
        return Err(Error::malformed(
            "only an excerpt of format version 2 can be given checkpoints",
        ));
    }
    let mut replay = Replay::plain(excerpt)?;
    let mut copy = Copying::start(excerpt, output)?;
    let mut due = replay.time().saturating_add(period);
    loop {
        match replay.run_unwatched()? {
            Stop::End => return copy.finish(),
            Stop::Entering(_) if replay.time() >= due => {
                let wait = match replay.checkpoint_after_entry()? {
                    Some((place, pieces)) => {
                        copy.up_to(Some(place), replay.time())?;
                        copy.checkpoint(replay.now(), pieces)?;
                        period
                    }
                    None => period / RETRIES_IN_PERIOD,
                };
                due = replay.time().saturating_add(wait.max(1));
            }
            _ => progress(replay.time()),
        }
    }
}

struct Copying<'a, W> {
    input: &'a Reader,
    /// The chunks that have not been copied, but for the first `copied` bytes.
    chunks: Peekable<Chunks>,
    copied: usize,
    file: Writer<W>,
    /// The offset of each piece of the last checkpoint.
    stored: FxHashMap<Vec<u8>, u64>,
}

impl<'a, W: Write> Copying<'a, W> {
    fn start(input: &'a Reader, output: W) -> Result<Self> {
        let file = Writer::like(output, input, Effort::Small).map_err(Error::Output)?;
        let (chunks, stored) = (input.chunks().peekable(), FxHashMap::default());
        let mut copy = Self { input, chunks, copied: 0, file, stored };
        if let Some(first) = copy.chunks.next().transpose()? {
            copy.append(first.kind, first.time, &input.read(&first)?)?;
        }
        Ok(copy)
    }

    fn append(&mut self, kind: Kind, time: u64, payload: &[u8]) -> Result<u64> {
        Ok(self.file.append(kind, time, payload).map_err(Error::Output)?.0)
    }

    /// Copies the stream up to a place at this time, or else to its end.
    fn up_to(&mut self, place: Option<Place>, time: u64) -> Result<()> {
        let is_at = |id| place.filter(|place| place.chunk == id);
        while let Some(chunk) = self.chunks.peek().and_then(|it| it.as_ref().ok()).copied() {
            if !is_of_checkpoint(self.input, &chunk) {
                let payload = self.input.read(&chunk)?;
                if let Some(Place { offset, .. }) = is_at(chunk.id) {
                    self.append(chunk.kind, time, &payload[self.copied..offset])?;
                    self.copied = offset;
                    return Ok(());
                }
                self.append(chunk.kind, chunk.time, &payload[self.copied..])?;
            }
            self.chunks.next();
            self.copied = 0;
        }
        self.chunks.next().transpose()?;
        Ok(())
    }

    fn checkpoint(
        &mut self,
        Timestamp { position, time }: Timestamp,
        pieces: Pieces,
    ) -> Result<()> {
        let (earlier, mut snapshot) = (std::mem::take(&mut self.stored), Vec::new());
        for piece in pieces {
            let offset = match earlier.get(&piece) {
                Some(&offset) => offset,
                None => self.append(Kind::Data, time, &piece)?,
            };
            snapshot.push(offset);
            self.stored.insert(piece, offset);
        }
        let checkpoint = ExcerptCheckpoint { count: position.count(), time, snapshot };
        self.file.append_value(Kind::State, time, &checkpoint).map(drop).map_err(Error::Output)
    }

    fn finish(mut self) -> Result<()> {
        self.up_to(None, 0)?;
        self.file.finish(self.input.summary()).map(drop).map_err(Error::Output)
    }
}
