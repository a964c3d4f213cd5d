//! Watchpoints, as an observer of the processor's accesses.

use std::ops::Range;

use relog_cpu::{
    Access, AccessKind, Accessor, Interest, Observer, PhysAddr, Ram, Verdict, VirtAddr,
};
use relog_introspect::abi::ISOLATION_BIT;
use relog_replay::Injected;

/// Memory to stop at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watchpoint {
    /// The first byte.
    pub address: VirtAddr,
    /// The number of bytes.
    pub length: usize,
    /// Whether reads count.
    pub reads: bool,
    /// Whether writes count.
    pub writes: bool,
}

/// The part of a watchpoint that lies in one page.
#[derive(Clone, Debug, PartialEq)]
struct Piece {
    watchpoint: Watchpoint,
    page: VirtAddr,
    /// Where the page lies, if accesses through other addresses are to be caught too.
    frame: Option<PhysAddr>,
    offsets: Range<usize>,
}

impl Piece {
    fn overlaps(&self, offset: usize, length: usize) -> bool {
        offset < self.offsets.end && self.offsets.start < offset + length
    }
}

/// Stops instructions that are about to touch watched memory.
pub(super) struct WatchpointObserver {
    pieces: Vec<Piece>,
    /// A process slice is watched by physical address, because its mappings change only at stops.
    /// A machine's can change at any time, so it is watched by virtual address, in this space.
    space: Option<PhysAddr>,
    /// Renewed when a piece moves to another frame.
    interest: Interest,
    /// Lets such instructions run.
    pub passing: bool,
    /// The watchpoint that was touched last.
    pub touched: Option<Watchpoint>,
}

impl WatchpointObserver {
    pub fn new(watchpoints: &[Watchpoint], space: Option<PhysAddr>) -> Self {
        let pieces = watchpoints.iter().flat_map(|&watchpoint| {
            watchpoint.address.pieces(watchpoint.length).map(move |(at, range)| {
                let offsets = at.offset()..at.offset() + range.len();
                Piece { watchpoint, page: at.page(), frame: None, offsets }
            })
        });
        let interest = if watchpoints.is_empty() { Interest::NOTHING } else { Interest::fresh() };
        Self { pieces: pieces.collect(), space, interest, passing: false, touched: None }
    }

    pub fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// Looks up where the watched pages lie.
    pub fn locate(&mut self, ram: &Ram, page_tables: PhysAddr) {
        let machine = self.space.is_some();
        for piece in self.pieces.iter_mut().filter(|piece| !machine || piece.page.is_high()) {
            let frame = ram.translate(page_tables, piece.page).map(|it| it.phys);
            // With page-table isolation, user mode's tables lack the kernel.
            let frame = frame.or(piece.frame.filter(|_| machine));
            if piece.frame != frame {
                piece.frame = frame;
                self.interest = Interest::fresh();
            }
        }
    }

    /// A watchpoint that was written from outside. `after_gap`, bytes that merely come to light
    /// count too, since the gap may have written them.
    pub fn written(&self, injected: &[Injected], after_gap: bool) -> Option<Watchpoint> {
        let mut writes = (injected.iter().filter(|injected| injected.changed || after_gap))
            .flat_map(|injected| injected.phys.pieces(injected.length));
        writes.find_map(|(at, range)| {
            let mut pieces = self.pieces.iter().filter(|piece| piece.frame == Some(at.page()));
            let hit = |piece: &&Piece| {
                piece.watchpoint.writes && piece.overlaps(at.offset(), range.len())
            };
            Some(pieces.find(hit)?.watchpoint)
        })
    }
}

impl Observer for WatchpointObserver {
    fn interest(&self) -> Interest {
        self.interest
    }

    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        if access.kind == AccessKind::Fetch
            || !matches!(access.accessor, Accessor::User | Accessor::Kernel)
        {
            return Verdict::Cache;
        }
        let in_space = self.space.is_some_and(|space| {
            access.virt.is_high() || (space.0 ^ access.page_tables.0) & !ISOLATION_BIT == 0
        });
        let mut holes = Vec::new();
        for piece in &self.pieces {
            let Watchpoint { reads, writes, .. } = piece.watchpoint;
            let same_page = piece.frame == Some(access.phys.page())
                || in_space && piece.page == access.virt.page();
            // Caching a write would hide reads too.
            if !same_page || access.kind == AccessKind::Read && !reads {
                continue;
            }
            holes.push(piece.offsets.clone());
            let counts = access.kind == AccessKind::Read || writes || access.reads;
            if counts && piece.overlaps(access.phys.offset(), access.length) {
                self.touched = Some(piece.watchpoint);
                return if self.passing { Verdict::Once } else { Verdict::Stop };
            }
        }
        Verdict::except(holes)
    }
}
