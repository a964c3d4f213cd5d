//! Decides whose turn it is, among several vCPUs. Each switch is logged, so any choice would replay.
//!
//! The vCPUs that have work share the host's time evenly, and one that wakes gets a head start. One
//! that runs `pause` is waiting for another, and *lends* its turn: briefly, since most such waits are
//! for the answer to an IPI, and for twice as long each time that that was not enough.
//!
//! Under `--chaos`, turns have random lengths and go to random vCPUs, and `holds` keeps some waiting.

use std::time::Duration;

use relog_cpu::{StartupError, Trap};
use relog_devices::Standby;
use relog_machine::event::Action;

use super::Machine;
use super::holds::{Holds, Thread};

/// A vCPU's turn ends when it is this far ahead of another, in nanoseconds.
const LEAD: u64 = 2_000_000;
const HEAD_START: u64 = 2 * LEAD;
/// But not before this many instructions or nanoseconds. One that has woken another often has more for
/// it, and then sleeps.
const SHORTEST_TURN: u64 = 800_000;
const SHORTEST_TURN_TIME: u64 = 1_000_000;
/// The first and the longest loan, in instructions.
const FIRST_LOAN: u64 = 2_000;
const LONGEST_LOAN: u64 = 1_000_000;
/// The binary logarithm of the longest turn of a random length.
const RANDOM_TURN_BITS: u32 = 20;

#[derive(Clone, Default)]
struct Share {
    /// The nanoseconds that the vCPU has had, or has slept through.
    used: u64,
    /// The count at which its last turn began.
    began: u64,
    /// The length of its last loan.
    loan: u64,
    /// The thread that it left in user mode.
    thread: Option<Thread>,
    has_failed_to_start: bool,
}

pub(super) struct Turns {
    shares: Vec<Share>,
    /// The host's times at which the present turn began, and up to which it has been charged for.
    began: u64,
    charged: u64,
    /// The count at which it ends whatever the shares are, if it is a loan or has a random length.
    fixed_end: Option<u64>,
    pub(super) end: TurnEnd,
    /// Whether the last instruction was `pause`.
    pub(super) has_paused: bool,
}

/// When the present turn needs another look. Unless it is open, no burst moves to the main thread's KVM.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TurnEnd {
    Open,
    /// When the translator next hands back.
    Soon,
    /// At exactly this count.
    At(u64),
}

/// What came of a look at the vCPUs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    GoesOn,
    /// There was a switch or a wait, so the run loop starts over.
    Interrupted,
}

impl Turns {
    pub(super) fn new(cpus: u8) -> Self {
        let shares = vec![Share::default(); cpus.into()];
        Self {
            shares,
            began: 0,
            charged: 0,
            fixed_end: None,
            end: TurnEnd::Open,
            has_paused: false,
        }
    }

    fn share(&mut self, vcpu: u8) -> &mut Share {
        &mut self.shares[usize::from(vcpu)]
    }
}

impl Machine {
    /// Passes the turn on, if it is time to.
    #[inline]
    pub(super) fn take_turns(&mut self, now: u64) -> Turn {
        if self.turns.shares.len() == 1 && self.holds.is_none() {
            return Turn::GoesOn;
        }
        self.turns.end = TurnEnd::Open;
        // A burst that has been in KVM has no position until a timer ends it.
        if self.uncounted().is_some() {
            return Turn::GoesOn;
        }
        if !self.vm.cpu.is_settled() {
            self.turns.end = TurnEnd::At(self.vm.cpu.count() + 1);
            return Turn::GoesOn;
        }
        self.look_at_vcpus(now)
    }

    fn look_at_vcpus(&mut self, now: u64) -> Turn {
        let (running, is_interrupted) = (self.vm.running(), self.vm.interrupt_is_due());
        self.start_vcpus();
        self.holds.iter_mut().for_each(|holds| holds.expire(now));
        let turns = &mut self.turns;
        turns.share(running).used += now.saturating_sub(std::mem::replace(&mut turns.charged, now));
        let has_paused = std::mem::take(&mut turns.has_paused);

        let is_held = self.is_held(Thread::running(&self.vm.cpu));
        let is_blocked = !is_interrupted && (self.vm.halted || is_held);
        let ready = self.ready_vcpus();
        if let Some(holds) = &mut self.holds {
            holds.prepare(&mut self.vm.cpu, now, ready != 0);
        }
        if ready == 0 {
            return self.go_on_alone(now, is_blocked, has_paused);
        }
        let ready = (0..u16::BITS as u8).filter(move |vcpu| ready >> vcpu & 1 != 0);
        if has_paused {
            return self.lend_turn(now, ready);
        }
        let next = if self.holds.is_some() || self.vm.chaos.is_some() {
            self.choose_at_random(is_blocked, ready)
        } else {
            self.choose_fairly(now, is_blocked, ready)
        };
        next.map_or(Turn::GoesOn, |next| self.switch_to(now, next))
    }

    /// The other vCPUs that have work and are not away, one bit each.
    pub(super) fn ready_vcpus(&self) -> u16 {
        let processors = self.vm.board.processors();
        let has_work = |&vcpu: &u8| match processors.standby(vcpu) {
            Some(Standby::Ready) if !self.is_held(self.turns.shares[usize::from(vcpu)].thread) => {
                true
            }
            Some(Standby::Ready | Standby::Halted | Standby::Stopped) => processors.is_called(vcpu),
            Some(Standby::Reset | Standby::Starting(_)) | None => false,
        };
        let at_home = processors.others().filter(|&vcpu| !self.is_away(vcpu));
        at_home.filter(has_work).fold(0, |all, vcpu| all | 1 << vcpu)
    }

    /// A vCPU that can take the turn from one that has gone away: one with work, or else one that idles.
    pub(super) fn vcpu_at_home(&self) -> Option<u8> {
        let (processors, ready) = (self.vm.board.processors(), self.ready_vcpus());
        let with_work = processors.others().filter(|vcpu| ready >> vcpu & 1 != 0);
        let idles = |&vcpu: &u8| processors.standby(vcpu) == Some(Standby::Halted);
        let least_served = with_work.min_by_key(|&vcpu| self.turns.shares[usize::from(vcpu)].used);
        least_served.or_else(|| processors.others().find(idles))
    }

    /// Whether the kernel spins, and no vCPU at home has been able to end that.
    pub(super) fn waits_for_an_answer(&self) -> bool {
        let has_lent_in_vain =
            self.turns.shares[usize::from(self.vm.running())].loan > 2 * FIRST_LOAN;
        self.turns.has_paused && !self.vm.is_user() && (self.ready_vcpus() == 0 || has_lent_in_vain)
    }

    /// Gives the turn to a vCPU that has been away. Like one that wakes, it has a head start.
    pub(super) fn welcome_back(&mut self, now: u64, vcpu: u8) {
        let foremost = self.turns.shares.iter().map(|share| share.used).max().unwrap_or(0);
        let share = self.turns.share(vcpu);
        share.used = share.used.max(foremost.saturating_sub(HEAD_START));
        self.turns.charged = now;
        if vcpu != self.vm.running() {
            self.switch_to(now, vcpu);
        }
    }

    fn is_held(&self, thread: Option<Thread>) -> bool {
        self.holds.as_ref().zip(thread).is_some_and(|(holds, thread)| holds.has(thread))
    }

    /// Whether every vCPU has halted for good, or has never started.
    pub(super) fn is_stopped_for_good(&self) -> bool {
        let processors = self.vm.board.processors();
        let is_off =
            |vcpu| !matches!(processors.standby(vcpu), Some(Standby::Ready | Standby::Halted));
        self.vm.standby() == Standby::Stopped && processors.others().all(is_off)
    }

    fn start_vcpus(&mut self) {
        for vcpu in self.vm.board.processors().others() {
            if !matches!(self.vm.board.processors().standby(vcpu), Some(Standby::Starting(_))) {
                self.turns.share(vcpu).has_failed_to_start = false;
            } else if !self.turns.share(vcpu).has_failed_to_start {
                self.start_vcpu(vcpu);
            }
        }
    }

    #[cold]
    fn start_vcpu(&mut self, vcpu: u8) {
        match self.vm.obstacle_to_start(vcpu) {
            None => {
                self.act(Action::Start(vcpu));
                let used = self.turns.share(self.vm.running()).used.saturating_sub(HEAD_START);
                *self.turns.share(vcpu) = Share { used, ..Share::default() };
            }
            Some(StartupError::Busy) => {}
            Some(error @ StartupError::Unsupported(_)) => {
                tracing::warn!("vCPU {vcpu} stays offline: {error}");
                self.turns.share(vcpu).has_failed_to_start = true;
            }
        }
    }

    /// No other vCPU has work. If this one has none either, a hold ends or is waited out.
    fn go_on_alone(&mut self, now: u64, is_blocked: bool, has_paused: bool) -> Turn {
        let (until, spins) =
            (self.timer_due().min(self.next_duty()), has_paused && self.vm.is_user());
        let Some(holds) = self.holds.as_mut().filter(|_| is_blocked || spins) else {
            return Turn::GoesOn;
        };
        if holds.release_one() {
            return Turn::Interrupted;
        }
        if is_blocked && !self.vm.halted {
            self.account.switch(now, None);
            self.alarm.sleep(Duration::from_nanos(until.min(holds.next_end()).saturating_sub(now)));
            return Turn::Interrupted;
        }
        Turn::GoesOn
    }

    /// The vCPU that has waited longest gets the loan, so that each gets one in the end.
    fn lend_turn(&mut self, now: u64, ready: impl Iterator<Item = u8>) -> Turn {
        let (count, turns) = (self.vm.cpu.count(), &mut self.turns);
        let Some(next) = ready.min_by_key(|&vcpu| turns.shares[usize::from(vcpu)].began) else {
            return Turn::GoesOn;
        };
        let lender = turns.share(self.vm.board.processors().running());
        let has_only_spun = count - lender.began < FIRST_LOAN / 10;
        let loan = if has_only_spun { 2 * lender.loan } else { 0 }.clamp(FIRST_LOAN, LONGEST_LOAN);
        lender.loan = loan;
        self.switch_to(now, next);
        self.turns.fixed_end = Some(count + loan);
        Turn::Interrupted
    }

    fn choose_fairly(
        &mut self,
        now: u64,
        is_blocked: bool,
        ready: impl Iterator<Item = u8> + Clone,
    ) -> Option<u8> {
        let (count, turns, processors) =
            (self.vm.cpu.count(), &mut self.turns, self.vm.board.processors());
        let Share { used, began, .. } = *turns.share(processors.running());
        for woken in ready.clone().filter(|&vcpu| processors.standby(vcpu) != Some(Standby::Ready))
        {
            let share = turns.share(woken);
            share.used = share.used.max(used.saturating_sub(HEAD_START));
        }
        let next = ready.min_by_key(|&vcpu| turns.shares[usize::from(vcpu)].used)?;
        let lead = used.saturating_sub(turns.share(next).used);
        let end = match turns.fixed_end {
            _ if is_blocked => 0,
            Some(end) => end,
            None if lead < LEAD => return None,
            None if now > turns.began + SHORTEST_TURN_TIME => 0,
            None => began + SHORTEST_TURN,
        };
        if count < end {
            turns.end = turns.fixed_end.map_or(TurnEnd::Soon, TurnEnd::At);
            return None;
        }
        // A borrower that is owed more than the lender keeps the turn.
        let keeps_turn = turns.fixed_end.take().is_some() && used + LEAD < turns.share(next).used;
        (is_blocked || !keeps_turn).then_some(next)
    }

    fn choose_at_random(
        &mut self,
        is_blocked: bool,
        ready: impl Iterator<Item = u8>,
    ) -> Option<u8> {
        let count = self.vm.cpu.count();
        let mut draw = |bits| match (&mut self.holds, &mut self.vm.chaos) {
            (Some(holds), _) => holds.up_to(bits),
            (None, chaos) => chaos.as_mut().map_or(1, |chaos| chaos.up_to(bits)),
        };
        let end = *self.turns.fixed_end.get_or_insert_with(|| count + draw(RANDOM_TURN_BITS));
        if count < end && !is_blocked {
            self.turns.end = TurnEnd::At(end);
            return None;
        }
        ready.max_by_key(|_| draw(u32::BITS))
    }

    pub(super) fn switch_to(&mut self, now: u64, next: u8) -> Turn {
        self.turns.share(self.vm.running()).thread = Thread::running(&self.vm.cpu);
        self.act(Action::Switch(next));
        self.enter(Trap::Switch(next));
        (self.turns.began, self.turns.fixed_end) = (now, None);
        self.turns.share(next).began = self.vm.cpu.count();
        if self.vm.is_user() {
            self.start_in_translator();
        }
        Turn::Interrupted
    }

    /// From now on, schedules so as to provoke races.
    ///
    /// # Panics
    ///
    /// After [`Self::run_in_parallel`].
    pub fn provoke_races(&mut self, seed: u64) {
        assert!(self.parallel.is_none(), "races are provoked in turns");
        self.holds = Some(Holds::new(seed, self.now()));
    }
}
