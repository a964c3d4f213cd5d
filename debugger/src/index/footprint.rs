//! Which bytes an epoch writes, and which it runs.

use std::ops::Range;

use relog_cpu::{
    Access, Agent, Frame, Kind, Observer, PAGE_SIZE, PhysAddr, Ram, Verdict, VirtAddr,
};
use relog_introspect::SpaceId;
use relog_slicers::{ByteSet, Filter};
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

/// Watches one epoch. Every write is reported to it, until a page has been written all over.
pub struct Footprint {
    /// The address space that user mode runs in.
    pub space: SpaceId,
    pub written: Pages,
    code: FxHashSet<(SpaceId, VirtAddr, Frame)>,
    used: FxHashSet<Frame>,
}

impl Footprint {
    pub fn new(space: SpaceId) -> Self {
        Self {
            space,
            written: Pages::default(),
            code: FxHashSet::default(),
            used: FxHashSet::default(),
        }
    }

    /// Notes a write within one page, and returns whether all of the page is written.
    pub fn write(&mut self, at: VirtAddr, length: usize) -> bool {
        let page = self.written.entry((self.space, at.page())).or_default();
        page.insert(at.offset()..at.offset() + length);
        page.covers(0..PAGE_SIZE)
    }

    /// About how many pages the epoch's slice holds.
    pub fn pages_used(&self) -> usize {
        self.used.len() + self.written.len()
    }

    /// Places the processor's coverage in every page that their frames were run at.
    pub fn executed(&self, coverage: impl Iterator<Item = (PhysAddr, usize)>) -> Pages {
        let mut frames = FxHashMap::<Frame, ByteSet>::default();
        for (at, length) in coverage {
            frames.entry(at.frame()).or_default().insert(at.offset()..at.offset() + length);
        }
        let mut pages = Pages::default();
        for (space, page, frame) in &self.code {
            let all = pages.entry((*space, *page)).or_default();
            *all = *all | frames.get(frame).copied().unwrap_or_default();
        }
        pages
    }
}

impl Observer for Footprint {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        if access.agent != Agent::User {
            return Verdict::Cache;
        }
        match access.kind {
            Kind::Write if !self.write(access.virt, access.length) => return Verdict::Once,
            Kind::Write => {}
            Kind::Read => _ = self.used.insert(access.phys.frame()),
            Kind::Fetch => {
                self.used.insert(access.phys.frame());
                self.code.insert((self.space, access.virt.page(), access.phys.frame()));
            }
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
