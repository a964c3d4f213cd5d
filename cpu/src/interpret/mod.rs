//! Runs the instructions that cannot run as themselves. Each does everything that can fault before
//! it changes a register.

mod fpu;
mod operands;
mod segments;
mod startup;
mod strings;
mod system;
mod traps;
mod vectors;

pub use startup::{Startup, StartupError};

use crate::bits::{cr4, flags};
use crate::gpr::{RAX, RBP, RBX, RCX, RDX, RSP};
use crate::memory::Need;
use crate::table::{moves_all_state, uses_descriptors};
use crate::translate::reads_flags_only;
use crate::{Exception, Exit, GuestRam, Observer, Profile, Source, State, Target, Trap, VirtAddr};
use iced_x86::{Code, Instruction, Mnemonic as M, OpKind, Register};

type Result<T> = std::result::Result<T, Exit>;

pub(crate) struct Interpreter<'a> {
    profile: Profile,
    state: &'a mut State,
    memory: &'a mut GuestRam,
    observer: &'a mut dyn Observer,
    /// Where to go on if the instruction completes.
    next: u64,
}

/// How an instruction that did not fault ended.
pub(crate) enum Outcome {
    Done(Option<Exit>),
    Needs(Source, Pending),
}

const DONE: Result<Outcome> = Ok(Outcome::Done(None));

/// The rest of an instruction that waits for a value.
#[derive(Clone, Copy)]
pub(crate) struct Pending {
    next: u64,
    destination: Destination,
}

#[derive(Clone, Copy)]
enum Destination {
    /// A register, from a value of this many bytes.
    Register(Register, usize),
    /// A register, with the flags saying that it is valid.
    Random(Register),
    EdxEax,
    EdxEaxAndProcessor,
}

impl Pending {
    pub(crate) fn complete(self, state: &mut State, value: u64) {
        let registers = &mut state.registers;
        match self.destination {
            Destination::Register(register, size) => {
                registers.set(register, value & operands::mask(size))
            }
            Destination::Random(register) => {
                registers.set(register, value);
                registers.rflags = registers.rflags & !flags::ARITHMETIC | flags::CF;
            }
            Destination::EdxEax => registers.set_edx_eax(value),
            Destination::EdxEaxAndProcessor => {
                registers.set_edx_eax(value);
                registers.set(Register::ECX, state.system.tsc_aux);
            }
        }
        registers.rip = self.next;
    }
}

/// Whether the instruction can reach a device's register. Others see an open bus there.
pub(crate) fn reaches_devices(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), M::Mov | M::Movzx)
}

impl<'a> Interpreter<'a> {
    #[inline]
    pub(crate) fn new(
        profile: Profile,
        state: &'a mut State,
        memory: &'a mut GuestRam,
        observer: &'a mut dyn Observer,
    ) -> Self {
        Self { profile, state, memory, observer, next: 0 }
    }

    #[inline]
    pub(crate) fn run(&mut self, instruction: &Instruction) -> Result<Outcome> {
        self.next = instruction.next_ip();
        let outcome = if instruction.is_string_instruction() {
            self.string(instruction)?
        } else {
            self.other(instruction)?
        };
        if let Outcome::Done(_) = outcome {
            self.state.registers.rip = self.next;
        }
        Ok(outcome)
    }

    fn other(&mut self, instruction: &Instruction) -> Result<Outcome> {
        let user = self.state.system.is_user();
        let length = instruction.len() as u8;
        match instruction.mnemonic() {
            M::Syscall => return self.syscall(instruction),
            M::INVALID => return Err(Exception::INVALID_OPCODE.into()),
            _ if uses_descriptors(instruction) && user => return Err(Exit::Trap(Trap::Descriptor)),
            _ if uses_descriptors(instruction) => return self.segment_instruction(instruction),
            _ if instruction.is_privileged() => return self.privileged(instruction),
            _ if moves_all_state(instruction) => self.move_state(instruction)?,
            _ if instruction.is_vsib() => self.gather(instruction)?,
            M::Int => {
                return Err(Exit::Trap(Trap::Software {
                    vector: instruction.immediate8(),
                    length,
                }));
            }
            M::Int1 => {
                return Err(Exit::Trap(Trap::Software {
                    vector: crate::bits::vector::DEBUG,
                    length,
                }));
            }
            M::Int3 => {
                return Err(Exit::Trap(Trap::Software {
                    vector: crate::bits::vector::BREAKPOINT,
                    length,
                }));
            }
            M::Rdtsc | M::Rdtscp if user && self.state.system.cr4 & cr4::TSD != 0 => {
                return Err(Exception::PROTECTION.into());
            }
            M::Rdtsc => return self.needs(Source::Clock, Destination::EdxEax),
            M::Rdtscp => return self.needs(Source::Clock, Destination::EdxEaxAndProcessor),
            M::Rdrand | M::Rdseed => {
                return self.needs(Source::Random, Destination::Random(instruction.op0_register()));
            }
            M::Mov | M::Movzx => return self.device_access(instruction),
            M::Rdpid => self.write_operand(instruction, 0, self.state.system.tsc_aux)?,
            M::Pause => return Ok(Outcome::Done(Some(Exit::Pause))),
            M::Cpuid => self.cpuid(),
            M::Xgetbv if self.state.registers.gpr[RCX] as u32 != 0 => {
                return Err(Exception::PROTECTION.into());
            }
            M::Xgetbv => self.state.registers.set_edx_eax(self.state.system.xcr0),
            M::Cld => self.state.registers.rflags &= !flags::DF,
            M::Std => self.state.registers.rflags |= flags::DF,
            M::Pushf | M::Pushfq => self.push_flags(instruction)?,
            M::Popf | M::Popfq => self.pop_flags(instruction)?,
            M::Push => {
                let value = self.read_operand(instruction, 0)?;
                self.push(value, stack_size(instruction))?;
            }
            M::Pop => self.pop_operand(instruction)?,
            M::Enter if instruction.code() == Code::Enterq_imm16_imm8 => self.enter(instruction)?,
            M::Xlatb => {
                let value = self.read_operand(instruction, 0)?;
                self.state.registers.set(Register::AL, value);
            }
            M::Clflush => _ = self.read(self.address(instruction, 0), 1)?,
            M::Maskmovq | M::Maskmovdqu | M::Vmaskmovdqu => self.store_masked_bytes(instruction)?,
            M::Vmaskmovps | M::Vpmaskmovd => self.move_masked(instruction, 4)?,
            M::Vmaskmovpd | M::Vpmaskmovq => self.move_masked(instruction, 8)?,
            _ => return Err(Exception::INVALID_OPCODE.into()),
        }
        DONE
    }

    fn needs(&self, source: Source, destination: Destination) -> Result<Outcome> {
        Ok(Outcome::Needs(source, Pending { next: self.next, destination }))
    }

    /// A move to or from a physical address that is not RAM.
    fn device_access(&mut self, instruction: &Instruction) -> Result<Outcome> {
        let (size, store) =
            (instruction.memory_size().size(), instruction.op0_kind() == OpKind::Memory);
        let address = self
            .reach(
                self.address(instruction, u32::from(!store)),
                size,
                if store { Need::STORE } else { Need::LOAD },
            )?
            .first;
        let target = Target::Mmio { address, size: size as u8 };
        if store {
            Ok(Outcome::Done(Some(Exit::Write(
                target,
                self.read_operand(instruction, 1)? & operands::mask(size),
            ))))
        } else {
            self.needs(
                Source::Device(target),
                Destination::Register(instruction.op0_register(), size),
            )
        }
    }

    fn cpuid(&mut self) {
        let gpr = &mut self.state.registers.gpr;
        let values = self.profile.cpuid(
            gpr[RAX] as u32,
            gpr[RCX] as u32,
            self.state.system.cr4 & cr4::OSXSAVE != 0,
            self.state.system.seat(),
        );
        for (register, value) in [RAX, RBX, RCX, RDX].into_iter().zip(values) {
            gpr[register] = value.into();
        }
    }

    fn push_flags(&mut self, instruction: &Instruction) -> Result<()> {
        let (system, next) = (&self.state.system, VirtAddr(self.next));
        let mut following = [0; 2];
        let following = &mut following[..(crate::PAGE_SIZE - VirtAddr(instruction.ip()).offset())
            .saturating_sub(instruction.len())
            .min(2)];
        let idiom = !system.is_user()
            && instruction.code() == Code::Pushfq
            && self.memory.ram().read_virtual(system.page_tables(), next, following).is_some()
            && reads_flags_only(following);
        self.push(
            self.state.registers.rflags & if idiom { !flags::ARITHMETIC } else { !0 },
            stack_size(instruction),
        )
    }

    fn pop_flags(&mut self, instruction: &Instruction) -> Result<()> {
        let size = stack_size(instruction);
        let value = self.pop(size)?;
        self.set_flags(value, operands::mask(size));
        Ok(())
    }

    /// Changes those of the flags in `which` that the present mode may change.
    fn set_flags(&mut self, value: u64, which: u64) {
        let which = which & if self.state.system.is_user() { flags::USER } else { flags::ALL };
        let rflags = &mut self.state.registers.rflags;
        *rflags = *rflags & !which | value & which;
    }

    /// The operand's address counts from the stack pointer after the pop.
    fn pop_operand(&mut self, instruction: &Instruction) -> Result<()> {
        let before = self.state.registers.gpr[RSP];
        let value = self.pop(stack_size(instruction))?;
        self.write_operand(instruction, 0, value)
            .inspect_err(|_| self.state.registers.gpr[RSP] = before)
    }

    fn enter(&mut self, instruction: &Instruction) -> Result<()> {
        let [rsp, rbp] = [RSP, RBP].map(|register| self.state.registers.gpr[register]);
        let (frame, nesting) = (rsp.wrapping_sub(8), u64::from(instruction.immediate8_2nd() % 32));
        let mut words = vec![rbp];
        for level in 1..nesting {
            words.push(self.read(VirtAddr(rbp.wrapping_sub(8 * level)), 8)?);
        }
        words.extend((nesting > 0).then_some(frame));
        words.reverse();
        let top = rsp.wrapping_sub(8 * words.len() as u64);
        let bottom = top.wrapping_sub(instruction.immediate16().into());
        self.reach(VirtAddr(bottom), 8, Need::MODIFY)?;
        self.write_bytes(VirtAddr(top), bytemuck::cast_slice(&words))?;
        let gpr = &mut self.state.registers.gpr;
        (gpr[RBP], gpr[RSP]) = (frame, bottom);
        Ok(())
    }
}

fn stack_size(instruction: &Instruction) -> usize {
    instruction.stack_pointer_increment().unsigned_abs() as usize
}
