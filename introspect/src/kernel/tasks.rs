//! `task_struct`: the kernel's record of a thread.

use relog_cpu::{Registers, SaveArea, Seat, gpr};

use super::{Kernel, Mm, field};
use crate::abi::PTRACE_REGISTERS;
use crate::image::bytes::{u32_at, u64_at};
use crate::{ExitStatus, ProcessId, Signal, Tid};

// BTF does not hold macros. These have kept their values since they were introduced.
const PF_IO_WORKER: u32 = 0x10;
const PF_KTHREAD: u32 = 0x20_0000;
const SIGNAL_GROUP_EXIT: u32 = 4;

const FAULT_SIGNALS: [i32; 5] =
    [libc::SIGILL, libc::SIGTRAP, libc::SIGBUS, libc::SIGFPE, libc::SIGSEGV];

/// The address of a `task_struct`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task(pub u64);

impl Kernel<'_> {
    /// The task on the running vCPU.
    pub fn current(&self) -> Option<Task> {
        self.current_on(Seat::running_in(self.ram))
    }

    /// Linux numbers its CPUs as the firmware lists them, which is as the machine does.
    fn current_on(&self, vcpu: u8) -> Option<Task> {
        let variables = &self.profile.variables;
        let area = self.u64(variables.per_cpu_offset, 8 * u32::from(vcpu))?;
        self.pointer(area.wrapping_add(variables.current_task), 0).map(Task)
    }

    /// The first thread of every process.
    pub fn leaders(&self) -> impl Iterator<Item = Task> {
        let link = self.at.task_tasks;
        self.list(field(self.profile.variables.init_task, link), link).map(Task)
    }

    /// Every thread of the task's process.
    pub fn threads(&self, task: Task) -> impl Iterator<Item = Task> {
        let signal = self.pointer(task.0, self.at.task_signal);
        let head = signal.map(|signal| field(signal, self.at.signal_thread_head));
        head.into_iter().flat_map(|head| self.list(head, self.at.task_thread_node)).map(Task)
    }

    /// Whether the task can run in user mode: it is no worker of the kernel's, and not exiting.
    pub fn is_user_thread(&self, task: Task) -> bool {
        self.is_worker(task) == Some(false) && self.mm(task).is_some()
    }

    /// Whether the task is one of the kernel's own.
    pub fn is_worker(&self, task: Task) -> Option<bool> {
        Some(self.u32(task.0, self.at.task_flags)? & (PF_KTHREAD | PF_IO_WORKER) != 0)
    }

    pub fn mm(&self, task: Task) -> Option<Mm> {
        self.pointer(task.0, self.at.task_mm).map(Mm)
    }

    pub fn tid(&self, task: Task) -> Option<Tid> {
        self.u32(task.0, self.at.task_pid).map(Tid)
    }

    pub fn leader(&self, task: Task) -> Option<Task> {
        self.pointer(task.0, self.at.task_group_leader).map(Task)
    }

    /// A thread that calls exec takes over its leader's start time, so this never changes.
    pub fn process_id(&self, task: Task) -> Option<ProcessId> {
        let birth = self.u64(self.leader(task)?.0, self.at.task_start_time)?;
        Some(ProcessId { pid: self.u32(task.0, self.at.task_tgid)?, birth })
    }

    pub fn parent(&self, task: Task) -> Option<ProcessId> {
        let parent = Task(self.pointer(task.0, self.at.task_real_parent)?);
        self.process_id(parent).filter(|parent| parent.pid != 0)
    }

    /// The thread's name, padded with NULs.
    pub fn comm(&self, task: Task) -> Option<[u8; 16]> {
        self.array(task.0, self.at.task_comm)
    }

    /// The thread's CPU time in nanoseconds, as of its last tick or switch.
    pub fn runtime(&self, task: Task) -> Option<u64> {
        self.u64(task.0, self.at.task_runtime)
    }

    /// The CPU time of the threads that the task's process no longer has.
    pub fn past_runtime(&self, task: Task) -> Option<u64> {
        self.u64(self.pointer(task.0, self.at.task_signal)?, self.at.signal_runtime)
    }

    /// What `wait` will report for the process whose last thread this is.
    pub fn exit_status(&self, task: Task) -> Option<ExitStatus> {
        let signal = self.pointer(task.0, self.at.task_signal)?;
        let status = match self.u32(signal, self.at.signal_flags)? & SIGNAL_GROUP_EXIT {
            0 => self.u32(task.0, self.at.task_exit_code),
            _ => self.u32(signal, self.at.signal_exit_code),
        };
        status.map(ExitStatus::from_wait_status)
    }

    /// Converts a time on the kernel's monotonic clock to guest time, which is what the TSC counts.
    pub fn guest_time(&self, monotonic: u64) -> Option<u64> {
        let at = self.at;
        let clock = field(self.profile.variables.monotonic_clock?, at.clock_reading);
        let fraction =
            self.u64(clock, at.clock_fraction)?.checked_shr(self.u32(clock, at.clock_shift)?)?;
        // The base may be negative in the kernel's first second.
        let last_update = fraction.checked_add_signed(self.u64(clock, at.clock_base)? as i64)?;
        self.u64(clock, at.clock_last_cycle)?.checked_add(monotonic)?.checked_sub(last_update)
    }

    /// Decodes the `struct ksignal` of a signal that has a handler.
    pub fn handled_signal(&self, thread: Tid, ksignal: u64) -> Option<Signal> {
        let signal = self.fatal_signal(thread, field(ksignal, self.at.ksignal_info))?;
        Some(Signal { handled: true, ..signal })
    }

    /// Decodes a `siginfo_t`, whose layout is part of the system call interface.
    pub fn fatal_signal(&self, thread: Tid, siginfo: u64) -> Option<Signal> {
        let info = self.array::<24>(siginfo, 0)?;
        let (number, code) = (info[0], u32_at(&info, 8)? as i32);
        let address =
            u64_at(&info, 16).filter(|_| code > 0 && FAULT_SIGNALS.contains(&number.into()));
        Some(Signal { thread, number, code, address, handled: false })
    }

    /// The registers of a thread that is in user mode on a vCPU that waits for its turn.
    pub fn waiting_registers(&self, task: Task) -> Option<Registers> {
        let running = Seat::running_in(self.ram);
        let mut others = (0..Seat::MOST).filter(|&vcpu| vcpu != running);
        others.find_map(|vcpu| {
            self.current_on(vcpu).filter(|&current| current == task)?;
            let state = SaveArea::read(self.ram, vcpu).state();
            state.system.is_user().then_some(state.registers)
        })
    }

    /// The user registers that a thread saved when it entered the kernel, at the top of its kernel
    /// stack and in the order that ptrace uses.
    pub fn saved_registers(&self, task: Task) -> Option<Registers> {
        const RIP: u32 = 16;
        const RFLAGS: u32 = 18;
        const RSP: u32 = 19;
        const WORDS: u32 = 21;
        let top = self.pointer(task.0, self.at.task_stack)?.wrapping_add(self.profile.stack_size?);
        let word = |index: u32| self.u64(top.wrapping_sub((8 * WORDS).into()), 8 * index);
        let mut registers = Registers {
            rip: word(RIP)?,
            rflags: word(RFLAGS)?,
            fs_base: self.u64(task.0, self.at.task_fs_base)?,
            gs_base: self.u64(task.0, self.at.task_gs_base)?,
            ..Registers::default()
        };
        for (index, register) in (0..).zip(PTRACE_REGISTERS).chain([(RSP, gpr::RSP)]) {
            registers.gpr[register] = word(index)?;
        }
        Some(registers)
    }
}
