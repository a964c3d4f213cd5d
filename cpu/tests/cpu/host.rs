//! Runs instructions on the host's CPU, in a traced child process.

use crate::guest::{CODE, DATA};
use relog_cpu::bits::{flags, vector, xstate};
use relog_cpu::{PAGE_SIZE, Registers, XsaveArea};
use std::ptr::null_mut;

/// Two writable pages and one that is not.
pub const DATA_SIZE: usize = 3 * PAGE_SIZE;
pub const CODE_SIZE: usize = 2 * PAGE_SIZE;
const NT_X86_XSTATE: usize = 0x202;

pub struct Host {
    child: libc::pid_t,
    /// The child's data, then its code.
    pub memory: &'static mut [u8],
    xstate: Vec<u8>,
}

/// The exception's vector, and for a page fault its address.
pub type Ending = (u8, u64);

fn general(regs: &mut libc::user_regs_struct) -> [&mut u64; 20] {
    let libc::user_regs_struct {
        rax,
        rcx,
        rdx,
        rbx,
        rsp,
        rbp,
        rsi,
        rdi,
        r8,
        r9,
        r10,
        r11,
        r12,
        r13,
        r14,
        r15,
        rip,
        eflags,
        fs_base,
        gs_base,
        ..
    } = regs;
    [
        rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, rip, eflags,
        fs_base, gs_base,
    ]
}

impl Host {
    pub fn new() -> Self {
        use libc::{MAP_FIXED, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};
        // SAFETY: the child makes system calls only, and the parent's mapping is never unmapped.
        unsafe {
            let file = libc::memfd_create(c"pages".as_ptr(), libc::MFD_CLOEXEC);
            assert_eq!(libc::ftruncate(file, (DATA_SIZE + CODE_SIZE) as i64), 0);
            let memory = libc::mmap(
                null_mut(),
                DATA_SIZE + CODE_SIZE,
                PROT_READ | PROT_WRITE,
                MAP_SHARED,
                file,
                0,
            );
            let child = libc::fork();
            if child == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::mmap(DATA as _, DATA_SIZE, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0);
                libc::mprotect(DATA as _, 2 * PAGE_SIZE, PROT_READ | PROT_WRITE);
                libc::mmap(
                    CODE as _,
                    CODE_SIZE,
                    PROT_READ | PROT_EXEC,
                    MAP_SHARED | MAP_FIXED,
                    file,
                    DATA_SIZE as i64,
                );
                if libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) == 0 {
                    std::arch::asm!("int3");
                }
                libc::_exit(1);
            }
            let host = Self {
                child,
                memory: std::slice::from_raw_parts_mut(memory.cast(), DATA_SIZE + CODE_SIZE),
                xstate: vec![0; 16384],
            };
            host.wait();
            host
        }
    }

    fn wait(&self) {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        unsafe { libc::waitpid(self.child, &mut status, 0) };
        assert!(libc::WIFSTOPPED(status), "the traced child ended with status {status:#x}");
    }

    fn ptrace<T>(&self, request: libc::c_uint, address: usize, data: *mut T) {
        // SAFETY: each caller passes the structure that its request takes.
        let result = unsafe { libc::ptrace(request, self.child, address, data) };
        assert_eq!(result, 0, "ptrace {request}: {}", std::io::Error::last_os_error());
    }

    fn move_xstate(&mut self, request: libc::c_uint) {
        let mut vector =
            libc::iovec { iov_base: self.xstate.as_mut_ptr().cast(), iov_len: self.xstate.len() };
        self.ptrace(request, NT_X86_XSTATE, &mut vector);
        self.xstate.truncate(vector.iov_len);
    }

    /// Runs until an exception, which is `int3` if all goes well.
    pub fn run(&mut self, registers: &mut Registers) -> Ending {
        // SAFETY: both are plain data.
        let (mut regs, mut signal): (libc::user_regs_struct, libc::siginfo_t) =
            unsafe { std::mem::zeroed() };
        (regs.cs, regs.ss, regs.orig_rax) = (0x33, 0x2b, u64::MAX);
        let values = registers.gpr.into_iter().chain([
            registers.rip,
            registers.rflags,
            registers.fs_base,
            registers.gs_base,
        ]);
        general(&mut regs).into_iter().zip(values).for_each(|(place, value)| *place = value);
        self.ptrace(libc::PTRACE_SETREGS, 0, &mut regs);
        self.move_xstate(libc::PTRACE_GETREGSET);
        self.xstate[..size_of::<XsaveArea>()]
            .copy_from_slice(bytemuck::bytes_of(&XsaveArea::new(registers)));
        self.move_xstate(libc::PTRACE_SETREGSET);

        self.ptrace(libc::PTRACE_CONT, 0, null_mut::<()>());
        self.wait();

        self.ptrace(libc::PTRACE_GETSIGINFO, 0, &mut signal);
        self.ptrace(libc::PTRACE_GETREGS, 0, &mut regs);
        self.move_xstate(libc::PTRACE_GETREGSET);
        bytemuck::pod_read_unaligned::<XsaveArea>(&self.xstate[..size_of::<XsaveArea>()])
            .restore(xstate::ALL, registers);
        let values = general(&mut regs).map(|value| *value);
        registers.gpr.copy_from_slice(&values[..16]);
        [registers.rip, registers.rflags, registers.fs_base, registers.gs_base] =
            [values[16], values[17] & !flags::RF, values[18], values[19]];
        match (signal.si_signo, signal.si_code) {
            (libc::SIGTRAP, _) => {
                registers.rip -= 1;
                (vector::BREAKPOINT, 0)
            }
            (libc::SIGSEGV, libc::SI_KERNEL) => (vector::PROTECTION, 0),
            // SAFETY: SIGSEGV comes with an address.
            (libc::SIGSEGV, _) => (vector::PAGE_FAULT, unsafe { signal.si_addr() } as u64),
            (libc::SIGBUS, libc::BUS_ADRALN) => (vector::ALIGNMENT, 0),
            (libc::SIGBUS, _) => (vector::STACK, 0),
            (libc::SIGILL, _) => (vector::INVALID_OPCODE, 0),
            // Linux calls every division error this.
            (libc::SIGFPE, 1) => (vector::DIVIDE, 0),
            (libc::SIGFPE, _) => (vector::SIMD, 0),
            other => panic!("unexpected signal {other:?}"),
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: the process is our child.
        unsafe {
            libc::kill(self.child, libc::SIGKILL);
            libc::waitpid(self.child, null_mut(), 0);
        }
    }
}
