//! Runs a replay with taint.

use relog_cpu::{Observer, RegisterSet, Unobserved, VirtAddr};
use relog_replay::{Both, Replay, Result, Stop};

use super::{Effect, Label, NextStep, Policy, Shadow, Stepped, TaintTracker};

/// Sets of origins are swept when they have doubled, and have at least this size.
const FIRST_SWEEP: usize = 1 << 20;

/// A replay whose bytes have labels.
///
/// What devices write is clean, unless it comes back from a disk that was given taint. In an
/// excerpt, so are the bytes that a gap or the kernel under a slice has changed, and the registers
/// after either.
///
/// A [`Label`] holds only until the next run, which may rename the sets of origins. Keep
/// [`Shadow::origins`] instead.
pub struct TaintedReplay {
    replay: Replay,
    tracker: TaintTracker,
    next: NextStep,
    /// Whether to step rather than run.
    steps: bool,
    breakpoints: Vec<VirtAddr>,
    /// The count at which one of them was last reported.
    reported: Option<u64>,
    next_sweep: usize,
}

impl TaintedReplay {
    /// Goes on from the present stop of `replay`, with no taint.
    pub fn new(replay: Replay, policy: Policy) -> Self {
        let next = match replay.entering() {
            Some(trap) => NextStep::Instruction.after(&replay, &Stop::Entering(trap), false),
            None => NextStep::Instruction,
        };
        Self {
            replay,
            tracker: TaintTracker::new(policy),
            next,
            steps: next != NextStep::Instruction,
            breakpoints: Vec::new(),
            reported: None,
            next_sweep: FIRST_SWEEP,
        }
    }

    /// The replay.
    pub fn replay(&self) -> &Replay {
        &self.replay
    }

    /// The replay, for its alarms. Do not move it, and set no guards or breakpoints through it.
    pub fn replay_mut(&mut self) -> &mut Replay {
        &mut self.replay
    }

    /// The labels.
    pub fn shadow(&self) -> &Shadow {
        &self.tracker.shadow
    }

    /// The replay, and the labels to plant taint in.
    pub fn split(&mut self) -> (&Replay, &mut Shadow) {
        (&self.replay, &mut self.tracker.shadow)
    }

    /// Like [`Replay::set_breakpoints`].
    pub fn set_breakpoints(&mut self, addresses: impl IntoIterator<Item = VirtAddr>) {
        self.breakpoints = addresses.into_iter().collect();
        self.give_breakpoints();
    }

    fn give_breakpoints(&mut self) {
        let own = self.breakpoints.iter().copied();
        self.replay.set_breakpoints(own.chain(self.tracker.breakpoints()));
    }

    /// Like [`Replay::run`], but it never reports [`Stop::Stopped`] or [`Stop::Guarded`].
    pub fn run(&mut self, limit: u64) -> Result<Stop> {
        self.run_visiting(limit, &mut |_, _, _| {})
    }

    /// The same, and calls `visit` after each instruction that read or wrote a tainted byte.
    pub fn run_visiting(
        &mut self,
        limit: u64,
        visit: &mut dyn FnMut(&Replay, &Effect, &Shadow),
    ) -> Result<Stop> {
        self.run_with(limit, &mut Unobserved, visit)
    }

    /// Like [`Self::run`], with an observer of the caller's. It reports [`Stop::Stopped`] for that
    /// one, and at times when it has stopped nothing.
    pub fn run_observed(&mut self, limit: u64, observer: &mut dyn Observer) -> Result<Stop> {
        self.run_with(limit, observer, &mut |_, _, _| {})
    }

    fn run_with(
        &mut self,
        limit: u64,
        other: &mut dyn Observer,
        visit: &mut dyn FnMut(&Replay, &Effect, &Shadow),
    ) -> Result<Stop> {
        let is_observed = other.interest() != Unobserved.interest();
        loop {
            let steps = self.steps && self.replay.count() < limit;
            if steps && self.next == NextStep::Instruction && self.reports_breakpoint() {
                return Ok(Stop::Breakpoint);
            }
            let start = self.replay.count();
            let (stop, stepped) =
                if steps { self.step(other)? } else { self.run_clean(limit, other)? };
            if stepped == Stepped::Tainted {
                visit(&self.replay, self.tracker.last_effect(), &self.tracker.shadow);
            }
            self.next = self.next.after(&self.replay, &stop, self.replay.count() != start);
            self.follow_outside(&stop);
            let is_blocked = self.tracker.is_blocked(self.replay.cpu_mut(), &stop);
            // Tainted instructions come in runs, and trying to run on would only stop again.
            self.steps =
                is_blocked || stepped == Stepped::Tainted || self.next != NextStep::Instruction;
            let is_own = match stop {
                Stop::Limit => steps || self.replay.count() < limit,
                Stop::Breakpoint => !self.reports_breakpoint(),
                Stop::Stopped => !is_observed,
                Stop::Guarded => true,
                _ => false,
            };
            if !is_own {
                return Ok(stop);
            }
            // The caller may want to label what a device wrote on the way.
            if !self.replay.injected().is_empty() {
                return Ok(Stop::Input);
            }
        }
    }

    fn step(&mut self, other: &mut dyn Observer) -> Result<(Stop, Stepped)> {
        if self.tracker.shadow.size_of_sets() >= self.next_sweep {
            self.tracker.sweep();
            self.next_sweep = FIRST_SWEEP.max(2 * self.tracker.shadow.size_of_sets());
        }
        self.tracker.begin_step(self.replay.cpu_mut(), self.next);
        let stop = self.replay.step(&mut Both(&mut self.tracker, other))?;
        let process = self.replay.processes().last_running();
        Ok((stop, self.tracker.end_step(self.replay.cpu(), process)))
    }

    fn run_clean(&mut self, limit: u64, other: &mut dyn Observer) -> Result<(Stop, Stepped)> {
        if self.tracker.take_breakpoint_change() {
            self.give_breakpoints();
        }
        let limit = limit.min(self.tracker.prepare(self.replay.cpu_mut(), RegisterSet::EMPTY));
        Ok((self.replay.run(limit, &mut Both(&mut self.tracker, other))?, Stepped::Nothing))
    }

    /// Whether the next instruction has a breakpoint of the caller's that is yet to be reported.
    fn reports_breakpoint(&mut self) -> bool {
        let (rip, now) = (VirtAddr(self.replay.cpu().registers().rip), Some(self.replay.count()));
        let is_due = self.breakpoints.contains(&rip) && self.reported != now;
        if is_due {
            self.reported = now;
        }
        is_due
    }

    /// Relabels what no instruction wrote on the way to `stop`.
    fn follow_outside(&mut self, stop: &Stop) {
        let shadow = &mut self.tracker.shadow;
        for injected in self.replay.injected() {
            match injected.copied_from {
                Some(from) => shadow.copy(from, injected.phys, injected.length),
                None if injected.changed => shadow.clear(injected.phys, injected.length),
                None => {}
            }
        }
        self.replay.disk_transfers().iter().for_each(|transfer| shadow.transfer(transfer));
        if self.next == NextStep::Absence && matches!(stop, Stop::Entering(_) | Stop::Gap(_)) {
            shadow.registers_mut().fill(Label::CLEAN);
        }
    }
}
