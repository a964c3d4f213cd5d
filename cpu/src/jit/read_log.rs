//! Lets a read through a page whose reads are reported later, and notes it.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable};

use super::{JitContext, holes};
use crate::{PAGE_SIZE, PhysAddr, Ram};

const CAPACITY: usize = 512;

/// The reads that have not been reported yet.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ReadLog {
    length: u64,
    /// The host's address, and the number of bytes, negated.
    reads: [[u64; 2]; CAPACITY],
}

impl ReadLog {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Empties the log.
    pub(crate) fn take(&mut self, ram: &Ram) -> impl Iterator<Item = (PhysAddr, usize)> {
        let base = ram.host_address(PhysAddr(0));
        let reads = self.reads[..std::mem::take(&mut self.length) as usize].iter();
        reads.map(move |&[host, length]| (PhysAddr(host - base), length.wrapping_neg() as usize))
    }
}

/// The host address of a function that notes the read at `ADDRESS` and gives zero in `SCRATCH`, unless
/// the bytes leave their page or the log is full. It is called as [`holes::test`] is.
pub(crate) fn note() -> u64 {
    note_read as *const () as u64
}

#[unsafe(naked)]
unsafe extern "C" fn note_read() {
    /// Two return addresses and three saved words.
    const DEPTH: usize = 40;
    std::arch::naked_asm!(
        "push rax",
        "push rdx",
        "lahf",
        "seto al",
        "push rax",
        "mov ecx, ebp",
        "and ecx, {page} - 1",
        "sub rcx, [rsp + {bytes}]",
        "cmp ecx, {page}",
        "ja 2f",
        "mov rdx, [rsp + {log}]",
        "mov rcx, [rdx + {length}]",
        "cmp rcx, {capacity}",
        "jae 2f",
        "inc qword ptr [rdx + {length}]",
        "shl ecx, 4",
        "lea rax, [rbp + r12]",
        "mov [rdx + rcx + {reads}], rax",
        "mov rax, [rsp + {bytes}]",
        "mov [rdx + rcx + {reads} + 8], rax",
        "xor ecx, ecx",
        "2: pop rax",
        "add al, 0x7f",
        "sahf",
        "pop rdx",
        "pop rax",
        "ret",
        bytes = const DEPTH + holes::LENGTH,
        log = const DEPTH + offset_of!(JitContext, read_log),
        length = const offset_of!(ReadLog, length),
        reads = const offset_of!(ReadLog, reads),
        capacity = const CAPACITY,
        page = const PAGE_SIZE,
    )
}
