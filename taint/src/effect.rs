//! What one instruction did to the bytes of the machine, as data.

use std::ops::Range;

use iced_x86::Instruction;
use relog_cpu::VirtAddr;

use super::CellSpan;

/// How written bytes depend on bytes that were read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Each byte is a copy of the one at the same offset.
    Copy,
    /// The same, from the instruction's own bytes.
    Immediate,
    /// Each byte is a copy of any of them.
    Shuffle,
    /// Each byte is computed from the one at the same offset.
    Lanes,
    /// Each byte is computed from all of them.
    Mix,
    /// Each byte says whether the one at the same offset is a delimiter that is being looked for.
    Search,
    /// They are part of the address that `width` bytes were loaded from.
    Lookup {
        /// The size of the load.
        width: u8,
        /// Whether the load was from memory that cannot be written, as a table often is.
        read_only: bool,
    },
}

impl Link {
    /// Whether each written byte depends only on the one at the same offset.
    pub fn is_bytewise(self) -> bool {
        matches!(self, Self::Copy | Self::Immediate | Self::Lanes | Self::Search)
    }
}

/// Bytes that were read.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// Where they are.
    pub from: CellSpan,
    /// How the written bytes depend on them.
    pub link: Link,
}

/// A read of memory at an address that registers chose.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The address.
    pub at: VirtAddr,
    /// How many bytes were read.
    pub width: usize,
}

/// A write to memory that does not read it first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Store {
    /// The base register of the address.
    pub pointer: CellSpan,
    /// Whether the instruction adds no displacement to it.
    pub is_at_pointer: bool,
    pub at: VirtAddr,
    pub width: usize,
}

#[derive(Clone, Debug)]
struct Assignment {
    to: CellSpan,
    sources: Range<usize>,
}

/// The assignments of one instruction or trap. They all read the state before any of them, and
/// where two write the same byte the later wins.
#[derive(Clone, Debug, Default)]
pub struct Effect {
    /// The instruction, unless it was a trap.
    pub instruction: Option<Instruction>,
    assignments: Vec<Assignment>,
    sources: Vec<Source>,
    /// Where the sources of the next assignment start.
    pending: usize,
    /// The general registers that were given the address of some data, one bit each.
    pub addresses: u16,
    /// Those that were given what could be any address in a program, be it of a constant.
    pub(crate) user_pointers: u16,
    /// The load that the [`Link::Lookup`] sources are about; the last, if there are several.
    pub load: Option<Load>,
    pub(crate) store: Option<Store>,
}

impl Effect {
    pub(crate) fn reset(&mut self) {
        self.assignments.clear();
        self.sources.clear();
        (self.pending, self.addresses, self.user_pointers) = (0, 0, 0);
        (self.instruction, self.load, self.store) = (None, None, None);
    }

    /// Adds a source to the next assignment.
    pub(crate) fn read(&mut self, from: CellSpan, link: Link) -> &mut Self {
        self.sources.push(Source { from, link });
        self
    }

    /// Assigns from the sources added since the last assignment; from none, it is a constant.
    pub(crate) fn write(&mut self, to: CellSpan) -> &mut Self {
        self.assignments.push(Assignment { to, sources: self.pending..self.sources.len() });
        self.pending = self.sources.len();
        self
    }

    /// Takes the sources added since the last assignment, for [`Self::write_from`].
    pub(crate) fn take_sources(&mut self) -> Range<usize> {
        std::mem::replace(&mut self.pending, self.sources.len())..self.sources.len()
    }

    /// Assigns from sources that several assignments share, and from the old value if it `may_survive`.
    pub(crate) fn write_from(&mut self, sources: Range<usize>, to: CellSpan, may_survive: bool) {
        if may_survive {
            self.sources.extend_from_within(sources);
            self.copy(to, to);
        } else {
            self.assignments.push(Assignment { to, sources });
        }
    }

    pub(crate) fn copy(&mut self, to: CellSpan, from: CellSpan) -> &mut Self {
        self.read(from, Link::Copy).write(to)
    }

    /// What was written, each with what it was made from, in order.
    pub fn assignments(&self) -> impl DoubleEndedIterator<Item = (CellSpan, &[Source])> {
        self.assignments.iter().map(|each| (each.to, &self.sources[each.sources.clone()]))
    }

    /// All that was read, even if nothing came of it but a jump.
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// Every byte that was read or written, even if nothing came of it but a jump.
    pub fn spans(&self) -> impl Iterator<Item = CellSpan> {
        let written = self.assignments.iter().map(|each| each.to);
        self.sources.iter().map(|source| source.from).chain(written)
    }
}
