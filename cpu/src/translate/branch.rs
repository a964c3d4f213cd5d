//! Jumps, calls and returns. Within a page they are linked; otherwise they go through the TLB.

use super::asm::{
    ADDEND, ADDRESS, Assembler, BUDGET, CALL, JRCXZ, JUMP, LOOP, Mem, RETURN, SCRATCH,
};
use super::block::Block;
use super::decode::{Decoded, Simple};
use super::expand::KEPT;
use super::operand::LookUp;
use super::routines::NO_BLOCK;
use super::{HostCall, Link, leave};
use crate::PAGE_SIZE;
use crate::gpr::{RCX, RSP};
use crate::jit::{JitContext, Reason};
use iced_x86::{Code, ConditionCode, Instruction};
use std::mem::offset_of;

const PUSH_SCRATCH: u8 = 0x51;
const LEA_ADDEND_FROM_RIP: &[u8] = &[0x4c, 0x8d, 0x25];
/// Calls after `lea rsp, [rsp + 8]`, so that the stack pointer ends where it was.
const CALL_AT_CONTEXT: &[u8] = &[0x48, 0x8d, 0x64, 0x24, 8, CALL];
const CALL_SCRATCH_AT_CONTEXT: &[u8] = &[0x48, 0x8d, 0x64, 0x24, 8, 0xff, 0xd1];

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
            Code::Call_rm64 | Code::Call_rel32_64 => self.call(instruction),
            Code::Jmp_rm64 => self.jump_to_address(|code| code.jump_to_register(SCRATCH)),
            Code::Retnq | Code::Retnq_imm16 => {
                self.jump_to_address(|code| code.raw(&[PUSH_SCRATCH, RETURN]))
            }
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => self.jump_to(target),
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

    /// Makes a host call of the guest's, which keeps nothing on the host's stack but lets the host
    /// predict the return. All translations of one call share the host's.
    fn call(&mut self, instruction: &Instruction) {
        if let Some(start) = self.request.host_call(instruction) {
            return self.out.hot.jump(start);
        }
        let start = self.out.hot.here();
        if instruction.is_call_near() {
            self.transfer(CALL_AT_CONTEXT, instruction.near_branch64());
        } else {
            self.jump_to_address(|code| code.raw(CALL_SCRATCH_AT_CONTEXT));
        }
        self.out.calls.push(HostCall {
            offset: self.offset as u16,
            start,
            end: self.out.hot.here(),
        });
        self.ends_in_call = true;
    }

    /// Jumps to an offset from the page.
    pub(super) fn jump_to(&mut self, target: u64) {
        self.transfer(&[JUMP], target);
    }

    /// The block for an offset, or [`NO_BLOCK`]; `None` if the offset is not in the page.
    fn block_at(&self, target: u64) -> Option<u32> {
        let block = *self.request.blocks?.get(target as usize)?;
        Some(if target == self.request.offset as u64 { self.start } else { block })
    }

    /// Writes an unconditional jump or call to an offset from the page.
    fn transfer(&mut self, opcode: &[u8], target: u64) {
        if self.block_at(target).is_some() {
            return self.jump_if(opcode, target);
        }
        let exits = self.far_exits(target);
        self.transfer_far(opcode, target, exits);
    }

    /// Writes a branch with the given opcode to an offset from the page.
    fn jump_if(&mut self, opcode: &[u8], target: u64) {
        let destination = match self.block_at(target) {
            Some(NO_BLOCK) => self.link_exit(target),
            Some(block) => block,
            None => {
                let exits = self.far_exits(target);
                let start = self.out.cold.here();
                std::mem::swap(&mut self.out.hot, &mut self.out.cold);
                self.transfer_far(&[JUMP], target, exits);
                std::mem::swap(&mut self.out.hot, &mut self.out.cold);
                start
            }
        };
        self.out.hot.relative(opcode, destination);
        if self.block_at(target) == Some(NO_BLOCK) {
            self.out.links.push(Link { end: self.out.hot.here(), guess: None });
        }
    }

    /// Writes the way out that asks for the next entry of `links` to be pointed at an offset.
    fn link_exit(&mut self, target: u64) -> u32 {
        let start = self.out.cold.here();
        self.out.cold.constant(ADDRESS, self.out.links.len() as u64);
        leave(&mut self.out.cold, Reason::Link.with(target % PAGE_SIZE as u64, 0));
        start
    }

    /// The ways out of a branch to another page: if the page is not cached, and if the block is new.
    fn far_exits(&mut self, target: u64) -> [u32; 2] {
        [self.side_exit(Reason::Jump, 0), self.link_exit(target)]
    }

    /// Looks the target up, and branches straight to it if it is the block that it was last time.
    /// The host recovers sooner from a direct branch that it has forgotten than from an indirect one.
    fn transfer_far(&mut self, opcode: &[u8], target: u64, [miss, link]: [u32; 2]) {
        self.page_address(ADDRESS, target);
        if self.enter_page(miss) {
            let hot = &mut self.out.hot;
            hot.lea32(SCRATCH, Mem::at(SCRATCH, i32::MAX));
            let guess = Some((hot.here(), hot.expected()));
            hot.unless_expected(JUMP, link);
            hot.relative(opcode, link);
            self.out.links.push(Link { end: hot.here(), guess });
        }
    }

    /// Goes to the guest address in `ADDRESS`, with code that goes to the host address in `SCRATCH`.
    fn jump_to_address(&mut self, go: impl FnOnce(&mut Assembler)) {
        let miss = self.side_exit(Reason::Jump, 0);
        if self.enter_page(miss) {
            let hot = &mut self.out.hot;
            hot.relative(LEA_ADDEND_FROM_RIP, 0);
            hot.lea(SCRATCH, Mem::indexed(SCRATCH, ADDEND, 0, 0));
            go(hot);
        }
    }

    /// Makes the page of `ADDRESS` current and sets `SCRATCH` to the block for it, or goes to `miss`.
    /// A single instruction always does that, and then this gives false.
    fn enter_page(&mut self, miss: u32) -> bool {
        let hot = &mut self.out.hot;
        if self.request.blocks.is_none() {
            hot.jump(miss);
            return false;
        }
        LookUp::CODE.write(hot, JUMP, miss);
        hot.shrx(SCRATCH, ADDRESS, BUDGET);
        hot.shlx(SCRATCH, SCRATCH, BUDGET);
        hot.store(Mem::slot(offset_of!(JitContext, page)), SCRATCH);
        hot.load32(SCRATCH, Mem::indexed(ADDEND, ADDRESS, 2, 0));
        true
    }
}
