//! Why the processor hands control to its caller.

use crate::bits::vector;
use crate::{PhysAddr, VirtAddr};

/// Why [`Cpu::run`](crate::Cpu::run) returned. The state is exact in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The count has reached the limit.
    Limit,
    /// The next instruction needs a value; [`Cpu::supply`](crate::Cpu::supply) completes it.
    Read(Source),
    /// The last instruction sent a value to a device.
    Write(Target, u64),
    /// The processor is about to enter the kernel; [`Cpu::deliver`](crate::Cpu::deliver) does it.
    Trap(Trap),
    /// The last instruction went from kernel to user mode.
    Returned,
    /// The last instruction was `hlt`. Running on continues after it.
    Halt,
    /// The last instruction was `pause`, and [the caller asked](crate::Cpu::stop_at_pauses).
    Pause,
    /// An interrupt is waiting and the processor can take it now, or it can take an NMI again.
    Interruptible,
    /// The next instruction has a breakpoint. Running on executes it.
    Breakpoint,
    /// The state may be the one that [`Cpu::seek`](crate::Cpu::seek) describes. Running on continues.
    Candidate,
    /// The observer stopped the next instruction before it had any effect.
    Stopped,
    /// The next instruction uses a guarded register. Only [`Cpu::step`](crate::Cpu::step) runs it.
    Guarded,
}

/// Where an instruction gets a value from outside the processor and RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The time stamp counter, which counts nanoseconds.
    Clock,
    /// `rdrand` or `rdseed`.
    Random,
    /// A device's register.
    Device(Target),
}

/// A device's register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "sizes are in bytes")]
pub enum Target {
    /// An I/O port.
    Port { port: u16, size: u8 },
    /// A physical address that is not RAM.
    Mmio { address: PhysAddr, size: u8 },
    /// A model-specific register that the processor does not hold itself, such as the APIC's.
    Msr(u32),
}

/// A way into the kernel. Until it is delivered, the state is that before the instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    /// The `syscall` instruction.
    Syscall,
    /// An exception.
    Exception(Exception),
    /// An `int` instruction.
    Software {
        /// The instruction's operand.
        vector: u8,
        /// The instruction's length.
        length: u8,
    },
    /// A device's interrupt. The caller raises these; the processor never does.
    Interrupt(u8),
    /// A user-mode instruction that needs the kernel's tables or registers, such as `lsl`.
    /// Delivering it runs it, and stays in user mode unless it faults.
    Descriptor,
    /// The vCPU gives way to the one with this number, which may be in either mode. The caller raises
    /// these, and only while the processor [is settled](crate::Cpu::is_settled).
    Switch(u8),
}

/// An exception and its details.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    /// One of [`bits::vector`](crate::bits::vector).
    pub vector: u8,
    /// The error code, for the vectors that have one. For a debug exception it is the bits of DR6,
    /// or zero for a single step alone.
    pub error: u32,
    /// The address that could not be reached, for a page fault.
    pub address: VirtAddr,
}

impl Exception {
    pub(crate) const INVALID_OPCODE: Self = Self::new(vector::INVALID_OPCODE, 0);
    pub(crate) const PROTECTION: Self = Self::new(vector::PROTECTION, 0);

    pub(crate) const fn new(vector: u8, error: u32) -> Self {
        Self { vector, error, address: VirtAddr(0) }
    }
}

impl From<Exception> for Exit {
    fn from(exception: Exception) -> Self {
        Self::Trap(Trap::Exception(exception))
    }
}

/// The processor could not deliver a double fault, and stops until it is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("triple fault")]
pub struct Shutdown;
