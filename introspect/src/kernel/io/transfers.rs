//! The system calls that move bytes between a descriptor and a process's memory.

use relog_cpu::{Registers, VirtAddr};

use super::Buffer;
use crate::abi::{self, IOV_MAX, IOVEC_SIZE, Sysno};
use crate::scripts::Memory;

/// Where a `struct msghdr` has its vectors, and then their number.
const MESSAGE_VECTORS: u64 = 16;

/// Which way bytes go, seen from a process or from the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Direction {
    /// They are read or received.
    In,
    /// They are written or sent.
    Out,
}

/// A read or a write. Its result says how many bytes of the buffers it has used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// Which of the two.
    pub direction: Direction,
    /// Its descriptor.
    pub descriptor: u32,
    /// Its buffers, in order.
    pub buffers: Vec<Buffer>,
}

impl Transfer {
    /// What the system call with these registers is about to move, if anything.
    pub fn of(registers: &Registers, memory: Memory) -> Option<Self> {
        use Direction::*;
        use Sysno::*;
        let [descriptor, address, length, flags, ..] = abi::arguments(registers);
        let single = || Some(vec![Buffer { at: VirtAddr(address), length }]);
        let message = || {
            let [vectors, count] = words(memory, address.wrapping_add(MESSAGE_VECTORS))?;
            read_vectors(memory, vectors, count)
        };
        // These return a length that is not that of the stream's bytes in the buffer.
        let is_plain =
            |flags: u64| flags as i32 & (libc::MSG_TRUNC | libc::MSG_ERRQUEUE | libc::MSG_OOB) == 0;
        let (direction, buffers) = match abi::system_call(registers)? {
            read | pread64 => (In, single()),
            recvfrom if is_plain(flags) => (In, single()),
            readv | preadv | preadv2 => (In, read_vectors(memory, address, length)),
            recvmsg if is_plain(length) => (In, message()),
            write | pwrite64 | sendto => (Out, single()),
            writev | pwritev | pwritev2 => (Out, read_vectors(memory, address, length)),
            sendmsg => (Out, message()),
            _ => return None,
        };
        Some(Self { direction, descriptor: descriptor as u32, buffers: buffers? })
    }

    /// The descriptors between which the system call with these registers is about to splice bytes.
    pub fn spliced(registers: &Registers) -> Vec<u32> {
        let arguments = abi::arguments(registers);
        let indices: &[usize] = match abi::system_call(registers) {
            Some(Sysno::sendfile | Sysno::tee) => &[0, 1],
            Some(Sysno::splice) => &[0, 2],
            Some(Sysno::vmsplice) => &[0],
            _ => &[],
        };
        indices.iter().map(|&index| arguments[index] as u32).collect()
    }
}

fn read_vectors(memory: Memory, address: u64, count: u64) -> Option<Vec<Buffer>> {
    let vector = |index| words(memory, address.wrapping_add(IOVEC_SIZE * index));
    let buffer = |[at, length]: [u64; 2]| Buffer { at: VirtAddr(at), length };
    (0..count.min(IOV_MAX)).map(|index| vector(index).map(buffer)).collect()
}

fn words(memory: Memory, address: u64) -> Option<[u64; 2]> {
    Some([memory.u64(address, 0)?, memory.u64(address, 8)?])
}
