//! Plays one batch with some calls sent to their old targets.

use relog_cpu::{Cpu, Exit, VirtAddr};
use relog_machine::event::{Action, Batch, Event, ExecutionPoint, Progress};

use super::rewrites::{Rewrite, Rewrites, displacement};
use crate::original::{Player, timestamp};
use crate::state::RunLimit;
use crate::{Position, Result, Stop};

/// That a rewritten call goes to its old target, until its page is written.
#[derive(Clone)]
pub(super) struct Guess {
    pub rewrite: Rewrite,
    /// It holds no more often than this in the batch.
    pub limit: usize,
    /// How often the call ran in the batch, and how often to its old target.
    pub runs: usize,
    stale_runs: usize,
    /// The count of writes to the call's page when it first held.
    writes: Option<u64>,
}

impl Guess {
    pub const NO_LIMIT: usize = usize::MAX;

    pub fn new(rewrite: Rewrite, limit: usize) -> Self {
        Self { rewrite, limit, runs: 0, stale_runs: 0, writes: None }
    }

    pub fn with_limit(&self, limit: usize) -> Self {
        Self { limit, runs: 0, stale_runs: 0, ..self.clone() }
    }

    /// Whether another limit would change what it does in as many runs.
    pub fn differs_with(&self, limit: usize) -> bool {
        limit != self.limit && (limit == Self::NO_LIMIT || limit <= self.runs)
    }

    /// Whether it would hold if the call ran now.
    pub fn holds(&self, rewrites: &Rewrites) -> bool {
        let writes = rewrites.writes_to(self.rewrite.operand.frame());
        self.stale_runs < self.limit && self.writes.is_none_or(|first| Some(first) == writes)
    }

    fn is_next(&self, cpu: &Cpu) -> bool {
        let Rewrite { call, operand, new, .. } = self.rewrite;
        VirtAddr(cpu.registers().rip) == call
            && cpu.system().is_user()
            && cpu.translate(call + 1).is_some_and(|found| found.phys == operand)
            && displacement(cpu.ram(), operand) == new
    }
}

/// One playing of a batch.
pub(super) struct Trial {
    /// The guesses as they were at its start, and at its end.
    pub given: Vec<Guess>,
    pub guesses: Vec<Guess>,
    pub rewrites: Rewrites,
    /// If it diverged, the calls that had been rewritten by then, the latest first.
    pub rewritten: Vec<Rewrite>,
    /// Where it diverged, if it did.
    pub failed: Option<Position>,
    /// The events that have the guesses' effect, each with the index of the event that follows it.
    added: Vec<(usize, Event)>,
}

impl Trial {
    /// Plays the player's batch to its end, or until it diverges.
    pub fn play(player: &mut Player, guesses: Vec<Guess>, rewrites: Rewrites) -> Self {
        player.vm.cpu.set_breakpoints(guesses.iter().map(|guess| guess.rewrite.call));
        let (given, rewritten, added) = (guesses.clone(), Vec::new(), Vec::new());
        let mut trial = Self { given, guesses, rewrites, rewritten, failed: None, added };
        if trial.run(player).is_err() {
            trial.failed = Some(timestamp(&player.vm).position);
            trial.rewritten = trial.rewrites.latest_first(player.vm.cpu.ram());
        }
        player.vm.cpu.set_breakpoints([]);
        trial
    }

    /// The batch with which any player does what this trial did.
    pub fn amend(&self, batch: &Batch) -> Batch {
        let mut added = self.added.iter().peekable();
        let mut events = Vec::new();
        for (index, event) in batch.events.iter().enumerate() {
            while let Some((_, earlier)) = added.next_if(|(before, _)| *before == index) {
                events.push(earlier.clone());
            }
            events.push(event.clone());
        }
        Batch { events, time: batch.time, entry_flags: batch.entry_flags.clone() }
    }

    fn run(&mut self, player: &mut Player) -> Result<()> {
        loop {
            let at_call = player.playback.entering.is_none()
                && !player.vm.interrupt_is_due()
                && self.guesses.iter().any(|guess| guess.is_next(&player.vm.cpu));
            // The events that are due come before the call.
            let limit =
                if at_call { RunLimit::count(player.vm.cpu.count()) } else { RunLimit::silent() };
            match player.next(limit, &mut self.rewrites)? {
                Stop::End => return Ok(()),
                Stop::Limit if at_call => self.call(player)?,
                _ => {}
            }
        }
    }

    /// Runs the next instruction, which is a rewritten call.
    fn call(&mut self, player: &mut Player) -> Result<()> {
        let vm = &mut player.vm;
        let mut guesses: Vec<_> =
            self.guesses.iter_mut().filter(|it| it.is_next(&vm.cpu)).collect();
        if let Exit::Trap(trap) = vm.step(&mut self.rewrites) {
            return player.enter(trap).map(drop);
        }
        guesses.iter_mut().for_each(|guess| guess.runs += 1);
        let Some(guess) = guesses.into_iter().find(|it| it.holds(&self.rewrites)) else {
            return Ok(());
        };
        let Rewrite { operand, old, new, .. } = guess.rewrite;
        guess.stale_runs += 1;
        guess.writes = Some(self.rewrites.count_writes(vm.cpu.memory_mut(), operand.frame()));
        vm.cpu.registers_mut().rip = guess.rewrite.old_target();
        for (count, displacement) in [(vm.burst() - 1, old), (vm.burst(), new)] {
            let progress = Progress::Count(count);
            let point = ExecutionPoint { vcpu: vm.running(), ticks: vm.ticks(), progress };
            let action = Action::Retarget(operand, displacement);
            self.added.push((player.playback.cursor.event, Event { point, action }));
        }
        Ok(())
    }
}
