//! When user code is worth running in KVM.
//!
//! A trip into KVM and back costs as much as tens of thousands of translated instructions. So each
//! burst of user code starts in the translator, and moves to KVM once it has outlasted its address
//! space's *patience*, which grows when such moves end soon and shrinks when they last.

use relog_cpu::{Cpu, GuestRam, PhysAddr};

const FIRST_PATIENCE: u64 = 400_000;
const PATIENCE: std::ops::RangeInclusive<u64> = 500..=8_000_000;
/// An address space that writes too much is first barred for this long, in nanoseconds.
const FIRST_BAN: u64 = 1_000_000_000;

#[derive(Clone, Copy)]
struct Habit {
    root: PhysAddr,
    patience: u64,
    banned_until: u64,
    next_ban: u64,
}

impl Habit {
    fn new(root: PhysAddr) -> Self {
        Self { root, patience: FIRST_PATIENCE, banned_until: 0, next_ban: FIRST_BAN }
    }
}

pub(super) struct Pacing {
    habits: [Habit; GuestRam::SPACES],
    /// The shortest trip so far, in nanoseconds.
    trip: u64,
    /// The count at which the present burst moves to KVM.
    pub(super) switch_at: u64,
}

impl Default for Pacing {
    fn default() -> Self {
        Self { habits: [Habit::new(PhysAddr(0)); GuestRam::SPACES], trip: 50_000, switch_at: 0 }
    }
}

impl Pacing {
    fn habit(&mut self, cpu: &Cpu) -> &mut Habit {
        let (habit, root) = (&mut self.habits[cpu.memory().space()], cpu.system().page_tables());
        if habit.root != root {
            *habit = Habit::new(root);
        }
        habit
    }

    /// Gives the translator its turn.
    pub(super) fn wait(&mut self, cpu: &Cpu) {
        self.switch_at = cpu.count() + self.habit(cpu).patience;
    }

    /// Learns from a stay in KVM of `elapsed` nanoseconds and `trips` entries, which ended by the
    /// guest's doing unless it was `kicked`.
    pub(super) fn learn(&mut self, cpu: &Cpu, elapsed: u64, trips: u64, kicked: bool) {
        if trips == 0 {
            return;
        }
        if !kicked {
            self.trip = self.trip.min(elapsed / trips).max(1);
        }
        // A usual trip takes half as long again as the shortest.
        let trip = self.trip * 3 / 2;
        let (useful, habit) = (elapsed.saturating_sub(trips * trip), self.habit(cpu));
        let patience = match useful {
            // The translator would have taken several times as long.
            _ if 2 * useful > trip => habit.patience * 4 / (4 + 2 * useful / trip).min(64),
            _ if kicked => habit.patience,
            _ => habit.patience * 3 / 2,
        };
        habit.patience = patience.clamp(*PATIENCE.start(), *PATIENCE.end());
    }

    pub(super) fn is_banned(&mut self, cpu: &Cpu, now: u64) -> bool {
        now < self.habit(cpu).banned_until
    }

    /// Keeps the address space out of KVM, for longer each time.
    pub(super) fn ban(&mut self, cpu: &Cpu, now: u64) {
        let habit = self.habit(cpu);
        habit.banned_until = now + habit.next_ban;
        habit.next_ban = (habit.next_ban * 4).min(64 * FIRST_BAN);
    }
}
