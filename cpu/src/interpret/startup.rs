//! Takes a vCPU from a start-up IPI to 64-bit mode.
//!
//! A processor starts in real mode, which this one lacks. But a kernel's trampoline leaves it after
//! a hundred or so plain instructions. They are run here, all at once and on the side, and the vCPU
//! begins with their result.

use std::collections::BTreeMap;

use iced_x86::{
    ConditionCode, Decoder, DecoderOptions, Instruction, Mnemonic as M, OpKind, Register,
};

use super::operands::mask;
use crate::bits::{cr0, efer, flags};
use crate::gpr::{RAX, RBX, RCX, RDX, RSP};
use crate::translate::MAX_LENGTH;
use crate::{Cpu, PAGE_SIZE, PhysAddr, SaveArea, Seat, State, Table};

const MOST_INSTRUCTIONS: usize = 4096;
const MSR_EFER: u32 = 0xc000_0080;
/// The bits of a code descriptor for 64-bit and for 32-bit code.
const LONG: u64 = 1 << 53;
const WIDE: u64 = 1 << 54;

/// What a vCPU's start-up code comes to.
pub struct Startup {
    /// Its stores, and the vCPU's save area.
    pub writes: Vec<(PhysAddr, Vec<u8>)>,
}

/// Why a vCPU does not start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StartupError {
    /// It may later.
    #[error("its start-up code waits for another vCPU")]
    Busy,
    /// It never will.
    #[error("its start-up code does something at {0} that needs a real 16- or 32-bit mode")]
    Unsupported(PhysAddr),
}

impl Cpu {
    /// What to write to RAM so that a vCPU starts at the page `vector` when it gets its turn.
    pub fn startup(&self, seat: Seat, vector: u8) -> Result<Startup, StartupError> {
        let mut trampoline = Trampoline::new(self, seat, vector);
        trampoline.run()?;
        let area = bytemuck::bytes_of(&SaveArea::of(&trampoline.state)).to_vec();
        let stores = trampoline.stores.into_iter().map(|(at, byte)| (PhysAddr(at), vec![byte]));
        Ok(Startup { writes: stores.chain([(SaveArea::address(seat.number), area)]).collect() })
    }
}

/// Addresses are physical. Paging is on only for the last jump, which must be mapped to itself.
struct Trampoline<'a> {
    cpu: &'a Cpu,
    state: State,
    /// Those of ES, CS, SS, DS, FS and GS.
    bases: [u64; 6],
    bitness: u32,
    stores: BTreeMap<u64, u8>,
}

fn segment_index(register: Register) -> usize {
    register as usize - Register::ES as usize
}

impl<'a> Trampoline<'a> {
    fn new(cpu: &'a Cpu, seat: Seat, vector: u8) -> Self {
        let mut state = State::default();
        let (start, system) = (u64::from(vector) * PAGE_SIZE as u64, &mut state.system);
        (system.cr0, system.cr4, system.efer) = (cr0::ET, 0, 0);
        (system.cs, system.ss, system.ds, system.es) = ((start >> 4) as u16, 0, 0, 0);
        system.set_seat(seat);
        Self { cpu, state, bases: [0, start, 0, 0, 0, 0], bitness: 16, stores: BTreeMap::new() }
    }

    fn run(&mut self) -> Result<(), StartupError> {
        let mut at = PhysAddr(0);
        for _ in 0..MOST_INSTRUCTIONS {
            let (ip, mut bytes) = (self.state.registers.rip, [0; MAX_LENGTH]);
            at = PhysAddr(self.bases[segment_index(Register::CS)].wrapping_add(ip));
            self.cpu.ram().read(at, &mut bytes).ok_or(StartupError::Unsupported(at))?;
            let instruction =
                Decoder::with_ip(self.bitness, &bytes, ip, DecoderOptions::NONE).decode();
            if instruction.mnemonic() == M::Pause {
                return Err(StartupError::Busy);
            }
            self.state.registers.rip = instruction.next_ip();
            self.execute(&instruction).ok_or(StartupError::Unsupported(at))?;
            if self.bitness == 64 {
                self.state.system.efer |= efer::LMA;
                self.state.registers.rflags = flags::FIXED;
                return Ok(());
            }
        }
        Err(StartupError::Unsupported(at))
    }

    fn execute(&mut self, instruction: &Instruction) -> Option<()> {
        let stack = instruction.stack_pointer_increment().unsigned_abs() as usize;
        let (target, rip) = (instruction.near_branch_target(), self.state.registers.rip);
        match instruction.mnemonic() {
            M::Cli | M::Cld | M::Wbinvd | M::Nop => {}
            M::Mov => self.write(instruction, self.read(instruction, 1)?)?,
            M::Push => self.push(self.read(instruction, 0)?, stack)?,
            M::Pushf | M::Pushfd => self.push(self.state.registers.rflags, stack)?,
            M::Pop => {
                let popped = self.pop(stack)?;
                self.write(instruction, popped)?;
            }
            M::Popf | M::Popfd => self.state.registers.rflags = self.pop(stack)? | flags::FIXED,
            M::Call if instruction.is_call_near() => {
                self.push(rip, stack)?;
                self.state.registers.rip = target;
            }
            M::Ret if instruction.op_count() == 0 => self.state.registers.rip = self.pop(stack)?,
            M::Jmp if instruction.is_jmp_short_or_near() => self.state.registers.rip = target,
            M::Jmp if instruction.is_jmp_far() => self.jump_far(instruction)?,
            M::Lgdt => self.state.system.gdt = self.table(instruction)?,
            M::Lidt => self.state.system.idt = self.table(instruction)?,
            M::Cpuid => self.cpuid(),
            // The others hold only switches that this machine lacks.
            M::Rdmsr if self.names_efer() => {
                self.state.registers.set_edx_eax(self.state.system.efer)
            }
            M::Rdmsr => self.state.registers.set_edx_eax(0),
            M::Wrmsr if self.names_efer() => {
                self.state.system.efer = self.state.registers.edx_eax()
            }
            _ if instruction.is_jcc_short_or_near() => {
                self.state.registers.rip = if self.holds(instruction)? { target } else { rip };
            }
            _ if instruction.op_count() == 2 => self.compute(instruction)?,
            _ => return None,
        }
        Some(())
    }

    /// Arithmetic, of whose flags only the carry and zero flags are kept.
    fn compute(&mut self, instruction: &Instruction) -> Option<()> {
        let size = match instruction.op0_kind() {
            OpKind::Register => instruction.op0_register().size(),
            _ => instruction.memory_size().size(),
        };
        let all = mask(Some(size).filter(|size| (1..=4).contains(size))?);
        let (a, b) = (self.read(instruction, 0)? & all, self.read(instruction, 1)? & all);
        let (mnemonic, bit) = (instruction.mnemonic(), 1 << (b % 32));
        let (result, carry) = match mnemonic {
            M::Add => (a + b, a + b > all),
            M::Sub | M::Cmp => (a.wrapping_sub(b), a < b),
            M::And | M::Test => (a & b, false),
            M::Or => (a | b, false),
            M::Xor => (a ^ b, false),
            M::Shr => (a >> (b % 32), a & bit >> 1 != 0),
            M::Bt => (a, a & bit != 0),
            M::Bts => (a | bit, a & bit != 0),
            M::Btr => (a & !bit, a & bit != 0),
            _ => return None,
        };
        self.set_flags(carry, result & all == 0);
        match mnemonic {
            M::Cmp | M::Test | M::Bt => Some(()),
            _ => self.write(instruction, result),
        }
    }

    fn set_flags(&mut self, carry: bool, zero: bool) {
        self.state.registers.rflags =
            flags::FIXED | (u64::from(carry) * flags::CF) | (u64::from(zero) * flags::ZF);
    }

    fn holds(&self, jump: &Instruction) -> Option<bool> {
        let [carry, zero] = [flags::CF, flags::ZF].map(|it| self.state.registers.rflags & it != 0);
        Some(match jump.condition_code() {
            ConditionCode::b => carry,
            ConditionCode::ae => !carry,
            ConditionCode::e => zero,
            ConditionCode::ne => !zero,
            ConditionCode::be => carry || zero,
            ConditionCode::a => !carry && !zero,
            _ => return None,
        })
    }

    fn names_efer(&self) -> bool {
        self.state.registers.gpr[RCX] as u32 == MSR_EFER
    }

    fn cpuid(&mut self) {
        let (gpr, seat) = (&mut self.state.registers.gpr, self.state.system.seat());
        let values = self.cpu.profile.cpuid(gpr[RAX] as u32, gpr[RCX] as u32, false, seat);
        for (register, value) in [RAX, RBX, RCX, RDX].into_iter().zip(values) {
            gpr[register] = value.into();
        }
    }

    fn jump_far(&mut self, jump: &Instruction) -> Option<()> {
        let selector = jump.far_branch_selector();
        self.state.registers.rip = match jump.op0_kind() {
            OpKind::FarBranch16 => jump.far_branch16().into(),
            _ => jump.far_branch32().into(),
        };
        let descriptor = self.load_segment(Register::CS, selector)?;
        let system = &self.state.system;
        let is_long_mode = system.efer & efer::LME != 0 && system.cr0 & cr0::PG != 0;
        self.bitness = match descriptor {
            _ if is_long_mode => (descriptor & LONG != 0).then_some(64)?,
            _ if descriptor & WIDE != 0 => 32,
            _ => 16,
        };
        Some(())
    }

    /// Returns the descriptor, which in real mode is zero.
    fn load_segment(&mut self, register: Register, selector: u16) -> Option<u64> {
        let (descriptor, base) = if self.state.system.cr0 & cr0::PE == 0 {
            (0, u64::from(selector) << 4)
        } else {
            let descriptor = self.load(self.state.system.gdt.base + u64::from(selector & !7), 8)?;
            (descriptor, descriptor >> 16 & 0xff_ffff | descriptor >> 56 << 24)
        };
        self.bases[segment_index(register)] = base;
        *self.state.system.selector(register) = selector;
        Some(descriptor)
    }

    fn table(&self, instruction: &Instruction) -> Option<Table> {
        let at = self.address(instruction, 0)?;
        Some(Table { limit: self.load(at, 2)? as u32, base: self.load(at + 2, 4)? })
    }

    fn address(&self, instruction: &Instruction, operand: u32) -> Option<u64> {
        instruction.virtual_address(operand, 0, |register, _, _| match register {
            _ if register.is_segment_register() => Some(self.bases[segment_index(register)]),
            _ => Some(self.state.registers.get(register)),
        })
    }

    fn read(&self, instruction: &Instruction, operand: u32) -> Option<u64> {
        let (system, register) = (&self.state.system, instruction.op_register(operand));
        match instruction.op_kind(operand) {
            OpKind::Memory => {
                self.load(self.address(instruction, operand)?, instruction.memory_size().size())
            }
            OpKind::Register if register.is_gpr() => Some(self.state.registers.get(register)),
            OpKind::Register if register == Register::CS => Some(system.cs.into()),
            OpKind::Register if register == Register::CR0 => Some(system.cr0),
            OpKind::Register if register == Register::CR4 => Some(system.cr4),
            _ => instruction.try_immediate(operand).ok(),
        }
    }

    /// Writes the first operand.
    fn write(&mut self, instruction: &Instruction, value: u64) -> Option<()> {
        match instruction.op0_register() {
            Register::None => {
                self.store(self.address(instruction, 0)?, instruction.memory_size().size(), value)?
            }
            Register::CR0 => self.state.system.cr0 = value | cr0::ET,
            Register::CR3 => self.state.system.cr3 = value,
            Register::CR4 => self.state.system.cr4 = value,
            register if register.is_gpr() => self.state.registers.set(register, value),
            register if register.is_segment_register() => {
                self.load_segment(register, value as u16)?;
            }
            _ => return None,
        }
        Some(())
    }

    fn stack_top(&self) -> u64 {
        let offset = self.state.registers.gpr[RSP] & mask(self.bitness as usize / 8);
        self.bases[segment_index(Register::SS)] + offset
    }

    fn move_stack_pointer(&mut self, bytes: i64) {
        let rsp = self.state.registers.gpr[RSP].wrapping_add_signed(bytes);
        self.state
            .registers
            .set(if self.bitness == 16 { Register::SP } else { Register::ESP }, rsp);
    }

    fn push(&mut self, value: u64, size: usize) -> Option<()> {
        self.move_stack_pointer(-(size as i64));
        self.store(self.stack_top(), size, value)
    }

    fn pop(&mut self, size: usize) -> Option<u64> {
        let value = self.load(self.stack_top(), size)?;
        self.move_stack_pointer(size as i64);
        Some(value)
    }

    fn load(&self, at: u64, size: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        self.cpu.ram().read(PhysAddr(at), bytes.get_mut(..size)?)?;
        for (stored, &byte) in self.stores.range(at..at + size as u64) {
            bytes[(stored - at) as usize] = byte;
        }
        Some(u64::from_le_bytes(bytes))
    }

    fn store(&mut self, at: u64, size: usize, value: u64) -> Option<()> {
        self.load(at, size)?;
        self.stores.extend((at..).zip(value.to_le_bytes()).take(size));
        Some(())
    }
}
