//! Instructions that become a few others: the stack, `lea`, strings and bit strings.

use super::asm::{ADDEND, ADDRESS, Mem, Reg, SCRATCH};
use super::block::Block;
use super::decode::Decoded;
use super::rename::{renamed, set_memory};
use super::touch::Simple;

use crate::gpr::{RBP, RDI, RSI, RSP};
use crate::jit::JitContext;
use iced_x86::{Code, Instruction, OpKind};
use std::mem::offset_of;

/// Holds a value across a TLB check.
pub(super) const KEPT: usize = offset_of!(JitContext, scratch);

impl Block<'_> {
    /// Writes the instruction, unless it cannot be encoded.
    pub(super) fn expand(&mut self, decoded: &Decoded) -> bool {
        let instruction = &decoded.instruction;
        let register = instruction.op0_register().full_register().number();
        match instruction.code() {
            Code::Push_rm64 if instruction.op0_kind() == OpKind::Memory => {
                self.keep_operand(decoded);
                self.push(|block| {
                    block.out.hot.load(SCRATCH, Mem::slot(KEPT));
                    SCRATCH
                });
            }
            Code::Push_r64 | Code::Push_rm64 => {
                self.push(|block| block.read_anywhere(register, None))
            }
            Code::Pushq_imm8 | Code::Pushq_imm32 => self.push_constant(instruction.immediate(0)),
            Code::Pop_r64 => self.pop(Simple::POP, register),
            Code::Leaveq => self.pop(Simple::LEAVE, RBP),
            Code::Movsq_m64_m64 if !instruction.has_rep_prefix() => self.copy_word(decoded),
            _ if instruction.is_string_instruction() => {
                let (exit, copies) =
                    (self.interpreter_exit(decoded), instruction.op1_kind() != OpKind::Register);
                self.out
                    .hot
                    .call(super::routines::string(copies, instruction.memory_size().size()));
                self.out.hot.jump_unless_zero(exit);
                self.flow.checked.displace();
            }
            Code::Lea_r16_m | Code::Lea_r32_m | Code::Lea_r64_m => {
                return self.lea(instruction, register);
            }
            _ => return self.system_instruction(decoded) || self.test_bit(decoded),
        }
        true
    }

    /// Copies the first operand, a register or memory, to the `KEPT` slot.
    pub(super) fn keep_operand(&mut self, decoded: &Decoded) {
        let value = self.first_operand(decoded, SCRATCH);
        self.out.hot.store(Mem::slot(KEPT), value);
    }

    /// The host register that holds the first operand, loading it into `spare` if need be.
    pub(super) fn first_operand(&mut self, decoded: &Decoded, spare: Reg) -> Reg {
        if decoded.instruction.op0_kind() != OpKind::Memory {
            return self.read(decoded.instruction.op0_register().number(), spare);
        }
        let mem = self.memory_operand(decoded);
        self.out.hot.load(spare, mem);
        spare
    }

    pub(super) fn push(&mut self, value: impl FnOnce(&mut Self) -> Reg) {
        let top = self.simple_access(Simple::PUSH);
        let value = value(self);
        self.out.hot.store(top, value);
        self.move_stack(RSP, -8);
    }

    pub(super) fn push_constant(&mut self, value: u64) {
        let Ok(short) = i32::try_from(value as i64) else {
            return self.push(|block| {
                block.out.hot.constant(SCRATCH, value);
                SCRATCH
            });
        };
        let top = self.simple_access(Simple::PUSH);
        self.out.hot.store_constant(top, short);
        self.move_stack(RSP, -8);
    }

    /// Sets the stack pointer to a register plus a constant. A push or pop only adds to its lag.
    pub(super) fn move_stack(&mut self, from: usize, bytes: i32) {
        if from == RSP && bytes.abs() == 8 {
            self.flow.stack_lag += bytes as i16;
            return;
        }
        let from = self.read(from, SCRATCH);
        self.out.hot.lea(self.destination(RSP), Mem::at(from, bytes));
    }

    fn pop(&mut self, access: Simple, guest: usize) {
        let top = self.simple_access(access);
        let value = if guest == access.base { SCRATCH } else { self.destination(guest) };
        self.out.hot.load(value, top);
        self.move_stack(access.base, 8);
        if guest == RSP {
            self.flow.stack_lag = 0;
        }
        self.set(guest, value);
    }

    fn copy_word(&mut self, decoded: &Decoded) {
        self.require_forwards(decoded);
        let from = self.simple_access(Simple { base: RSI, ..Simple::POP });
        self.out.hot.load(SCRATCH, from);
        self.out.hot.store(Mem::slot(KEPT), SCRATCH);
        let to = self.simple_access(Simple { base: RDI, displacement: 0, ..Simple::PUSH });
        self.out.hot.load(SCRATCH, Mem::slot(KEPT));
        self.out.hot.store(to, SCRATCH);
        for pointer in [RSI, RDI].map(|guest| self.destination(guest)) {
            self.out.hot.lea(pointer, Mem::at(pointer, 8));
        }
    }

    fn lea(&mut self, instruction: &Instruction, guest: usize) -> bool {
        let (to, size) = (self.destination(guest), instruction.op0_register().size());
        if size == 2 {
            self.effective_address(ADDRESS, instruction, true);
            self.read(guest, to);
            let [to, from] = [to, ADDRESS].map(|host| renamed(instruction.op0_register(), host));
            if !Instruction::with2(Code::Mov_r16_rm16, to, from).is_ok_and(|mov| self.encode(&mov))
            {
                return false;
            }
        } else {
            self.effective_address(to, instruction, size == 4);
        }
        self.set(guest, to);
        true
    }

    /// A `bt*` on memory with a register for the bit's number, which selects the word as well.
    fn test_bit(&mut self, decoded: &Decoded) -> bool {
        let mut instruction = decoded.instruction;
        let number = instruction.op1_register();
        let (size, guest) = (number.size(), number.number());
        let bits = (8 * size).ilog2();
        self.linear_address(&instruction);
        let value = self.read(guest, SCRATCH);
        let hot = &mut self.out.hot;
        hot.sign_extend(SCRATCH, value, size);
        hot.constant(ADDEND, bits.into());
        hot.sarx(SCRATCH, SCRATCH, ADDEND);
        hot.lea(ADDRESS, Mem::indexed(ADDRESS, SCRATCH, size.ilog2() as u8, 0));
        let word = self.check_address(size as u8, decoded.need());

        let value = self.read(guest, SCRATCH);
        let hot = &mut self.out.hot;
        hot.lea(ADDRESS, word);
        hot.rorx(SCRATCH, value, bits as u8);
        hot.constant(ADDEND, (64 - bits).into());
        hot.shrx(SCRATCH, SCRATCH, ADDEND);
        set_memory(&mut instruction, Mem::at(ADDRESS, 0));
        instruction.set_op1_register(renamed(number, SCRATCH));
        instruction.set_has_lock_prefix(false);
        self.encode(&instruction)
    }
}
