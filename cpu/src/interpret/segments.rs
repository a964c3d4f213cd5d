//! Segment registers and descriptor tables, as far as 64-bit code needs them.

use super::{DONE, Interpreter, Outcome, Result, stack_size};
use crate::bits::{flags, vector};
use crate::gpr::RSP;
use crate::{Exception, Exit, System, Table, VirtAddr};
use iced_x86::{Code, Instruction, Mnemonic as M, Register};

/// The low eight bytes of a descriptor.
#[derive(Clone, Copy)]
struct Descriptor(u64);

impl Descriptor {
    const WRITABLE_OR_READABLE: u64 = 1 << 41;
    const CODE: u64 = 1 << 43;
    const ORDINARY: u64 = 1 << 44;
    const PRESENT: u64 = 1 << 47;
    const LONG: u64 = 1 << 53;
    const PAGES: u64 = 1 << 55;

    fn has(self, bits: u64) -> bool {
        self.0 & bits == bits
    }

    fn privilege(self) -> u16 {
        (self.0 >> 45 & 3) as u16
    }

    fn base(self) -> u64 {
        self.0 >> 16 & 0xff_ffff | self.0 >> 56 << 24
    }

    fn limit(self) -> u32 {
        let limit = (self.0 & 0xffff | self.0 >> 32 & 0xf_0000) as u32;
        if self.has(Self::PAGES) { limit << 12 | 0xfff } else { limit }
    }

    fn readable(self) -> bool {
        !self.has(Self::CODE) || self.has(Self::WRITABLE_OR_READABLE)
    }

    fn writable(self) -> bool {
        !self.has(Self::CODE) && self.has(Self::WRITABLE_OR_READABLE)
    }
}

fn refusal(vector: u8, selector: u16) -> Exit {
    Exception::new(vector, u32::from(selector & !3)).into()
}

impl System {
    pub(super) fn selector(&mut self, register: Register) -> &mut u16 {
        match register {
            Register::CS => &mut self.cs,
            Register::SS => &mut self.ss,
            Register::DS => &mut self.ds,
            Register::FS => &mut self.fs,
            Register::GS => &mut self.gs,
            _ => &mut self.es,
        }
    }
}

impl Interpreter<'_> {
    pub(super) fn segment_instruction(&mut self, instruction: &Instruction) -> Result<Outcome> {
        let system = &self.state.system;
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        match instruction.mnemonic() {
            M::Iretq => return self.iret(),
            M::Mov if first.is_segment_register() => {
                let selector = self.read_operand(instruction, 1)?;
                self.load_segment(first, selector as u16)?;
            }
            M::Mov => {
                let selector = *self.state.system.selector(second);
                self.write_operand(instruction, 0, selector.into())?;
            }
            M::Push => {
                let selector = *self.state.system.selector(first);
                self.push(selector.into(), stack_size(instruction))?;
            }
            M::Pop => {
                let selector = self.read(VirtAddr(self.state.registers.gpr[RSP]), 2)?;
                self.load_segment(first, selector as u16)?;
                self.pop(stack_size(instruction))?;
            }
            M::Retf if instruction.code() == Code::Retfq => self.far_return()?,
            M::Lar | M::Lsl | M::Verr | M::Verw => self.inspect_descriptor(instruction)?,
            M::Sgdt | M::Sidt => {
                let table = if instruction.mnemonic() == M::Sgdt { system.gdt } else { system.idt };
                let bytes =
                    (u128::from(table.base) << 16 | u128::from(table.limit as u16)).to_le_bytes();
                self.write_bytes(self.address(instruction, 0), &bytes[..10])?;
            }
            M::Sldt => self.write_operand(instruction, 0, system.ldt_selector.into())?,
            M::Str => self.write_operand(instruction, 0, system.tss_selector.into())?,
            M::Smsw => self.write_operand(instruction, 0, system.cr0)?,
            // The other far transfers exist to reach 16- and 32-bit code.
            _ => return Err(Exception::PROTECTION.into()),
        }
        DONE
    }

    /// Where a selector's descriptor lies, unless it is null or beyond its table.
    fn descriptor_address(&self, selector: u16) -> Option<u64> {
        let table = if selector & 4 != 0 { self.state.system.ldt } else { self.state.system.gdt };
        (selector > 3 && u32::from(selector | 7) <= table.limit)
            .then(|| table.base.wrapping_add((selector & !7).into()))
    }

    /// The code or data descriptor that the selector names, if the present mode may use it.
    fn descriptor(&mut self, selector: u16) -> Result<Option<Descriptor>> {
        let Some(address) = self.descriptor_address(selector) else { return Ok(None) };
        let [descriptor] = self.read_system(address)?.map(Descriptor);
        let privilege = (self.state.system.cs & 3).max(selector & 3);
        Ok((descriptor.has(Descriptor::ORDINARY) && descriptor.privilege() >= privilege)
            .then_some(descriptor))
    }

    fn load_segment(&mut self, register: Register, selector: u16) -> Result<()> {
        let (stack, privilege) = (register == Register::SS, self.state.system.cs & 3);
        let base = match self.descriptor(selector)? {
            None if selector <= 3 && !(stack && privilege != 0) => 0,
            Some(found)
                if stack
                    && !(found.writable()
                        && found.privilege() == privilege
                        && selector & 3 == privilege) =>
            {
                return Err(refusal(vector::PROTECTION, selector));
            }
            Some(found) if found.readable() && !found.has(Descriptor::PRESENT) => {
                return Err(refusal(vector::NOT_PRESENT, selector));
            }
            Some(found) if found.readable() => found.base(),
            _ => return Err(refusal(vector::PROTECTION, selector)),
        };
        *self.state.system.selector(register) = selector;
        match register {
            Register::FS => self.state.registers.fs_base = base,
            Register::GS => self.state.registers.gs_base = base,
            _ => self.state.system.interrupt_shadow |= stack,
        }
        Ok(())
    }

    /// Checks that a far transfer leads to 64-bit code in kernel or user mode, and never inwards.
    pub(super) fn check_code_segment(&mut self, selector: u16, rip: u64) -> Result<()> {
        let privilege = selector & 3;
        let fits = |found: Descriptor| {
            found.has(Descriptor::CODE | Descriptor::PRESENT | Descriptor::LONG)
                && found.privilege() == privilege
        };
        if !matches!(privilege, 0 | 3) || !self.descriptor(selector)?.is_some_and(fits) {
            return Err(refusal(vector::PROTECTION, selector));
        }
        if VirtAddr(rip).is_canonical() { Ok(()) } else { Err(Exception::PROTECTION.into()) }
    }

    fn far_return(&mut self) -> Result<()> {
        let top = VirtAddr(self.state.registers.gpr[RSP]);
        let (rip, selector) = (self.read(top, 8)?, self.read(top + 8, 2)? as u16);
        self.check_code_segment(selector, rip)?;
        if selector & 3 != self.state.system.cs & 3 {
            return Err(refusal(vector::PROTECTION, selector));
        }
        (self.next, self.state.system.cs, self.state.registers.gpr[RSP]) =
            (rip, selector, (top + 16).0);
        Ok(())
    }

    fn inspect_descriptor(&mut self, instruction: &Instruction) -> Result<()> {
        let selector = self.read_operand(instruction, instruction.op_count() - 1)? as u16;
        let mut valid = false;
        if let Some(descriptor) = self.descriptor(selector)? {
            valid = true;
            match instruction.mnemonic() {
                M::Lar => self.write_operand(instruction, 0, descriptor.0 >> 32 & 0x00ff_ff00)?,
                M::Lsl => self.write_operand(instruction, 0, descriptor.limit().into())?,
                M::Verr => valid = descriptor.readable(),
                _ => valid = descriptor.writable(),
            }
        }
        self.set_flags(if valid { flags::ZF } else { 0 }, flags::ZF);
        Ok(())
    }

    /// The operand of `lldt` or `ltr`, and the table that it names.
    pub(super) fn system_segment(&mut self, instruction: &Instruction) -> Result<(u16, Table)> {
        let selector = self.read_operand(instruction, 0)? as u16;
        if selector <= 3 {
            return Ok((selector, Table::default()));
        }
        let address =
            self.descriptor_address(selector).ok_or(refusal(vector::PROTECTION, selector))?;
        let [low, high] = self.read_system(address)?;
        Ok((
            selector,
            Table { base: Descriptor(low).base() | high << 32, limit: Descriptor(low).limit() },
        ))
    }
}
