//! String instructions. One step does one *chunk*: the elements up to the end of either operand's
//! page, or a single element that straddles it. A chunk faults whole or not at all.

use super::operands::mask;
use super::{DONE, Interpreter, Outcome, Result};
use crate::bits::{flags, vector};
use crate::gpr::{RAX, RCX, RDI, RSI};
use crate::memory::{Need, Reach};
use crate::{Exception, Exit, PAGE_SIZE, Trap, VirtAddr};
use iced_x86::{Instruction, Mnemonic as M, OpKind, Register};

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Move,
    Store,
    Load,
    Compare,
    Scan,
}

#[derive(Clone, Copy)]
struct Chunk {
    source: VirtAddr,
    destination: VirtAddr,
    size: usize,
    elements: usize,
    backwards: bool,
}

impl Chunk {
    /// The distance from the first element to another.
    fn distance(&self, element: usize) -> u64 {
        let bytes = (element * self.size) as u64;
        if self.backwards { bytes.wrapping_neg() } else { bytes }
    }

    /// The lowest address that an operand reaches.
    fn lowest(&self, first: VirtAddr) -> VirtAddr {
        if self.backwards { first + self.distance(self.elements - 1) } else { first }
    }

    fn length(&self) -> usize {
        self.elements * self.size
    }

    /// Ends the chunk with the operand's page.
    fn confine(&mut self, first: VirtAddr) {
        let ahead = (PAGE_SIZE - first.offset()) >> self.size.trailing_zeros();
        let room = if self.backwards && ahead > 0 { first.offset() / self.size + 1 } else { ahead };
        self.elements = self.elements.min(room.max(1));
    }
}

impl Interpreter<'_> {
    pub(super) fn string(&mut self, instruction: &Instruction) -> Result<Outcome> {
        use Operation::*;
        let operation = match instruction.mnemonic() {
            M::Movsb | M::Movsw | M::Movsd | M::Movsq => Move,
            M::Stosb | M::Stosw | M::Stosd | M::Stosq => Store,
            M::Lodsb | M::Lodsw | M::Lodsd | M::Lodsq => Load,
            M::Cmpsb | M::Cmpsw | M::Cmpsd | M::Cmpsq => Compare,
            M::Scasb | M::Scasw | M::Scasd | M::Scasq => Scan,
            // No device here takes `ins` or `outs`.
            _ => return Err(Exception::PROTECTION.into()),
        };
        let (has_source, has_destination) =
            (matches!(operation, Move | Load | Compare), operation != Load);
        let narrow = [instruction.op0_kind(), instruction.op1_kind()]
            .iter()
            .any(|kind| matches!(kind, OpKind::MemoryESEDI | OpKind::MemorySegESI));
        let width = mask(if narrow { 4 } else { 8 });
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        let registers = &self.state.registers;
        let remaining = if repeats { registers.gpr[RCX] & width } else { 1 };
        if remaining == 0 {
            return DONE;
        }
        let mut chunk = Chunk {
            source: VirtAddr(registers.gpr[RSI] & width)
                + registers.get(instruction.segment_prefix()),
            destination: VirtAddr(registers.gpr[RDI] & width),
            size: instruction.memory_size().size(),
            elements: remaining.min(PAGE_SIZE as u64) as usize,
            backwards: registers.rflags & flags::DF != 0,
        };
        for (used, first) in [(has_source, chunk.source), (has_destination, chunk.destination)] {
            if used {
                chunk.confine(first);
            }
        }

        let mut ended = false;
        match operation {
            Move => self.move_chunk(chunk)?,
            Store => self.store_chunk(chunk)?,
            Load => {
                self.reach_chunk(chunk, chunk.source, Need::LOAD)?;
                let value =
                    self.read(chunk.source + chunk.distance(chunk.elements - 1), chunk.size)?;
                let register = [Register::AL, Register::AX, Register::EAX, Register::RAX]
                    [chunk.size.ilog2() as usize];
                self.state.registers.set(register, value);
            }
            Compare | Scan => {
                ended = self.compare_chunk(&mut chunk, operation, instruction.has_repne_prefix())?
            }
        }

        let gpr = &mut self.state.registers.gpr;
        let moved = chunk.distance(chunk.elements);
        for (used, register, change) in [
            (has_source, RSI, moved),
            (has_destination, RDI, moved),
            (repeats, RCX, (chunk.elements as u64).wrapping_neg()),
        ] {
            if used {
                gpr[register] = gpr[register].wrapping_add(change) & width;
            }
        }
        if !ended && remaining > chunk.elements as u64 {
            self.next = instruction.ip();
        }
        DONE
    }

    /// Resolves one operand. A page fault names the first element, whichever way the chunk goes.
    #[inline]
    fn reach_chunk(&mut self, chunk: Chunk, first: VirtAddr, need: Need) -> Result<Reach> {
        self.reach(chunk.lowest(first), chunk.length(), need).map_err(|exit| match exit {
            Exit::Trap(Trap::Exception(fault))
                if fault.vector == vector::PAGE_FAULT && chunk.elements > 1 =>
            {
                Exception { address: first, ..fault }.into()
            }
            other => other,
        })
    }

    fn move_chunk(&mut self, chunk: Chunk) -> Result<()> {
        let length = chunk.length();
        let from = self.reach_chunk(chunk, chunk.source, Need::LOAD)?;
        let to = self.reach_chunk(chunk, chunk.destination, Need::STORE)?;
        let whole = from.second.is_none() && to.second.is_none();
        // An overlap matters only where the destination runs ahead of the source.
        let (ahead, behind) = if chunk.backwards { (from, to) } else { (to, from) };
        if whole
            && ahead.first.0.wrapping_sub(behind.first.0) >= length as u64
            && self.memory.copy(from.first, to.first, length).is_some()
        {
            return Ok(());
        }
        // Elements may read what earlier ones wrote.
        for element in 0..chunk.elements {
            let skipped =
                chunk.size * if chunk.backwards { chunk.elements - 1 - element } else { element };
            let bytes = &mut [0; 8][..chunk.size];
            self.memory.load(from.part(skipped, chunk.size), bytes);
            self.memory.store(to.part(skipped, chunk.size), bytes);
        }
        Ok(())
    }

    fn store_chunk(&mut self, chunk: Chunk) -> Result<()> {
        let to = self.reach_chunk(chunk, chunk.destination, Need::STORE)?;
        let value = &self.state.registers.gpr[RAX].to_le_bytes()[..chunk.size];
        if to.second.is_some() {
            self.memory.store(to, value);
        } else if let Some(bytes) = self.memory.bytes_mut(to.first, chunk.length()) {
            if value.iter().all(|&byte| byte == value[0]) {
                bytes.fill(value[0]);
            } else {
                bytes
                    .chunks_exact_mut(chunk.size)
                    .for_each(|element| element.copy_from_slice(value));
            }
        }
        Ok(())
    }

    /// The element that ends the repetition, or else their number, if no observer wants to see them.
    fn search_cached(
        &self,
        chunk: Chunk,
        operation: Operation,
        until_equal: bool,
    ) -> Option<usize> {
        let bytes = |first: VirtAddr| {
            let lowest = chunk.lowest(first);
            let frame = self.memory.cached(lowest, false, self.state.system.is_user())?;
            self.memory.ram().page(frame)?[lowest.offset()..].get(..chunk.length())
        };
        let source =
            if operation == Operation::Compare { Some(bytes(chunk.source)?) } else { None };
        let search = match chunk.size {
            1 => search::<1>,
            2 => search::<2>,
            4 => search::<4>,
            _ => search::<8>,
        };
        let value = self.state.registers.gpr[RAX].to_le_bytes();
        Some(search(bytes(chunk.destination)?, source, value, until_equal, chunk.backwards))
    }

    /// Shortens the chunk to the element that ends the repetition, and says whether one did.
    fn compare_chunk(
        &mut self,
        chunk: &mut Chunk,
        operation: Operation,
        until_equal: bool,
    ) -> Result<bool> {
        let (mut left, mut right, mut ended) =
            (self.state.registers.gpr[RAX] & mask(chunk.size), 0, false);
        let mut element = 0;
        while element < chunk.elements && !ended {
            right = self.read(chunk.destination + chunk.distance(element), chunk.size)?;
            if operation == Operation::Compare {
                left = self.read(chunk.source + chunk.distance(element), chunk.size)?;
            }
            ended = (left == right) == until_equal;
            element += 1;
            if element == 1 && !ended {
                // The last element of the chunk sets the flags, so it is never skipped.
                let found = self.search_cached(*chunk, operation, until_equal);
                element = found.map_or(1, |found| found.min(chunk.elements - 1).max(1));
            }
        }
        chunk.elements = element;
        let rflags = &mut self.state.registers.rflags;
        *rflags = *rflags & !flags::ARITHMETIC | comparison_flags(left, right, chunk.size);
        Ok(ended)
    }
}

/// How many elements of `right` go by before one is (or is not) equal to its partner in `left`, or
/// without that to `value`.
fn search<const SIZE: usize>(
    right: &[u8],
    left: Option<&[u8]>,
    value: [u8; 8],
    until_equal: bool,
    backwards: bool,
) -> usize {
    let right = right.as_chunks::<SIZE>().0;
    let found = match left.map(|left| left.as_chunks::<SIZE>().0) {
        Some(left) => first(
            right.iter().zip(left).map(|(one, other)| (one == other) == until_equal),
            backwards,
        ),
        None => first(right.iter().map(|one| (*one == value[..SIZE]) == until_equal), backwards),
    };
    found.unwrap_or(right.len())
}

fn first(mut ends: impl DoubleEndedIterator<Item = bool>, backwards: bool) -> Option<usize> {
    if backwards { ends.rev().position(|ends| ends) } else { ends.position(|ends| ends) }
}

fn comparison_flags(left: u64, right: u64, size: usize) -> u64 {
    let (difference, sign) = (left.wrapping_sub(right) & mask(size), 1 << (8 * size - 1));
    let flags = [
        (flags::CF, left < right),
        (flags::PF, (difference as u8).count_ones().is_multiple_of(2)),
        (flags::AF, (left ^ right ^ difference) & 0x10 != 0),
        (flags::ZF, difference == 0),
        (flags::SF, difference & sign != 0),
        (flags::OF, (left ^ right) & (left ^ difference) & sign != 0),
    ];
    flags.into_iter().filter(|(_, set)| *set).map(|(flag, _)| flag).sum()
}
