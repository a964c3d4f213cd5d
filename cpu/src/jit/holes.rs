//! Lets an access through a page that is cached but for some of its bytes, its *holes*.
//!
//! The holes of all frames lie in one bitmap, which has a bit for each byte of RAM.

use std::mem::offset_of;

use super::JitContext;
use crate::PAGE_SIZE;

/// Where in the context the caller leaves the number of bytes, negated.
pub(crate) const LENGTH: usize = offset_of!(JitContext, scratch) + 16;

/// The host address of a function that gives zero in `SCRATCH` if the bytes from `ADDRESS` lie in one
/// page and in none of its holes. It is called by a routine, with the page's `ADDEND`, and changes
/// nothing else.
pub(crate) fn test() -> u64 {
    test_holes as *const () as u64
}

#[unsafe(naked)]
unsafe extern "C" fn test_holes() {
    /// Two return addresses and four saved words.
    const DEPTH: usize = 48;
    /// The bits that a word has from any bit of its first byte on.
    const AT_ONCE: usize = 56;
    std::arch::naked_asm!(
        "push rax",
        "push rdx",
        "push rsi",
        "lahf",
        "seto al",
        "push rax",
        "mov rsi, [rsp + {length}]",
        "neg rsi",
        "mov ecx, ebp",
        "and ecx, {page} - 1",
        "add ecx, esi",
        "cmp ecx, {page}",
        "ja 3f",
        "lea rdx, [rbp + r12]",
        "2: mov rax, rdx",
        "shr rax, 3",
        "add rax, [rsp + {holes}]",
        "mov ecx, edx",
        "and ecx, 7",
        "shrx rax, [rax], rcx",
        "mov ecx, {at_once}",
        "cmp esi, ecx",
        "cmovb ecx, esi",
        "bzhi rcx, rax, rcx",
        "jnz 3f",
        "add rdx, {at_once}",
        "sub esi, {at_once}",
        "jg 2b",
        "3: pop rax",
        "add al, 0x7f",
        "sahf",
        "pop rsi",
        "pop rdx",
        "pop rax",
        "ret",
        length = const DEPTH + LENGTH,
        holes = const DEPTH + offset_of!(JitContext, holes),
        page = const PAGE_SIZE,
        at_once = const AT_ONCE,
    )
}
