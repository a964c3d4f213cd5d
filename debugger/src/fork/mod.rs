//! Replay forking: a throwaway copy of one thread, which a debugger may change and run.
//!
//! A fork has a processor of its own and only ever reads the replay, so it cannot disturb it.

mod pages;

use std::collections::BTreeSet;

use relog_cpu::bits::vector;
use relog_cpu::{Cpu, Exit, PAGE_SIZE, Profile, Registers, Source, System, Trap, VirtAddr, gpr};
use relog_introspect::abi::{self, RED_ZONE, SYSCALL_LENGTH, Sysno};
use relog_introspect::{Rights, Tid};

use pages::Pages;

/// How much memory a fork can use.
const RAM: u64 = 256 << 20;
/// How far below its starting point the stack may grow.
const STACK: u64 = 1 << 20;
/// Where the fork's own mappings go: far from Linux's programs, heaps, libraries and stacks.
const HEAP: u64 = 0x3000_0000_0000;
/// The most that one `write` prints.
const MAX_WRITE: u64 = 4096;

/// The memory that a fork starts with.
pub(crate) trait Parent {
    /// Reads from `at`, and returns how many leading bytes are known.
    fn read(&self, at: VirtAddr, bytes: &mut [u8]) -> usize;
    /// The rights of the page, if it is mapped.
    fn rights(&self, at: VirtAddr) -> Option<Rights>;
}

/// Why a fork stopped running.
#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    /// It ran as far as it was told to.
    Paused,
    Breakpoint,
    /// It wrote this to standard output or error.
    Printed(Vec<u8>),
    /// It cannot go on.
    Failed(Failure),
}

/// Why a fork cannot go on.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Failure {
    #[error("it needs the memory at {0}, which the recording does not hold")]
    Unknown(VirtAddr),
    #[error("it has no access to the memory at {0}")]
    Fault(VirtAddr),
    #[error("it raised exception {0}")]
    Exception(u8),
    #[error("it tried to exit")]
    Exit,
    #[error("it needs the kernel or a device")]
    Outside,
}

/// A copy of one thread and, as it uses them, of its pages.
pub(crate) struct Fork {
    cpu: Cpu,
    pages: Pages,
    thread: Option<Tid>,
    /// The instruction and stack pointers at the start.
    home: (u64, u64),
    time: u64,
    failed_at: Option<u64>,
    has_run: bool,
    /// The state from before the call that is running, or has failed.
    before_call: Option<(Registers, pages::Saved)>,
}

impl Fork {
    /// Forks at guest time `time`.
    pub fn new(profile: Profile, system: &System, time: u64) -> Result<Self, relog_cpu::Error> {
        let mut cpu = Cpu::new(profile, RAM)?;
        cpu.set_system(System { cr3: pages::ROOT.0, ..system.clone() });
        let (thread, home, failed_at, has_run, before_call) = Default::default();
        Ok(Self {
            cpu,
            pages: Pages::new(HEAP),
            thread,
            home,
            time,
            failed_at,
            has_run,
            before_call,
        })
    }

    /// Makes the fork a copy of `thread`. It keeps its memory.
    pub fn adopt(&mut self, thread: Tid, registers: Registers) {
        let top = registers.gpr[gpr::RSP];
        (self.thread, self.home) = (Some(thread), (registers.rip, top));
        self.pages.stack = top.saturating_sub(STACK)..top.saturating_sub(RED_ZONE);
        *self.cpu.registers_mut() = registers;
    }

    /// The thread that this is a copy of.
    pub fn thread(&self) -> Option<Tid> {
        self.thread
    }

    /// Whether it has run any instruction.
    pub fn has_run(&self) -> bool {
        self.has_run
    }

    pub fn registers(&self) -> &Registers {
        self.cpu.registers()
    }

    pub fn registers_mut(&mut self) -> &mut Registers {
        self.cpu.registers_mut()
    }

    /// Whether the thread has been sent elsewhere, as it is during a call, and can go on there.
    pub fn is_away(&self) -> bool {
        self.thread.is_some() && !self.is_home() && self.failed_at != Some(self.registers().rip)
    }

    fn is_home(&self) -> bool {
        (self.registers().rip, self.registers().gpr[gpr::RSP]) == self.home
    }

    /// Once the client has put the thread back after a call, undoes that call if it has failed. It
    /// may have left locks taken and lists half changed.
    pub fn end_call_if_home(&mut self, parent: &dyn Parent) {
        if self.is_home()
            && let Some((_, saved)) = self.before_call.take()
            && self.failed_at.take().is_some()
        {
            self.pages.restore(self.cpu.memory_mut(), parent, &saved);
        }
    }

    /// If the call that has failed is one of `malloc`, makes it return memory of the fork's own.
    ///
    /// gdb calls that for each string in an expression, and a slice lacks the allocator's data until
    /// the program first needs it.
    pub fn allocate_instead(&mut self, parent: &dyn Parent, mallocs: &[u64]) -> bool {
        let call = self.before_call.take_if(|(registers, _)| mallocs.contains(&registers.rip));
        let Some((mut registers, saved)) = call else { return false };
        self.pages.restore(self.cpu.memory_mut(), parent, &saved);
        let mut return_address = [0; 8];
        self.read(parent, VirtAddr(registers.gpr[gpr::RSP]), &mut return_address);
        registers.gpr[gpr::RAX] = self.map(registers.gpr[gpr::RDI]).unwrap_or(0);
        registers.gpr[gpr::RSP] = registers.gpr[gpr::RSP].wrapping_add(8);
        registers.rip = u64::from_le_bytes(return_address);
        (*self.cpu.registers_mut(), self.failed_at) = (registers, None);
        true
    }

    /// Adds zeroed memory, and returns its address.
    fn map(&mut self, length: u64) -> Option<u64> {
        let start = Some(self.pages.heap.end).filter(|_| length <= RAM)?;
        self.pages.heap.end += length.max(1).next_multiple_of(PAGE_SIZE as u64);
        Some(start)
    }

    /// Reads from `at`, and returns how many leading bytes are known.
    pub fn read(&self, parent: &dyn Parent, at: VirtAddr, bytes: &mut [u8]) -> usize {
        for (at, range) in at.pieces(bytes.len()) {
            let piece = &mut bytes[range.clone()];
            let own = self.pages.read(self.cpu.ram(), at, piece);
            let length = own.unwrap_or_else(|| parent.read(at, piece));
            if length < range.len() {
                return range.start + length;
            }
        }
        bytes.len()
    }

    /// Writes to mapped memory, whatever its rights.
    pub fn write(&mut self, parent: &dyn Parent, at: VirtAddr, bytes: &[u8]) -> Option<()> {
        at.pieces(bytes.len()).try_for_each(|(at, range)| {
            self.pages.fetch(self.cpu.memory_mut(), parent, at)?;
            self.pages.write(self.cpu.memory_mut(), at, &bytes[range])
        })
    }

    /// Runs at most `instructions`.
    pub fn run(
        &mut self,
        parent: &dyn Parent,
        breakpoints: &BTreeSet<VirtAddr>,
        instructions: u64,
    ) -> Outcome {
        self.has_run = true;
        if self.before_call.is_none() {
            self.before_call = Some((self.registers().clone(), self.pages.save(self.cpu.ram())));
        }
        self.cpu.set_breakpoints(breakpoints.iter().copied());
        let limit = self.cpu.count() + instructions;
        loop {
            let failure = match self.cpu.run(limit, &mut self.pages) {
                Exit::Limit => return Outcome::Paused,
                Exit::Breakpoint => return Outcome::Breakpoint,
                Exit::Stopped => Failure::Unknown(self.pages.wanted),
                Exit::Read(Source::Clock | Source::Random) => {
                    self.cpu.supply(self.time + self.cpu.count());
                    continue;
                }
                Exit::Trap(Trap::Syscall) => match abi::system_call(self.registers()) {
                    Some(Sysno::exit | Sysno::exit_group) => Failure::Exit,
                    call => match self.system_call(call, parent) {
                        Some(outcome) => return outcome,
                        None => continue,
                    },
                },
                Exit::Trap(Trap::Exception(fault)) if fault.vector == vector::PAGE_FAULT => {
                    // gdb makes a call return to a breakpoint on the stack, which cannot be fetched.
                    let rip = VirtAddr(self.registers().rip);
                    if fault.address == rip && breakpoints.contains(&rip) {
                        return Outcome::Breakpoint;
                    }
                    if !self.pages.has(fault.address)
                        && self.pages.fetch(self.cpu.memory_mut(), parent, fault.address).is_some()
                    {
                        continue;
                    }
                    Failure::Fault(fault.address)
                }
                Exit::Trap(Trap::Exception(exception)) => Failure::Exception(exception.vector),
                _ => Failure::Outside,
            };
            self.failed_at = Some(self.registers().rip);
            return Outcome::Failed(failure);
        }
    }

    /// Stands in for a kernel, just enough to print and to allocate. Nothing reaches the host.
    fn system_call(&mut self, call: Option<Sysno>, parent: &dyn Parent) -> Option<Outcome> {
        use libc::{EFAULT, ENOMEM, ENOSYS, MAP_ANONYMOUS, MAP_FIXED};
        let error = |number: i32| i64::from(-number) as u64;
        let [first, second, third, flags, ..] = abi::arguments(self.registers());
        let mut outcome = None;
        let result = match call {
            Some(Sysno::write) if first == 1 || first == 2 => {
                let mut text = vec![0; third.min(MAX_WRITE) as usize];
                let length = self.read(parent, VirtAddr(second), &mut text);
                text.truncate(length);
                outcome = Some(Outcome::Printed(text));
                if length == 0 && third != 0 { error(EFAULT) } else { length as u64 }
            }
            Some(Sysno::mmap) if flags as i32 & (MAP_ANONYMOUS | MAP_FIXED) == MAP_ANONYMOUS => {
                self.map(second).unwrap_or(error(ENOMEM))
            }
            // A break that does not move sends `malloc` to `mmap`.
            Some(Sysno::munmap | Sysno::brk) => 0,
            _ => error(ENOSYS),
        };
        self.cpu.dismiss_trap();
        let registers = self.cpu.registers_mut();
        registers.gpr[gpr::RAX] = result;
        registers.rip = registers.rip.wrapping_add(SYSCALL_LENGTH);
        outcome
    }
}
