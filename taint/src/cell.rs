//! One name for each byte of the machine, be it in RAM or in a register.

use std::fmt;
use std::ops::Range;

use iced_x86::Register;
use relog_cpu::{Cpu, PAGE_SIZE, PhysAddr, Registers, VirtAddr};
use relog_replay::Injected;

/// Where each register lies among the register cells.
pub mod layout {
    /// The general registers.
    pub const GPR: usize = 0;
    /// The vector registers.
    pub const YMM: usize = GPR + 16 * 8;
    /// The x87 registers by their physical numbers, which are also the MMX registers'.
    pub const X87: usize = YMM + 16 * 32;
    /// The x87 condition codes, as one cell.
    pub const X87_STATUS: usize = X87 + 8 * 10;
    /// The carry flag, which many instructions treat apart from the rest.
    pub const CARRY: usize = X87_STATUS + 1;
    /// The other arithmetic flags, as one cell.
    pub const OTHER_FLAGS: usize = CARRY + 1;
    /// The number of register cells.
    pub const END: usize = OTHER_FLAGS + 1;
}

/// A byte of RAM or of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cell(u64);

/// What a [`Cell`] names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    Memory(PhysAddr),
    /// An offset in [`layout`].
    Register(usize),
    /// Unmapped memory or a device's register, which holds no taint.
    Nowhere,
}

impl Cell {
    const REGISTERS: u64 = 1 << 62;
    const NOWHERE: Self = Self(1 << 63);

    /// The byte at a physical address.
    pub fn memory(at: PhysAddr) -> Self {
        if at.0 < Self::REGISTERS { Self(at.0) } else { Self::NOWHERE }
    }

    /// The byte at an offset in [`layout`].
    pub const fn register(offset: usize) -> Self {
        Self(Self::REGISTERS + offset as u64)
    }

    #[inline]
    pub(crate) fn storage(self) -> Storage {
        match self.0 {
            ..Self::REGISTERS => Storage::Memory(PhysAddr(self.0)),
            at if self < Self::NOWHERE => Storage::Register((at - Self::REGISTERS) as usize),
            _ => Storage::Nowhere,
        }
    }

    /// The physical address, if the byte is in RAM.
    pub fn address(self) -> Option<PhysAddr> {
        (self.0 < Self::REGISTERS).then_some(PhysAddr(self.0))
    }

    /// Whether the byte is one of those that were injected.
    pub fn is_in(self, injected: &Injected) -> bool {
        self.address().is_some_and(|at| at.0.wrapping_sub(injected.phys.0) < injected.length as u64)
    }

    /// What the byte holds now; zero for flags and for memory that is not there.
    pub fn value(self, cpu: &Cpu) -> u8 {
        match self.storage() {
            Storage::Memory(at) => cpu.ram().page(at.frame()).map_or(0, |page| page[at.offset()]),
            Storage::Register(at) => register_bytes(cpu.registers()).get(at).copied().unwrap_or(0),
            Storage::Nowhere => 0,
        }
    }

    /// The byte that lies `bytes` further on.
    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.storage() {
            Storage::Memory(at) => write!(f, "physical {at}"),
            Storage::Register(at @ ..layout::YMM) => f.write_str(Registers::NAMES[at / 8]),
            Storage::Register(at @ ..layout::X87) => write!(f, "ymm{}", (at - layout::YMM) / 32),
            Storage::Register(..layout::CARRY) => f.write_str("the x87 unit"),
            Storage::Register(_) => f.write_str("the flags"),
            Storage::Nowhere => f.write_str("unmapped memory"),
        }
    }
}

/// Consecutive bytes of a register or of virtual memory, in at most two pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CellSpan {
    first: Cell,
    /// Where the bytes from `split` on lie.
    second: Cell,
    split: u16,
    length: u16,
}

impl CellSpan {
    pub(crate) const CARRY: Self = Self::registers(layout::CARRY, 1);
    pub(crate) const OTHER_FLAGS: Self = Self::registers(layout::OTHER_FLAGS, 1);
    /// All arithmetic flags.
    pub const FLAGS: Self = Self::registers(layout::CARRY, 2);
    pub(crate) const X87_STATUS: Self = Self::registers(layout::X87_STATUS, 1);

    /// `length` cells from `first`, which all lie in one page or in the registers.
    pub const fn new(first: Cell, length: usize) -> Self {
        Self { first, second: Cell::NOWHERE, split: length as u16, length: length as u16 }
    }

    /// `length` cells from an offset in [`layout`].
    pub const fn registers(offset: usize, length: usize) -> Self {
        Self::new(Cell::register(offset), length)
    }

    /// A general register, by its index in [`Registers::gpr`].
    pub const fn gpr(index: usize) -> Self {
        Self::registers(layout::GPR + index % 16 * 8, 8)
    }

    /// A vector register.
    pub const fn ymm(index: usize) -> Self {
        Self::registers(layout::YMM + index % 16 * 32, 32)
    }

    /// ST(`index`), given the x87 status word.
    pub(crate) fn st(index: usize, status: u16) -> Self {
        Self::registers(layout::X87 + (usize::from(status >> 11) + index) % 8 * 10, 10)
    }

    /// The register, if it can hold taint. The stack pointer cannot: no instruction could be kept.
    pub(crate) fn register(register: Register, registers: &Registers) -> Option<Self> {
        let number = || register.full_register().number();
        if register.is_gpr() {
            let high =
                matches!(register, Register::AH | Register::BH | Register::CH | Register::DH);
            let span = Self::gpr(number()).part(high.into(), register.size());
            (register.full_register() != Register::RSP).then_some(span)
        } else if register.is_vector_register() {
            Some(Self::ymm(number()).part(0, register.size()))
        } else if register.is_mm() {
            Some(Self::st(number(), 0).part(0, 8))
        } else {
            register.is_st().then(|| Self::st(number(), registers.x87.status))
        }
    }

    /// Up to a page of the memory that the processor sees now.
    pub fn memory(cpu: &Cpu, at: VirtAddr, length: usize) -> Self {
        let cell = |at| match cpu.physical(at) {
            Some(at) if cpu.ram().contains(at.frame()) => Cell::memory(at),
            _ => Cell::NOWHERE,
        };
        let length = length.min(PAGE_SIZE);
        let split = length.min(PAGE_SIZE - at.offset());
        let second = if split < length { cell(at + split as u64) } else { Cell::NOWHERE };
        Self { first: cell(at), second, split: split as u16, length: length as u16 }
    }

    /// The number of bytes.
    pub const fn length(self) -> usize {
        self.length as usize
    }

    /// Whether the bytes are a register's.
    pub fn is_register(self) -> bool {
        matches!(self.first.storage(), Storage::Register(_))
    }

    /// The index of the general register that this span is the whole of.
    pub fn whole_gpr(self) -> Option<usize> {
        match self.first.storage() {
            Storage::Register(at @ ..layout::YMM) if self.length == 8 => Some(at / 8),
            _ => None,
        }
    }

    /// The byte at `index`.
    pub fn cell(self, index: usize) -> Cell {
        match index.checked_sub(self.split.into()) {
            Some(rest) => self.second.plus(rest),
            None => self.first.plus(index),
        }
    }

    /// The bytes, in order.
    pub fn cells(self) -> impl Iterator<Item = Cell> {
        (0..self.length()).map(move |index| self.cell(index))
    }

    /// As much of the `length` bytes from `offset` as the span has.
    pub fn part(self, offset: usize, length: usize) -> Self {
        let length = length.min(self.length().saturating_sub(offset));
        match usize::from(self.split).saturating_sub(offset) {
            0 => Self::new(self.cell(offset), length),
            split => Self {
                first: self.cell(offset),
                second: self.second,
                split: split.min(length) as u16,
                length: length as u16,
            },
        }
    }

    /// The bytes from `offset` on.
    pub(crate) fn rest(self, offset: usize) -> Self {
        self.part(offset, usize::MAX)
    }

    /// How many bytes lie in the first page.
    #[inline]
    pub(crate) fn split(self) -> usize {
        self.split.into()
    }

    /// Where the bytes before the split begin, and those from there on.
    #[inline]
    pub(crate) fn storages(self) -> [Storage; 2] {
        [self.first.storage(), self.second.storage()]
    }

    /// The parts that are contiguous, each with its place in the span.
    pub(crate) fn pieces(self) -> impl Iterator<Item = (Storage, Range<usize>)> {
        let split = usize::from(self.split);
        [(self.first.storage(), 0..split), (self.second.storage(), split..self.length())]
            .into_iter()
            .filter(|(_, range)| !range.is_empty())
    }
}

/// The bytes of the general, vector and x87 data registers, in the order of [`layout`].
pub fn register_bytes(registers: &Registers) -> [u8; layout::X87_STATUS] {
    let mut bytes = [0; layout::X87_STATUS];
    bytes[..layout::YMM].copy_from_slice(registers.gpr.map(u64::to_le_bytes).as_flattened());
    bytes[layout::YMM..layout::X87].copy_from_slice(registers.ymm.as_flattened());
    let mut stack = registers.x87.stack;
    stack.rotate_right(usize::from(registers.x87.status >> 11) % 8);
    bytes[layout::X87..].copy_from_slice(stack.as_flattened());
    bytes
}
