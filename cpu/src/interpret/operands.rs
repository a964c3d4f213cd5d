//! Reads and writes registers, memory and the stack for the interpreter.

use super::{Interpreter, Result};
use crate::bits::vector;
use crate::gpr::{RAX, RDX, RSP};
use crate::memory::{Need, Reach};
use crate::{Exception, Registers, VirtAddr};
use iced_x86::{Instruction, InstructionInfoFactory, OpKind, Register};

/// The bits of a value of `size` bytes, from 1 to 8.
pub(super) fn mask(size: usize) -> u64 {
    u64::MAX >> (64 - 8 * size)
}

/// How far up its whole a general register lies.
fn shift(register: Register) -> u32 {
    if (Register::AH..=Register::BH).contains(&register) { 8 } else { 0 }
}

impl Registers {
    /// The value of a general register of any size, or the base of a segment register.
    pub fn get(&self, register: Register) -> u64 {
        match register {
            Register::FS => self.fs_base,
            Register::GS => self.gs_base,
            _ if register.is_gpr() => {
                self.gpr[register.full_register().number()] >> shift(register)
                    & mask(register.size())
            }
            _ => 0,
        }
    }

    /// Sets a general register as an instruction would.
    pub(super) fn set(&mut self, register: Register, value: u64) {
        let whole = &mut self.gpr[register.full_register().number()];
        let bits = mask(register.size()) << shift(register);
        let kept = if register.size() < 4 { *whole & !bits } else { 0 };
        *whole = kept | value << shift(register) & bits;
    }

    pub(super) fn edx_eax(&self) -> u64 {
        self.gpr[RDX] << 32 | self.gpr[RAX] & mask(4)
    }

    pub(super) fn set_edx_eax(&mut self, value: u64) {
        (self.gpr[RDX], self.gpr[RAX]) = (value >> 32, value & mask(4));
    }
}

impl Interpreter<'_> {
    /// The address of a memory operand.
    pub(super) fn address(&self, instruction: &Instruction, operand: u32) -> VirtAddr {
        VirtAddr(
            instruction
                .virtual_address(operand, 0, |register, _, _| {
                    Some(self.state.registers.get(register))
                })
                .unwrap_or(0),
        )
    }

    #[inline]
    pub(super) fn reach(&mut self, address: VirtAddr, size: usize, need: Need) -> Result<Reach> {
        self.memory.reach(address, size, need, self.state.system.is_user(), self.observer)
    }

    #[inline]
    pub(super) fn read_bytes(&mut self, address: VirtAddr, bytes: &mut [u8]) -> Result<()> {
        let reach = self.reach(address, bytes.len(), Need::LOAD)?;
        self.memory.load(reach, bytes);
        Ok(())
    }

    #[inline]
    pub(super) fn write_bytes(&mut self, address: VirtAddr, bytes: &[u8]) -> Result<()> {
        let reach = self.reach(address, bytes.len(), Need::STORE)?;
        self.memory.store(reach, bytes);
        Ok(())
    }

    /// Writes several pieces, or none if any of them faults.
    pub(super) fn write_all(&mut self, pieces: &[(VirtAddr, &[u8])]) -> Result<()> {
        let reaches = pieces
            .iter()
            .map(|(at, bytes)| self.reach(*at, bytes.len(), Need::STORE))
            .collect::<Result<Vec<_>>>()?;
        for (reach, (_, bytes)) in reaches.into_iter().zip(pieces) {
            self.memory.store(reach, bytes);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn read(&mut self, address: VirtAddr, size: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read_bytes(address, &mut bytes[..size])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads one of the processor's own tables, which takes the kernel's rights in either mode.
    pub(super) fn read_system<const WORDS: usize>(&mut self, address: u64) -> Result<[u64; WORDS]> {
        let mut words = [0; WORDS];
        let reach =
            self.memory.reach(VirtAddr(address), 8 * WORDS, Need::LOAD, false, self.observer)?;
        self.memory.load(reach, bytemuck::cast_slice_mut(&mut words));
        Ok(words)
    }

    /// The value of an operand of up to 8 bytes.
    pub(super) fn read_operand(&mut self, instruction: &Instruction, operand: u32) -> Result<u64> {
        match instruction.op_kind(operand) {
            OpKind::Register => Ok(self.state.registers.get(instruction.op_register(operand))),
            OpKind::Memory => self
                .read(self.address(instruction, operand), instruction.memory_size().size().min(8)),
            _ => Ok(instruction.try_immediate(operand).unwrap_or(0)),
        }
    }

    pub(super) fn write_operand(
        &mut self,
        instruction: &Instruction,
        operand: u32,
        value: u64,
    ) -> Result<()> {
        if instruction.op_kind(operand) == OpKind::Memory {
            return self.write_bytes(
                self.address(instruction, operand),
                &value.to_le_bytes()[..instruction.memory_size().size().min(8)],
            );
        }
        self.state.registers.set(instruction.op_register(operand), value);
        Ok(())
    }

    pub(super) fn push(&mut self, value: u64, size: usize) -> Result<()> {
        let top = self.state.registers.gpr[RSP].wrapping_sub(size as u64);
        self.write_bytes(VirtAddr(top), &value.to_le_bytes()[..size])?;
        self.state.registers.gpr[RSP] = top;
        Ok(())
    }

    pub(super) fn pop(&mut self, size: usize) -> Result<u64> {
        let top = VirtAddr(self.state.registers.gpr[RSP]);
        let value = self.read(top, size)?;
        self.state.registers.gpr[RSP] = (top + size as u64).0;
        Ok(value)
    }

    /// Raises #AC for a misaligned scalar operand. Vectors have rules of their own.
    pub(crate) fn check_alignment(&self, instruction: &Instruction) -> Result<()> {
        let mut factory = InstructionInfoFactory::new();
        let misaligned = factory.info(instruction).used_memory().iter().any(|used| {
            let size = if instruction.is_string_instruction() {
                instruction.memory_size()
            } else {
                used.memory_size()
            }
            .size();
            let alignment = match size {
                2 | 4 | 8 => size as u64,
                10 => 8,
                _ => 1,
            };
            used.virtual_address(0, |register, _, _| Some(self.state.registers.get(register)))
                .is_some_and(|address| address % alignment != 0)
        });
        if misaligned { Err(Exception::new(vector::ALIGNMENT, 0).into()) } else { Ok(()) }
    }
}
