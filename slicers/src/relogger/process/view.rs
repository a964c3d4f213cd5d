//! Keeps memory of a returning thread that no instruction has asked for.

use relog_cpu::{PAGE_SIZE, PhysAddr, VirtAddr, gpr};
use relog_introspect::abi::RED_ZONE;
use relog_introspect::{ProcessId, SpaceId};

use super::spaces::Spaces;
use crate::relogger::memory::Need;
use crate::relogger::{Input, Output};

/// How much of a stack is kept for a debugger.
const STACK_BYTES: u64 = 256 << 10;

/// The memory of the thread that is about to run. Whatever is looked at through it is kept.
pub(super) struct View<'a> {
    pub input: Input<'a>,
    pub output: &'a mut Output,
    spaces: &'a mut Spaces,
    space: SpaceId,
    page_tables: PhysAddr,
}

impl<'a> View<'a> {
    /// Brings the pages that the player has of `space` up to date, and offers to keep more.
    pub fn enter(
        spaces: &'a mut Spaces,
        output: &'a mut Output,
        input: Input<'a>,
        space: SpaceId,
    ) -> Self {
        let page_tables = input.replay.cpu().system().page_tables();
        spaces.sync(&mut output.memory, input.memory(), space, page_tables);
        Self::new(spaces, output, input, space)
    }

    /// The same for a thread that has been running, whose pages are up to date.
    pub fn new(
        spaces: &'a mut Spaces,
        output: &'a mut Output,
        input: Input<'a>,
        space: SpaceId,
    ) -> Self {
        let page_tables = input.replay.cpu().system().page_tables();
        Self { input, output, spaces, space, page_tables }
    }

    /// Keeps as much of some bytes as the input has.
    pub fn keep_range(&mut self, at: VirtAddr, length: usize) {
        for (at, part) in at.pieces(length) {
            self.keep_bytes(at, part.len());
        }
    }

    /// Keeps up to a page of a string, and the zero that ends it.
    pub fn keep_string(&mut self, at: u64) {
        let mut text = [0; PAGE_SIZE];
        let known = self.input.replay.read(self.page_tables, VirtAddr(at), &mut text);
        self.keep_range(
            VirtAddr(at),
            memchr::memchr(0, &text[..known]).map_or(known, |end| end + 1),
        );
    }

    /// Reads words at some offsets, and keeps them so that a slice of the output can do the same.
    /// A secret address reads as zero.
    pub fn words<const N: usize>(&mut self, at: u64, offsets: [u64; N]) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        for (word, offset) in words.iter_mut().zip(offsets) {
            let mut is_secret = false;
            for (at, part) in (VirtAddr(at) + offset).pieces(word.len()) {
                let phys = self.keep_bytes(at, part.len())?;
                let secret = self.input.filter.secret(phys.frame());
                is_secret |=
                    secret.is_some_and(|it| it.intersects(at.offset()..at.offset() + part.len()));
                self.input.memory().ram.read(phys, &mut word[part])?;
            }
            if is_secret
                && self.input.replay.cpu().translate(VirtAddr(u64::from_le_bytes(*word))).is_some()
            {
                *word = [0; _];
            }
        }
        Some(words.map(u64::from_le_bytes))
    }

    /// Keeps bytes within one page, if the input has the page, and returns where it has them.
    pub fn keep_bytes(&mut self, at: VirtAddr, length: usize) -> Option<PhysAddr> {
        let input = self.input.memory();
        let phys = input.ram.translate(self.page_tables, at).filter(|to| to.user)?.phys;
        let frame = phys.frame();
        if !input.ram.contains(frame) || input.known.is_hidden(frame) {
            return None;
        }
        let need = Need::Read(at.offset()..at.offset() + length);
        self.spaces.provide(&mut self.output.memory, input, (self.space, at.page()), frame, need);
        Some(phys)
    }

    /// Keeps the stacks and thread control blocks of a process that was running before the
    /// interval, or a backtrace would end at the first page that the interval does not touch.
    pub fn keep_stacks(&mut self, process: ProcessId) {
        let (replay, begun) = (self.input.replay, self.output.interval_start());
        let process = replay.processes().get(process);
        let Some(process) = process.filter(|process| process.start < begun) else { return };
        for registers in process.threads.iter().filter_map(|&thread| replay.registers(thread)) {
            let pointer = registers.gpr[gpr::RSP];
            let top = process.mapping_at(pointer).map_or(0, |stack| stack.range.end);
            let bottom = VirtAddr(pointer.saturating_sub(RED_ZONE)).page().0;
            let stack = (bottom..top.min(bottom.saturating_add(STACK_BYTES))).step_by(PAGE_SIZE);
            for at in stack.chain([registers.fs_base]) {
                self.keep_bytes(VirtAddr(at), 0);
            }
        }
    }
}
