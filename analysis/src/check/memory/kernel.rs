//! What system calls read and write.
//!
//! A process slice has no kernel, and stores only the bytes that a call has changed. A byte that was
//! overwritten with its old value is defined all the same, so calls are modelled here.

use std::ops::Range;

use relog_introspect::abi::{IOV_MAX, IOVEC_SIZE, Sysno};
use relog_introspect::strace::argument_count;

use crate::check::functions::span;
use crate::check::strings::{Scan, Until};
use crate::check::tool::{Context, SystemCall};

/// Offsets in a `struct msghdr`, each of an address that a length follows.
const MESSAGE_NAME: u64 = 0;
const MESSAGE_VECTORS: u64 = 16;
const MESSAGE_CONTROL: u64 = 32;
const MESSAGE_SIZE: u64 = 56;
/// The size of a `struct mmsghdr`.
const BATCHED_MESSAGE_SIZE: u64 = 64;
const EPOLL_EVENT_SIZE: u64 = 12;
const POLLFD_SIZE: u64 = 8;

/// The memory that a call is given.
#[derive(Default)]
pub struct Buffers {
    /// All of these bytes are read.
    pub inputs: Vec<Range<u64>>,
    /// These are filled in order, with as many bytes as the call returns.
    pub outputs: Vec<Range<u64>>,
    /// These may be written.
    pub others: Vec<Range<u64>>,
    /// What these point to may be written, to an unknown length.
    pub pointers: Vec<u64>,
    /// How many of the call's arguments certainly matter.
    pub arguments: usize,
}

impl Buffers {
    pub fn of(call: &SystemCall, context: &Context) -> Self {
        use Sysno::*;
        let [first, second, third, ..] = call.arguments;
        let path = |at| {
            let scan = Scan { unit: 1, until: Until::End, limit: None };
            let [text, _] = scan.needs([at, 0, 0], &|at, bytes| context.read(at, bytes));
            vec![text]
        };
        let pair = |at: u64| Some((context.word(at)?, context.word(at.wrapping_add(8))?));
        let vectors = |(at, count): (u64, u64)| {
            let each =
                (0..count.min(IOV_MAX)).map_while(|it| pair(at.wrapping_add(it * IOVEC_SIZE)));
            each.map(|(start, length)| span(start, length)).collect::<Vec<_>>()
        };
        let data =
            |at: u64| pair(at.wrapping_add(MESSAGE_VECTORS)).map(vectors).unwrap_or_default();
        let details = |at: u64| {
            let parts = [MESSAGE_NAME, MESSAGE_CONTROL].map(|it| pair(at.wrapping_add(it)));
            let parts = parts.into_iter().flatten().map(|(at, size)| span(at, size as u32 as u64));
            parts.chain([span(at, MESSAGE_SIZE)])
        };
        let array = |at, count: u64, size| vec![span(at, u64::from(count as u32) * size)];
        let exact = Self { arguments: 3, ..Self::default() };
        // The other registers often still point to the block that was allocated last.
        let given = || call.arguments.into_iter().take(argument_count(call.number)).collect();
        let unknown = || Self { pointers: given(), ..Self::default() };
        match call.number {
            write | pwrite64 | sendto => Self { inputs: vec![span(second, third)], ..exact },
            writev | pwritev | pwritev2 => Self { inputs: vectors((second, third)), ..exact },
            sendmsg => Self { inputs: data(second), ..exact },
            read | pread64 | getdents64 => Self { outputs: vec![span(second, third)], ..exact },
            readv | preadv | preadv2 => Self { outputs: vectors((second, third)), ..exact },
            recvfrom => {
                let pointers = call.arguments[4..].into();
                Self { outputs: vec![span(second, third)], pointers, ..exact }
            }
            recvmsg => Self { outputs: data(second), others: details(second).collect(), ..exact },
            recvmmsg => {
                let each = (0..third.min(IOV_MAX))
                    .map(|it| second.wrapping_add(it * BATCHED_MESSAGE_SIZE));
                let parts = each.flat_map(|at| details(at).chain(data(at)));
                Self {
                    others: parts.chain(array(second, third, BATCHED_MESSAGE_SIZE)).collect(),
                    ..exact
                }
            }
            process_vm_readv => Self { others: vectors((second, third)), ..exact },
            getrandom | getcwd => {
                Self { outputs: vec![span(first, second)], arguments: 2, ..exact }
            }
            epoll_wait | epoll_pwait | epoll_pwait2 => {
                Self { others: array(second, third, EPOLL_EVENT_SIZE), ..exact }
            }
            poll | ppoll => Self { others: array(first, second, POLLFD_SIZE), ..unknown() },
            open | creat | access | unlink | mkdir | rmdir | chdir | execve => {
                Self { inputs: path(first), arguments: 1, ..exact }
            }
            openat | faccessat | faccessat2 | unlinkat | mkdirat => {
                Self { inputs: path(second), arguments: 2, ..exact }
            }
            stat | lstat | readlink => Self { inputs: path(first), ..unknown() },
            newfstatat | statx | readlinkat => Self { inputs: path(second), ..unknown() },
            // Many requests name a structure that points to the buffer, as `SIOCGIFCONF` does.
            ioctl => {
                let inner = (0..4).filter_map(|index| context.word(third.wrapping_add(8 * index)));
                Self { pointers: inner.chain([third]).collect(), arguments: 2, ..exact }
            }
            exit | exit_group | close => Self { arguments: 1, ..exact },
            lseek => exact,
            brk | mmap | munmap | mremap | mprotect | madvise | futex | getpid | gettid
            | getppid | sched_yield | rt_sigreturn => Self::default(),
            _ => unknown(),
        }
    }
}

/// The addresses at which a call has put fresh memory.
pub fn mapped_by(call: &SystemCall, result: u64) -> Option<Range<u64>> {
    let length = match call.number {
        Sysno::mmap => call.arguments[1],
        Sysno::mremap => call.arguments[2],
        _ => return None,
    };
    let length = length.checked_next_multiple_of(relog_cpu::PAGE_SIZE as u64)?;
    (result as i64 >= 0).then(|| span(result, length))
}
