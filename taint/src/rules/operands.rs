//! The bytes that an instruction's operands name.

use iced_x86::{EncodingKind, Instruction, OpKind, Register};
use relog_cpu::{Cpu, Registers, VirtAddr};
use relog_introspect::Process;

use crate::CellSpan;
use crate::effect::{Effect, Link, Load, Store};

/// An instruction that has just run, and its effect so far.
pub(super) struct Step<'a> {
    pub instruction: &'a Instruction,
    pub before: &'a Registers,
    /// The state after it.
    pub cpu: &'a Cpu,
    /// The process whose mappings say what is constant.
    pub process: Option<&'a Process>,
    pub effect: &'a mut Effect,
}

impl Step<'_> {
    /// What a register, or an element of a vector index, added to an address.
    pub(super) fn value(&self, register: Register, element: usize, size: usize) -> u64 {
        let number = || register.full_register().number() % 16;
        match register {
            Register::FS => self.before.fs_base,
            Register::GS => self.before.gs_base,
            _ if register.is_gpr() => {
                self.before.gpr[number()] & u64::MAX >> (64 - 8 * register.size())
            }
            _ if register.is_vector_register() => {
                let bytes = self.before.ymm[number()].iter().skip(element * size).take(size);
                bytes.rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
            }
            _ => 0,
        }
    }

    /// The address of a memory operand; `element` counts for gathers only.
    pub(super) fn address(&self, operand: u32, element: usize) -> VirtAddr {
        let value = |register, element, size| Some(self.value(register, element, size));
        VirtAddr(self.instruction.virtual_address(operand, element, value).unwrap_or(0))
    }

    pub(super) fn register(&self, register: Register) -> Option<CellSpan> {
        CellSpan::register(register, self.before)
    }

    pub(super) fn memory(&self, at: VirtAddr, length: usize) -> CellSpan {
        CellSpan::memory(self.cpu, at, length)
    }

    /// Whether the program may write to an address, if it is mapped. Page tables alone would
    /// mislead: they protect copy-on-write pages, and in a process slice they protect nothing.
    pub(super) fn is_writable(&self, at: VirtAddr) -> Option<bool> {
        let mapping = self.process.and_then(|process| process.mapping_at(at.0));
        mapping
            .map(|mapping| mapping.rights.write)
            .or_else(|| Some(self.cpu.translate(at)?.writable))
    }

    pub(super) fn is_memory(&self, operand: u32) -> bool {
        self.instruction.op_kind(operand) == OpKind::Memory
    }

    /// Whether two operands are the same register.
    pub(super) fn same(&self, first: u32, second: u32) -> bool {
        let register = |operand| {
            let is_register = self.instruction.op_kind(operand) == OpKind::Register;
            is_register.then(|| self.instruction.op_register(operand))
        };
        register(first).is_some() && register(first) == register(second)
    }

    /// The bytes of a register or memory operand, if they can hold taint.
    pub(super) fn operand(&self, operand: u32) -> Option<CellSpan> {
        match self.instruction.op_kind(operand) {
            OpKind::Register => self.register(self.instruction.op_register(operand)),
            OpKind::Memory => {
                Some(self.memory(self.address(operand, 0), self.instruction.memory_size().size()))
            }
            _ => None,
        }
    }

    /// Adds part of an operand, and what its address was made of, to the next assignment.
    pub(super) fn read_part(&mut self, operand: u32, offset: usize, length: usize, link: Link) {
        let Some(span) = self.operand(operand) else { return };
        self.effect.read(span.part(offset, length), link);
        if self.is_memory(operand) {
            self.read_address(self.address(operand, 0), span.length());
        }
    }

    pub(super) fn read(&mut self, operand: u32, link: Link) {
        self.read_part(operand, 0, usize::MAX, link);
    }

    /// Adds the memory operand's base and index to the next assignment.
    pub(super) fn read_address(&mut self, at: VirtAddr, width: usize) {
        let registers = [self.instruction.memory_base(), self.instruction.memory_index()];
        self.look_up(&registers, at, width);
    }

    /// Notes that these registers chose the `width` bytes at `at`.
    pub(super) fn look_up(&mut self, registers: &[Register], at: VirtAddr, width: usize) {
        let mut link = None;
        for &register in registers {
            let Some(span) = self.register(register) else { continue };
            let link = link.get_or_insert_with(|| Link::Lookup {
                width: width.try_into().unwrap_or(u8::MAX),
                read_only: self.is_writable(at) == Some(false),
            });
            self.effect.read(span, *link);
            self.effect.load = Some(Load { at, width });
        }
    }

    /// The store that the effect consists of, if it is one through a register.
    pub(super) fn store(&self) -> Option<Store> {
        let writes_memory = || self.effect.assignments().any(|(to, _)| !to.is_register());
        let is_store = self.is_memory(0) && self.effect.load.is_none() && writes_memory();
        let pointer = self.register(self.instruction.memory_base()).filter(|_| is_store)?;
        Some(Store {
            pointer,
            is_at_pointer: self.instruction.memory_displacement64() == 0,
            at: self.address(0, 0),
            width: self.instruction.memory_size().size(),
        })
    }

    /// The bytes that writing `register` replaces: 32-bit and VEX forms zero the rest of it.
    pub(super) fn replaced(&self, register: Register) -> Option<CellSpan> {
        let vex = self.instruction.encoding() != EncodingKind::Legacy;
        let widens = register.is_gpr32() || register.is_vector_register() && vex;
        self.register(if widens { register.full_register() } else { register })
    }

    /// Assigns to the first `length` bytes of an operand, and zeroes the rest of what it replaces.
    pub(super) fn write_low(&mut self, operand: u32, length: usize) {
        let Some(span) = self.operand(operand) else { return };
        let length = length.min(span.length());
        self.effect.write(span.part(0, length));
        self.zero_from(operand, length);
    }

    pub(super) fn write(&mut self, operand: u32) {
        self.write_low(operand, usize::MAX);
    }

    /// Zeroes what writing a register operand replaces, from `offset` on.
    pub(super) fn zero_from(&mut self, operand: u32, offset: usize) {
        if self.instruction.op_kind(operand) == OpKind::Register
            && let Some(whole) = self.replaced(self.instruction.op_register(operand))
            && offset < whole.length()
        {
            self.effect.write(whole.rest(offset));
        }
    }
}
