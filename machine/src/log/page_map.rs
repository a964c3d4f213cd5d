//! Which piece of the file each frame of RAM holds at a checkpoint.
//!
//! The map has two levels. A checkpoint lists all its leaves and writes only those that changed, so
//! it is incremental and yet loads without a look at any earlier checkpoint.

use std::io::Write;

use relog_cpu::{Frame, PAGE_SIZE, Ram};
use relog_recording::{ChunkId, Error, Kind, Reader, Result, Writer};

use super::content::{Deltas, PieceId};

const FRAMES_IN_LEAF: usize = 512;
/// The longest variable-length encoding of 64 bits.
const NUMBER_BYTES: usize = 10;
/// Generous enough for the hole among the physical addresses.
const MOST_LEAVES: usize = 2 * Ram::MAX_SIZE as usize / (FRAMES_IN_LEAF * PAGE_SIZE);
/// Stands for a leaf whose frames are all zero.
const NO_LEAF: ChunkId = ChunkId(0);

struct Leaf {
    ids: [PieceId; FRAMES_IN_LEAF],
    /// Where the file has these ids, if it does.
    written: Option<ChunkId>,
}

#[derive(Default)]
pub(super) struct PageMap {
    leaves: Vec<Option<Box<Leaf>>>,
}

impl PageMap {
    pub fn set(&mut self, frame: Frame, id: PieceId) {
        let (number, entry) =
            (frame.0 as usize / FRAMES_IN_LEAF, frame.0 as usize % FRAMES_IN_LEAF);
        if number >= self.leaves.len() {
            self.leaves.resize_with(number + 1, || None);
        }
        let leaf = self.leaves[number].get_or_insert_with(|| {
            Box::new(Leaf { ids: [PieceId::ZERO; FRAMES_IN_LEAF], written: Some(NO_LEAF) })
        });
        if leaf.ids[entry] != id {
            leaf.ids[entry] = id;
            leaf.written = None;
        }
    }

    /// Writes the leaves that changed to `file`, and appends the list of all leaves to `root`.
    pub fn write(&mut self, file: &mut Writer<impl Write>, root: &mut Vec<u8>) -> Result<()> {
        let mut deltas = Deltas::default();
        for leaf in &mut self.leaves {
            let id = leaf.as_mut().map_or(Ok(NO_LEAF), |leaf| leaf.write(file))?;
            deltas.put(id.0, root)?;
        }
        Ok(())
    }
}

impl Leaf {
    fn write(&mut self, file: &mut Writer<impl Write>) -> Result<ChunkId> {
        if let Some(id) = self.written {
            return Ok(id);
        }
        let (mut deltas, mut payload) = (Deltas::default(), Vec::new());
        self.ids.iter().try_for_each(|id| deltas.put(id.0, &mut payload))?;
        Ok(*self.written.insert(file.append(Kind::Map, file.time(), &payload)?))
    }
}

/// Decodes the list of leaves that [`PageMap::write`] made.
pub(super) fn read_root(mut root: &[u8]) -> Result<Vec<ChunkId>> {
    let (mut deltas, mut leaves) = (Deltas::default(), Vec::new());
    while !root.is_empty() {
        leaves.push(ChunkId(deltas.take(&mut root)?));
        Error::check_limit("the length of a page map", leaves.len() as u64, MOST_LEAVES as u64)?;
    }
    Ok(leaves)
}

/// The frames that are not zero, with their ids. There may be at most `most` of them.
pub(super) fn read_leaves(
    file: &Reader,
    leaves: &[ChunkId],
    most: u64,
) -> Result<Vec<(PieceId, Frame)>> {
    let mut frames = Vec::new();
    for (number, &id) in leaves.iter().enumerate().filter(|&(_, &id)| id != NO_LEAF) {
        let chunk = file.chunk(id)?;
        if chunk.kind != Kind::Map {
            return Err(Error::malformed("a page map is not where it is said to be"));
        }
        let payload = file.read_at_most(&chunk, FRAMES_IN_LEAF * NUMBER_BYTES)?;
        let (mut deltas, mut rest) = (Deltas::default(), &payload[..]);
        for frame in (number * FRAMES_IN_LEAF..).take(FRAMES_IN_LEAF) {
            let id = PieceId(deltas.take(&mut rest)?);
            if id != PieceId::ZERO {
                frames.push((id, Frame(frame as u32)));
            }
        }
        Error::check_limit("the number of pages in a checkpoint", frames.len() as u64, most)?;
    }
    Ok(frames)
}
