//! Bounds the pause of a landmark, which has to hash every frame that may have changed.
//!
//! Those are the frames that the sandbox can write, and the *backlog* that the translator has
//! written. While either is over the budget no burst enters KVM, and one that has been there is
//! ended at once. A backlog is worked off in turns. An address space that is too large for the
//! sandbox, or that writes as fast as the backlog shrinks, is banned from KVM for a while.

use relog_cpu::Borrower;
use relog_recording::Activity;

use super::Machine;

/// The budget in frames, and the same for a guest that has had a request within `QUIET` nanoseconds.
const MOST_FRAMES: usize = 160 << 10;
const MOST_FRAMES_WHEN_SERVING: usize = 40 << 10;
const QUIET: u64 = 1_000_000_000;
const FRAMES_IN_TURN: usize = 4096;
/// After this many nanoseconds, what has been written since a turn may be the work of others.
const TURN_MEMORY: u64 = 20_000_000;
/// The sandbox needs longer than this to get the right to write a frame, in nanoseconds.
const FASTEST_MAPPING: u64 = 150;
/// A stay in KVM is not cut shorter than this for the sake of the budget, in nanoseconds.
const SHORTEST_STAY: u64 = 2_000_000;

#[derive(Default)]
pub(super) struct LandmarkBudget {
    /// The host's time until which the guest counts as serving.
    serving_until: u64,
    /// The host's time of the last turn and the backlog before it, while that is being worked off.
    last_turn: Option<(u64, usize)>,
}

impl LandmarkBudget {
    /// Notes a request from outside.
    pub(super) fn note_request(&mut self, now: u64) {
        self.serving_until = now + QUIET;
    }
}

impl Machine {
    /// The budget, which has no limit if nothing is recorded.
    fn landmark_frames(&self, now: u64) -> usize {
        match &self.kvm {
            Some(kvm) if self.is_recording() && now < kvm.budget.serving_until => {
                MOST_FRAMES_WHEN_SERVING
            }
            Some(_) if self.is_recording() => MOST_FRAMES,
            _ => usize::MAX,
        }
    }

    pub(super) fn writable_frames(&self) -> usize {
        self.kvm.as_ref().map_or(0, |kvm| kvm.engine.writable_frames())
    }

    fn backlog(&self) -> usize {
        self.vm.cpu.memory().unhashed_frames()
    }

    pub(super) fn landmark_is_too_costly(&self, now: u64) -> bool {
        self.backlog().max(self.writable_frames()) > self.landmark_frames(now)
    }

    /// The nanoseconds in which a sandbox with so many writable frames cannot get far beyond the budget.
    pub(super) fn longest_stay(&self, now: u64, writable: usize) -> u64 {
        let room = self.landmark_frames(now).saturating_sub(writable);
        (room as u64).saturating_mul(FASTEST_MAPPING).max(SHORTEST_STAY)
    }

    /// Bans the current address space from KVM if its worker, which has just landed, is over the budget.
    pub(super) fn keep_worker_cheap(&mut self, worker: Borrower, now: u64) {
        let most = self.landmark_frames(now);
        let (Some(kvm), Some(parallel)) = (&mut self.kvm, &mut self.parallel) else { return };
        if parallel.workers.idle_engine(worker).is_some_and(|it| it.writable_frames() > most) {
            parallel.workers.clear(worker, self.vm.cpu.memory_mut());
            kvm.pacing.ban(&self.vm.cpu, now);
        }
    }

    /// Takes one step towards the budget, for an address space that would enter KVM.
    pub(super) fn keep_landmarks_cheap(&mut self, now: u64) {
        if self.lasting_obstacle(now).is_some() {
            return;
        }
        let (most, backlog) = (self.landmark_frames(now), self.backlog());
        let (Some(kvm), cpu) = (&mut self.kvm, &mut self.vm.cpu) else { return };
        let last_turn = kvm.budget.last_turn.take().filter(|&(time, _)| now < time + TURN_MEMORY);
        if kvm.engine.writable_frames() > most {
            kvm.engine.forget_space(cpu.memory_mut());
            return kvm.pacing.ban(cpu, now);
        }
        if backlog <= most {
            return;
        }
        if last_turn.is_some_and(|(_, before)| backlog + FRAMES_IN_TURN / 2 > before) {
            return kvm.pacing.ban(cpu, now);
        }
        kvm.budget.last_turn = Some((now, backlog));
        self.spend_on(Activity::Checks, |this| {
            this.vm.cpu.memory_mut().hash_ahead(FRAMES_IN_TURN);
        });
    }
}
