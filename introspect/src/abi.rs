//! What user code can rely on in every x86-64 Linux.

use relog_cpu::Registers;
use relog_cpu::gpr::*;
pub use syscalls::x86_64::Sysno;

/// The length of the `syscall` instruction.
pub const SYSCALL_LENGTH: u64 = 2;
/// The most buffers that `writev` and its kin take.
pub const IOV_MAX: u64 = 1024;
/// The size of a `struct iovec`, which is an address and a length.
pub const IOVEC_SIZE: u64 = 16;
/// The bytes below the stack pointer that a function may still be using.
pub const RED_ZONE: u64 = 128;
/// With page-table isolation, an address space has two top tables. User mode's has this bit set.
pub const ISOLATION_BIT: u64 = 1 << 12;
/// Where a signal handler's `ucontext_t` has the interrupted `rdx`, `rax` and `rip`.
pub const CONTEXT_REGISTERS: [u64; 3] = [136, 144, 168];
/// Where it has the [`arguments`] of a system call.
pub const CONTEXT_ARGUMENTS: [u64; 6] = [104, 112, 136, 56, 40, 48];
/// Its size. The handler's `siginfo_t` follows it.
pub const CONTEXT_SIZE: u64 = 304;
/// The registers that a `struct user_regs_struct` starts with, in order.
pub const PTRACE_REGISTERS: [usize; 15] =
    [R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI];

/// The system call that a `syscall` with these registers makes, if there is such a call.
pub fn system_call(registers: &Registers) -> Option<Sysno> {
    Sysno::new(registers.gpr[RAX] as u32 as usize)
}

/// The registers that hold the arguments of that call.
pub const ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, R10, R8, R9];

/// The arguments of that call.
pub fn arguments(registers: &Registers) -> [u64; 6] {
    ARGUMENTS.map(|index| registers.gpr[index])
}
