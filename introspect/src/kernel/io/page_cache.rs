//! Stored files, and the frames that hold their pages.
//!
//! A file's `address_space` has a radix tree, an *xarray*, from the index of a page to its *folio*. A
//! folio is one frame or several in a row, and points back at the `address_space`.

use std::ops::Range;

use relog_cpu::{Frame, PAGE_SIZE};

use super::{IoView, Piece};
use crate::kernel::files::XARRAY_NODE;

const PAGE: u64 = PAGE_SIZE as u64;
/// In `inode.i_flags`: the kernel's own file, as behind anonymous or System V shared memory.
const S_PRIVATE: u32 = 1 << 9;
/// sysfs, both cgroup file systems and configfs, whose files have a page cache but store nothing.
const VIEWS_OF_THE_KERNEL: [u64; 4] = [0x6265_6572, 0x27_e0eb, 0x6367_7270, 0x6265_6570];
/// A node of an xarray has this many slots.
const SLOTS: u64 = 64;
/// An xarray is no deeper than this.
const DEPTH: u32 = 11;
/// No folio has more pages than this.
const LARGEST_FOLIO: u64 = 1 << 18;

/// Tells a stored file from all others, whatever its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InodeKey {
    device: u32,
    /// Its inode's number.
    pub number: u64,
    /// File systems that use a number again change this.
    generation: u32,
}

/// A file's `address_space`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCache(u64);

/// A regular file that stores its bytes, unlike those of /proc and /sys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inode {
    /// Which file it is.
    pub key: InodeKey,
    /// Where its pages are.
    pub cache: PageCache,
    /// Its size in bytes.
    pub size: u64,
    /// Whether it has no name left.
    pub is_deleted: bool,
}

/// A page of a file that is in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CachedPage {
    /// Where.
    pub frame: Frame,
    /// Whether all of it is the file's. If not, it is still being read, or only parts were written.
    pub is_complete: bool,
}

/// What a slot of an xarray holds.
enum Entry {
    Node(u64),
    Folio(u64),
    /// Nothing, or a note on a page that was evicted.
    Empty,
}

impl Entry {
    fn new(word: u64) -> Self {
        match word & 3 {
            _ if word <= PAGE => Self::Empty,
            0 => Self::Folio(word),
            XARRAY_NODE => Self::Node(word - XARRAY_NODE),
            _ => Self::Empty,
        }
    }
}

impl IoView<'_> {
    pub(super) fn stored_inode(&self, inode: u64) -> Option<Inode> {
        let (kernel, at) = (&self.kernel, self.at);
        if self.kind(inode)? != libc::S_IFREG
            || kernel.u32(inode, at.inode_flags)? & S_PRIVATE != 0
            || VIEWS_OF_THE_KERNEL.contains(&self.magic(inode)?)
        {
            return None;
        }
        let cache = kernel.pointer(inode, at.inode_cache)?;
        let methods = kernel.pointer(cache, at.cache_methods)?;
        // An excerpt may lack the methods, if nothing has written to such a file.
        if [at.method_dirty, at.method_fill].map(|it| kernel.u64(methods, it)) == [Some(0); 2] {
            return None;
        }
        Some(Inode {
            key: InodeKey {
                device: kernel.u32(kernel.pointer(inode, at.inode_volume)?, at.volume_device)?,
                number: kernel.u64(inode, at.inode_number)?,
                // The kernel hardly ever reads it, so an excerpt lacks that of a file from a gap.
                generation: kernel.u32(inode, at.inode_generation).unwrap_or(0),
            },
            cache: PageCache(cache),
            size: kernel.u64(inode, at.inode_size)?.min(i64::MAX as u64),
            is_deleted: kernel.u32(inode, at.inode_links) == Some(0),
        })
    }

    /// The file that a page cache belongs to now. The kernel may have used its memory again.
    pub fn inode_of(&self, cache: PageCache) -> Option<Inode> {
        let inode = self.stored_inode(self.kernel.pointer(cache.0, self.at.cache_inode)?)?;
        (inode.cache == cache).then_some(inode)
    }

    fn root(&self, cache: PageCache) -> Option<Entry> {
        self.kernel.u64(cache.0, self.kernel.at.cache_pages).map(Entry::new)
    }

    /// A folio that fills several slots is in the first, and the others have that slot's number. This
    /// gives the entry with the number of its first slot.
    fn slot(&self, node: u64, slot: u64) -> Option<(u64, Entry)> {
        let word =
            |slot: u64| self.kernel.u64(node.wrapping_add(8 * slot), self.kernel.at.xarray_slots);
        let first = match word(slot)? {
            sibling if sibling & 3 == XARRAY_NODE && sibling >> 2 < slot => sibling >> 2,
            _ => slot,
        };
        Some((first, Entry::new(word(first)?)))
    }

    /// The page of a file with this index, if it is in memory. It reads only what the kernel does to
    /// find the page, since an excerpt may hold no more.
    pub fn cached_page(&self, cache: PageCache, index: u64) -> Option<CachedPage> {
        // The distance from the first index that the entry stands for.
        let (mut entry, mut place) = (self.root(cache)?, index);
        if matches!(entry, Entry::Folio(_)) && index > 0 {
            return None;
        }
        for _ in 0..DEPTH {
            let Entry::Node(node) = entry else { break };
            let shift = self.u8(node, self.at.node_shift)?;
            let slot = place.checked_shr(shift.into()).filter(|&slot| slot < SLOTS)?;
            let (first, below) = self.slot(node, slot)?;
            (entry, place) = (below, place - (first << shift));
        }
        let Entry::Folio(folio) = entry else { return None };
        let frame = Frame(self.kernel.frame_of(folio)?.0.checked_add(place.try_into().ok()?)?);
        self.kernel.ram.contains(frame).then_some(())?;
        let flags = self.kernel.u64(folio, self.at.folio_flags)?;
        Some(CachedPage {
            frame,
            is_complete: flags.checked_shr(self.profile.up_to_date)? & 1 != 0,
        })
    }

    /// The indexes of a file's pages that are in memory.
    pub fn cached_indexes(&self, cache: PageCache) -> Vec<Range<u64>> {
        let mut found = Vec::new();
        if let Some(root) = self.root(cache) {
            self.collect_indexes(root, 0..1, DEPTH, &mut found);
        }
        found
    }

    fn collect_indexes(
        &self,
        entry: Entry,
        indexes: Range<u64>,
        depth: u32,
        found: &mut Vec<Range<u64>>,
    ) -> Option<()> {
        match entry {
            Entry::Folio(_) if indexes.end - indexes.start <= LARGEST_FOLIO => found.push(indexes),
            Entry::Node(node) => {
                let width = 1u64.checked_shl(self.u8(node, self.at.node_shift)?.into())?;
                for slot in 0..SLOTS {
                    let start = indexes.start.checked_add(slot.checked_mul(width)?)?;
                    // An excerpt may lack the slots of pages that were never used.
                    let Some((_, entry)) = self.slot(node, slot) else { continue };
                    let indexes = start..start.checked_add(width)?;
                    self.collect_indexes(entry, indexes, depth.checked_sub(1)?, found)?;
                }
            }
            Entry::Folio(_) | Entry::Empty => {}
        }
        Some(())
    }

    /// Where some bytes of a file are, if all of them are in memory.
    pub fn cached_pieces(&self, cache: PageCache, bytes: Range<u64>) -> Option<Vec<Piece>> {
        let pages = bytes.start / PAGE..bytes.end.div_ceil(PAGE);
        let piece = |index: u64| {
            let start = bytes.start.max(index * PAGE);
            let length = (bytes.end - start).min(PAGE - start % PAGE) as usize;
            Some(Piece {
                at: self.cached_page(cache, index)?.frame.address() + start % PAGE,
                length,
            })
        };
        pages.map(piece).collect()
    }

    /// The file that a frame is a page of, and the offset there of its first byte.
    pub fn file_in(&self, frame: Frame) -> Option<(Inode, u64)> {
        let folio = self.folio_of(frame)?;
        // Anonymous memory sets the low bits, and other users of frames keep other things here.
        let cache = self.kernel.pointer(folio, self.at.folio_cache).filter(|word| word % 8 == 0)?;
        let inode = self.inode_of(PageCache(cache))?;
        let place = frame.0.checked_sub(self.kernel.frame_of(folio)?.0)?;
        let index = self.kernel.u64(folio, self.at.folio_index)?.checked_add(place.into())?;
        let offset = index.checked_mul(PAGE).filter(|&offset| offset <= i64::MAX as u64)?;
        (self.cached_page(inode.cache, index)?.frame == frame).then_some((inode, offset))
    }

    /// The file that a folio belongs to, and the indexes of its pages.
    pub(super) fn pages_of(&self, folio: u64) -> Option<(Inode, Range<u64>)> {
        let first = self.kernel.frame_of(folio)?;
        let (inode, offset) = self.file_in(first)?;
        let frames = (first.0..=u32::MAX).take(LARGEST_FOLIO as usize).map(Frame);
        let count = frames.take_while(|&frame| self.folio_of(frame) == Some(folio)).count();
        Some((inode, offset / PAGE..offset / PAGE + count as u64))
    }

    /// A frame after the first of its folio sets bit 0 of a word. The rest of that is the folio's
    /// address or, in newer kernels, a mask that gives it.
    fn folio_of(&self, frame: Frame) -> Option<u64> {
        let page = self.kernel.page_of(frame)?;
        Some(match self.kernel.u64(page, self.at.page_head)? {
            word if word & 1 == 0 => page,
            mask if mask >> 32 == u64::from(u32::MAX) => page & (mask - 1),
            head => head - 1,
        })
    }
}
