//! Vector instructions that reach only the elements that a mask selects.

use super::{Interpreter, Result};
use crate::VirtAddr;
use iced_x86::{Instruction, OpKind, Register};

/// The numbers of the elements whose top bit is set.
fn selected(mask: &[u8], size: usize) -> impl Iterator<Item = usize> {
    mask.chunks_exact(size)
        .enumerate()
        .filter(move |(_, element)| element[size - 1] & 0x80 != 0)
        .map(|(number, _)| number)
}

impl Interpreter<'_> {
    /// A vector or MMX register, padded with zeros.
    fn vector(&self, register: Register) -> [u8; 32] {
        let (registers, mut bytes) = (&self.state.registers, [0; 32]);
        let whole = match register.is_mm() {
            true => &registers.x87.stack[(8 + register.number() - registers.x87.top()) % 8][..],
            false => &registers.ymm[register.number()][..],
        };
        bytes[..register.size()].copy_from_slice(&whole[..register.size()]);
        bytes
    }

    fn store_selected(
        &mut self,
        address: VirtAddr,
        values: Register,
        mask: Register,
        size: usize,
    ) -> Result<()> {
        let (values, mask) = (self.vector(values), self.vector(mask));
        let pieces = selected(&mask, size)
            .map(|number| (address + (number * size) as u64, &values[number * size..][..size]));
        self.write_all(&pieces.collect::<Vec<_>>())
    }

    /// `maskmovq` and `maskmovdqu`.
    pub(super) fn store_masked_bytes(&mut self, instruction: &Instruction) -> Result<()> {
        self.store_selected(
            self.address(instruction, 0),
            instruction.op1_register(),
            instruction.op2_register(),
            1,
        )?;
        if instruction.op1_register().is_mm() {
            let x87 = &mut self.state.registers.x87;
            x87.set_status(x87.status & !(7 << 11));
            x87.tags = u8::MAX;
        }
        Ok(())
    }

    /// `vmaskmov` and `vpmaskmov`, on elements of `size` bytes.
    pub(super) fn move_masked(&mut self, instruction: &Instruction, size: usize) -> Result<()> {
        let mask = instruction.op1_register();
        if instruction.op0_kind() == OpKind::Memory {
            return self.store_selected(
                self.address(instruction, 0),
                instruction.op2_register(),
                mask,
                size,
            );
        }
        let (address, mut result) = (self.address(instruction, 2), [0; 32]);
        for number in selected(&self.vector(mask), size) {
            self.read_bytes(
                address + (number * size) as u64,
                &mut result[number * size..][..size],
            )?;
        }
        self.state.registers.ymm[instruction.op0_register().number()] = result;
        Ok(())
    }

    /// Gathers every element, or none if one faults.
    pub(super) fn gather(&mut self, instruction: &Instruction) -> Result<()> {
        let (destination, mask, indexes) =
            (instruction.op0_register(), instruction.op2_register(), instruction.memory_index());
        let (size, index_size) =
            (instruction.memory_size().size(), if instruction.is_vsib64() { 8 } else { 4 });
        let length = size * (destination.size() / size).min(indexes.size() / index_size);
        let (mut result, indexes) = (self.vector(destination), self.vector(indexes));
        result[length..].fill(0);
        for number in selected(&self.vector(mask)[..length], size) {
            let mut index = [0; 8];
            index[..index_size].copy_from_slice(&indexes[number * index_size..][..index_size]);
            let value = |register: Register, _, _| {
                Some(if register.is_vector_register() {
                    u64::from_le_bytes(index)
                } else {
                    self.state.registers.get(register)
                })
            };
            let address = VirtAddr(instruction.virtual_address(1, number, value).unwrap_or(0));
            self.read_bytes(address, &mut result[number * size..][..size])?;
        }
        self.state.registers.ymm[destination.number()] = result;
        self.state.registers.ymm[mask.number()] = [0; 32];
        Ok(())
    }
}
