//! Makes timer interrupts fall throughout user code, as they do natively.
//!
//! The recorder looks at the host's clock only when an engine hands back. Left to itself, it would
//! notice most timers at a system call, and a race between two calls would never be lost.
//!
//! The translator therefore runs ever shorter stretches as a timer nears, and the last one ends at a
//! random instruction. In KVM a timer needs a landmark, so there it is only *prompt* while bursts
//! are too short to be ended by force, and only as often as a small share of the time pays for.

use std::time::Duration;

use relog_cpu::{Cpu, Exit, Observer, Unobserved};
use relog_machine::event::CLOCK_STEP;

use super::turns::TurnEnd;
use super::{Machine, QUANTUM};
use crate::Error;

/// The translator is seldom slower than this, so a stretch seldom passes the timer.
pub(super) const NANOSECONDS_AN_INSTRUCTION: u64 = 4;
/// The longest last stretch, which is several times the longest block.
const LAST_STRETCH: u64 = 256;
/// Bursts count as short for this long after one ended with a timer waiting, in nanoseconds.
const SHORT_BURSTS: u64 = 100_000_000;
/// What leaving KVM and coming back adds to a landmark, in nanoseconds.
const TRIP: u64 = 50_000;
/// The mean time between prompt timers is at least this many times their cost.
const PAUSE_IN_LANDMARKS: u64 = 64;

/// The host's times between which a timer is prompt.
#[derive(Default)]
pub(super) struct Prompt {
    from: u64,
    until: u64,
}

impl Prompt {
    /// Pauses after a landmark. A fixed pause could keep in step with the guest's scheduler.
    pub(super) fn pay_for_landmark(&mut self, now: u64, cost: u64) {
        self.from = now + fastrand::u64(..2 * PAUSE_IN_LANDMARKS * (cost + TRIP));
    }
}

impl Machine {
    /// The host's time from which a correction of the clock makes the next timer expire.
    pub(super) fn timer_due(&self) -> u64 {
        self.vm.board.deadline().map_or(u64::MAX, |deadline| deadline.saturating_add(CLOCK_STEP))
    }

    /// The same, if that timer is to end a burst in KVM at once.
    pub(super) fn prompt_timer_due(&self) -> Option<u64> {
        Some(self.timer_due()).filter(|due| (self.prompt.from..self.prompt.until).contains(due))
    }

    /// The instructions that will seldom take until the next timer.
    #[inline]
    pub(super) fn stretch(&self, now: u64) -> u64 {
        let wait = self.timer_due().checked_sub(now);
        wait.map_or(QUANTUM, |wait| QUANTUM.min(wait / NANOSECONDS_AN_INSTRUCTION))
    }

    /// Runs the translator up to the count `limit`, and user code not much beyond the next timer.
    #[inline]
    pub(super) fn translate(&mut self, now: u64, limit: u64) -> Exit {
        let count = self.vm.cpu.count();
        let stretch = if self.vm.is_user() { self.stretch(now) } else { QUANTUM };
        let rest_of_turn = match self.turns.end {
            TurnEnd::At(end) => end.saturating_sub(count),
            TurnEnd::Open | TurnEnd::Soon => u64::MAX,
        };
        let reads = self.quiet_reads(now);
        let observer: &mut dyn Observer = match &mut self.holds {
            Some(holds) if holds.is_observing() => holds,
            _ => &mut Unobserved,
        };
        match stretch {
            ..LAST_STRETCH => self.vm.run(count + fastrand::u64(1..=LAST_STRETCH), observer),
            // A turn ends at any instruction too, and not only between blocks.
            _ if rest_of_turn <= stretch + Cpu::SLACK => {
                self.vm.run_reading(limit.min(count + rest_of_turn), reads, observer)
            }
            stretch => self.vm.run_about(limit.min(count + stretch), reads, observer),
        }
    }

    /// Runs on to a random instruction, since other stops lie between the translator's blocks.
    pub(super) fn scatter(&mut self) -> Exit {
        self.vm.run(self.vm.cpu.count() + fastrand::u64(..Cpu::SLACK), &mut Unobserved)
    }

    /// Gives KVM a turn that a prompt timer ends, and notes if the turn ended with another waiting.
    pub(super) fn run_preemptibly_in_kvm(&mut self) -> Result<(), Error> {
        let (due, prompt) = (self.timer_due(), self.prompt_timer_due());
        if let Some(kvm) = &mut self.kvm {
            kvm.engine.stop_by = prompt.map(|due| self.epoch + Duration::from_nanos(due));
        }
        self.run_in_kvm()?;
        let now = self.now();
        if prompt.is_none() && due <= now && now < self.burst_deadline() {
            self.prompt.until = now + SHORT_BURSTS;
        }
        Ok(())
    }
}
