//! Packs hot code together.
//!
//! Regions that have been dropped, or have stopped running, stay between those that run, which then lie
//! on more pages than the host's TLB holds. A *sweep* throws all code away, but keeps which pages are hot
//! and how their branches go. What still runs is then translated again, in the order in which it runs.

use super::CodeCache;
use crate::GuestRam;

/// The instructions between two looks at the mature area.
const PERIOD: u64 = 128_000_000;
/// The guest has settled if the area has grown by fewer bytes than this between them.
const SETTLED: u32 = 256 << 10;
/// What the area may hold beyond twice its size when the guest settled after the last sweep.
const TOLERATED: u32 = 3 << 20;

pub(super) struct Sweeper {
    ran: u64,
    last_size: u32,
    packed_size: Option<u32>,
}

impl Default for Sweeper {
    fn default() -> Self {
        Self { ran: 0, last_size: 0, packed_size: Some(0) }
    }
}

impl CodeCache {
    /// Notes that instructions have run, and sweeps if the guest has settled among much dead code.
    pub(super) fn sweep_if_due(&mut self, instructions: u64, memory: &mut GuestRam) {
        let (sweeper, size) = (&mut self.sweeper, self.translator.mature_size());
        sweeper.ran += instructions;
        if sweeper.ran < PERIOD {
            return;
        }
        let growth = size.saturating_sub(sweeper.last_size);
        (sweeper.ran, sweeper.last_size) = (0, size);
        if growth < SETTLED && size > 2 * *sweeper.packed_size.get_or_insert(size) + TOLERATED {
            self.sweep(memory);
        }
    }

    pub(crate) fn sweep(&mut self, memory: &mut GuestRam) {
        self.pages.drop_all_blocks(memory);
        self.forget_links();
        self.translator.reset_code();
        self.sweeper = Sweeper { packed_size: None, ..Sweeper::default() };
    }

    /// Empties the code buffer, which is full.
    pub(crate) fn make_room(&mut self, memory: &mut GuestRam) {
        if self.translator.lacks_counters() { self.flush(memory) } else { self.sweep(memory) }
    }
}
