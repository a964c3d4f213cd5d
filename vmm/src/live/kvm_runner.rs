//! Runs bursts of user code in KVM, and bounds how long the outside world waits for one to end.
//!
//! Most interrupts wait for the next system call or fault, where the position is known for free.
//! Forcing one in takes a landmark, whose cost grows with the memory that the burst can write.

use std::time::Duration;

use relog_cpu::Trap;
use relog_machine::event::MAX_BURST;
use relog_recording::Obstacle;

use super::Machine;
use super::landmark_budget::LandmarkBudget;
use super::parallel::Route;
use crate::Error;
use crate::kvm::{Choice, Engine, Left, Pacing};

const MILLISECOND: u64 = 1_000_000;
/// No burst goes longer without a tick.
const LONGEST_BURST: u64 = 100 * MILLISECOND;
// KVM counts nothing, so only this time keeps a burst within the format's limit. That must hold for
// a processor that runs 14 instructions a cycle at 6 GHz.
const _: () = assert!(LONGEST_BURST * 14 * 6 < MAX_BURST);
/// A timer waits for this many times the last landmark's cost, and at least `TIMER_WAIT`.
const TIMER_WAIT_IN_LANDMARKS: u64 = 16;
const TIMER_WAIT: u64 = 8 * MILLISECOND;
/// Input waits until the burst has run for a few times that cost, and at most `INPUT_WAIT`.
const INPUT_WAIT_IN_LANDMARKS: u64 = 4;
const INPUT_WAIT: u64 = 6 * MILLISECOND;

pub(super) struct KvmRunner {
    pub(super) engine: Engine,
    pub(super) pacing: Pacing,
    /// The burst that KVM last ran part of.
    burst: Burst,
    /// What the last landmark cost, in nanoseconds.
    pub(super) landmark_cost: u64,
    pub(super) budget: LandmarkBudget,
}

#[derive(Clone, Copy, Default)]
struct Burst {
    ticks: Option<u64>,
    /// The host's time at which it first entered KVM.
    began: u64,
    /// Its nanoseconds there.
    nanos: u64,
}

impl KvmRunner {
    pub(super) fn new((engine, pacing): (Engine, Pacing)) -> Self {
        Self {
            engine,
            pacing,
            burst: Burst::default(),
            landmark_cost: 0,
            budget: LandmarkBudget::default(),
        }
    }
}

impl Machine {
    /// The nanoseconds that the present burst has had in KVM, if it has been there.
    pub(super) fn uncounted(&self) -> Option<u64> {
        let burst = self.kvm.as_ref()?.burst;
        (burst.ticks == Some(self.vm.ticks())).then_some(burst.nanos)
    }

    /// The host's time at which a burst that has been in KVM is ended by force.
    pub(super) fn burst_deadline(&self) -> u64 {
        let Some(KvmRunner { burst, .. }) = self.kvm else { return 0 };
        let input = self.held.as_ref().map_or(u64::MAX, |_| burst.began + self.input_wait());
        let duty = self.next_duty().max(burst.began + TIMER_WAIT);
        self.timer_deadline(burst.began).min(input).min(duty)
    }

    /// The same for the sake of timers alone, for a burst that began at the host's time `began`.
    pub(super) fn timer_deadline(&self, began: u64) -> u64 {
        let wait = TIMER_WAIT.max(TIMER_WAIT_IN_LANDMARKS * self.landmark_cost());
        let timer = self.vm.board.deadline().unwrap_or(u64::MAX);
        timer.saturating_add(wait).min(began + LONGEST_BURST)
    }

    /// The nanoseconds from a burst's start for which input waits.
    pub(super) fn input_wait(&self) -> u64 {
        INPUT_WAIT.min(INPUT_WAIT_IN_LANDMARKS * self.landmark_cost())
    }

    fn landmark_cost(&self) -> u64 {
        self.kvm.as_ref().map_or(0, |kvm| kvm.landmark_cost)
    }

    /// What keeps the current address space out of KVM, however long its bursts are.
    pub(super) fn lasting_obstacle(&mut self, now: u64) -> Option<Obstacle> {
        let Some(kvm) = &mut self.kvm else { return Some(Obstacle::NoKvm) };
        if kvm.pacing.is_banned(&self.vm.cpu, now) {
            return Some(Obstacle::LargeWrites);
        }
        self.is_braked().then_some(Obstacle::Checkpoint)
    }

    fn obstacle_to_entry(&mut self, now: u64) -> Option<Obstacle> {
        if !Engine::accepts(&self.vm.cpu) {
            return Some(Obstacle::State);
        }
        let too_costly = self.landmark_is_too_costly(now);
        self.lasting_obstacle(now).or(too_costly.then_some(Obstacle::LargeWrites))
    }

    /// Asks the pacing, once user code has come to the count that it named.
    pub(super) fn choose_engine(&mut self) -> Choice {
        let Some(kvm) = &mut self.kvm else { return Choice::Translator };
        kvm.pacing.choose(&self.vm.cpu, self.vm.ticks(), self.vm.burst())
    }

    /// Gives KVM a turn at user code.
    pub(super) fn run_in_kvm(&mut self) -> Result<(), Error> {
        let (start, fresh) = (self.now(), self.uncounted().is_none());
        self.keep_landmarks_cheap(start);
        let obstacle = self.obstacle_to_entry(start);
        let route = match obstacle {
            Some(obstacle) => {
                self.account.obstacle = obstacle;
                Route::Nowhere
            }
            None if fresh => self.route(start),
            None => Route::MainThread,
        };
        let (Some(kvm), cpu) = (&mut self.kvm, &mut self.vm.cpu) else { return Ok(()) };
        match route {
            Route::MainThread => {}
            Route::Worker(worker) => return self.depart(worker, start),
            Route::Nowhere => {
                kvm.pacing.postpone(cpu.count() + super::QUANTUM);
                return Ok(());
            }
        }
        if fresh {
            kvm.burst = Burst { ticks: Some(self.vm.ticks()), began: start, nanos: 0 };
            if let Some(audit) = &mut self.audit {
                audit.begin_burst(&mut self.vm.cpu);
            }
        }

        let longest = self.longest_stay(start, self.writable_frames());
        let mut wait = self.burst_deadline().saturating_sub(start).min(longest);
        let (Some(kvm), cpu) = (&mut self.kvm, &mut self.vm.cpu) else { return Ok(()) };
        if let Some(chaos) = &mut self.vm.chaos {
            wait = wait.min(20_000 + chaos.up_to(24));
            if chaos.one_in(500) {
                kvm.engine.forget_everything(cpu.memory_mut())?;
            }
        }
        let until = self.epoch + Duration::from_nanos(start + wait);
        let rung = || self.alarm.has_rung();
        let stay = self.alarm.kicking(kvm.engine.kicker(), || kvm.engine.run(cpu, until, &rung))?;

        kvm.burst.nanos += (self.epoch.elapsed().as_nanos() as u64).saturating_sub(start);
        kvm.burst.ticks = kvm.burst.ticks.filter(|_| !fresh || stay.trips > 0);
        kvm.pacing.learn(cpu, stay);
        match stay.left {
            Left::Syscall => self.enter(Trap::Syscall),
            Left::Kicked if self.vm.chaos.is_none() => {}
            Left::Kicked => self.start_in_translator(),
            Left::Stuck => self.stay_out_of_kvm(),
        }
        Ok(())
    }

    /// Leaves code that KVM could not run to the translator.
    pub(super) fn stay_out_of_kvm(&mut self) {
        self.start_in_translator();
        self.account.obstacle = Obstacle::Code;
    }

    /// Lets the translator run user code for a while before KVM may.
    pub(super) fn start_in_translator(&mut self) {
        let Some(kvm) = &mut self.kvm else { return };
        kvm.pacing.wait(&self.vm.cpu, self.vm.ticks());
        self.keep_in_translator();
    }

    /// The same for a burst whose start was not seen.
    pub(super) fn go_on_in_translator(&mut self) {
        let Some(kvm) = &mut self.kvm else { return };
        kvm.pacing.wait_until_long(&self.vm.cpu, self.vm.ticks(), self.vm.burst());
        self.keep_in_translator();
    }

    fn keep_in_translator(&mut self) {
        self.account.obstacle = Obstacle::ShortBursts;
        if let Some((kvm, chaos)) = self.kvm.as_mut().zip(self.vm.chaos.as_mut()) {
            kvm.pacing.force(self.vm.cpu.count() + chaos.up_to(22));
        }
    }
}
