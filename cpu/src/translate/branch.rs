//! Jumps, calls and returns.
//!
//! | Target | From a block | From a region |
//! | --- | --- | --- |
//! | In the page | a direct jump | a direct jump |
//! | In another page | a look-up, then a direct jump if it is the usual block | a direct jump to a head |
//! | In a register or on the stack | a look-up | a recent target, or else a look-up |

use super::asm::{ADDEND, ADDRESS, CALL, JRCXZ, JUMP, LOOP, Mem, SCRATCH, SHORT_JUMP};
use super::block::Block;
use super::counts::{Frequency, counters_at};
use super::decode::Decoded;
use super::expand::KEPT;
use super::flow::write_look_up_of;
use super::links::{Link, LinkKind};
use super::look_up::{write_entry_to_page, write_look_up};
use super::reach::index_of;
use super::routines::{self, NO_BLOCK};
use super::touch::Simple;
use super::{Binding, HostCall, leave};
use crate::PAGE_SIZE;
use crate::gpr::{RCX, RSP};
use crate::jit::Reason;
use iced_x86::{Code, ConditionCode, FlowControl, Instruction};

/// Calls after `pop rcx` or `pop r12`, so that the stack pointer ends where it was.
const CALL_AT_CONTEXT: &[u8] = &[0x59, CALL];
const CALL_SCRATCH_AT_CONTEXT: &[u8] = &[0x41, 0x5c, 0xff, 0xd1];

impl Block<'_> {
    /// Writes the branch, and says whether execution can fall out of it.
    pub(super) fn branch(&mut self, decoded: &Decoded) -> bool {
        let instruction = &decoded.instruction;
        match instruction.code() {
            Code::Call_rel32_64 => self.push_return_address(instruction),
            Code::Call_rm64 => {
                self.keep_operand(decoded);
                self.push_return_address(instruction);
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
        self.flow.uncounted += 1;
        self.flow.checked.pass(decoded);
        let target = instruction.near_branch64();
        match instruction.code() {
            Code::Call_rm64 | Code::Call_rel32_64 => self.call(instruction),
            Code::Jmp_rm64 | Code::Retnq | Code::Retnq_imm16 => self.jump_to_address(instruction),
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 if decoded.is_turned => {}
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => self.jump_to(target),
            _ if decoded.is_plain_condition() => self.jump_on_flags(decoded),
            _ => self.jump_on_counter(instruction),
        }
        decoded.is_turned || instruction.flow_control() == FlowControl::ConditionalBranch
    }

    fn jump_on_flags(&mut self, decoded: &Decoded) {
        let instruction = &decoded.instruction;
        // The lowest bit of a condition gives its opposite.
        let condition = (instruction.condition_code() as u8 - 1) ^ u8::from(decoded.is_turned);
        let target =
            if decoded.is_turned { instruction.next_ip() } else { instruction.near_branch64() };
        let counters = self.request.binding.filter(|_| decoded.is_counted).map(|binding| {
            counters_at(binding.branches, self.offset)
                .unwrap_or_else(|| self.out.new_counters(self.offset))
        });
        counters.inspect(|counters| counters.count_run(&mut self.out.hot));
        self.jump_if(&[0x0f, 0x80 | condition], target);
        counters.inspect(|counters| counters.count_fall(&mut self.out.hot));
    }

    /// Whether the current instruction hardly ever makes the host branch to `target`.
    fn is_rare(&self, binding: Binding, target: u64) -> bool {
        let decoded = &self.instructions[self.index];
        match decoded.ways {
            Some(ways) if decoded.is_turned => ways.falls == Frequency::Rare,
            Some(ways) => ways.jumps == Frequency::Rare,
            None => !binding.has_run(target),
        }
    }

    fn push_return_address(&mut self, instruction: &Instruction) {
        match self.request.binding {
            Some(binding) => self.push_constant((binding.address + instruction.next_ip()).0),
            None => self.push(|block| {
                block.page_address(SCRATCH, instruction.next_ip());
                SCRATCH
            }),
        }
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
        self.count();
        let counter = self.read(RCX, SCRATCH);
        self.out.hot.mov(SCRATCH, counter);
        if matches!(
            instruction.code(),
            Jecxz_rel8_64 | Loop_rel8_64_ECX | Loope_rel8_64_ECX | Loopne_rel8_64_ECX
        ) {
            self.out.hot.raw(&[0x67]);
        }

        let (taken, flow) = (self.out.hot.short_branch(opcode), self.flow);
        let not_taken = self.out.hot.short_branch(SHORT_JUMP);
        self.out.hot.land(taken);
        self.set(RCX, SCRATCH);
        self.jump_if(&[JUMP], instruction.near_branch64());
        self.flow = flow;
        self.out.hot.land(not_taken);
        self.set(RCX, SCRATCH);
    }

    /// Makes a host call of the guest's, which keeps nothing on the host's stack but lets the host
    /// predict the return. All translations of one call share the host's.
    fn call(&mut self, instruction: &Instruction) {
        self.count();
        let target = instruction.near_branch64();
        if self.request.blocks.is_none() {
            return match instruction.is_call_near() {
                true => self.jump_to(target),
                false => self.jump_to_address(instruction),
            };
        }
        if let Some(start) = self.request.host_call(instruction) {
            return self.out.hot.jump(start);
        }
        let start = self.out.hot.here();
        if instruction.is_call_near() {
            self.transfer(CALL_AT_CONTEXT, target);
        } else {
            self.call_look_up();
            self.out.hot.raw(CALL_SCRATCH_AT_CONTEXT);
        }
        self.out.calls.push(HostCall {
            offset: self.offset as u16,
            start,
            end: self.out.hot.here(),
        });
        self.ends_in_call = true;
    }

    /// Calls the routine that sets `SCRATCH` to the code for `ADDRESS`.
    fn call_look_up(&mut self) {
        self.name_branch();
        let is_region = self.request.binding.is_some();
        self.out.hot.call(if is_region { routines::LOOK_UP_RECENT } else { routines::LOOK_UP });
    }

    /// Sets `SCRATCH` to the way out of this branch, for a routine to take if its look-up fails.
    fn name_branch(&mut self) {
        let exit = Reason::Jump.with(self.offset, self.page_number());
        self.out.hot.constant(SCRATCH, exit.into());
    }

    /// Goes to the guest address in `ADDRESS`.
    fn jump_to_address(&mut self, instruction: &Instruction) {
        self.count();
        if self.request.blocks.is_none() {
            let exit = self.side_exit(Reason::Jump);
            self.out.hot.jump(exit);
        } else if instruction.flow_control() == FlowControl::Return {
            self.name_branch();
            self.out.hot.jump(match self.request.binding {
                Some(_) => routines::RETURN_TO_RECENT,
                None => routines::RETURN_TO,
            });
        } else if instruction.is_ip_rel_memory_operand() {
            // A jump to another library's function.
            self.call_look_up();
            self.out.hot.jump_to_register(SCRATCH);
        } else {
            // Each gets a host jump of its own, which the host predicts by itself.
            let exit = self.side_exit(Reason::Jump);
            write_look_up(&mut self.out.hot, exit, 0);
            self.out.hot.jump_to_register(SCRATCH);
        }
    }

    /// Jumps to an offset from the page.
    pub(super) fn jump_to(&mut self, target: u64) {
        self.transfer(&[JUMP], target);
    }

    /// The block for an offset, or [`NO_BLOCK`]; `None` if the offset is not in the page.
    fn block_at(&self, target: u64) -> Option<u32> {
        let block = *self.request.blocks?.get(target as usize)?;
        let written = self.out.entries.iter().find(|&&(offset, _)| u64::from(offset) == target);
        Some(written.map_or(block, |&(_, entry)| entry))
    }

    /// Writes an unconditional jump or call to an offset from the page.
    fn transfer(&mut self, opcode: &[u8], target: u64) {
        if self.request.binding.is_some() || self.block_at(target).is_some() {
            return self.jump_if(opcode, target);
        }
        self.count();
        let exits = self.far_exits(target);
        self.transfer_far(opcode, target, exits);
    }

    /// Writes a branch with the given opcode to an offset from the page.
    fn jump_if(&mut self, opcode: &[u8], target: u64) {
        if let Some(binding) = self.request.binding {
            return self.branch_from_region(binding, opcode, target);
        }
        self.count();
        match self.block_at(target) {
            Some(NO_BLOCK) => {
                let exit = self.link_exit(target);
                self.link(opcode, exit, LinkKind::Near);
            }
            Some(block) => self.out.hot.relative(opcode, block),
            None => {
                let exits = self.far_exits(target);
                self.out_of_line(opcode, |block| block.transfer_far(&[JUMP], target, exits));
            }
        }
    }

    fn branch_from_region(&mut self, binding: Binding, opcode: &[u8], target: u64) {
        let later = index_of(self.instructions, target).filter(|&index| index > self.index);
        if let Some(index) = later.filter(|_| opcode != CALL_AT_CONTEXT) {
            return self.jump_ahead(opcode, index);
        }
        let is_conditional = opcode[0] == 0x0f;
        let is_rare = is_conditional && self.is_rare(binding, target);
        let entry = self.block_at(target);
        if let Some(head) = entry.and_then(|entry| self.out.head_at(entry)).filter(|_| !is_rare) {
            self.count();
            return self.out.hot.relative(opcode, head);
        }

        let address = binding.address + target;
        let (exit, kind) = match entry {
            Some(_) => (self.link_exit(target), LinkKind::Near),
            None if address.is_canonical() => {
                let look_up = write_look_up_of(&mut self.out.cold, address);
                let exit = self.link_exit(target);
                (exit, LinkKind::Far { target: address, exit, look_up })
            }
            None => {
                self.count();
                let exit = self.out.cold.here();
                self.out.cold.constant(ADDRESS, address.0);
                self.side_exit(Reason::Jump);
                return self.out.hot.relative(opcode, exit);
            }
        };
        if is_rare {
            // The usual path need not count for a branch that is hardly ever taken.
            return self.out_of_line(opcode, |block| {
                block.count();
                block.link(&[JUMP], exit, kind);
            });
        }
        self.count();
        self.link(opcode, exit, kind);
    }

    /// Writes a branch to code off the usual path, which `write` writes.
    fn out_of_line(&mut self, opcode: &[u8], write: impl FnOnce(&mut Self)) {
        let (start, flow) = (self.out.cold.here(), self.flow);
        std::mem::swap(&mut self.out.hot, &mut self.out.cold);
        write(self);
        std::mem::swap(&mut self.out.hot, &mut self.out.cold);
        self.flow = flow;
        self.out.hot.relative(opcode, start);
    }

    /// Writes a branch to the last [`Self::link_exit`], which the dispatcher will point elsewhere.
    fn link(&mut self, opcode: &[u8], exit: u32, kind: LinkKind) {
        self.out.hot.relative(opcode, exit);
        self.out.links.push(Link { end: self.out.hot.here(), kind });
    }

    /// Writes the way out that asks for the next entry of `links` to be pointed at an offset.
    fn link_exit(&mut self, target: u64) -> u32 {
        let start = self.out.cold.here();
        let code = Reason::Link.with(target % PAGE_SIZE as u64, self.page_number());
        self.out.cold.constant(ADDEND, self.out.links.len() as u64);
        leave(&mut self.out.cold, code);
        start
    }

    /// The ways out of a branch to another page: if the page is not cached, and if the block is new.
    fn far_exits(&mut self, target: u64) -> [u32; 2] {
        [self.side_exit(Reason::Jump), self.link_exit(target)]
    }

    /// Looks the target up, and branches straight to it if it is the block that it was last time.
    /// The host recovers sooner from a direct branch that it has forgotten than from an indirect one.
    fn transfer_far(&mut self, opcode: &[u8], target: u64, [miss, link]: [u32; 2]) {
        self.page_address(ADDRESS, target);
        let hot = &mut self.out.hot;
        if self.request.blocks.is_none() {
            return hot.jump(miss);
        }
        super::operand::LookUp::CODE.write(hot, JUMP, miss, 0);
        write_entry_to_page(hot, 0);
        hot.lea32(SCRATCH, Mem::at(SCRATCH, i32::MAX));
        let (constant, expected) = (hot.here(), hot.expected());
        hot.unless_expected(JUMP, link);
        let wrong = hot.here();
        self.link(opcode, link, LinkKind::Guess { constant, expected, wrong, guesses: 0 });
    }
}
