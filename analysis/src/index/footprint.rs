//! Which bytes an epoch writes, and which it runs.

use std::ops::Range;

use relog_cpu::{Access, AccessKind, Accessor, Cpu, Frame, Observer, Ram, Verdict, VirtAddr};
use relog_introspect::SpaceId;
use relog_replay::ByteSet;
use relog_slicers::internal::Filter;
use rustc_hash::{FxHashMap, FxHashSet};

/// Sets of bytes by address space and page.
pub type Pages = FxHashMap<(SpaceId, VirtAddr), ByteSet>;

/// A set as the database has it: the start and end of each run, as little-endian 16-bit numbers.
pub fn encode(set: &ByteSet) -> Vec<u8> {
    set.runs()
        .flat_map(|run| [run.start, run.end])
        .flat_map(|at| (at as u16).to_le_bytes())
        .collect()
}

/// Whether an encoded set has any of these offsets.
pub fn intersects(encoded: &[u8], offsets: Range<u64>) -> bool {
    encoded.as_chunks().0.iter().any(|&[a, b, c, d]| {
        let [start, end] = [[a, b], [c, d]].map(|at| u64::from(u16::from_le_bytes(at)));
        start.max(offsets.start) < end.min(offsets.end)
    })
}

/// Watches one epoch. The processor collects bytes by frame; this notes whose pages the frames were.
pub struct Footprint {
    /// The address space that user mode runs in.
    pub space: SpaceId,
    written_outside: Pages,
    written: Placements,
    executed: Placements,
    used: FxHashSet<Frame>,
}

type Placements = FxHashSet<(SpaceId, VirtAddr, Frame)>;

impl Footprint {
    pub fn new(space: SpaceId) -> Self {
        let (written_outside, written, executed, used) = Default::default();
        Self { space, written_outside, written, executed, used }
    }

    /// Notes a write within one page that no instruction made.
    pub fn write(&mut self, at: VirtAddr, length: usize) {
        let page = self.written_outside.entry((self.space, at.page())).or_default();
        page.insert(at.offset()..at.offset() + length);
    }

    /// About how many pages the epoch's slice holds.
    pub fn pages_used(&self) -> usize {
        self.used.len()
    }

    /// The bytes that were written, and those that may have run.
    pub fn finish(self, cpu: &mut Cpu) -> (Pages, Pages) {
        let mut executed = FxHashMap::<Frame, ByteSet>::default();
        for (at, length) in cpu.take_executed() {
            executed.entry(at.frame()).or_default().insert(at.offset()..at.offset() + length);
        }
        let mut written = FxHashMap::<Frame, ByteSet>::default();
        for &(_, _, frame) in &self.written {
            written.entry(frame).or_insert_with(|| cpu.take_written(frame).into());
        }
        (
            by_address(&written, self.written, self.written_outside),
            by_address(&executed, self.executed, Pages::default()),
        )
    }
}

/// Adds each frame's bytes to every page that the frame was.
fn by_address(
    frames: &FxHashMap<Frame, ByteSet>,
    placements: Placements,
    mut pages: Pages,
) -> Pages {
    for (space, page, frame) in placements {
        let bytes = pages.entry((space, page)).or_default();
        *bytes = *bytes | frames.get(&frame).copied().unwrap_or_default();
    }
    pages
}

impl Observer for Footprint {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        if access.accessor == Accessor::User {
            let placement = (self.space, access.virt.page(), access.phys.frame());
            match access.kind {
                AccessKind::Write => _ = self.written.insert(placement),
                AccessKind::Fetch => _ = self.executed.insert(placement),
                AccessKind::Read => {}
            }
            self.used.insert(access.phys.frame());
        }
        Verdict::Cache
    }
}

impl Filter for Footprint {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_encoded_set_is_exact_to_the_byte() {
        let encoded = encode(&(ByteSet::of(3..5) | ByteSet::of(4094..4096)));
        assert!((0..5000).filter(|&at| intersects(&encoded, at..at + 1)).eq([3, 4, 4094, 4095]));
    }
}
