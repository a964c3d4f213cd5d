//! Pages of RAM and blocks of disk, stored once each by content.
//!
//! Both are pieces of 4 KiB, so a page of the guest's file cache costs nothing once the block that
//! filled it is in the log.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::mem;

use relog_cpu::{PAGE_SIZE, Page};
use relog_recording::{ChunkId, Error, Kind, Reader, Result, Writer, encode, take};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

/// Few enough that a checkpoint which needs one piece from each of many chunks still loads quickly.
const PIECES_IN_CHUNK: usize = 32;

/// The capacity of a hash table with 2^19 buckets, which takes 13 MB.
const REMEMBERED_BLOCKS: usize = 7 << 16;
const REMEMBERED_PAGES: usize = REMEMBERED_BLOCKS / 2;

/// Where a piece is in the file: its chunk, times the pieces in a chunk, plus its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PieceId(pub u64);

impl PieceId {
    /// The piece of all zeros, which is not stored.
    pub const ZERO: Self = Self(0);

    fn new(chunk: ChunkId, number: usize) -> Self {
        Self(chunk.0 * PIECES_IN_CHUNK as u64 + number as u64)
    }

    pub fn chunk(self) -> ChunkId {
        ChunkId(self.0 / PIECES_IN_CHUNK as u64)
    }

    fn number(self) -> usize {
        self.0 as usize % PIECES_IN_CHUNK
    }
}

/// Codes each number as its distance from the one before, since neighbours are mostly close.
#[derive(Default)]
pub(super) struct Deltas(u64);

impl Deltas {
    pub fn put(&mut self, number: u64, payload: &mut Vec<u8>) -> Result<()> {
        encode(&(number.wrapping_sub(mem::replace(&mut self.0, number)) as i64), payload)
    }

    pub fn take(&mut self, payload: &mut &[u8]) -> Result<u64> {
        self.0 = self.0.wrapping_add_signed(take(payload)?);
        Ok(self.0)
    }
}

/// Two words rather than a `u128`, whose alignment would pad each entry of a table.
type Hash = [u64; 2];

/// The ids of at least the `capacity` pieces that were used last, and of at most twice as many.
struct Recent {
    capacity: usize,
    young: FxHashMap<Hash, PieceId>,
    old: FxHashMap<Hash, PieceId>,
}

impl Recent {
    fn new(capacity: usize) -> Self {
        Self { capacity, young: FxHashMap::default(), old: FxHashMap::default() }
    }

    fn get(&self, hash: &Hash) -> Option<PieceId> {
        self.young.get(hash).or_else(|| self.old.get(hash)).copied()
    }

    fn insert(&mut self, hash: Hash, id: PieceId) {
        if self.young.len() == self.capacity {
            mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.young.insert(hash, id);
    }
}

/// Puts pieces into a file. It must be flushed before any other chunk is appended there.
pub(super) struct Store {
    /// Random, so that a guest cannot prepare two pieces with one hash.
    seed: u64,
    /// Apart from `pages`, so that the churn of RAM does not push blocks out.
    blocks: Recent,
    pages: Recent,
    pending: Vec<u8>,
    pending_kind: Kind,
}

impl Store {
    pub fn new() -> Self {
        Self {
            seed: RandomState::new().hash_one(()),
            blocks: Recent::new(REMEMBERED_BLOCKS),
            pages: Recent::new(REMEMBERED_PAGES),
            pending: Vec::new(),
            pending_kind: Kind::Memory,
        }
    }

    /// Stores a page as [`Kind::Memory`] or a block as [`Kind::Data`], unless the file has it.
    pub fn put(
        &mut self,
        file: &mut Writer<impl Write>,
        kind: Kind,
        piece: &Page,
    ) -> Result<PieceId> {
        if is_zero(piece) {
            return Ok(PieceId::ZERO);
        }
        let hash = bytemuck::cast(xxh3_128_with_seed(piece, self.seed));
        let id = match self.blocks.get(&hash).or_else(|| self.pages.get(&hash)) {
            Some(id) => id,
            None => {
                if kind != self.pending_kind || self.pending.len() == PIECES_IN_CHUNK * PAGE_SIZE {
                    self.flush(file)?;
                }
                self.pending_kind = kind;
                self.pending.extend_from_slice(piece);
                PieceId::new(file.position(), self.pending.len() / PAGE_SIZE - 1)
            }
        };
        if kind == Kind::Data { &mut self.blocks } else { &mut self.pages }.insert(hash, id);
        Ok(id)
    }

    pub fn flush(&mut self, file: &mut Writer<impl Write>) -> Result<()> {
        if !self.pending.is_empty() {
            file.append(self.pending_kind, file.time(), &self.pending)?;
            self.pending.clear();
        }
        Ok(())
    }
}

/// Whether a page holds only zeros.
pub fn is_zero(piece: &Page) -> bool {
    *piece == [0; PAGE_SIZE]
}

/// Hands each wanted piece that is not zero to `deliver`, decompressing each chunk once.
pub(super) fn fetch<T: Copy>(
    file: &Reader,
    mut wanted: Vec<(PieceId, T)>,
    mut deliver: impl FnMut(T, &Page) -> Result<()>,
) -> Result<()> {
    wanted.retain(|&(id, _)| id != PieceId::ZERO);
    wanted.sort_unstable_by_key(|&(id, _)| id);
    let missing = || Error::malformed("a page or block is not where it is said to be");
    for group in wanted.chunk_by(|a, b| a.0.chunk() == b.0.chunk()) {
        let chunk = file.chunk(group[0].0.chunk())?;
        if !matches!(chunk.kind, Kind::Memory | Kind::Data) {
            return Err(missing());
        }
        let payload = file.read_at_most(&chunk, PIECES_IN_CHUNK * PAGE_SIZE)?;
        let (pieces, _) = payload.as_chunks::<PAGE_SIZE>();
        for &(id, target) in group {
            deliver(target, pieces.get(id.number()).ok_or_else(missing)?)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_stays_in_use_is_remembered_in_bounded_memory() {
        let mut recent = Recent::new(8);
        recent.insert([0, 0], PieceId(1));
        for number in 1..100 {
            recent.insert([number, 0], PieceId(number));
            let kept = recent.get(&[0, 0]).expect("the piece was used a moment ago");
            recent.insert([0, 0], kept);
            assert!(recent.young.len() + recent.old.len() <= 16);
        }
        assert_eq!(recent.get(&[1, 0]), None);
    }
}
