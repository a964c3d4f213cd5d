//! One set of TLB entries, in the layout that translated code reads.
//!
//! The columns are large and sparse, so only the parts that have held an entry take host memory.

use crate::address::PAGE_SHIFT;
use crate::jit::JitContext;
use crate::{PAGE_SIZE, VirtAddr};
use bytemuck::{Pod, Zeroable};
use std::mem::offset_of;

/// A 32-bit shift of an address gives its index, so 4 GiB of data can be cached at once.
pub(super) const DATA_ENTRIES: usize = 1 << (32 - PAGE_SHIFT);
pub(super) const FETCH_ENTRIES: usize = 1 << 16;
/// A fetch entry can have a *mark*, by which code tests for it without a look-up. Zero is none.
pub(crate) const MARKS: usize = 16_384;
/// What a mark holds while it is set. As a mask, it picks bits that only a negative budget has, and
/// its top byte is the shift that leaves a sign.
pub(super) const MARKED: u32 = 63 << 24;
/// The tag of a page that is cached but for its holes is this many pages off, so that its checks miss
/// in a way that translated code can tell.
pub(crate) const HOLED: u16 = 2;
/// The same for a page whose reads go to the [log](crate::jit::read_log).
pub(crate) const LOGGED: u16 = HOLED + 1;
/// The tag of a page whose every access is reported is this many pages off. Its checks all miss,
/// and the entry only spares them a walk.
const WATCHED: u16 = LOGGED + 1;
/// Up to this entry, a tag of zero could pass for one of those, or for a hit.
const LAST_EDGE: u16 = WATCHED + 1;

/// The padding keeps the columns out of each other's cache sets.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Column<const ENTRIES: usize>(pub(super) [u64; ENTRIES], [u64; 40]);

// SAFETY: it is made of words alone.
unsafe impl<const ENTRIES: usize> Zeroable for Column<ENTRIES> {}
// SAFETY: likewise.
unsafe impl<const ENTRIES: usize> Pod for Column<ENTRIES> {}

/// The entries for data.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Data {
    pub(super) read: Column<DATA_ENTRIES>,
    pub(super) write: Column<DATA_ENTRIES>,
    /// The host's address less the guest's.
    pub(super) addend: Column<DATA_ENTRIES>,
    /// The frame's number plus one, or zero if the entry is empty.
    pub(super) frames: [u32; DATA_ENTRIES],
}

/// The entries of kernel mode, or of one address space's user mode.
///
/// While translated code runs, the host's stack pointer points at `context`, so switching sets is
/// free. A tag is 4096 less the address of its page: on a hit, adding an address and
/// shifting gives 1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Set {
    /// Room for the host's signal handlers.
    stack: [u8; 128 << 10],
    pub(super) context: JitContext,
    /// For each [mark](MARKS), [`MARKED`] while a fetch entry of a bound page has it, and otherwise zero.
    pub(super) marks: [u32; MARKS],
    /// Rises whenever a data entry loses a right.
    pub(super) losses: u64,
    padding: [u64; 7],
    pub(super) data: Data,
    pub(super) fetch: Column<FETCH_ENTRIES>,
    /// The address of the page's table of blocks, less four times the page's address.
    pub(super) blocks: Column<FETCH_ENTRIES>,
    pub(super) fetch_frames: [u32; FETCH_ENTRIES],
    pub(super) fetch_marks: [u16; FETCH_ENTRIES],
}

/// Where translated code finds the columns, from the stack pointer.
pub(crate) mod column {
    use super::*;
    const CONTEXT: usize = offset_of!(Set, context);
    pub(crate) const READ: i32 = (offset_of!(Set, data.read) - CONTEXT) as i32;
    pub(crate) const WRITE: i32 = (offset_of!(Set, data.write) - CONTEXT) as i32;
    pub(crate) const ADDEND: i32 = (offset_of!(Set, data.addend) - CONTEXT) as i32;
    pub(crate) const FETCH: i32 = (offset_of!(Set, fetch) - CONTEXT) as i32;
    pub(crate) const BLOCKS: i32 = (offset_of!(Set, blocks) - CONTEXT) as i32;
    pub(crate) const FETCH_FRAME: i32 = (offset_of!(Set, fetch_frames) - CONTEXT) as i32;
    pub(crate) const FETCH_MARKS: i32 = (offset_of!(Set, fetch_marks) - CONTEXT) as i32;
    pub(crate) const MARKS: i32 = (offset_of!(Set, marks) - CONTEXT) as i32;
}

impl Set {
    /// Gives tags to the empty entries for which zero would pass for a hit or a hole.
    pub(super) fn mark_edges(&mut self) {
        for index in 0..=LAST_EDGE.into() {
            self.clear_data(index);
            self.clear_fetch(index);
        }
        self.clear_data(DATA_ENTRIES - 1);
        self.clear_fetch(FETCH_ENTRIES - 1);
    }

    pub(super) fn clear_data(&mut self, index: usize) {
        self.losses += 1;
        self.data.frames[index] = 0;
        self.data.read.0[index] = empty_tag(index);
        self.data.write.0[index] = empty_tag(index);
    }

    pub(super) fn clear_fetch(&mut self, index: usize) {
        self.marks[usize::from(self.fetch_marks[index])] = 0;
        self.fetch_marks[index] = 0;
        self.fetch_frames[index] = 0;
        self.fetch.0[index] = empty_tag(index);
    }

    /// Empties a data entry if its page is cached but for its holes.
    pub(super) fn clear_if_holed(&mut self, index: usize) {
        // A tag's page number and the entry's index add up to 1 on a hit.
        let is_holed = |tag: u64| {
            (tag >> PAGE_SHIFT).wrapping_add(index as u64) % DATA_ENTRIES as u64
                == 1 + u64::from(HOLED)
        };
        if is_holed(self.data.read.0[index]) || is_holed(self.data.write.0[index]) {
            self.clear_data(index);
        }
    }
}

pub(super) fn tag(address: VirtAddr) -> u64 {
    (PAGE_SIZE as u64).wrapping_sub(address.page().0)
}

pub(super) fn holed_tag(address: VirtAddr) -> u64 {
    tag(address).wrapping_add(u64::from(HOLED) << PAGE_SHIFT)
}

pub(super) fn logged_tag(address: VirtAddr) -> u64 {
    tag(address).wrapping_add(u64::from(LOGGED) << PAGE_SHIFT)
}

pub(super) fn watched_tag(address: VirtAddr) -> u64 {
    tag(address).wrapping_add(u64::from(WATCHED) << PAGE_SHIFT)
}

/// A tag that no address hits.
pub(super) fn empty_tag(index: usize) -> u64 {
    if matches!(index as u16, 0..=LAST_EDGE | u16::MAX) { 1 << 27 } else { 0 }
}
