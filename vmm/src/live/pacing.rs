//! When user code is worth running in KVM.
//!
//! A trip into KVM and back costs as much as tens of thousands of translated instructions. So each
//! burst of user code starts in the translator, and moves to KVM once it has outlasted its address
//! space's *threshold*, which grows when such moves end soon and shrinks when they last.

use relog_cpu::{Cpu, GuestRam, PhysAddr, VirtAddr};

const FIRST_KVM_THRESHOLD: u64 = 400_000;
const KVM_THRESHOLDS: std::ops::RangeInclusive<u64> = 500..=8_000_000;
const DEARER_WITH_APERTURES: u64 = 3;
/// An address space that writes too much is first barred for this long, in nanoseconds.
const FIRST_BAN: u64 = 1_000_000_000;

#[derive(Clone, Copy)]
struct SpaceStats {
    root: PhysAddr,
    kvm_threshold: u64,
    banned_until: u64,
    next_ban: u64,
}

impl SpaceStats {
    fn new(root: PhysAddr) -> Self {
        Self { root, kvm_threshold: FIRST_KVM_THRESHOLD, banned_until: 0, next_ban: FIRST_BAN }
    }
}

pub(super) struct Pacing {
    spaces: [SpaceStats; GuestRam::SPACES],
    /// The shortest trip so far, in nanoseconds.
    trip: u64,
    /// The count at which the present burst moves to KVM.
    pub(super) switch_at: u64,
}

impl Default for Pacing {
    fn default() -> Self {
        Self {
            spaces: [SpaceStats::new(PhysAddr(0)); GuestRam::SPACES],
            trip: 50_000,
            switch_at: 0,
        }
    }
}

impl Pacing {
    fn stats(&mut self, cpu: &Cpu) -> &mut SpaceStats {
        let (stats, root) = (&mut self.spaces[cpu.memory().space()], cpu.system().page_tables());
        if stats.root != root {
            *stats = SpaceStats::new(root);
        }
        stats
    }

    /// Gives the translator its turn.
    pub(super) fn wait(&mut self, cpu: &Cpu) {
        self.switch_at = cpu.count() + self.stats(cpu).kvm_threshold;
    }

    /// Learns from a stay in KVM of `elapsed` nanoseconds and `trips` entries, which ended by the
    /// guest's doing unless it was `kicked`.
    pub(super) fn learn(&mut self, cpu: &Cpu, elapsed: u64, trips: u64, kicked: bool) {
        if trips == 0 || elapsed == 0 {
            return;
        }
        if !kicked {
            self.trip = self.trip.min(elapsed / trips).max(1);
        }
        // A usual trip takes half as long again as the shortest.
        let mut trip = self.trip * 3 / 2;
        // With apertures the translator is so much closer to native that a stay must be longer to pay.
        if cpu.memory().has_apertures(true, VirtAddr(cpu.registers().rip)) {
            trip *= DEARER_WITH_APERTURES;
        }
        let (useful, stats) = (elapsed.saturating_sub(trips * trip), self.stats(cpu));
        let kvm_threshold = match useful {
            // The translator would have taken several times as long.
            _ if 2 * useful > trip => stats.kvm_threshold * 4 / (4 + 2 * useful / trip).min(64),
            _ if kicked => stats.kvm_threshold,
            _ => stats.kvm_threshold * 3 / 2,
        };
        stats.kvm_threshold = kvm_threshold.clamp(*KVM_THRESHOLDS.start(), *KVM_THRESHOLDS.end());
    }

    pub(super) fn is_banned(&mut self, cpu: &Cpu, now: u64) -> bool {
        now < self.stats(cpu).banned_until
    }

    /// Keeps the address space out of KVM, for longer each time.
    pub(super) fn ban(&mut self, cpu: &Cpu, now: u64) {
        let stats = self.stats(cpu);
        stats.banned_until = now + stats.next_ban;
        stats.next_ban = (stats.next_ban * 4).min(64 * FIRST_BAN);
    }
}
