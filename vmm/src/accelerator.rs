//! Lets a replay run long bursts of user code in KVM.
//!
//! KVM counts nothing, so it can only take a burst that ends by itself, with no event of the log in it.
//! The replay's checks cover what it did like anything else.

use std::time::{Duration, Instant};

use relog_cpu::Cpu;

use crate::kvm::{Choice, Engine, Left, Pacing};
use crate::{Accel, Error};

/// The translator finishes a burst that has been in KVM this long. It knows when to give up.
const LONGEST_STAY: Duration = Duration::from_millis(200);
/// The instructions before a burst that KVM could not take is offered to it again.
const RETRY_AFTER: u64 = 1_000_000;

/// The KVM engine, for one replay.
pub struct Accelerator {
    engine: Engine,
    pacing: Pacing,
    /// Whether KVM has run since [`Self::find_writes`].
    has_run: bool,
}

impl Accelerator {
    /// The engine, if it is wanted and can be had. It shares the processor's RAM, and stays on this
    /// thread.
    pub fn start(accel: Accel, cpu: &mut Cpu) -> Result<Option<Self>, Error> {
        let new = |(engine, pacing)| Self { engine, pacing, has_run: false };
        Ok(accel.start(cpu)?.map(new))
    }

    /// Notes that a burst starts, after this many ticks.
    #[inline]
    pub fn start_burst(&mut self, cpu: &Cpu, ticks: u64) {
        self.pacing.wait(cpu, ticks);
    }

    /// The count at which it wants the burst [offered](Self::offer), or [withheld](Self::withhold).
    #[inline]
    pub fn wanted_at(&self) -> u64 {
        self.pacing.switch_at
    }

    /// Notes that the burst has to be counted.
    pub fn withhold(&mut self, cpu: &Cpu) {
        self.pacing.postpone(cpu.count() + RETRY_AFTER);
    }

    /// Runs on in KVM if that is worth it, up to an instruction that the translator must run. `burst`
    /// instructions have run since the last tick.
    pub fn offer(&mut self, cpu: &mut Cpu, ticks: u64, burst: u64) -> Result<(), Error> {
        if self.pacing.choose(cpu, ticks, burst) == Choice::Translator {
            return Ok(());
        }
        if !Engine::accepts(cpu) {
            self.withhold(cpu);
            return Ok(());
        }
        self.has_run = true;
        let stay = self.engine.run(cpu, Instant::now() + LONGEST_STAY, &|| false)?;
        let left = stay.left;
        self.pacing.learn(cpu, stay);
        match left {
            // A timer that was set for an earlier stay has come.
            Left::Kicked if stay.nanoseconds < LONGEST_STAY.as_nanos() as u64 / 2 => {}
            Left::Kicked | Left::Syscall => self.pacing.postpone(u64::MAX),
            Left::Stuck => self.pacing.wait(cpu, ticks),
        }
        Ok(())
    }

    /// Brings the fingerprint of RAM up to date with what KVM wrote.
    pub fn find_writes(&mut self, cpu: &mut Cpu) {
        if std::mem::take(&mut self.has_run) {
            self.engine.find_writes(cpu.memory_mut());
        }
    }
}
