//! The one door for nondeterminism: whatever reaches the machine from outside is logged here.

use std::ops::ControlFlow;

use relog_cpu::{Exit, LandmarkFilter, Source, Unobserved};
use relog_devices::Input;
use relog_recording::Activity;

use super::checks::BatchEnd;
use super::preemption::NANOSECONDS_AN_INSTRUCTION;
use super::{BurstEnd, Machine, landmark};
use crate::log::Copying;
use relog_machine::QuietReads;
use relog_machine::event::{Action, CLOCK_STEP, Event, ExecutionPoint, Progress, Scope};

/// A read of the clock is at most this far behind the host's, in nanoseconds.
const CLOCK_LAG: u64 = 250_000;
/// A read that has come this far is corrected, so that the next ones need not.
const WORTH_CORRECTING: u64 = CLOCK_LAG * 3 / 4;
/// The longest batch, which is what a killed recorder can lose.
const BATCH_TIME: u64 = 700_000_000;
/// The translator makes a tick at least this often, far below `MAX_BURST`.
const LONGEST_BURST: u64 = 1 << 30;

impl Machine {
    /// Gives the machine what the outside world has for it, and says whether the run goes on.
    #[inline]
    pub(super) fn serve(&mut self, now: u64) -> ControlFlow<()> {
        if self.held.is_none() {
            self.held = self.host.poll(&self.vm.board);
        }
        // Bursts may have to land before an input, which they cannot under an interrupt shadow.
        if !self.busy_workers().is_empty() && !self.vm.cpu.is_settled() {
            return ControlFlow::Continue(());
        }
        let ending = (now >= self.end || self.alarm.is_stopped()) && self.busy_workers().is_empty();
        let outcome = if ending { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        let Some(nanos) = self.uncounted() else {
            let late = !self.vm.halted && self.timer_due() <= now;
            let spinning = self.vm.is_user() && self.vm.burst() > LONGEST_BURST;
            if ending || spinning || self.held.is_some() || late || now >= self.next_duty() {
                self.act(Action::Clock(self.lag(now) / CLOCK_STEP));
                self.catch_up(now, ending);
            }
            return outcome;
        };
        let forced = ending
            || now >= self.burst_deadline()
            || self.landmark_is_too_costly(now)
            || self.prompt_timer_due().is_some_and(|due| now >= due)
            || self.vm.chaos.as_mut().is_some_and(|chaos| chaos.one_in(8));
        if !forced {
            return ControlFlow::Continue(());
        }
        self.account.switch(now, Some(Activity::Checks));
        match self.approach_landmark() {
            Ok(filter) => {
                self.audit_burst(BurstEnd::Landmark(&filter));
                self.force_tick(now, nanos, filter);
                self.catch_up(now, ending);
                outcome
            }
            // The burst ended by itself on the way to the landmark.
            Err(exit) => {
                self.handle(exit);
                ControlFlow::Continue(())
            }
        }
    }

    /// Runs on to an instant that a landmark can name, and that may lie at any instruction.
    pub(super) fn approach_landmark(&mut self) -> Result<LandmarkFilter, Exit> {
        let filter = landmark::approach(&mut self.vm)?;
        match self.scatter() {
            Exit::Limit | Exit::Pause => Ok(landmark::aimed(filter, &self.vm.cpu)),
            exit => Err(exit),
        }
    }

    /// Corrects the clock in a burst that has been in KVM for `nanos` nanoseconds.
    pub(super) fn force_tick(&mut self, now: u64, nanos: u64, filter: LandmarkFilter) {
        let mut scope = Scope::ALL;
        if self.is_recording() {
            self.find_kvm_writes();
            scope = Scope::AllBut(self.vm.cpu.memory().frames_being_written());
        }
        self.tick_at_landmark(nanos, filter, scope);
        let later = self.now();
        self.account.switch(later, Some(Activity::Kernel));
        if let Some(kvm) = &mut self.kvm {
            // One slow landmark may be the host's doing.
            kvm.landmark_cost = (later - now).min(2 * kvm.landmark_cost + CLOCK_LAG);
            self.prompt.pay_for_landmark(later, kvm.landmark_cost);
        }
    }

    /// Logs that correction, at a landmark with this scope.
    pub(super) fn tick_at_landmark(&mut self, nanos: u64, filter: LandmarkFilter, scope: Scope) {
        let mut progress = Progress::Count(0);
        if self.is_recording() {
            let landmark = landmark::landmark(&mut self.vm, filter, scope, nanos);
            progress = Progress::Landmark(Box::new(landmark));
        }
        self.act_at(progress, Action::Clock(self.lag(self.now()) / CLOCK_STEP));
    }

    pub(super) fn is_recording(&self) -> bool {
        self.writer.as_ref().is_some_and(|writer| !writer.has_stopped())
    }

    /// Takes account of what KVM has written, as every fingerprint needs.
    pub(super) fn find_kvm_writes(&mut self) {
        if let Some(kvm) = &mut self.kvm {
            kvm.engine.find_writes(self.vm.cpu.memory_mut());
        }
        if let Some(parallel) = &mut self.parallel {
            parallel.workers.find_writes(self.vm.cpu.memory_mut());
        }
    }

    /// The host's time by which [`Self::serve`] has work even without input or timers.
    pub(super) fn next_duty(&self) -> u64 {
        let Some(writer) = &self.writer else { return self.end };
        let batch = if writer.batch_is_full() { 0 } else { self.batch_began + BATCH_TIME };
        self.end.min(self.next_copy(writer)).min(batch)
    }

    fn catch_up(&mut self, now: u64, ending: bool) {
        while let Some(input) = self.held.take() {
            self.make_way_for_devices();
            if let (Input::Frame { .. }, Some(kvm)) = (&input, &mut self.kvm) {
                kvm.budget.note_request(now);
            }
            self.act(Action::Input(input));
            self.pass_outputs();
            self.hurry_called_vcpus();
            if !self.writer.as_ref().is_some_and(|writer| writer.batch_is_full()) {
                self.held = self.host.poll(&self.vm.board);
            }
        }

        // With vCPUs away, the run loop lands them first and comes here again.
        let Some(writer) = self.writer.as_ref().filter(|_| self.busy_workers().is_empty()) else {
            return;
        };
        let is_over = writer.batch_is_full() || now >= self.batch_began + BATCH_TIME;
        if self.take_copy_turn(now) == Copying::Ready {
            self.end_batch(now, BatchEnd::Checkpoint);
        } else if ending {
            self.end_batch(now, BatchEnd::EndOfRun);
        } else if is_over {
            self.end_batch(now, BatchEnd::Periodic);
        }
    }

    /// How far the guest's clock is behind the host's.
    fn lag(&self, now: u64) -> u64 {
        now.saturating_sub(self.vm.time())
    }

    /// The reads of the clock that will find it close enough to the host's.
    #[inline]
    pub(super) fn quiet_reads(&self, now: u64) -> QuietReads {
        if self.uncounted().is_some() {
            return QuietReads::NONE;
        }
        let instructions = CLOCK_LAG.saturating_sub(self.lag(now)) / NANOSECONDS_AN_INSTRUCTION;
        QuietReads { most: u64::MAX, until: self.vm.cpu.count() + instructions }
    }

    /// Completes an instruction that reads from outside.
    pub(super) fn read(&mut self, source: Source) {
        let mut random = 0;
        match source {
            Source::Random => {
                random = crate::host::random_word();
                self.act_at(Progress::Read, Action::Random(random));
            }
            Source::Clock => match self.lag(self.now()) {
                ..WORTH_CORRECTING => {}
                lag => self.act_at(Progress::Read, Action::Clock(lag / CLOCK_STEP)),
            },
            Source::Device(_) => {}
        }
        self.vm.read(source, random);
    }

    pub(super) fn act(&mut self, action: Action) {
        match self.vm.is_user() {
            true => self.act_at(Progress::Count(self.vm.burst()), action),
            false if action == Action::Clock(0) => {}
            false => self.act_at(Progress::Kernel, action),
        }
    }

    fn act_at(&mut self, progress: Progress, action: Action) {
        let point = ExecutionPoint { vcpu: self.vm.running(), ticks: self.vm.ticks(), progress };
        self.vm.apply(&action, point.progress == Progress::Read, &mut Unobserved);
        if let Some(writer) = &mut self.writer {
            writer.event(Event { point, action });
        }
    }
}
