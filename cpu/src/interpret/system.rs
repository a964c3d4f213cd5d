//! Privileged instructions: control registers, MSRs and ports.

use super::operands::mask;
use super::{DONE, Destination, Interpreter, Outcome, Result};
use crate::bits::{cr0, cr4, efer, flags, xstate};
use crate::gpr::RCX;
use crate::profile::PHYSICAL_BITS;
use crate::{Exception, Exit, Source, Table, Target, VirtAddr};
use iced_x86::{Instruction, Mnemonic as M, Register};

mod msr {
    pub(super) const TSC: u32 = 0x10;
    pub(super) const ARCH_CAPABILITIES: u32 = 0x10a;
    pub(super) const MISC_ENABLE: u32 = 0x1a0;
    pub(super) const PAT: u32 = 0x277;
    pub(super) const EFER: u32 = 0xc000_0080;
    pub(super) const STAR: u32 = 0xc000_0081;
    pub(super) const LSTAR: u32 = 0xc000_0082;
    pub(super) const FMASK: u32 = 0xc000_0084;
    pub(super) const FS_BASE: u32 = 0xc000_0100;
    pub(super) const GS_BASE: u32 = 0xc000_0101;
    pub(super) const KERNEL_GS_BASE: u32 = 0xc000_0102;
    pub(super) const TSC_AUX: u32 = 0xc000_0103;
}

/// Denies each speculative flaw that this register can deny. A guest's mitigations would only slow
/// the translator, whose own code they do not reach.
const NO_FLAWS: u64 = 1 << 62 | 0x0d10_e179;
const FAST_STRINGS: u64 = 1;
const REFUSED: Exit = Exit::Trap(crate::Trap::Exception(Exception::PROTECTION));

impl Interpreter<'_> {
    pub(super) fn privileged(&mut self, instruction: &Instruction) -> Result<Outcome> {
        // Ports are never open to user mode: there is no I/O bitmap, and IOPL is ignored.
        if self.state.system.is_user() {
            return Err(REFUSED);
        }
        let (registers, system) = (&mut self.state.registers, &mut self.state.system);
        match instruction.mnemonic() {
            M::Cli => registers.rflags &= !flags::IF,
            M::Sti => {
                system.interrupt_shadow |= registers.rflags & flags::IF == 0;
                registers.rflags |= flags::IF;
            }
            M::Swapgs => std::mem::swap(&mut registers.gs_base, &mut system.kernel_gs_base),
            M::Sysretq => return self.sysret(),
            M::Hlt => return Ok(Outcome::Done(Some(Exit::Halt))),
            M::Invlpg | M::Wbinvd | M::Invd => {}
            M::Clts => system.cr0 &= !cr0::TS,
            M::Rdmsr => return self.read_msr(),
            M::Wrmsr => return self.write_msr(),
            M::Xsetbv => match registers.edx_eax() {
                value @ (xstate::X87 | 3 | xstate::ALL) if registers.gpr[RCX] as u32 == 0 => {
                    system.xcr0 = value
                }
                _ => return Err(REFUSED),
            },
            M::In => {
                let register = instruction.op0_register();
                let port = Target::Port {
                    port: self.read_operand(instruction, 1)? as u16,
                    size: register.size() as u8,
                };
                return self
                    .needs(Source::Device(port), Destination::Register(register, register.size()));
            }
            M::Out => {
                let port = Target::Port {
                    port: self.read_operand(instruction, 0)? as u16,
                    size: instruction.op1_register().size() as u8,
                };
                return Ok(Outcome::Done(Some(Exit::Write(
                    port,
                    self.read_operand(instruction, 1)?,
                ))));
            }
            M::Lgdt => self.state.system.gdt = self.read_table_register(instruction)?,
            M::Lidt => self.state.system.idt = self.read_table_register(instruction)?,
            M::Lldt => {
                (self.state.system.ldt_selector, self.state.system.ldt) =
                    self.system_segment(instruction)?
            }
            M::Ltr => {
                (self.state.system.tss_selector, self.state.system.tss) =
                    self.system_segment(instruction)?
            }
            M::Mov => self.move_control(instruction.op0_register(), instruction.op1_register())?,
            _ => return Err(REFUSED),
        }
        DONE
    }

    fn read_table_register(&mut self, instruction: &Instruction) -> Result<Table> {
        let address = self.address(instruction, 0);
        Ok(Table { limit: self.read(address, 2)? as u32, base: self.read(address + 2, 8)? })
    }

    fn move_control(&mut self, to: Register, from: Register) -> Result<()> {
        let (registers, system) = (&mut self.state.registers, &mut self.state.system);
        let mut value = registers.get(from);
        let mut priority = 0;
        let (place, valid) = match if to.is_gpr() { from } else { to } {
            Register::CR0 => (&mut system.cr0, value & (cr0::PE | cr0::PG) == cr0::PE | cr0::PG),
            Register::CR2 => (&mut system.cr2, true),
            Register::CR3 => (&mut system.cr3, value >> PHYSICAL_BITS == 0),
            Register::CR4 => (&mut system.cr4, value & !cr4::KNOWN == 0 && value & cr4::PAE != 0),
            Register::CR8 => (&mut priority, true),
            other if !other.is_dr() || other.number() >= 8 => {
                return Err(Exception::INVALID_OPCODE.into());
            }
            debug if self.profile.model.has_debug_unit() => {
                let (place, fixed) = system.debug_register(debug.number());
                value |= fixed;
                (place, true)
            }
            debug => (&mut system.dr[debug.number()], true),
        };
        if to.is_gpr() {
            registers.set(to, *place);
        } else if valid {
            *place = value;
            self.memory.configure(system);
        } else {
            return Err(REFUSED);
        }
        Ok(())
    }

    /// An MSR that the processor holds, and whether it must hold an address.
    fn own_msr(&mut self, number: u32) -> Option<(&mut u64, bool)> {
        let (registers, system) = (&mut self.state.registers, &mut self.state.system);
        Some(match number {
            msr::PAT => (&mut system.pat, false),
            msr::EFER => (&mut system.efer, false),
            msr::STAR => (&mut system.star, false),
            msr::FMASK => (&mut system.fmask, false),
            msr::TSC_AUX => (&mut system.tsc_aux, false),
            msr::LSTAR => (&mut system.lstar, true),
            msr::FS_BASE => (&mut registers.fs_base, true),
            msr::GS_BASE => (&mut registers.gs_base, true),
            msr::KERNEL_GS_BASE => (&mut system.kernel_gs_base, true),
            _ => return None,
        })
    }

    fn read_msr(&mut self) -> Result<Outcome> {
        let value = match self.state.registers.gpr[RCX] as u32 {
            msr::TSC => return self.needs(Source::Clock, Destination::EdxEax),
            msr::ARCH_CAPABILITIES => NO_FLAWS,
            msr::MISC_ENABLE => FAST_STRINGS,
            number => match self.own_msr(number) {
                Some((value, _)) => *value,
                None => {
                    return self.needs(Source::Device(Target::Msr(number)), Destination::EdxEax);
                }
            },
        };
        self.state.registers.set_edx_eax(value);
        DONE
    }

    fn write_msr(&mut self) -> Result<Outcome> {
        let (number, value) =
            (self.state.registers.gpr[RCX] as u32, self.state.registers.edx_eax());
        match self.own_msr(number) {
            None => return Ok(Outcome::Done(Some(Exit::Write(Target::Msr(number), value)))),
            Some((_, true)) if !VirtAddr(value).is_canonical() => return Err(REFUSED),
            Some((place, _)) => *place = value,
        }
        if number == msr::EFER {
            self.state.system.efer = value & mask(2) | efer::LME | efer::LMA;
            self.memory.configure(&self.state.system);
        }
        DONE
    }
}
