//! The processor as its users see it.

use crate::bits::flags;
use crate::debug::Latch;
use crate::dispatch::{Bounce, rebased};
use crate::guards::Guards;
use crate::interpret::Interpreter;
use crate::translate::{MAX_BLOCK, MAX_LENGTH, decode_at};
use crate::{
    CodeCache, Error, Frame, GuestRam, LandmarkFilter, Observer, PhysAddr, Profile, Ram, Registers,
    Shutdown, State, System, Tiering, Translation, Trap, Vcpu, VirtAddr,
};
use iced_x86::Instruction;

/// An x86-64 processor at work: a [`Vcpu`], the [`GuestRam`] that it runs on, and the [`CodeCache`]
/// of what it has run there.
pub struct Cpu {
    pub(crate) profile: Profile,
    pub(crate) vcpu: Vcpu,
    pub(crate) memory: GuestRam,
    pub(crate) code: CodeCache,
    pub(crate) guards: Guards,
    pub(crate) bounce: Box<Bounce>,
}

impl Cpu {
    /// The last instructions before a limit, up to this many, run one at a time.
    pub const SLACK: u64 = MAX_BLOCK + 1;

    /// A processor in kernel mode with zeroed RAM. Memory costs nothing until it is used.
    pub fn new(profile: Profile, ram_size: u64) -> Result<Self, Error> {
        let missing = profile.missing_features();
        if !missing.is_empty() {
            return Err(Error::MissingFeatures(missing));
        }
        crate::jit::catch_faults();
        let memory = GuestRam::new(ram_size)?;
        let mut cpu = Self {
            profile,
            vcpu: Vcpu { has_debug_unit: profile.model.has_debug_unit(), ..Vcpu::default() },
            code: CodeCache::new(profile, memory.ram())?,
            memory,
            guards: Guards::default(),
            bounce: Box::default(),
        };
        cpu.set_state(State::default());
        Ok(cpu)
    }

    /// The CPU model.
    pub fn profile(&self) -> Profile {
        self.profile
    }

    /// All registers.
    pub fn state(&self) -> &State {
        &self.vcpu.state
    }

    /// Replaces all registers.
    pub fn set_state(&mut self, state: State) {
        self.vcpu.state.registers = state.registers;
        self.set_system(state.system);
    }

    /// The registers that a thread owns.
    pub fn registers(&self) -> &Registers {
        &self.vcpu.state.registers
    }

    /// The same, to change them.
    pub fn registers_mut(&mut self) -> &mut Registers {
        &mut self.vcpu.state.registers
    }

    /// The registers that the operating system owns.
    pub fn system(&self) -> &System {
        &self.vcpu.state.system
    }

    /// Replaces them. Switching page tables costs no flush.
    pub fn set_system(&mut self, system: System) {
        self.memory.configure(&system);
        self.vcpu.state.system = system;
    }

    /// The count of instructions and traps.
    pub fn count(&self) -> u64 {
        self.vcpu.count
    }

    /// Sets the count, as after going back to a checkpoint.
    pub fn set_count(&mut self, count: u64) {
        self.vcpu.count = count;
        self.vcpu.reported_breakpoint = None;
        self.vcpu.reported_candidate = None;
    }

    /// How many instructions have run in kernel mode and how many traps have been delivered.
    pub fn kernel_count(&self) -> u64 {
        self.vcpu.kernel_count
    }

    /// The contents of RAM.
    pub fn ram(&self) -> &Ram {
        self.memory.ram()
    }

    /// RAM with its caches.
    pub fn memory(&self) -> &GuestRam {
        &self.memory
    }

    /// The same, to change it.
    pub fn memory_mut(&mut self) -> &mut GuestRam {
        &mut self.memory
    }

    /// Translates an address in the current address space, with no side effects.
    pub fn translate(&self, address: VirtAddr) -> Option<Translation> {
        self.ram().translate(self.system().page_tables(), address)
    }

    /// The same, but quicker, as it says nothing of rights.
    #[inline]
    pub fn physical(&self, address: VirtAddr) -> Option<PhysAddr> {
        match self.memory.known_frame(address, self.system().is_user()) {
            Some(frame) => Some(frame.address() + address.offset() as u64),
            None => self.translate(address).map(|page| page.phys),
        }
    }

    /// Reads the current address space, with no side effects and whatever the rights are.
    pub fn read_virtual(&self, address: VirtAddr, bytes: &mut [u8]) -> Option<()> {
        self.ram().read_virtual(self.system().page_tables(), address, bytes)
    }

    /// The instruction at `rip`, if its bytes are mapped. There are no side effects.
    pub fn next_instruction(&self) -> Option<Instruction> {
        let (rip, mut bytes) = (VirtAddr(self.registers().rip), [0; MAX_LENGTH]);
        if let Some(single) = self.recent_single() {
            return Some(rebased(single.instruction, rip.0));
        }
        rip.pieces(MAX_LENGTH).find_map(|(at, range)| {
            let end = range.end;
            self.read_virtual(at, &mut bytes[range])
                .map_or(Some(None), |()| decode_at(&bytes[..end], rip.0).map(Some))
        })?
    }

    /// What the next instruction reads and writes, by its operands. It has no side effects.
    pub fn next_accesses(&mut self) -> Vec<crate::DataAccess> {
        let Some(instruction) = self.next_instruction() else { return Vec::new() };
        self.code.translator.accesses_of(&instruction, &self.vcpu.state.registers)
    }

    /// The six arithmetic flags: the low byte of `rflags`, with the overflow flag as bit 3.
    pub fn arithmetic_flags(&self) -> u8 {
        let flags = self.registers().rflags & flags::ARITHMETIC;
        (flags | flags >> 8) as u8
    }

    /// Sets what [`Self::arithmetic_flags`] gives.
    pub fn set_arithmetic_flags(&mut self, packed: u8) {
        let unpacked = u64::from(packed) | u64::from(packed) << 8;
        let rflags = &mut self.vcpu.state.registers.rflags;
        *rflags = *rflags & !flags::ARITHMETIC | unpacked & flags::ARITHMETIC;
    }

    /// Whether the processor would take an interrupt now.
    pub fn is_interruptible(&self) -> bool {
        self.vcpu.is_interruptible()
    }

    /// Whether the last instruction has left nothing for the next: no interrupt shadow and no trap.
    pub fn is_settled(&self) -> bool {
        !self.system().interrupt_shadow && !self.system().step_trap_due
    }

    /// Whether the processor would take an NMI now.
    pub fn takes_nmi(&self) -> bool {
        self.is_settled() && self.system().latch(Latch::InNmi) == 0
    }

    /// Asks for [`Exit::Pause`](crate::Exit::Pause) after most `pause` instructions.
    pub fn stop_at_pauses(&mut self) {
        self.code.translator.stops_at_pauses = true;
        self.flush_code();
    }

    /// Asks for [`Exit::Interruptible`](crate::Exit::Interruptible) as soon as it is true.
    pub fn set_interrupt_waiting(&mut self, waiting: bool) {
        self.vcpu.interrupt_waiting = waiting;
    }

    /// Lets translated code answer some reads of the clock, until [`Self::take_clock`].
    #[inline]
    pub fn lend_clock(&mut self, clock: crate::LentClock) {
        self.vcpu.lend_clock(clock);
    }

    /// The clock that was lent, as those reads have left it.
    #[inline]
    pub fn take_clock(&mut self) -> crate::LentClock {
        self.vcpu.take_clock()
    }

    /// Completes the instruction that gave the last [`Exit::Read`](crate::Exit::Read).
    pub fn supply(&mut self, value: u64) {
        self.vcpu.supply(value);
    }

    /// Enters the kernel.
    pub fn deliver(&mut self, trap: Trap, observer: &mut dyn Observer) -> Result<(), Shutdown> {
        let instruction = if trap == Trap::Descriptor { self.next_instruction() } else { None };
        self.dismiss_trap();
        self.vcpu.kernel_count += 1;
        let observer = &mut Unstoppable(observer);
        self.memory.without_stopping(|memory| {
            Interpreter::new(self.profile, &mut self.vcpu.state, memory, observer)
                .deliver(trap, instruction)
        })
    }

    /// Counts a trap without delivering it, where there is no kernel to enter.
    pub fn dismiss_trap(&mut self) {
        self.vcpu.count_trap();
    }

    /// Replaces the breakpoints. They hold in every address space and mode, and change no memory.
    pub fn set_breakpoints(&mut self, addresses: impl IntoIterator<Item = VirtAddr>) {
        self.code.set_breakpoints(addresses.into_iter().collect(), &mut self.memory);
    }

    /// Asks for [`Exit::Candidate`](crate::Exit::Candidate) wherever the state fits, or no longer.
    pub fn seek(&mut self, filter: Option<LandmarkFilter>) {
        self.code.set_filter(filter, &mut self.memory);
        self.vcpu.reported_candidate = None;
    }

    /// Throws all translated code away. The guest cannot tell.
    pub fn flush_code(&mut self) {
        self.code.flush(&mut self.memory);
    }

    /// The same, but keeps which code is hot and how its branches go.
    pub fn sweep_code(&mut self) {
        self.code.sweep(&mut self.memory);
    }

    /// The offsets at which user-mode execution is known to have entered the frame.
    pub fn entry_points(&self, frame: Frame) -> Vec<u16> {
        self.code.entry_points(frame, &self.memory)
    }

    /// How many [entry points](Self::entry_points) have been found so far, in all frames.
    pub fn entry_points_found(&self) -> u64 {
        self.code.entry_log.total()
    }

    /// Those that were found after the first `seen`, unless that was too long ago.
    pub fn entry_points_after(&self, seen: u64) -> Option<&[(Frame, u16)]> {
        self.code.entry_log.after(seen)
    }

    /// How many blocks have been made of user code, as they are when it first runs.
    pub fn user_blocks_made(&self) -> u64 {
        self.code.user_blocks
    }

    /// Tests what the caches promise: that every TLB entry agrees with the page tables and the
    /// watches, and that the code generated since the last call reaches memory only in checked ways.
    ///
    /// # Panics
    ///
    /// If they do not, which is a bug in this crate.
    pub fn check_invariants(&mut self) {
        self.memory.check_invariants();
        self.code.translator.check_new_code();
    }

    /// Says when code is translated again as regions, from now on.
    pub fn set_tiering(&mut self, tiering: Tiering) {
        self.code.sampler.tiering = tiering;
    }

    /// Makes new translations check the TLB as they do on another vendor's host, or as on this one's
    /// again. The guest cannot tell; this lets one host test both.
    pub fn swap_check_form(&mut self) {
        self.code.translator.swap_check_form();
    }
}

/// Passes accesses on, but never stops one.
struct Unstoppable<'a>(&'a mut dyn Observer);

impl Observer for Unstoppable<'_> {
    fn access(&mut self, ram: &Ram, access: &crate::Access) -> crate::Verdict {
        match self.0.access(ram, access) {
            crate::Verdict::Stop => crate::Verdict::Once,
            verdict => verdict,
        }
    }

    fn next_eviction(&mut self) -> Option<crate::Frame> {
        self.0.next_eviction()
    }
}
