//! Exact rules for moves, logic and string instructions on the general registers.

use iced_x86::{ConditionCode, Mnemonic, OpKind, Register};
use relog_cpu::bits::flags;
use relog_cpu::{PAGE_SIZE, VirtAddr, gpr};

use super::operands::Step;
use crate::CellSpan;
use crate::effect::Link;

/// Adds the instruction's effect, or returns `None` and adds nothing.
pub(super) fn rule(step: &mut Step) -> Option<()> {
    use Mnemonic::*;
    let instruction = step.instruction;
    let stack = |step: &Step, top: u64| {
        let size = instruction.stack_pointer_increment().unsigned_abs();
        step.memory(VirtAddr(top), size as usize)
    };
    match instruction.mnemonic() {
        _ if instruction.is_string_instruction() => string(step)?,
        Mov | Movnti | Movzx => {
            match immediate_bytes(step) {
                Some(code) => _ = step.effect.read(code, Link::Immediate),
                None => step.read(1, Link::Copy),
            }
            let loaded = step.operand(1).map_or(usize::MAX, CellSpan::length);
            step.write_low(0, loaded);
        }
        Movsx | Movsxd => {
            let (to, from) = (step.operand(0)?, step.operand(1)?);
            step.read(1, Link::Copy);
            step.effect.write(to.part(0, from.length()));
            step.read_part(1, from.length() - 1, 1, Link::Mix);
            step.effect.write(to.rest(from.length()));
            step.zero_from(0, to.length());
        }
        Cdqe => {
            let rax = CellSpan::gpr(gpr::RAX);
            step.effect.read(rax.part(3, 1), Link::Mix).write(rax.rest(4));
        }
        Xchg => {
            for (to, from) in [(0, 1), (1, 0)] {
                step.read(from, Link::Copy);
                step.write(to);
            }
        }
        Bswap | Movbe => {
            let from = instruction.op_count() - 1;
            let to = step.operand(0)?;
            for index in 0..to.length() {
                step.read_part(from, to.length() - 1 - index, 1, Link::Copy);
                step.effect.write(to.part(index, 1));
            }
            step.zero_from(0, to.length());
        }
        Push => {
            step.read(0, Link::Copy);
            step.effect.write(stack(step, step.cpu.registers().gpr[gpr::RSP]));
        }
        Pop if !step.is_memory(0) => {
            step.effect.read(stack(step, step.before.gpr[gpr::RSP]), Link::Copy);
            step.write(0);
        }
        Leave if instruction.code() == iced_x86::Code::Leaveq => {
            let saved = step.memory(VirtAddr(step.before.gpr[gpr::RBP]), 8);
            step.effect.copy(CellSpan::gpr(gpr::RBP), saved);
        }
        // The target of an indirect call is control flow; the return address does not depend on it.
        Call => {
            step.effect.write(stack(step, step.cpu.registers().gpr[gpr::RSP]));
            step.read(0, Link::Mix);
        }
        Sbb if step.same(0, 1) => {
            step.effect.read(CellSpan::CARRY, Link::Mix).write(CellSpan::OTHER_FLAGS);
            step.effect.read(CellSpan::CARRY, Link::Mix);
            step.write(0);
        }
        // iced-x86 has these write a register, which here keeps its value.
        Rdsspd | Rdsspq | Fdecstp => {}
        Xor if step.same(0, 1) => return None,
        And | Or | Xor => logic(step)?,
        Cmovo | Cmovno | Cmovb | Cmovae | Cmove | Cmovne | Cmovbe | Cmova | Cmovs | Cmovns
        | Cmovp | Cmovnp | Cmovl | Cmovge | Cmovle | Cmovg => {
            step.read(holds(instruction.condition_code(), step.before.rflags).into(), Link::Copy);
            step.effect.read(CellSpan::FLAGS, Link::Mix);
            step.write(0);
        }
        _ => return None,
    }
    Some(())
}

/// The bytes of the instruction that are its immediate: a compiler may put a string there.
fn immediate_bytes(step: &Step) -> Option<CellSpan> {
    let size = match step.instruction.op1_kind() {
        OpKind::Immediate8 => 1,
        OpKind::Immediate16 => 2,
        OpKind::Immediate32 | OpKind::Immediate32to64 => 4,
        OpKind::Immediate64 => 8,
        _ => return None,
    };
    Some(step.memory(VirtAddr(step.instruction.next_ip().wrapping_sub(size as u64)), size))
}

/// `and`, `or` and `xor`, in which a constant may decide a byte alone.
fn logic(step: &mut Step) -> Option<()> {
    let to = step.operand(0)?;
    step.read(0, Link::Mix);
    step.read(1, Link::Mix);
    step.effect.write(CellSpan::OTHER_FLAGS).write(CellSpan::CARRY);
    step.read(0, Link::Lanes);
    step.read(1, Link::Lanes);
    step.write(0);
    let decisive = match step.instruction.mnemonic() {
        Mnemonic::And => 0,
        Mnemonic::Or => 0xff,
        _ => return Some(()),
    };
    if let Ok(constant) = step.instruction.try_immediate(1) {
        for index in (0..to.length()).filter(|&index| constant.to_le_bytes()[index] == decisive) {
            step.effect.write(to.part(index, 1));
        }
    }
    Some(())
}

fn holds(condition: ConditionCode, rflags: u64) -> bool {
    use ConditionCode::*;
    let [carry, parity, zero, sign, overflow] =
        [flags::CF, flags::PF, flags::ZF, flags::SF, flags::OF].map(|flag| rflags & flag != 0);
    match condition {
        o | no => overflow == (condition == o),
        b | ae => carry == (condition == b),
        e | ne => zero == (condition == e),
        be | a => (carry || zero) == (condition == be),
        s | ns => sign == (condition == s),
        p | np => parity == (condition == p),
        l | ge => (sign != overflow) == (condition == l),
        le | g => (zero || sign != overflow) == (condition == le),
        None => true,
    }
}

/// One chunk of a string instruction. How often it repeats is control flow, like any loop's count.
fn string(step: &mut Step) -> Option<()> {
    use OpKind::{MemoryESEDI, MemoryESRDI, MemorySegESI, MemorySegRSI};
    let instruction = step.instruction;
    let size = instruction.memory_size().size();
    let after = step.cpu.registers();
    let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    let done = step.before.gpr[gpr::RCX].wrapping_sub(after.gpr[gpr::RCX]) as u32 as usize;
    let length = size * if repeats { done.min(PAGE_SIZE) } else { 1 };
    let backwards = step.before.rflags & flags::DF != 0;
    let start = |step: &Step, operand| {
        let back = if backwards { size.wrapping_sub(length) } else { 0 };
        step.address(operand, 0) + back as u64
    };
    let pointer = |operand| match instruction.op_kind(operand) {
        MemorySegRSI | MemorySegESI => Some(Register::RSI),
        MemoryESRDI | MemoryESEDI => Some(Register::RDI),
        _ => None,
    };
    let compares = instruction.rflags_written() != 0;
    let read = |step: &mut Step, operand, offset: usize, part: usize, link| match pointer(operand) {
        Some(register) => {
            let at = start(step, operand) + offset as u64;
            let span = step.memory(at, part);
            step.effect.read(span, link);
            step.look_up(&[register], at, length);
        }
        None => step.read(operand, if link == Link::Copy { Link::Shuffle } else { link }),
    };

    let parts = (0..length).step_by(PAGE_SIZE).map(|at| (at, PAGE_SIZE.min(length - at)));
    if compares && length > 0 {
        for (operand, (offset, part)) in parts.flat_map(|part| [(0, part), (1, part)]) {
            read(step, operand, offset, part, Link::Mix);
        }
        step.effect.write(CellSpan::FLAGS);
    } else if pointer(0).is_some() {
        // A copy onto its own source repeats the first bytes.
        let overlaps =
            pointer(1).is_some() && start(step, 0).0.abs_diff(start(step, 1).0) < length as u64;
        for (offset, part) in parts.clone() {
            read(step, 1, offset, part, Link::Copy);
            for (offset, part) in parts.clone().filter(|_| overlaps) {
                read(step, 1, offset, part, Link::Shuffle);
            }
            step.effect.write(step.memory(start(step, 0) + offset as u64, part));
        }
    } else if length > 0 {
        let last = if backwards { 0 } else { length - size };
        read(step, 1, last, size, Link::Copy);
        step.write(0);
    }
    if repeats && after.gpr[gpr::RCX] == 0 {
        step.effect.write(CellSpan::gpr(gpr::RCX));
    }
    Some(())
}
