//! When user code is worth running in KVM.
//!
//! A trip into KVM and back costs from a few microseconds to a few hundred, depending on the host.
//! So each burst of user code starts in the translator. It moves to KVM early if bursts from its `Site`
//! have been long. Otherwise it moves once it has outlasted its address space's *threshold*, which grows
//! when such moves end soon and shrinks when they last.

use std::time::Duration;

use relog_cpu::{Cpu, GuestRam, PhysAddr};

use super::sites::{Outcome, Site, Sites};
use super::{Left, Stay};

/// The first and the highest threshold, in instructions for each nanosecond of a trip.
const FIRST_THRESHOLD_PER_NANOSECOND: u64 = 10;
const HIGHEST_THRESHOLD_PER_NANOSECOND: u64 = 200;
/// The lowest is one instruction for this many nanoseconds. That adds little to a trip, and often gets
/// a burst past the next page that would end it.
const NANOSECONDS_IN_LOWEST_THRESHOLD: u64 = 4;
/// Most bursts are shorter than this, and their sites are never looked at.
const FIRST_LOOK: u64 = 8_000;
/// A burst is long from this many instructions for each nanosecond of a trip.
const LONG_PER_NANOSECOND: u64 = 3;
/// About how many instructions KVM runs in a nanosecond.
const SPEED: u64 = 2;
/// After a long burst, the start of each burst matters for this many instructions.
const WATCH: u64 = 20_000_000;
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
    fn new(root: PhysAddr, trip: u64) -> Self {
        let kvm_threshold = FIRST_THRESHOLD_PER_NANOSECOND * trip;
        Self { root, kvm_threshold, banned_until: 0, next_ban: FIRST_BAN }
    }
}

/// How far the present burst has come.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Fresh,
    /// Its site has been looked at, and is yet to learn whether the burst is long.
    Watched,
    /// It waits for the threshold.
    Waiting,
    /// It has moved to KVM because of its site, which is yet to learn whether that paid.
    Predicted,
    InKvm,
}

/// What is known of a burst that has gone to a worker, for when it comes back.
#[derive(Clone, Copy)]
pub(crate) struct PacedBurst(Site, Phase);

/// Where user code runs next.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Choice {
    Translator,
    Kvm,
}

pub(crate) struct Pacing {
    spaces: [SpaceStats; GuestRam::SPACES],
    sites: Sites,
    /// The nanoseconds of a trip that ran one instruction, and of a usual one that gets little done.
    empty_trip: u64,
    trip: u64,
    /// The present burst: its site, the ticks and the count at its start, and its phase.
    site: Site,
    ticks: u64,
    start: u64,
    phase: Phase,
    /// The count at which the translator must stop, for [`Self::choose`].
    pub(crate) switch_at: u64,
    watchful_until: u64,
    /// How many blocks the translator had made at the last stay.
    blocks: u64,
}

impl Pacing {
    pub(super) fn new(empty_trip: Duration) -> Self {
        let trip = empty_trip.as_nanos() as u64;
        Self {
            spaces: [SpaceStats::new(PhysAddr(0), trip); GuestRam::SPACES],
            sites: Sites::default(),
            empty_trip: trip,
            trip,
            site: Site::default(),
            ticks: 0,
            start: 0,
            phase: Phase::InKvm,
            switch_at: 0,
            watchful_until: 0,
            blocks: 0,
        }
    }

    /// What a trip costs, in nanoseconds.
    pub(crate) fn trip(&self) -> u64 {
        self.trip
    }

    fn stats(&mut self, cpu: &Cpu) -> &mut SpaceStats {
        let (stats, root) = (&mut self.spaces[cpu.memory().space()], cpu.system().page_tables());
        if stats.root != root {
            *stats = SpaceStats::new(root, self.trip);
        }
        stats
    }

    /// Gives the translator its turn.
    #[inline]
    pub(crate) fn wait(&mut self, cpu: &Cpu, ticks: u64) {
        self.begin(Site::of(cpu), ticks, cpu.count());
        self.switch_at = cpu.count() + self.stats(cpu).kvm_threshold.min(FIRST_LOOK);
    }

    /// Whether bursts have lately been long, so that it must be told where each one starts.
    #[inline]
    pub(crate) fn is_watchful(&self, count: u64) -> bool {
        count < self.watchful_until
    }

    /// Like [`Self::wait`], for a burst from an unknown site that has run `burst` instructions.
    #[inline]
    pub(crate) fn wait_until_long(&mut self, cpu: &Cpu, ticks: u64, burst: u64) {
        self.begin(Site::default(), ticks, cpu.count().saturating_sub(burst));
        self.phase = Phase::Waiting;
        self.switch_at = self.start + self.long().min(self.stats(cpu).kvm_threshold);
    }

    /// The instructions from which a burst is long.
    fn long(&self) -> u64 {
        LONG_PER_NANOSECOND * self.trip
    }

    #[inline]
    fn begin(&mut self, site: Site, ticks: u64, start: u64) {
        if self.phase == Phase::Watched {
            self.sites.note(self.site, Outcome::Short);
        }
        (self.site, self.ticks, self.start, self.phase) = (site, ticks, start, Phase::Fresh);
    }

    /// Moves the burst to KVM at a count, whatever it is worth.
    pub(crate) fn force(&mut self, count: u64) {
        (self.switch_at, self.phase) = (count, Phase::InKvm);
    }

    /// Keeps the burst in the translator up to a count, because KVM cannot take it now.
    pub(crate) fn postpone(&mut self, count: u64) {
        (self.switch_at, self.phase) = (count, Phase::Waiting);
    }

    /// Decides, at [`Self::switch_at`]. `burst` instructions have run since the last tick.
    pub(crate) fn choose(&mut self, cpu: &Cpu, ticks: u64, burst: u64) -> Choice {
        if matches!(self.phase, Phase::Predicted | Phase::InKvm) {
            return Choice::Kvm;
        }
        if ticks != self.ticks {
            let mut site = self.site;
            site.ticks_later += ticks.wrapping_sub(self.ticks);
            self.begin(site, ticks, cpu.count().saturating_sub(burst));
        }
        let (ran, threshold) =
            (cpu.count().saturating_sub(self.start), self.stats(cpu).kvm_threshold);
        let long = self.long();
        if ran >= long {
            self.watchful_until = cpu.count() + WATCH;
        }
        if self.phase == Phase::Fresh && ran >= FIRST_LOOK {
            let expects_long = self.sites.expects_long(self.site);
            self.phase = if expects_long { Phase::Predicted } else { Phase::Watched };
        }
        if self.phase == Phase::Watched && ran >= long {
            self.sites.note(self.site, Outcome::Long);
            self.phase = Phase::Waiting;
        }
        let next_look = match self.phase {
            Phase::Predicted | Phase::InKvm => return Choice::Kvm,
            _ if ran >= threshold => {
                self.phase = Phase::InKvm;
                return Choice::Kvm;
            }
            Phase::Fresh => FIRST_LOOK,
            Phase::Watched => long,
            Phase::Waiting => threshold,
        };
        self.switch_at = self.start + next_look.min(threshold);
        Choice::Translator
    }

    /// The present burst, which is moving to KVM.
    pub(crate) fn burst(&self) -> PacedBurst {
        PacedBurst(self.site, self.phase)
    }

    /// Makes it the present one again, to learn from its stay.
    pub(crate) fn resume(&mut self, PacedBurst(site, phase): PacedBurst) {
        (self.site, self.phase) = (site, phase);
    }

    /// Learns from a stay in KVM.
    pub(crate) fn learn(&mut self, cpu: &mut Cpu, stay: Stay) {
        let Stay { nanoseconds, trips, rewriting, left } = stay;
        self.watchful_until = cpu.count() + WATCH;
        let kicked = left == Left::Kicked;
        if !kicked && nanoseconds < 2 * trips * self.empty_trip {
            self.trip = ((15 * self.trip + nanoseconds / trips) / 16).max(1);
        }
        let (trip, nanoseconds) = (self.trip, nanoseconds.saturating_sub(rewriting));
        cpu.memory_mut().note_running_elsewhere(nanoseconds.saturating_sub(trips * trip) * SPEED);
        let blocks = cpu.user_blocks_made();
        let is_cold = blocks > std::mem::replace(&mut self.blocks, blocks);
        if self.phase == Phase::Predicted {
            self.phase = Phase::InKvm;
            // A trip that maps pages does so for the bursts to come.
            match nanoseconds.saturating_sub(trips.div_ceil(2) * trip) {
                useful if 2 * useful > trip => self.sites.note(self.site, Outcome::Long),
                _ if kicked => {}
                _ => self.sites.note(self.site, Outcome::Wasted),
            }
            return;
        }
        if trips == 0 {
            return;
        }
        // The translator would have taken several times as long, and more for code that is new to it.
        let (trip, saving) = if is_cold { (trip * 5 / 6, 4) } else { (trip, 2) };
        let (saved, stats) = (saving * nanoseconds.saturating_sub(trips * trip), self.stats(cpu));
        let kvm_threshold = match saved {
            _ if saved > trip => stats.kvm_threshold * 4 / (4 + saved / trip).min(64),
            _ if kicked => stats.kvm_threshold,
            _ => stats.kvm_threshold * 3 / 2,
        };
        let highest = HIGHEST_THRESHOLD_PER_NANOSECOND * trip;
        stats.kvm_threshold =
            kvm_threshold.min(highest).max(1 + trip / NANOSECONDS_IN_LOWEST_THRESHOLD);
    }

    pub(crate) fn is_banned(&mut self, cpu: &Cpu, now: u64) -> bool {
        now < self.stats(cpu).banned_until
    }

    /// Keeps the address space out of KVM, for longer each time.
    pub(crate) fn ban(&mut self, cpu: &Cpu, now: u64) {
        let stats = self.stats(cpu);
        stats.banned_until = now + stats.next_ban;
        stats.next_ban = (stats.next_ban * 4).min(64 * FIRST_BAN);
    }
}
