//! The KVM engine: the guest's user code at native speed, counting nothing.
//!
//! It never causes an effect of its own. It maps only pages that the guest's tables allow and that
//! `admission` clears, and at anything else it stops before the instruction, for the translator to run.
//!
//! The main thread has one [`Engine`], and waits while that runs. [`Workers`] have more, which run beside it.

mod admission;
mod holdings;
mod kick;
mod monitor;
mod pacing;
mod sandbox;
mod shadow;
mod sites;
mod tables;
mod trial;
mod worker;
mod workers;

use std::time::{Duration, Instant};

use relog_cpu::bits::{efer, flags, vector, xstate};
use relog_cpu::{Cpu, GuestRam, PhysAddr, VirtAddr};

pub(crate) use kick::Kicker;
pub(crate) use pacing::{Choice, PacedBurst, Pacing};
pub(crate) use workers::{Ending, Landing, Workers};

use crate::Error;
use sandbox::{Sandbox, Stop};
use shadow::{Fill, Shadow};

/// More page tables than a few fills make.
const TABLES_FOR_A_FILL: u64 = 16;

/// Why the engine handed back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Left {
    /// Its time was up, or another thread kicked it.
    Kicked,
    /// The next instruction is `syscall`, which has already written `rcx` and `r11`. The caller
    /// must deliver it before anything looks at the state.
    Syscall,
    /// The next instruction needs the translator.
    Stuck,
}

/// One run of the engine.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stay {
    /// How often it entered user code in the sandbox.
    pub(crate) trips: u64,
    /// The time that those entries took, without the work of mapping pages for them.
    pub(crate) nanoseconds: u64,
    /// The nanoseconds that it took to make KVM forget pages.
    pub(crate) rewriting: u64,
    pub(crate) left: Left,
}

/// What an engine has done since it was made.
#[derive(Clone, Copy, Default)]
struct Totals {
    trips: u64,
    inside: Duration,
    rewriting: Duration,
}

impl Totals {
    fn stay_since(self, before: Self, left: Left) -> Stay {
        Stay {
            trips: self.trips - before.trips,
            nanoseconds: (self.inside - before.inside).as_nanos() as u64,
            rewriting: (self.rewriting - before.rewriting).as_nanos() as u64,
            left,
        }
    }
}

pub(crate) struct Engine {
    sandbox: Sandbox,
    shadow: Shadow,
    /// The last page fault that the guest had to deal with: its address space, address and error code.
    unserved: Option<(usize, VirtAddr, u32)>,
    totals: Totals,
    /// An instant at which every run ends, whatever time it was given.
    pub(crate) stop_by: Option<Instant>,
}

impl Engine {
    /// The engine shares the processor's RAM. It is only made if KVM really runs code, and comes with
    /// a pacing for what that costs on this host.
    pub(crate) fn new(cpu: &mut Cpu) -> Result<(Self, Pacing), Error> {
        let mut sandbox = Sandbox::new(cpu.ram())?;
        let trip = trial::run(&mut sandbox, cpu)?;
        Ok((Self::with(sandbox, Shadow::default()), Pacing::new(trip)))
    }

    fn with(sandbox: Sandbox, shadow: Shadow) -> Self {
        Self { sandbox, stop_by: None, shadow, unserved: None, totals: Totals::default() }
    }

    /// How often the sandbox has been entered.
    pub(crate) fn entries(&self) -> u64 {
        self.totals.trips
    }

    pub(crate) fn kicker(&self) -> Kicker {
        self.sandbox.timer.kicker
    }

    /// Whether the processor is in a state that the sandbox can take on.
    pub(crate) fn accepts(cpu: &Cpu) -> bool {
        const LINUX: u64 = efer::SCE | efer::NXE;
        let system = cpu.system();
        (system.cs, system.ss, system.xcr0) == (monitor::USER_CS, monitor::USER_SS, xstate::ALL)
            && system.efer & LINUX == LINUX
            && cpu.registers().rflags & (flags::TF | flags::AC | flags::NT | flags::IOPL) == 0
            && cpu.is_interruptible()
            && !system.is_debugged()
    }

    /// Runs user code until `until` at the latest. `rung` says whether a kick has been sent.
    pub(crate) fn run(
        &mut self,
        cpu: &mut Cpu,
        until: Instant,
        rung: &dyn Fn() -> bool,
    ) -> Result<Stay, Error> {
        let before = self.totals;
        let left = self.prepare_and_run(cpu, until, rung)?;
        let stay = self.totals.stay_since(before, left);
        tracing::trace!(?stay, rip = format_args!("{:#x}", cpu.registers().rip));
        Ok(stay)
    }

    fn prepare_and_run(
        &mut self,
        cpu: &mut Cpu,
        until: Instant,
        rung: &dyn Fn() -> bool,
    ) -> Result<Left, Error> {
        if self.prepare(cpu)? != Fill::Granted {
            return Ok(Left::Stuck);
        }
        self.sandbox.load_vectors(cpu.registers())?;
        let until = self.stop_by.map_or(until, |instant| instant.min(until));
        let left = self.run_and_fill(cpu, until, rung)?;
        self.sandbox.store_vectors(cpu.registers_mut())?;
        Ok(left)
    }

    /// Maps the first pages that a burst needs.
    fn prepare(&mut self, cpu: &mut Cpu) -> Result<Fill, Error> {
        self.make_room(cpu.memory_mut())?;
        let code = self.shadow.map_code(&mut self.sandbox.monitor, cpu);
        if code != Fill::Granted {
            return Ok(code);
        }
        // The guest has probably mapped that page by now, and will use it again.
        if let Some((_, address, error)) =
            self.unserved.take_if(|(space, ..)| *space == cpu.memory().space())
        {
            self.shadow.fill(&mut self.sandbox.monitor, cpu, address, error);
        }
        Ok(code)
    }

    /// Brings the current address space's tables up to date for one entry into the sandbox. It returns
    /// their root, and the entries that KVM has yet to see.
    fn aim(&mut self, cpu: &mut Cpu) -> Result<(PhysAddr, Vec<PhysAddr>), Error> {
        // A fill can itself bring revocations, when it finds a new page table or page of code.
        self.make_room(cpu.memory_mut())?;
        self.shadow.follow_rip(&self.sandbox.monitor, cpu);
        let space = cpu.memory().space();
        self.shadow.ran[space] = true;
        let tree = &mut self.shadow.trees[space];
        Ok((tree.root(&mut self.sandbox.monitor), std::mem::take(&mut tree.stale)))
    }

    /// Makes KVM see the entries that have lost a right.
    fn rewrite(&mut self, stale: &[PhysAddr], root: PhysAddr) -> Result<(), Error> {
        let began = Instant::now();
        self.sandbox.rewrite(stale, root)?;
        self.totals.rewriting += began.elapsed();
        Ok(())
    }

    /// Counts and times an entry into user code.
    fn make_trip<T>(&mut self, enter: impl FnOnce(&mut Sandbox) -> T) -> T {
        let began = Instant::now();
        let stop = enter(&mut self.sandbox);
        self.totals.trips += 1;
        self.totals.inside += began.elapsed();
        stop
    }

    /// Maps what a page fault asked for, or else remembers it for the next burst.
    fn serve(&mut self, cpu: &mut Cpu, address: VirtAddr, error: u32) -> Fill {
        let fill = self.shadow.fill(&mut self.sandbox.monitor, cpu, address, error);
        tracing::trace!(%address, error, ?fill);
        if fill == Fill::Refused {
            self.unserved = Some((cpu.memory().space(), address, error));
        }
        fill
    }

    fn run_and_fill(
        &mut self,
        cpu: &mut Cpu,
        until: Instant,
        rung: &dyn Fn() -> bool,
    ) -> Result<Left, Error> {
        loop {
            let (root, stale) = self.aim(cpu)?;
            self.rewrite(&stale, root)?;
            if !self.sandbox.arm(until, rung)? {
                return Ok(Left::Kicked);
            }
            let stop = self.make_trip(|sandbox| sandbox.run(cpu, root))?;
            match stop {
                Stop::Kicked => return Ok(Left::Kicked),
                Stop::Syscall => return Ok(Left::Syscall),
                Stop::PageFault(address, error) => {
                    if self.serve(cpu, address, error) != Fill::Granted {
                        return Ok(Left::Stuck);
                    }
                }
                Stop::Exception(vector) => {
                    undo_trap(cpu, vector);
                    return Ok(Left::Stuck);
                }
            }
        }
    }

    /// Applies revocations, and starts afresh where that is cheaper or the tables have run out.
    fn make_room(&mut self, memory: &mut GuestRam) -> Result<(), Error> {
        self.shadow.revoke(&self.sandbox.monitor, memory);
        if self.sandbox.monitor.free_tables() < TABLES_FOR_A_FILL {
            return self.forget_everything(memory);
        }
        for space in 0..GuestRam::SPACES {
            let tree = &self.shadow.trees[space];
            // Rewriting an entry costs about twice as much as touching a page afresh.
            if tree.stale.len() > 64 + tree.pages / 2 {
                self.shadow.drop_space(memory, space);
            }
        }
        Ok(())
    }

    /// Unmaps every page.
    pub(crate) fn forget_everything(&mut self, memory: &mut GuestRam) -> Result<(), Error> {
        self.shadow.drop_everything(memory);
        self.sandbox.forget_tables()
    }

    /// Unmaps the current address space's pages.
    pub(crate) fn forget_space(&mut self, memory: &mut GuestRam) {
        self.shadow.drop_space(memory, memory.space());
    }

    /// The number of frames that the sandbox can write, each of which a fingerprint must hash.
    pub(crate) fn writable_frames(&self) -> usize {
        self.shadow.writable_frames()
    }

    /// Brings the fingerprint up to date with what the sandbox wrote.
    pub(crate) fn find_writes(&mut self, memory: &mut GuestRam) {
        self.shadow.revoke(&self.sandbox.monitor, memory);
        self.shadow.find_writes(&self.sandbox.monitor, memory);
    }
}

/// Moves `rip` back to an `int` instruction that has just raised `vector`.
fn undo_trap(cpu: &mut Cpu, vector: u8) {
    const OVERFLOW: u8 = 4;
    let rip = VirtAddr(cpu.registers().rip);
    let before = |distance: u64| {
        let mut byte = [0];
        cpu.read_virtual(rip + distance.wrapping_neg(), &mut byte).map(|()| byte[0])
    };
    let length = match (vector, before(2), before(1)) {
        (vector::BREAKPOINT, _, Some(0xcc)) | (vector::DEBUG, _, Some(0xf1)) => 1,
        (vector::BREAKPOINT | OVERFLOW, Some(0xcd), Some(operand)) if operand == vector => 2,
        _ => 0,
    };
    cpu.registers_mut().rip -= length;
}

#[cfg(test)]
mod tests {
    use relog_cpu::{PhysAddr, Profile, System};

    use super::*;

    #[test]
    fn of_the_flags_that_stay_set_only_those_that_change_behaviour_keep_a_thread_out() {
        let mut cpu = Cpu::new(Profile::host(), 1 << 20).unwrap();
        cpu.set_system(System::user(PhysAddr(0)));
        for (flag, accepted) in [(flags::ID, true), (flags::AC, false), (flags::TF, false)] {
            cpu.registers_mut().rflags = flags::FIXED | flags::IF | flag;
            assert_eq!(Engine::accepts(&cpu), accepted, "{flag:#x}");
        }
    }
}
