//! Instructions that store or load a whole register unit.
//!
//! The hardware's results depend on hidden state: the last x87 instruction's address, and which
//! components it believes to be in use. These depend on the registers' values alone.

use super::{Interpreter, Result};
use crate::bits::{MXCSR_MASK, xstate};
use crate::{Exception, VirtAddr, X87, XsaveArea};
use bytemuck::Zeroable;
use iced_x86::{Instruction, Mnemonic as M};
use std::ops::Range;

/// The parts of an `xsave` area, and the components that use each.
const PARTS: [(Range<usize>, u64); 5] = [
    (0..24, xstate::X87),
    (24..32, xstate::SSE | xstate::AVX),
    (32..160, xstate::X87),
    (160..416, xstate::SSE),
    (576..832, xstate::AVX),
];
const HEADER: u64 = 512;
const STACK_SIZE: usize = 80;

impl Interpreter<'_> {
    pub(super) fn move_state(&mut self, instruction: &Instruction) -> Result<()> {
        let (address, size) = (self.address(instruction, 0), instruction.memory_size().size());
        let requested = self.state.registers.edx_eax() & self.state.system.xcr0 & xstate::ALL;
        let aligned = |alignment| {
            if address.0.is_multiple_of(alignment) {
                Ok(address)
            } else {
                Err(Exception::PROTECTION)
            }
        };
        match instruction.mnemonic() {
            M::Fxsave | M::Fxsave64 => self.save(aligned(16)?, xstate::X87 | xstate::SSE, false),
            M::Fxrstor | M::Fxrstor64 => {
                self.restore(aligned(16)?, xstate::X87 | xstate::SSE, false)
            }
            M::Xsave | M::Xsave64 => self.save(aligned(64)?, requested, true),
            M::Xrstor | M::Xrstor64 => self.restore(aligned(64)?, requested, true),
            M::Fnstenv | M::Fnsave => self.store_environment(address, size),
            _ => self.load_environment(address, size),
        }
    }

    fn save(&mut self, address: VirtAddr, components: u64, header: bool) -> Result<()> {
        let area = XsaveArea::new(&self.state.registers);
        let bytes = bytemuck::bytes_of(&area);
        let present =
            if header { self.read(address + HEADER, 8)? | components } else { 0 }.to_le_bytes();
        let parts = PARTS.into_iter().filter(|(_, users)| users & components != 0);
        let parts = parts.map(|(range, _)| (address + range.start as u64, &bytes[range]));
        self.write_all(
            &parts.chain(header.then_some((address + HEADER, &present[..]))).collect::<Vec<_>>(),
        )
    }

    fn restore(&mut self, address: VirtAddr, components: u64, header: bool) -> Result<()> {
        let mut area = XsaveArea::zeroed();
        area.present = components;
        if header {
            self.read_bytes(
                address + HEADER,
                &mut bytemuck::bytes_of_mut(&mut area)[HEADER as usize..][..24],
            )?;
            if area.present & !self.state.system.xcr0 != 0 || area.reserved != [0; 7] {
                return Err(Exception::PROTECTION.into());
            }
        }
        for (range, users) in PARTS {
            let always = users.count_ones() > 1;
            if users & components & if always { !0 } else { area.present } != 0 {
                self.read_bytes(
                    address + range.start as u64,
                    &mut bytemuck::bytes_of_mut(&mut area)[range],
                )?;
            }
        }
        if area.legacy.mxcsr & !MXCSR_MASK != 0 {
            return Err(Exception::PROTECTION.into());
        }
        area.restore(components, &mut self.state.registers);
        Ok(())
    }

    /// `fnstenv` and `fnsave`: seven fields of two or four bytes, then perhaps the stack.
    fn store_environment(&mut self, address: VirtAddr, size: usize) -> Result<()> {
        let x87 = &self.state.registers.x87;
        let (field, mut bytes) = (size % STACK_SIZE / 7, Vec::with_capacity(size));
        let unused = 0xffff_0000;
        for value in [x87.control.into(), x87.status.into(), x87.full_tags().into()]
            .map(|value: u32| value | unused)
            .into_iter()
            .chain([0, 0, 0, unused])
        {
            bytes.extend(&value.to_le_bytes()[..field]);
        }
        bytes.extend(x87.stack.as_flattened());
        self.write_bytes(address, &bytes[..size])?;
        let x87 = &mut self.state.registers.x87;
        if size > STACK_SIZE {
            x87.set_status(0);
            *x87 = X87 { stack: x87.stack, ..X87::default() };
        } else {
            *x87 = X87 { control: x87.control | 0x3f, ..x87.clone() }.normalised();
        }
        Ok(())
    }

    /// `fldenv` and `frstor`.
    fn load_environment(&mut self, address: VirtAddr, size: usize) -> Result<()> {
        let (field, mut bytes) = (size % STACK_SIZE / 7, vec![0; size]);
        self.read_bytes(address, &mut bytes)?;
        let [control, status, tags] =
            [0, 1, 2].map(|i| u16::from_le_bytes([bytes[i * field], bytes[i * field + 1]]));
        let mut x87 = self.state.registers.x87.clone();
        x87.set_status(status);
        x87.control = control;
        x87.tags = (0..8)
            .filter(|register| tags >> (2 * register) & 3 != 3)
            .map(|register| 1 << register)
            .sum();
        if size > STACK_SIZE {
            x87.stack.as_flattened_mut().copy_from_slice(&bytes[7 * field..]);
        }
        self.state.registers.x87 = x87.normalised();
        Ok(())
    }
}

impl X87 {
    /// The physical register that is ST0.
    pub(super) fn top(&self) -> usize {
        usize::from(self.status >> 11 & 7)
    }

    /// Sets the status word, leaving each value in its physical register.
    pub(super) fn set_status(&mut self, status: u16) {
        let before = self.top();
        self.status = status;
        let turn = (8 + self.top() - before) % 8;
        self.stack.rotate_left(turn);
    }

    /// The tag word of `fnstenv`: two bits for each physical register.
    pub fn full_tags(&self) -> u16 {
        let tag = |register: usize| {
            let value = &self.stack[(8 + register - self.top()) % 8];
            match u16::from_le_bytes([value[8], value[9]]) & 0x7fff {
                _ if self.tags & 1 << register == 0 => 3,
                0 if value[..8] == [0; 8] => 1,
                1..0x7fff if value[7] & 0x80 != 0 => 0,
                _ => 2,
            }
        };
        (0..8).map(|register| tag(register) << (2 * register)).sum()
    }
}
