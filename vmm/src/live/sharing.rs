//! Keeps threads that get in each other's way from making matters worse on workers.
//!
//! A thread whose burst had to end for the sake of another *rests* in the translator, where that costs
//! little, since such ends come in runs. If they go on, its address space goes back to turns. Each has a
//! balance for that, which time on a worker adds to and early ends take from.

use relog_cpu::{Cpu, GuestRam, PhysAddr};

/// The balance stays within this many nanoseconds of zero. At the lower end, turns begin.
const MOST_BALANCE: i64 = 30_000_000;
/// What the end of a burst costs in switches and wake-ups, in nanoseconds.
const RESTART: u64 = 150_000;
/// How long the turns last at first, and at most, in nanoseconds.
const FIRST_TURNS: u64 = 250_000_000;
const LONGEST_TURNS: u64 = 16_000_000_000;
const LONGEST_REST: u64 = 8_000_000;

/// How long a thread stays off its worker.
#[derive(Clone, Copy, Default)]
pub(super) struct Rest {
    until: u64,
    length: u64,
}

impl Rest {
    pub(super) fn lasts_at(&self, now: u64) -> bool {
        now < self.until
    }

    /// Begins one after a burst that `lasted` so many nanoseconds, and returns its length. That doubles
    /// while bursts are too short to make up for what their ends `cost`.
    pub(super) fn begin(&mut self, now: u64, lasted: u64, cost: u64) -> u64 {
        let length = if lasted < 4 * cost { 2 * self.length } else { self.length / 4 };
        self.length = length.max(cost).min(LONGEST_REST);
        self.until = now + self.length;
        self.length
    }
}

#[derive(Clone, Copy)]
struct Account {
    root: PhysAddr,
    balance: i64,
    turns_until: u64,
    next_turns: u64,
}

impl Account {
    fn new(root: PhysAddr) -> Self {
        Self { root, balance: 0, turns_until: 0, next_turns: FIRST_TURNS }
    }
}

pub(super) struct Sharing([Account; GuestRam::SPACES]);

impl Default for Sharing {
    fn default() -> Self {
        Self([Account::new(PhysAddr(0)); _])
    }
}

impl Sharing {
    fn account(&mut self, cpu: &Cpu) -> &mut Account {
        let (account, root) = (&mut self.0[cpu.memory().space()], cpu.system().page_tables());
        if account.root != root {
            *account = Account::new(root);
        }
        account
    }

    /// Whether the current address space must take turns.
    pub(super) fn takes_turns(&mut self, cpu: &Cpu, now: u64) -> bool {
        now < self.account(cpu).turns_until
    }

    /// Notes nanoseconds on a worker. In turns, they would have been shared with another vCPU.
    pub(super) fn earn(&mut self, cpu: &Cpu, nanos: u64) {
        let account = self.account(cpu);
        account.balance = account.balance.saturating_add_unsigned(nanos / 2).min(MOST_BALANCE);
        if account.balance == MOST_BALANCE {
            account.next_turns = FIRST_TURNS;
        }
    }

    /// Notes a burst that was ended early, which has cost `nanos`.
    pub(super) fn pay(&mut self, cpu: &Cpu, nanos: u64, now: u64) {
        let account = self.account(cpu);
        account.balance = account.balance.saturating_sub_unsigned(RESTART + nanos);
        if account.balance <= -MOST_BALANCE {
            tracing::debug!(space = %account.root, "threads share too much, and take turns");
            (account.balance, account.turns_until) = (0, now + account.next_turns);
            account.next_turns = (4 * account.next_turns).min(LONGEST_TURNS);
        }
    }
}
