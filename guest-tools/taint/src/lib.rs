//! Marks a program's secrets, so that `relog redact --tainted` can remove them from a recording.
//!
//! A mark is one no-op instruction. It reads no memory, never leaves KVM and means nothing outside
//! a replay, so a program can ship with its marks. On other processors than x86-64 it is empty.
//!
//! ```
//! let key = *b"correct horse battery staple";
//! relog_taint::taint(key.as_ptr(), key.len());
//! let signature = [key.iter().fold(0, |sum, byte| sum ^ byte)];
//! relog_taint::untaint(signature.as_ptr(), signature.len());
//! # assert_eq!(&key, b"correct horse battery staple");
//! ```

#![no_std]

/// Declares secret what the `length` bytes at `address` hold now, and all that is made from it.
#[inline(always)]
pub fn taint(address: *const u8, length: usize) {
    mark::<1>(address, length);
}

/// Declares harmless what the `length` bytes at `address` hold now, such as a signature.
#[inline(always)]
pub fn untaint(address: *const u8, length: usize) {
    mark::<0>(address, length);
}

/// `nop [rax + rax + 0x474c52NN]`, as in `include/relog_taint.h`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn mark<const KIND: u8>(address: *const u8, length: usize) {
    // SAFETY: the instruction does nothing. The compiler assumes that it reads and writes the
    // bytes, so it stores them before the mark and keeps no copy in registers across it.
    unsafe {
        core::arch::asm!(
            ".byte 0x0f, 0x1f, 0x84, 0x00, {kind}, 0x52, 0x4c, 0x47",
            kind = const KIND,
            in("rdi") address,
            in("rsi") length,
            options(nostack, preserves_flags),
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn mark<const KIND: u8>(_: *const u8, _: usize) {}
