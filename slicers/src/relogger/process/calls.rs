//! The system calls of a process slice. No replay needs them, only what a slice prints and shows.

use std::ops::Range;

use relog_cpu::{Registers, VirtAddr, gpr};
use relog_introspect::abi::{self, CONTEXT_REGISTERS, IOV_MAX, IOVEC_SIZE, SYSCALL_LENGTH, Sysno};
use relog_recording::Level;
use relog_replay::Stream;
use relog_replay::registers::scrubbed;

use super::view::View;
use crate::relogger::Input;

/// The most bytes that one call writes.
const MAX_WRITE: u64 = 0x7fff_f000;
/// How many of a call's arguments are taken for pointers.
const POINTER_ARGUMENTS: usize = 4;
/// How many of a new program's arguments are kept at the call, which is more than `strace` shows.
const SHOWN_ARGUMENTS: u64 = 64;
/// The most handlers that are looked through for a call's result.
const NESTED_HANDLERS: usize = 32;

/// A system call that has not returned yet.
pub(super) struct Call {
    number: Option<Sysno>,
    arguments: [u64; 6],
    next_instruction: u64,
}

impl Call {
    /// The call that a thread with these registers is about to make.
    pub fn new(registers: &Registers) -> Self {
        Self {
            number: abi::system_call(registers),
            arguments: abi::arguments(registers),
            next_instruction: registers.rip.wrapping_add(SYSCALL_LENGTH),
        }
    }

    /// Where the call may replace pages and leave the list of mappings as it is.
    pub fn replaced_addresses(&self) -> Range<u64> {
        match (self.number, self.arguments) {
            (Some(Sysno::mmap | Sysno::madvise), [start @ (1..), length, ..]) => {
                start..start.saturating_add(length)
            }
            _ => 0..0,
        }
    }

    /// To keep or print the bytes at a secret address would show which they are.
    pub fn forget_secret_addresses(&mut self, input: Input) {
        let cpu = input.replay.cpu();
        let shown = abi::arguments(&scrubbed(cpu.registers(), input.filter.secret_registers()));
        for (argument, shown) in self.arguments.iter_mut().zip(shown) {
            if *argument != shown && cpu.translate(VirtAddr(*argument)).is_some() {
                *argument = shown;
            }
        }
    }

    /// Keeps the path and the arguments of an exec, which has no return at which to read them.
    pub fn begin(&self, view: &mut View) {
        let ((Some(Sysno::execve), [path, list, ..])
        | (Some(Sysno::execveat), [_, path, list, ..])) = (self.number, self.arguments)
        else {
            return;
        };
        view.keep_string(path);
        for index in 0..SHOWN_ARGUMENTS {
            let Some([argument @ 1..=u64::MAX]) = view.words(list, [8 * index]) else { return };
            view.keep_string(argument);
        }
    }

    /// Keeps what the call referred to, and has the player print what it wrote.
    pub fn finish(&self, view: &mut View) {
        // The input has no kernel whose reads would show what the call refers to.
        if view.input.replay.level() == Level::Process {
            for &pointer in &self.arguments[..POINTER_ARGUMENTS] {
                view.keep_bytes(VirtAddr(pointer), 0);
            }
        }
        let [descriptor, pointer, count, ..] = self.arguments;
        let stream = match (self.number, descriptor as u32) {
            (Some(Sysno::write | Sysno::writev), 1) => Stream::Stdout,
            (Some(Sysno::write | Sysno::writev), 2) => Stream::Stderr,
            _ => return,
        };
        let mut left = self.result(view).filter(|&written| written <= MAX_WRITE).unwrap_or(0);
        let buffers = if self.number == Some(Sysno::write) { 1 } else { count.min(IOV_MAX) };
        let mut ranges = Vec::new();
        for index in 0..buffers {
            let buffer = match self.number {
                _ if left == 0 => None,
                Some(Sysno::write) => Some([pointer, count]),
                _ => view.words(pointer.wrapping_add(IOVEC_SIZE * index), [0, 8]),
            };
            let Some([start, length]) = buffer else { break };
            for (at, part) in VirtAddr(start).pieces(length.min(left) as usize) {
                if let Some(phys) = view.keep_bytes(at, part.len()) {
                    ranges.push((phys, part.len() as u16));
                }
            }
            left -= length.min(left);
        }
        view.output.print(stream, &ranges);
    }

    /// What the call returned. If signal handlers run first, that is in the outermost one's context.
    fn result(&self, view: &mut View) -> Option<u64> {
        let registers = view.input.replay.cpu().registers();
        let mut state = [registers.gpr[gpr::RDX], registers.gpr[gpr::RAX], registers.rip];
        for _ in 0..NESTED_HANDLERS {
            match state {
                [_, result, rip] if rip == self.next_instruction => return Some(result),
                // The call will be made again.
                [.., rip] if rip == self.next_instruction.wrapping_sub(SYSCALL_LENGTH) => break,
                [context, ..] => state = view.words(context, CONTEXT_REGISTERS)?,
            }
        }
        None
    }
}
