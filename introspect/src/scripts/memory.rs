//! Typed reads of a process's memory, any of which may fail.

use relog_cpu::VirtAddr;

use crate::Text;
use crate::strace::ReadMemory;

/// The most bytes that one read takes.
const MAX_READ: u64 = 16 << 20;
/// The longest C string that is read, which is also the longest path.
const MAX_C_STRING: usize = 4096;
/// How far up a native stack is searched.
const STACK_SEARCH: u64 = 256 << 10;

/// The memory of a process. Each read takes a base address and an offset from it.
#[derive(Clone, Copy)]
pub struct Memory<'a>(pub ReadMemory<'a>);

impl Memory<'_> {
    fn fill(self, at: u64, bytes: &mut [u8]) -> Option<()> {
        let at = VirtAddr(at);
        (!at.is_high() && (self.0)(at, bytes) == bytes.len()).then_some(())
    }

    fn array<const N: usize>(self, base: u64, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(base.wrapping_add(offset), &mut bytes).map(|()| bytes)
    }

    pub(super) fn u8(self, base: u64, offset: u64) -> Option<u8> {
        self.array(base, offset).map(u8::from_le_bytes)
    }

    pub(super) fn u16(self, base: u64, offset: u64) -> Option<u16> {
        self.array(base, offset).map(u16::from_le_bytes)
    }

    pub(super) fn u32(self, base: u64, offset: u64) -> Option<u32> {
        self.array(base, offset).map(u32::from_le_bytes)
    }

    pub(super) fn i32(self, base: u64, offset: u64) -> Option<i32> {
        self.array(base, offset).map(i32::from_le_bytes)
    }

    /// Eight bytes.
    pub fn u64(self, base: u64, offset: u64) -> Option<u64> {
        self.array(base, offset).map(u64::from_le_bytes)
    }

    /// An address of user mode that is not null. Adding an offset to it cannot overflow.
    pub(super) fn pointer(self, base: u64, offset: u64) -> Option<u64> {
        self.u64(base, offset).filter(|&word| word != 0 && !VirtAddr(word).is_high())
    }

    pub(super) fn bytes(self, base: u64, offset: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (length <= MAX_READ).then_some(length as usize)?];
        self.fill(base.wrapping_add(offset), &mut bytes).map(|()| bytes)
    }

    /// Reads a byte at a time, so that a slice keeps nothing beyond the end.
    pub(super) fn c_string(self, at: u64) -> Option<Text> {
        let mut text = Vec::new();
        while text.len() < MAX_C_STRING {
            match self.u8(at, text.len() as u64)? {
                0 => return Some(Text(text)),
                byte => text.push(byte),
            }
        }
        None
    }

    /// The address of the first word of a stack, from `start` up, that is `wanted`.
    pub(super) fn search_stack(self, start: u64, wanted: impl Fn(u64) -> bool) -> Option<u64> {
        let mut words =
            (0..STACK_SEARCH).step_by(8).map_while(|at| Some((at, self.u64(start, at)?)));
        words.find(|&(_, word)| wanted(word)).map(|(at, _)| start.wrapping_add(at))
    }
}
