//! Works out the [`Effect`] of an instruction that has just run.
//!
//! `general` covers every instruction from iced-x86's tables: all that it writes depends on all
//! that it reads. The other modules are more exact where that would taint too much, and fill in
//! where an instruction reaches beyond its operands.

mod general;
mod integer;
mod operands;
mod saved;
mod switch;
mod vector;

use std::ops::Range;

use iced_x86::{Instruction, InstructionInfoFactory};
use relog_cpu::{Cpu, Registers, Trap, VirtAddr, gpr};
use relog_introspect::Process;

use super::CellSpan;
use super::effect::{Effect, Link};
use operands::Step;

/// Where Linux loads programs that are not position-independent.
const LOWEST: u64 = 1 << 22;
/// Where it puts all other programs, with their heaps, libraries and stacks.
const USER: Range<u64> = 0x5000_0000_0000..0x8000_0000_0000;

/// The rules, with the buffers that they reuse.
pub(crate) struct Rules {
    info: InstructionInfoFactory,
}

impl Default for Rules {
    fn default() -> Self {
        Self { info: InstructionInfoFactory::new() }
    }
}

impl Rules {
    /// Adds what `instruction` did, on its way from the registers `before` to the state of `cpu`.
    pub(crate) fn instruction(
        &mut self,
        instruction: &Instruction,
        before: &Registers,
        cpu: &Cpu,
        process: Option<&Process>,
        effect: &mut Effect,
    ) {
        let step = &mut Step { instruction, before, cpu, process, effect };
        if integer::rule(step)
            .or_else(|| vector::rule(step))
            .or_else(|| saved::rule(step))
            .is_none()
        {
            general::rule(step, self.info.info(instruction));
        }
        let (mut addresses, mut user_pointers) = (0, 0);
        for index in step.effect.assignments().filter_map(|(to, _)| to.whole_gpr()) {
            let value = cpu.registers().gpr[index];
            addresses |= u16::from(is_data_address(step, value)) << index;
            user_pointers |= u16::from((LOWEST..USER.end).contains(&value)) << index;
        }
        (step.effect.addresses, step.effect.user_pointers) = (addresses, user_pointers);
        step.effect.store = step.store();
    }

    /// Adds what delivering `trap` did to the registers and the stack.
    pub(crate) fn delivery(trap: Trap, cpu: &Cpu, effect: &mut Effect) {
        if trap == Trap::Syscall {
            effect.write(CellSpan::gpr(gpr::RCX)).write(CellSpan::gpr(gpr::R11));
            effect.read(CellSpan::FLAGS, Link::Mix).write(CellSpan::gpr(gpr::R11).part(0, 2));
        } else {
            // The frame ends on a 16-byte boundary with ss, rsp and the flags, and has five or six words.
            let top = cpu.registers().gpr[gpr::RSP];
            let end = top.wrapping_add(48) & !15;
            effect.write(CellSpan::memory(cpu, VirtAddr(top), end.wrapping_sub(top) as usize));
            let saved_flags = CellSpan::memory(cpu, VirtAddr(end.wrapping_sub(24)), 2);
            effect.read(CellSpan::FLAGS, Link::Mix).write(saved_flags);
        }
    }
}

/// Whether a value is the address of a program's variable data, rather than data or a place in a
/// constant table. Small and unmapped values also need a register that pointed nearby.
fn is_data_address(step: &Step, value: u64) -> bool {
    const NEAR: u64 = 1 << 21;
    /// The kernel's half, without what looks like a small negative number.
    const KERNEL: Range<u64> = 0xffff_8000_0000_0000..0xffff_ffff_ff00_0000;
    let high = USER.contains(&value) || KERNEL.contains(&value);
    let near = || step.before.gpr.iter().any(|other| other.abs_diff(value) < NEAR);
    if value < LOWEST || !VirtAddr(value).is_canonical() {
        return false;
    }
    match step.is_writable(VirtAddr(value)) {
        Some(writable) => writable && (high || near()),
        None => high && near(),
    }
}
