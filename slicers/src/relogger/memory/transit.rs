//! Data on its way from one kept process to another, which the player copies and the file lacks.
//!
//! # The idea
//!
//! When the kernel reads a buffer of a kept process, the player appends those bytes to a ring of
//! frames that no process maps. When the kernel has written to a kept process, the new bytes are
//! looked for in the ring, and what is found there is copied instead of stored. The search goes by
//! contents, so it needs no model of pipes or sockets, and a miss costs only space.
//!
//! # Invariant
//!
//! The player's frames of the ring hold exactly [`Transit::bytes`].

use std::ops::Range;

use relog_cpu::{Frame, PAGE_SIZE, Page, PhysAddr, page_fingerprint};
use relog_replay::ByteSet;
use relog_replay::excerpt::{MemorySum, Record};

use super::Slots;
use crate::excerpt_writer::ExcerptWriter;

/// Fewer bytes than this are cheaper to store than to send and to receive.
pub(super) const SHORTEST_MESSAGE: usize = 64;
/// More than a pipe or a socket holds by default.
const CAPACITY: usize = 8 << 20;
/// The ring is indexed by the *anchor* at every multiple of the stride. Any message holds one.
const ANCHOR: usize = 16;
const STRIDE: usize = 32;
const ANCHOR_BITS: u32 = (CAPACITY / STRIDE).ilog2();
/// How far the search goes on from a byte that begins no message.
const SKIP: usize = 2 * SHORTEST_MESSAGE;

/// The latest bytes that kept processes have handed to the kernel.
#[derive(Default)]
pub(super) struct Transit {
    /// It grows by pages, up to the capacity.
    bytes: Vec<u8>,
    pages: Vec<RingPage>,
    /// Where the next byte that is sent goes.
    sent: usize,
    /// The end of what was last received, where the next message most likely begins.
    received: usize,
    /// By an anchor's hash, where the latest such anchor was.
    anchors: Vec<u32>,
}

struct RingPage {
    slot: Frame,
    /// Its share of the fingerprint of memory.
    hash: u64,
    is_unhashed: bool,
}

fn anchor_index(anchor: &[u8; ANCHOR]) -> usize {
    const ODD: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
    (u128::from_le_bytes(*anchor).wrapping_mul(ODD) >> (u128::BITS - ANCHOR_BITS)) as usize
}

fn common_prefix(one: &[u8], other: &[u8]) -> usize {
    let words = one.as_chunks::<8>().0.iter().zip(other.as_chunks::<8>().0);
    let start = 8 * words.take_while(|(one, other)| one == other).count();
    start + one[start..].iter().zip(&other[start..]).take_while(|(one, other)| one == other).count()
}

impl Transit {
    /// Appends a `message` that the player has at `from`, within one frame.
    pub fn send(
        &mut self,
        out: &mut ExcerptWriter,
        slots: &mut Slots,
        from: PhysAddr,
        message: &[u8],
    ) {
        let mut done = 0;
        while done < message.len() {
            if self.sent == self.bytes.len() {
                match slots.take_unused() {
                    Ok(slot) => self.grow(slot),
                    failure => return out.note(failure),
                }
            }
            let length = (message.len() - done).min(PAGE_SIZE - self.sent % PAGE_SIZE);
            let (from, to) = (from + done as u64, self.address(self.sent));
            out.push(&Record::Transfer { from, to, length: length as u16 });
            self.append(&message[done..][..length]);
            done += length;
        }
    }

    fn grow(&mut self, slot: Frame) {
        self.anchors.resize(1 << ANCHOR_BITS, 0);
        self.bytes.resize(self.bytes.len() + PAGE_SIZE, 0);
        self.pages.push(RingPage { slot, hash: 0, is_unhashed: false });
    }

    /// Appends bytes that fit into the present page.
    fn append(&mut self, bytes: &[u8]) {
        let (start, end) = (self.sent, self.sent + bytes.len());
        self.bytes[start..end].copy_from_slice(bytes);
        self.pages[start / PAGE_SIZE].is_unhashed = true;
        let first = start.saturating_sub(ANCHOR - 1).next_multiple_of(STRIDE);
        for at in (first..end).step_by(STRIDE) {
            if let Some(anchor) = self.bytes[at..end].first_chunk() {
                self.anchors[anchor_index(anchor)] = at as u32;
            }
        }
        self.sent = end % CAPACITY;
    }

    /// Where the player has a byte of the ring.
    fn address(&self, at: usize) -> PhysAddr {
        self.pages[at / PAGE_SIZE].slot.address() + (at % PAGE_SIZE) as u64
    }

    /// Makes `old`, which the player has in `slot`, like `new` wherever the ring has the changes.
    pub fn receive(&mut self, out: &mut ExcerptWriter, slot: Frame, old: &mut Page, new: &Page) {
        if self.pages.is_empty() {
            return;
        }
        let changed = ByteSet::differences(old, new);
        let mut at = changed.find(0, true);
        while at + SHORTEST_MESSAGE <= PAGE_SIZE {
            let found = self.find(&new[at..]);
            // A debugger takes all that is copied for written, so the copy ends with a change.
            let length = (1..=found.len()).rev().find(|length| changed.contains(at + length - 1));
            match length.filter(|&length| length >= SHORTEST_MESSAGE / 2) {
                Some(length) => {
                    self.copy_out(
                        out,
                        found.start..found.start + length,
                        slot.address() + at as u64,
                    );
                    old[at..][..length].copy_from_slice(&new[at..][..length]);
                    self.received = found.end % CAPACITY;
                    at += length;
                }
                None => at += SKIP,
            }
            at = changed.find(at.min(PAGE_SIZE), true);
        }
    }

    /// The longest part of the ring that is found to be a prefix of `wanted`.
    fn find(&self, wanted: &[u8]) -> Range<usize> {
        let anchors = wanted.array_windows().take(2 * STRIDE).enumerate();
        let anchored = anchors.filter_map(|(offset, anchor)| {
            (self.anchors[anchor_index(anchor)] as usize).checked_sub(offset)
        });
        let mut longest = 0..0;
        for start in [self.received].into_iter().chain(anchored) {
            let length = common_prefix(&self.bytes[start..], wanted);
            if length > longest.len() {
                longest = start..start + length;
            }
            if length == wanted.len() {
                break;
            }
        }
        longest
    }

    fn copy_out(&self, out: &mut ExcerptWriter, ring: Range<usize>, to: PhysAddr) {
        for (at, part) in PhysAddr(ring.start as u64).pieces(ring.len()) {
            let (from, to) = (self.address(at.0 as usize), to + part.start as u64);
            out.push(&Record::Transfer { from, to, length: part.len() as u16 });
        }
    }

    /// Brings the ring's share of a fingerprint up to date.
    pub fn rehash(&mut self, fingerprint: &mut MemorySum) {
        let pages = self.pages.iter_mut().zip(self.bytes.as_chunks::<PAGE_SIZE>().0);
        for (page, bytes) in pages.filter(|(page, _)| page.is_unhashed) {
            let hash = page_fingerprint(page.slot, bytes);
            fingerprint.add(page.slot, hash.wrapping_sub(page.hash));
            (page.hash, page.is_unhashed) = (hash, false);
        }
    }
}
