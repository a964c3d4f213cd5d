//! The deterministic part of the machine: the processor, the devices and the clock.
//!
//! The clock advances by a fixed rule, more slowly than any host runs the guest: a quarter of a
//! nanosecond for each tick, and a little more for each read of it. User code takes no time.
//! Corrections in the log keep it near the host's clock, and timers follow from it.

use std::ops::Range;

use relog_cpu::bits::vector;
use relog_cpu::{Cpu, Exit, Frame, Gate, LentClock, Observer, Shutdown, Source, Target, Trap};
use relog_devices::Board;

use crate::Error;
use crate::chaos::Chaos;
use crate::event::{Action, Check, Fingerprint, MachineState, Scope, SystemCheck};
use crate::model::{ClockRule, QUARTERS, restore_board};

/// Any more would only make the kernel stop further before a timer.
const MOST_QUIET_READS: u64 = 256;
/// A run that may cross between the modes cannot end exactly, so a shorter one is not worth it.
const SHORTEST_CROSSING_RUN: u64 = 4096;
const _: () = assert!(QUARTERS == LentClock::UNITS_A_NANOSECOND);

/// The reads of the clock that the caller need not see, because it would have nothing to add.
#[derive(Clone, Copy, Debug)]
pub struct QuietReads {
    /// How many there may be.
    pub most: u64,
    /// The count before which they must come.
    pub until: u64,
}

impl QuietReads {
    /// Every read is an exit.
    pub const NONE: Self = Self { most: 0, until: 0 };
    /// None need be.
    pub const ALL: Self = Self { most: u64::MAX, until: u64::MAX };
}

/// A processor with its RAM, devices and clock. The recorder and a replay drive it alike.
pub struct Vm {
    /// The processor and its RAM.
    pub cpu: Cpu,
    /// The devices.
    pub board: Board,
    /// Whether the processor waits for an interrupt.
    pub halted: bool,
    /// What disturbs the engines, in tests.
    pub chaos: Option<Chaos>,
    /// The ticks and the clock, less the processor's count of kernel instructions.
    tick_offset: u64,
    clock_offset: u64,
    /// The processor's count at the last tick, while it is in user mode.
    pub burst_start: u64,
    /// The ticks after the last [`Action::Defer`]. No checkpoint lies between that and the next tick.
    pub deferred_at: Option<u64>,
}

impl Vm {
    /// A machine at time zero.
    pub fn new(cpu: Cpu, board: Board) -> Self {
        let chaos = Chaos::from_environment();
        Self {
            cpu,
            board,
            halted: false,
            chaos,
            tick_offset: 0,
            clock_offset: 0,
            burst_start: 0,
            deferred_at: None,
        }
    }

    /// A machine in the given state, with zeroed RAM.
    pub fn from_state(state: &MachineState) -> Result<Self, Error> {
        let mut vm = Self::new(
            Cpu::new(state.profile, state.ram_size)?,
            restore_board(state.profile.model, state.board.clone())?,
        );
        vm.set_all_but_board(state);
        Ok(vm)
    }

    /// Takes everything but RAM from another `state` of this machine.
    pub fn set_state(&mut self, state: &MachineState) -> Result<(), Error> {
        self.board = restore_board(state.profile.model, state.board.clone())?;
        self.set_all_but_board(state);
        self.burst_start = self.cpu.count();
        Ok(())
    }

    /// Takes the processor, the ticks and the clock from `state`.
    pub fn set_all_but_board(&mut self, state: &MachineState) {
        self.cpu.set_state(state.cpu.clone());
        (self.halted, self.deferred_at) = (state.halted, None);
        self.tick_offset = state.ticks.wrapping_sub(self.cpu.kernel_count());
        self.clock_offset = state.clock.wrapping_sub(self.cpu.kernel_count());
    }

    /// Everything but RAM.
    pub fn state(&self) -> MachineState {
        MachineState {
            profile: self.cpu.profile(),
            ram_size: self.cpu.ram().size(),
            cpu: self.cpu.state().clone(),
            halted: self.halted,
            ticks: self.ticks(),
            clock: self.clock(),
            board: self.board.state(),
        }
    }

    /// Whether the processor is in user mode.
    pub fn is_user(&self) -> bool {
        self.cpu.system().is_user()
    }

    /// The ticks since boot.
    pub fn ticks(&self) -> u64 {
        self.tick_offset.wrapping_add(self.cpu.kernel_count())
    }

    /// The instructions that the translator has run in user mode since the last tick.
    pub fn burst(&self) -> u64 {
        self.cpu.count().wrapping_sub(self.burst_start)
    }

    fn clock(&self) -> u64 {
        self.clock_offset.wrapping_add(self.cpu.kernel_count())
    }

    /// The guest's time, in nanoseconds since boot.
    pub fn time(&self) -> u64 {
        self.clock() / QUARTERS
    }

    /// Counts a tick that is not a kernel instruction.
    fn tick(&mut self) {
        self.tick_offset = self.tick_offset.wrapping_add(1);
        self.pass(1);
        self.burst_start = self.cpu.count();
    }

    fn clock_rule(&self) -> ClockRule {
        ClockRule::of(self.cpu.profile().model)
    }

    fn pass(&mut self, quarters: u64) {
        self.clock_offset = self.clock_offset.wrapping_add(quarters);
    }

    /// Lets the outside world act. In user mode that makes a tick, unless a read or a switch is
    /// about to. The caller delivers the switch.
    pub fn apply(&mut self, action: &Action, at_read: bool, observer: &mut dyn Observer) {
        match action {
            Action::Clock(steps) => self.pass(steps.wrapping_mul(self.clock_rule().per_step)),
            Action::Input(input) => {
                let now = self.time();
                self.board.input(input, now, &mut self.cpu.memory_mut().lend_to_devices(observer));
            }
            Action::Start(vcpu) => self.start(*vcpu, observer),
            Action::Switch(_) => return,
            Action::Defer => {
                self.deferred_at = Some(self.ticks() + 1);
                self.cpu.set_interrupt_waiting(false);
            }
            Action::Retarget(at, displacement) => {
                let (memory, bytes) = (self.cpu.memory_mut(), displacement.to_le_bytes());
                memory.lend_to_devices(observer).will_write(*at, bytes.len() as u64);
                memory.write(*at, &bytes);
                return;
            }
            Action::Random(_) | Action::Check(_) => {}
        }
        if self.is_user() && !at_read {
            self.tick();
        }
    }

    /// Lets timers expire, and says whether the processor takes an interrupt now.
    #[inline]
    pub fn interrupt_is_due(&mut self) -> bool {
        if self.board.deadline().is_some_and(|deadline| deadline <= self.time()) {
            self.board.advance(self.time());
        }
        if self.is_deferring() {
            self.cpu.set_interrupt_waiting(false);
            return false;
        }
        let pending = self.board.interrupt_pending();
        self.cpu.set_interrupt_waiting(pending);
        pending && self.cpu.is_interruptible() || self.nmi_is_due()
    }

    /// Whether interrupts wait for the next tick, which must therefore end a run.
    #[inline]
    fn is_deferring(&self) -> bool {
        self.deferred_at == Some(self.ticks())
    }

    /// An NMI can become due only at a write to the APIC, a switch or an `iret`, each of which ends a run.
    #[inline]
    fn nmi_is_due(&self) -> bool {
        self.board.processors().nmi_pending() && self.cpu.takes_nmi()
    }

    /// Takes the interrupt that is due from the devices.
    pub fn acknowledge(&mut self) -> Trap {
        const SPURIOUS: u8 = 0xff;
        self.halted = false;
        if self.nmi_is_due() {
            self.board.processors_mut().acknowledge_nmi();
            return Trap::Interrupt(vector::NMI);
        }
        Trap::Interrupt(self.board.acknowledge().unwrap_or(SPURIOUS))
    }

    /// Enters the kernel, or passes the turn on.
    pub fn deliver(&mut self, trap: Trap, observer: &mut dyn Observer) -> Result<(), Shutdown> {
        if let Trap::Switch(next) = trap {
            self.pass_turn(next);
        }
        let delivered = self.cpu.deliver(trap, observer);
        self.burst_start = self.cpu.count();
        delivered
    }

    /// Skips idle time up to the next timer, if one is set.
    pub fn idle(&mut self) -> Option<()> {
        let deadline = self.board.deadline()?;
        self.pass(deadline.saturating_mul(QUARTERS).saturating_sub(self.clock()));
        self.tick();
        Some(())
    }

    /// Runs the translator, no further than the next timer.
    #[inline]
    pub fn run(&mut self, limit: u64, observer: &mut dyn Observer) -> Exit {
        self.run_reading(limit, QuietReads::NONE, observer)
    }

    /// The same, but some reads of the clock are answered without an exit.
    #[inline]
    pub fn run_reading(
        &mut self,
        limit: u64,
        reads: QuietReads,
        observer: &mut dyn Observer,
    ) -> Exit {
        self.run_by(Cpu::run, limit, reads, observer)
    }

    /// The same, but user code may pass the limit a little.
    #[inline]
    pub fn run_about(
        &mut self,
        limit: u64,
        reads: QuietReads,
        observer: &mut dyn Observer,
    ) -> Exit {
        self.run_by(Cpu::run_about, limit, reads, observer)
    }

    /// Runs on through system calls and their returns, for fewer than `room` instructions and so fewer
    /// ticks. It does nothing if that is too little, or the next timer is too near.
    #[inline]
    pub fn run_across(
        &mut self,
        room: u64,
        quiet: QuietReads,
        gate: &mut Gate,
        observer: &mut dyn Observer,
    ) -> Option<Exit> {
        if self.is_deferring() {
            return None;
        }
        let (reads, to_timer) = self.share_time_to_timer(quiet);
        let room = Some(room.min(to_timer)).filter(|&room| room >= SHORTEST_CROSSING_RUN)?;
        let limit = self.cpu.count().saturating_add(room - 2 * Cpu::SLACK);
        let exit =
            self.with_clock(reads, limit, |cpu, limit| cpu.run_across(limit, gate, observer));
        Some(self.follow(exit, observer))
    }

    #[inline]
    fn run_by(
        &mut self,
        run: impl FnOnce(&mut Cpu, u64, &mut dyn Observer) -> Exit,
        mut limit: u64,
        quiet: QuietReads,
        observer: &mut dyn Observer,
    ) -> Exit {
        let (reads, to_timer) = self.share_time_to_timer(quiet);
        if !self.is_user() {
            limit = limit.min(self.cpu.count().saturating_add(to_timer));
        }
        let exit = self.with_clock(reads, limit, |cpu, limit| run(cpu, limit, observer));
        self.follow(exit, observer)
    }

    /// Reads may use up half of the time to the next timer, and the kernel's instructions the rest.
    /// Returns how many there may be of each.
    #[inline]
    fn share_time_to_timer(&self, quiet: QuietReads) -> (QuietReads, u64) {
        // In user mode a read is also a tick.
        let each = self.clock_rule().per_read + 1;
        let to_timer = self.board.deadline().map_or(u64::MAX, |deadline| {
            deadline.saturating_mul(QUARTERS).saturating_sub(self.clock())
        });
        let wanted = if self.is_deferring() { 0 } else { quiet.most };
        let most = wanted.min(MOST_QUIET_READS).min(to_timer / 2 / each);
        (QuietReads { most, ..quiet }, to_timer - most * each)
    }

    /// Lends the processor the clock for a run, and counts the reads that it has answered.
    #[inline]
    fn with_clock(
        &mut self,
        quiet: QuietReads,
        mut limit: u64,
        run: impl FnOnce(&mut Cpu, u64) -> Exit,
    ) -> Exit {
        if let Some(chaos) = &mut self.chaos {
            limit = limit.min(chaos.disturb(&mut self.cpu));
        }
        let per_read = self.clock_rule().per_read;
        self.cpu.lend_clock(LentClock {
            next: self.clock().wrapping_add(per_read),
            per_read,
            reads: quiet.most,
            until: quiet.until,
            ..LentClock::default()
        });
        let exit = run(&mut self.cpu, limit);

        let clock = self.cpu.take_clock();
        self.pass((quiet.most - clock.reads) * per_read + clock.user_reads);
        self.tick_offset = self.tick_offset.wrapping_add(clock.user_reads);
        self.burst_start = clock.last_tick.unwrap_or(self.burst_start);
        exit
    }

    /// Runs one instruction, whatever the breakpoints and guards.
    pub fn step(&mut self, observer: &mut dyn Observer) -> Exit {
        let exit = self.cpu.step(observer);
        self.follow(exit, observer)
    }

    /// Does the part of an exit's work that needs nothing from outside.
    #[inline]
    fn follow(&mut self, exit: Exit, observer: &mut dyn Observer) -> Exit {
        match exit {
            Exit::Returned => self.burst_start = self.cpu.count(),
            Exit::Halt => self.halted = true,
            Exit::Write(target, value) => self.write(target, value, observer),
            _ => {}
        }
        exit
    }

    fn write(&mut self, target: Target, value: u64, observer: &mut dyn Observer) {
        let now = self.time();
        self.board.write(target, value, now, &mut self.cpu.memory_mut().lend_to_devices(observer));
        if self.is_user() {
            self.tick();
        }
    }

    /// Completes a read, which is a tick, and returns its value. `random` serves [`Source::Random`].
    pub fn read(&mut self, source: Source, random: u64) -> u64 {
        let value = match source {
            Source::Random => random,
            Source::Device(target) => self.board.read(target, self.time()),
            Source::Clock => {
                self.pass(self.clock_rule().per_read);
                self.time()
            }
        };
        self.cpu.supply(value);
        if self.is_user() {
            self.tick();
        }
        value
    }

    /// Hashes of the registers and of RAM, as far as `scope` covers it.
    pub fn fingerprint(&mut self, scope: &Scope) -> Fingerprint {
        let memory = match scope {
            Scope::AllBut(excluded) => self.cpu.memory_mut().fingerprint_without(excluded),
            Scope::Registers => 0,
        };
        Fingerprint { registers: self.cpu.registers().fingerprint(), memory }
    }

    /// The state, with this many buckets for naming pages and registers. Of RAM it covers these
    /// frames, or else all.
    pub fn check(&mut self, buckets: usize, frames: Option<Range<Frame>>) -> Check {
        let system = SystemCheck::new(self, buckets);
        self.check_with(buckets, frames, Some(system))
    }

    /// The state, in the same detail as a recorded check, so that the two can be compared.
    pub fn check_like(&mut self, recorded: &Check) -> Check {
        let system = recorded.system.as_ref();
        let system = system.map(|system| SystemCheck::new(self, system.buckets.len()));
        self.check_with(recorded.pages.len(), recorded.frames.clone(), system)
    }

    fn check_with(
        &mut self,
        buckets: usize,
        frames: Option<Range<Frame>>,
        system: Option<SystemCheck>,
    ) -> Check {
        let ram = self.cpu.memory_mut();
        let (memory, pages) = match frames.clone() {
            Some(frames) => ram.fingerprint_of(frames),
            None => (ram.fingerprint(), ram.page_hash_buckets().clone()),
        };
        Check {
            frames,
            fingerprint: Fingerprint { registers: self.cpu.registers().fingerprint(), memory },
            registers: Check::short_hashes(self.cpu.registers()),
            pages: pages.folded(buckets),
            system,
        }
    }
}

#[cfg(test)]
mod tests {
    use relog_cpu::{Bucket, Profile};
    use relog_devices::BoardConfig;

    use super::*;

    #[test]
    fn the_check_of_a_range_names_a_frame_in_it_and_leaves_the_others_for_later() {
        let new = || {
            let cpu = Cpu::new(Profile::host(), 1 << 20).unwrap();
            Vm::new(cpu, Board::new(&BoardConfig::default()))
        };
        let (mut recorded, mut replayed) = (new(), new());
        replayed.cpu.memory_mut().write(Frame(100).address(), &[1]).unwrap();
        let mut differences = |frames: Option<Range<u32>>| {
            let check = recorded.check(4, frames.map(|it| Frame(it.start)..Frame(it.end)));
            let other = replayed.check_like(&check);
            (check != other).then(|| Bucket::differences(&check.pages, &other.pages, 256))
        };
        assert_eq!(differences(Some(0..100)), None);
        assert_eq!(differences(Some(101..u32::MAX)), None);
        for frames in [Some(100..101), None] {
            assert_eq!(differences(frames), Some(vec![Some(Frame(100))]));
        }
    }
}
