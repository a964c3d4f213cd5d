//! Runs the long bursts of several vCPUs at once, and logs them as turns.
//!
//! A vCPU whose burst has gone to a [worker](crate::kvm::Workers) is *away*. To the machine and its log
//! it only waits for its turn, where the burst departed. When the burst lands, the log gets all of it:
//!
//! ```text
//!  main thread   vCPU 0 --+-- vCPU 1 -------------+-- vCPU 0's kernel --
//!                 departs |                       | lands
//!  worker                 +---- vCPU 0's burst ---+
//!
//!  the log       vCPU 0 -- Switch -- vCPU 1 -- Switch, Defer -- vCPU 0's burst -- vCPU 0's kernel --
//! ```
//!
//! # Invariants
//!
//! 1. **Nothing happens to a vCPU that is away.** It runs nothing and takes no interrupt. While it still
//!    has the turn, nothing is logged but the switch away from it.
//! 2. **A landing ends its burst**, at a tick (see `landing`). So while any vCPU is away, the running one
//!    is at a counted position, and can give up its turn at any instruction.
//! 3. **Nothing conflicts with a burst that is away.** The processor respects its claims, and devices
//!    wait for it. Checks, checkpoints and the main thread's own sandbox wait until all are back.

use std::sync::Arc;
use std::time::Duration;

use relog_cpu::{Borrower, Borrowers, Contention, Right, Unobserved};

use super::Machine;
use super::holds::Thread;
use super::sharing::{Rest, Sharing};
use super::turns::{Turn, TurnEnd};
use crate::Error;
use crate::kvm::{PacedBurst, Workers};

/// A worker stays with its thread for this many nanoseconds after a burst. Another would have to map
/// all its pages afresh.
const TENURE: u64 = 50_000_000;

pub(super) struct Parallel {
    pub(super) workers: Workers,
    /// How many there may be.
    most: usize,
    tenants: Vec<Tenant>,
    away: Vec<Away>,
    pub(super) sharing: Sharing,
    /// Why a landing failed.
    failure: Option<Error>,
}

/// The thread whose pages a worker holds.
#[derive(Clone, Copy)]
struct Tenant {
    worker: Borrower,
    thread: Thread,
    /// The host's time of its last departure.
    departed: u64,
    rest: Rest,
}

impl Tenant {
    fn new(worker: Borrower, thread: Thread, now: u64) -> Self {
        Self { worker, thread, departed: now, rest: Rest::default() }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Away {
    pub(super) vcpu: u8,
    pub(super) worker: Borrower,
    pub(super) paced: PacedBurst,
    /// The host's times at which it departed, and at which input has waited long enough for it.
    departed: u64,
    wanted_at: u64,
}

/// Where a burst goes that is long enough for KVM.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    MainThread,
    Worker(Borrower),
    /// It stays in the translator for now.
    Nowhere,
}

impl Machine {
    /// Lets vCPUs run user code at the same time, if the host has KVM and several cores.
    pub fn run_in_parallel(&mut self) {
        let cpus = usize::from(self.vm.board.processors().count());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        if cpus.min(cores) == 1 || self.kvm.is_none() || self.audit.is_some() {
            return;
        }
        let alarm = self.alarm.clone();
        self.parallel = Some(Box::new(Parallel {
            workers: Workers::new(Arc::new(move || alarm.ring())),
            most: Workers::MOST.min(2 * cpus),
            tenants: Vec::new(),
            away: Vec::new(),
            sharing: Sharing::default(),
            failure: None,
        }));
    }

    /// The workers of the vCPUs that are away.
    #[inline]
    pub(super) fn busy_workers(&self) -> Borrowers {
        self.vm.cpu.memory().enforced_claims()
    }

    fn away(&self) -> impl Iterator<Item = &Away> {
        self.parallel.iter().flat_map(|parallel| &parallel.away)
    }

    pub(super) fn is_away(&self, vcpu: u8) -> bool {
        self.away().any(|away| away.vcpu == vcpu)
    }

    /// The host's time at which input next needs a vCPU back.
    pub(super) fn next_recall(&self) -> u64 {
        self.away().map(|away| away.wanted_at).min().unwrap_or(u64::MAX)
    }

    /// Chooses for the running vCPU's burst, which has not been in KVM.
    pub(super) fn route(&mut self, now: u64) -> Route {
        let is_alone = self.busy_workers().is_empty();
        let has_company = !is_alone || self.ready_vcpus() != 0;
        let is_checkpoint_due =
            self.writer.as_ref().is_some_and(|it| it.checkpoint_is_due(self.vm.time()));
        let worker = (has_company && !is_checkpoint_due).then(|| self.choose_worker(now)).flatten();
        match worker {
            Some(tenant) if tenant.rest.lasts_at(now) => Route::Nowhere,
            Some(tenant) => Route::Worker(tenant.worker),
            None if is_alone && self.turns.end == TurnEnd::Open => Route::MainThread,
            None => Route::Nowhere,
        }
    }

    /// The running thread's worker, a new one, or the one that has been idle longest.
    fn choose_worker(&mut self, now: u64) -> Option<Tenant> {
        let (busy, cpu) = (self.busy_workers(), &mut self.vm.cpu);
        let (parallel, thread) = self.parallel.as_deref_mut().zip(Thread::running(cpu))?;
        if parallel.sharing.takes_turns(cpu, now) {
            return None;
        }
        let is_idle = |tenant: &&mut Tenant| !busy.contains(tenant.worker);
        if let Some(own) =
            parallel.tenants.iter_mut().filter(is_idle).find(|it| it.thread == thread)
        {
            own.departed = now;
            return Some(*own);
        }
        if parallel.tenants.len() < parallel.most {
            match parallel.workers.add(cpu) {
                Ok(worker) => {
                    parallel.tenants.push(Tenant::new(worker, thread, now));
                    return parallel.tenants.last().copied();
                }
                Err(error) => {
                    tracing::warn!("no more vCPUs will run at once: {error}");
                    parallel.most = parallel.tenants.len();
                }
            }
        }
        let oldest = parallel.tenants.iter_mut().filter(is_idle).min_by_key(|it| it.departed)?;
        if now < oldest.departed + TENURE && self.vm.chaos.is_none() {
            return None;
        }
        parallel.workers.clear(oldest.worker, cpu.memory_mut());
        *oldest = Tenant::new(oldest.worker, thread, now);
        Some(*oldest)
    }

    /// Sends the running vCPU away, unless KVM may not run its code.
    pub(super) fn depart(&mut self, worker: Borrower, now: u64) -> Result<(), Error> {
        let engine = self.parallel.as_mut().and_then(|it| it.workers.idle_engine(worker));
        let writable = engine.map_or(0, |engine| engine.writable_frames());
        let mut wait =
            self.timer_deadline(now).saturating_sub(now).min(self.longest_stay(now, writable));
        let (Some(parallel), Some(kvm)) = (&mut self.parallel, &self.kvm) else { return Ok(()) };
        if let Some((chaos, engine)) =
            self.vm.chaos.as_mut().zip(parallel.workers.idle_engine(worker))
        {
            wait = wait.min(20_000 + chaos.up_to(24));
            if chaos.one_in(500) {
                engine.forget_everything(self.vm.cpu.memory_mut())?;
            }
        }
        let until = self.epoch + Duration::from_nanos(now + wait);
        if !parallel.workers.depart(worker, &mut self.vm.cpu, until)? {
            self.stay_out_of_kvm();
            return Ok(());
        }
        let (vcpu, paced) = (self.vm.running(), kvm.pacing.burst());
        parallel.away.push(Away { vcpu, worker, paced, departed: now, wanted_at: u64::MAX });
        Ok(())
    }

    /// Lands the bursts that have ended or must end, and finds the main thread a vCPU that is not away.
    #[inline]
    pub(super) fn tend_workers(&mut self, now: u64) -> Result<Turn, Error> {
        let Some(parallel) = &mut self.parallel else { return Ok(Turn::GoesOn) };
        if let Some(failure) = parallel.failure.take() {
            return Err(failure);
        }
        match self.vm.cpu.memory().trespass() {
            Some(frame) => Err(Error::Trespass(frame.address())),
            None if parallel.away.is_empty() => Ok(Turn::GoesOn),
            None => self.look_at_workers(now),
        }
    }

    fn look_at_workers(&mut self, now: u64) -> Result<Turn, Error> {
        // An interrupt shadow lasts one instruction, and `hlt` needs it.
        if !self.vm.cpu.is_settled() {
            return Ok(Turn::GoesOn);
        }
        let Some(parallel) = &mut self.parallel else { return Ok(Turn::GoesOn) };
        let ended = parallel.workers.tend(&mut self.vm.cpu)?;
        if now >= self.next_duty() || self.alarm.is_stopped() {
            self.land_all(self.busy_workers());
            return Ok(Turn::Interrupted);
        }
        let wanted = self.away().find(|away| now >= away.wanted_at).map(|away| away.worker);
        if let Some(worker) = ended.iter().next().or(wanted) {
            self.land_all(worker.into());
            return Ok(Turn::Interrupted);
        }
        if self.waits_for_an_answer() {
            let processors = self.vm.board.processors();
            let called = self.away().filter(|away| processors.is_called(away.vcpu));
            self.make_way(called.map(|away| away.worker).collect());
        }
        if !self.is_away(self.vm.running()) {
            return Ok(Turn::GoesOn);
        }
        match self.vcpu_at_home() {
            Some(vcpu) => _ = self.switch_to(now, vcpu),
            None => self.wait_for_workers(now),
        }
        Ok(Turn::Interrupted)
    }

    /// Every vCPU is away, so input needs one of them back.
    fn wait_for_workers(&mut self, now: u64) {
        if self.held.is_none() {
            self.held = self.host.poll(&self.vm.board);
        }
        if self.held.is_some() {
            let first = self.away().map(|away| away.vcpu).next();
            self.hurry(|vcpu| Some(vcpu) == first);
        }
        self.account.switch(now, None);
        let until = self.next_recall().min(self.next_duty());
        self.alarm.sleep(Duration::from_nanos(until.saturating_sub(now)));
    }

    /// Bounds how long input waits for the vCPUs that it has been sent to.
    pub(super) fn hurry_called_vcpus(&mut self) {
        let processors = self.vm.board.processors();
        let called: Vec<_> = processors.others().filter(|&it| processors.is_called(it)).collect();
        self.hurry(|vcpu| called.contains(&vcpu));
    }

    fn hurry(&mut self, is_wanted: impl Fn(u8) -> bool) {
        let wait = self.input_wait();
        let all = self.parallel.iter_mut().flat_map(|parallel| &mut parallel.away);
        for away in all.filter(|away| is_wanted(away.vcpu)) {
            away.wanted_at = away.wanted_at.min(away.departed + wait);
        }
    }

    /// Lands the bursts of these workers. The turn is left with the last.
    fn land_all(&mut self, workers: Borrowers) {
        self.land_each(workers, |_, _, _| {});
    }

    /// The same for bursts that stand in the running vCPU's way. It then has the turn again.
    fn make_way(&mut self, workers: Borrowers) {
        if workers.is_empty() {
            return;
        }
        let running = self.vm.running();
        self.land_each(workers, Self::pay_for_early_end);
        self.switch_to(self.now(), running);
    }

    /// Charges the running vCPU's address space for a burst that had to end for the sake of others, and
    /// whose landing began at the host's time `ended`.
    pub(super) fn pay_for_early_end(&mut self, away: Away, ended: u64) {
        let now = self.now();
        let Some((parallel, kvm)) = self.parallel.as_mut().zip(self.kvm.as_ref()) else { return };
        let cost = kvm.pacing.trip() + now - ended;
        let tenant = parallel.tenants.iter_mut().find(|tenant| tenant.worker == away.worker);
        let rest = tenant.map_or(0, |it| it.rest.begin(now, ended - away.departed, cost));
        // The translator gets something done meanwhile.
        parallel.sharing.pay(&self.vm.cpu, cost + rest / 4, now);
    }

    /// Calls `landed` after each landing, with the host's time at its start.
    fn land_each(&mut self, workers: Borrowers, landed: impl Fn(&mut Self, Away, u64)) {
        let Some(parallel) = &mut self.parallel else { return };
        workers.iter().for_each(|worker| parallel.workers.kick(worker));
        let mut all: Vec<_> =
            parallel.away.iter().filter(|it| workers.contains(it.worker)).copied().collect();
        // One that still has the turn must not lose it first, or it would take two switches.
        all.sort_by_key(|away| away.vcpu != self.vm.running());
        for away in all {
            let began = self.now();
            let landing = self.land(away);
            let Some(parallel) = &mut self.parallel else { return };
            parallel.away.retain(|other| other.worker != away.worker);
            parallel.failure = parallel.failure.take().or(landing.err());
            landed(self, away, began);
        }
    }

    /// Lands the bursts that the devices could conflict with, and says whether there were any.
    pub(super) fn make_way_for_devices(&mut self) -> Turn {
        let busy = self.busy_workers();
        if busy.is_empty() {
            return Turn::GoesOn;
        }
        let memory = self.vm.cpu.memory_mut();
        let reach = self.vm.board.reach(&memory.lend_to_devices(&mut Unobserved));
        let pages = reach.iter().flat_map(|range| range.start.pieces(range.length as usize));
        let claims =
            pages.map(|(at, _)| (at.frame(), memory.rivals(at.frame(), Right::Write) & busy));
        let claims: Vec<_> = claims.filter(|(_, rivals)| !rivals.is_empty()).collect();
        let Some(&(frame, _)) = claims.first() else { return Turn::GoesOn };
        let rivals = claims.iter().fold(Borrowers::NONE, |all, &(_, rivals)| all | rivals);
        self.settle(Contention::Frame(frame, rivals));
        Turn::Interrupted
    }

    /// Clears the way for the running vCPU's next instruction, which has been stopped.
    #[cold]
    pub(super) fn settle(&mut self, contention: Contention) {
        tracing::trace!(?contention, rip = format_args!("{:#x}", self.vm.cpu.registers().rip));
        match contention {
            Contention::Frame(frame, rivals) => {
                self.make_way(rivals);
                let Some(parallel) = &mut self.parallel else { return };
                for rival in rivals.iter() {
                    parallel.workers.take_from(rival, frame, self.vm.cpu.memory_mut());
                }
            }
            Contention::Trap => self.make_way(self.busy_workers()),
            Contention::Device => {
                if self.make_way_for_devices() == Turn::GoesOn {
                    self.vm.cpu.memory_mut().allow_devices(true);
                    let exit = self.vm.step(&mut Unobserved);
                    self.vm.cpu.memory_mut().allow_devices(false);
                    self.handle(exit);
                }
            }
        }
    }
}
