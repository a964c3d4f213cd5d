//! Jumps, calls and returns. Within a page they are linked; otherwise they go through the TLB.

use super::asm::{ADDEND, ADDRESS, BUDGET, JRCXZ, JUMP, LOOP, Mem, SCRATCH};
use super::block::Block;
use super::decode::{Decoded, Simple};
use super::expand::KEPT;
use super::{NO_BLOCK, leave};
use crate::gpr::{RCX, RSP};
use crate::native::{Reason, Slots};
use iced_x86::{Code, ConditionCode, Instruction};
use std::mem::offset_of;

impl Block<'_> {
    /// Writes the branch, and says whether execution can fall out of it.
    pub(super) fn branch(&mut self, decoded: &Decoded) -> bool {
        let instruction = &decoded.instruction;
        let push_return_address = |block: &mut Self| {
            block.push(|block| {
                block.page_address(SCRATCH, instruction.next_ip());
                SCRATCH
            });
        };
        match instruction.code() {
            Code::Call_rel32_64 => push_return_address(self),
            Code::Call_rm64 => {
                self.keep_operand(decoded);
                push_return_address(self);
                self.out.hot.load(ADDRESS, Mem::slot(KEPT));
            }
            Code::Jmp_rm64 => {
                let target = self.first_operand(decoded, ADDRESS);
                self.out.hot.mov(ADDRESS, target);
            }
            Code::Retnq | Code::Retnq_imm16 => {
                let top = self.simple_access(Simple::POP);
                self.out.hot.load(ADDRESS, top);
                self.move_stack(RSP, instruction.stack_pointer_increment());
            }
            _ => {}
        }
        self.uncounted += 1;
        self.count();
        let target = instruction.near_branch64();
        match instruction.code() {
            Code::Call_rm64 | Code::Jmp_rm64 | Code::Retnq | Code::Retnq_imm16 => {
                self.jump_to_address()
            }
            Code::Call_rel32_64 | Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => self.jump_to(target),
            code if code.is_jcc_short_or_near() => {
                self.jump_if(&[0x0f, 0x80 | (instruction.condition_code() as u8 - 1)], target)
            }
            _ => self.jump_on_counter(instruction),
        }
        instruction.flow_control() == iced_x86::FlowControl::ConditionalBranch
    }

    /// `jrcxz` and the `loop` family.
    fn jump_on_counter(&mut self, instruction: &Instruction) {
        use Code::*;
        let opcode = match instruction.condition_code() {
            ConditionCode::ne => LOOP - 2,
            ConditionCode::e => LOOP - 1,
            _ if instruction.is_loop() => LOOP,
            _ => JRCXZ,
        };
        let counter = self.read(RCX, SCRATCH);
        self.out.hot.mov(SCRATCH, counter);
        if matches!(
            instruction.code(),
            Jecxz_rel8_64 | Loop_rel8_64_ECX | Loope_rel8_64_ECX | Loopne_rel8_64_ECX
        ) {
            self.out.hot.raw(&[0x67]);
        }
        const SHORT_JUMP: u8 = 0xeb;
        // Taken, it lands on a three-byte move and a five-byte jump, which are skipped otherwise.
        self.out.hot.raw(&[opcode, 2, SHORT_JUMP, 8]);
        self.set(RCX, SCRATCH);
        self.jump_if(&[JUMP], instruction.near_branch64());
        self.set(RCX, SCRATCH);
    }

    /// Jumps to an offset from the page.
    pub(super) fn jump_to(&mut self, target: u64) {
        if self.request.blocks.is_some_and(|blocks| target < blocks.len() as u64) {
            self.jump_if(&[JUMP], target);
        } else {
            self.page_address(ADDRESS, target);
            self.jump_to_address();
        }
    }

    /// Writes a jump with the given opcode to an offset from the page.
    fn jump_if(&mut self, opcode: &[u8], target: u64) {
        let end = self.out.hot.here() + opcode.len() as u32 + 4;
        let stub = self.out.cold.here();
        let destination = match self.request.blocks.and_then(|blocks| blocks.get(target as usize)) {
            Some(_) if target == self.request.offset as u64 => self.start,
            Some(&NO_BLOCK) => {
                self.out.cold.constant(ADDRESS, end.into());
                leave(&mut self.out.cold, Reason::Link.with(target, 0));
                stub
            }
            Some(&block) => block,
            None => {
                let checked_until = self.checked_until;
                let miss = self.side_exit(Reason::Jump, 0);
                let stub = self.out.cold.here();
                std::mem::swap(&mut self.out.hot, &mut self.out.cold);
                self.page_address(ADDRESS, target);
                self.jump_through_tlb(miss);
                std::mem::swap(&mut self.out.hot, &mut self.out.cold);
                self.checked_until = checked_until;
                stub
            }
        };
        self.out.hot.relative(opcode, destination);
    }

    /// Jumps to the guest address in `ADDRESS`.
    fn jump_to_address(&mut self) {
        let miss = self.side_exit(Reason::Jump, 0);
        self.jump_through_tlb(miss);
    }

    fn jump_through_tlb(&mut self, miss: u32) {
        if self.request.blocks.is_none() {
            return self.out.hot.jump(miss);
        }
        self.look_up_code(miss);
        let hot = &mut self.out.hot;
        hot.shrx(SCRATCH, ADDRESS, BUDGET);
        hot.shlx(SCRATCH, SCRATCH, BUDGET);
        hot.store(Mem::slot(offset_of!(Slots, page)), SCRATCH);
        hot.load32(SCRATCH, Mem::indexed(ADDEND, ADDRESS, 2, 0));
        const LEA_ADDEND_FROM_RIP: [u8; 3] = [0x4c, 0x8d, 0x25];
        hot.relative(&LEA_ADDEND_FROM_RIP, 0);
        hot.lea(SCRATCH, Mem::indexed(SCRATCH, ADDEND, 0, 0));
        hot.jump_to_register(SCRATCH);
    }
}
