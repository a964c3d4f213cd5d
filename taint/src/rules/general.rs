//! The rule for any instruction: all that it writes depends on all that it reads.

use iced_x86::{InstructionInfo, Mnemonic, OpAccess, OpKind, Register, RflagsBits, UsedMemory};
use relog_cpu::bits::flags;
use relog_cpu::{VirtAddr, gpr};

use super::operands::Step;
use super::vector;
use crate::CellSpan;
use crate::effect::Link;

const OTHER_FLAGS: u32 =
    RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::PF;
const X87_CONDITION: u32 = RflagsBits::C0 | RflagsBits::C1 | RflagsBits::C2 | RflagsBits::C3;

fn reads(access: OpAccess) -> bool {
    use OpAccess::*;
    matches!(access, Read | CondRead | ReadWrite | ReadCondWrite)
}

/// Whether the access writes, and if so whether the old value may survive.
fn writes(access: OpAccess) -> Option<bool> {
    match access {
        OpAccess::Write | OpAccess::ReadWrite => Some(false),
        OpAccess::CondWrite | OpAccess::ReadCondWrite => Some(true),
        _ => None,
    }
}

pub(super) fn rule(step: &mut Step, info: &InstructionInfo) {
    let instruction = step.instruction;
    let mnemonic = instruction.mnemonic();
    let link = if vector::only_moves(mnemonic) { Link::Shuffle } else { Link::Mix };
    read_all(step, info, link);
    let sources = step.effect.take_sources();
    let assign = |step: &mut Step, to: CellSpan, may_survive: bool| {
        step.effect.write_from(sources.clone(), to, may_survive);
    };

    // A bit scan that finds a bit always writes; a stale taint in its target must not survive.
    let scanned = matches!(mnemonic, Mnemonic::Bsf | Mnemonic::Bsr)
        && step.cpu.registers().rflags & flags::ZF == 0;
    for used in info.used_registers() {
        let Some(may_survive) = writes(used.access()) else { continue };
        let Some(whole) = step.register(used.register()) else { continue };
        let may_survive = may_survive && !scanned;
        let length = if may_survive { whole.length() } else { named_size(step, used.register()) };
        assign(step, whole.part(0, length), may_survive);
        if length < whole.length() {
            step.effect.write(whole.rest(length));
        }
    }
    for used in info.used_memory() {
        if let Some(may_survive) = writes(used.access()) {
            let (at, length) = extent(step, used);
            assign(step, step.memory(at, length), may_survive);
        }
    }
    if instruction.fpu_stack_increment_info().increment() < 0 {
        assign(step, CellSpan::st(0, step.cpu.registers().x87.status), false);
    }

    let modified = instruction.rflags_modified();
    let computed = instruction.rflags_written() | instruction.rflags_undefined();
    for (span, bits) in [(CellSpan::CARRY, RflagsBits::CF), (CellSpan::OTHER_FLAGS, OTHER_FLAGS)] {
        let may_survive = modified & bits != bits || shifts_by_nothing(step);
        if modified & bits != 0 && (computed & bits != 0 || may_survive) {
            assign(step, span, may_survive);
        } else if modified & bits != 0 {
            step.effect.write(span);
        }
    }
    if modified & X87_CONDITION != 0 {
        assign(step, CellSpan::X87_STATUS, false);
    }
}

fn read_all(step: &mut Step, info: &InstructionInfo, link: Link) {
    let instruction = step.instruction;
    // iced-x86 lists a register once more for being part of an address.
    let mut addressing = [Register::None; 2];
    for used in info.used_memory() {
        if used.base() != Register::RSP || used.index() != Register::None {
            addressing = [used.base(), used.index()];
        }
        if reads(used.access()) {
            let (at, length) = extent(step, used);
            let span = step.memory(at, length);
            step.effect.read(span, link);
            step.look_up(&[used.base(), used.index()], at, length);
        }
    }
    for used in info.used_registers().iter().filter(|used| reads(used.access())) {
        let is_address = |each: &&mut Register| **each == used.register();
        match addressing.iter_mut().find(is_address).filter(|_| used.access() == OpAccess::Read) {
            Some(seen) => *seen = Register::None,
            None => {
                if let Some(span) = step.register(used.register()) {
                    step.effect.read(span, link);
                }
            }
        }
    }
    let status_stores = [Mnemonic::Fnstsw, Mnemonic::Fnstenv, Mnemonic::Fnsave];
    for (span, is_read) in [
        (CellSpan::CARRY, instruction.rflags_read() & RflagsBits::CF != 0),
        (CellSpan::OTHER_FLAGS, instruction.rflags_read() & OTHER_FLAGS != 0),
        (CellSpan::X87_STATUS, status_stores.contains(&instruction.mnemonic())),
    ] {
        if is_read {
            step.effect.read(span, Link::Mix);
        }
    }
}

/// The address and size of a memory access.
fn extent(step: &Step, used: &UsedMemory) -> (VirtAddr, usize) {
    use Mnemonic::{Bt, Btc, Btr, Bts};
    let value = |register, element, size| Some(step.value(register, element, size));
    let at = VirtAddr(used.virtual_address(0, value).unwrap_or(0));
    let size = used.memory_size().size();
    let instruction = step.instruction;
    // A bit offset in a register is signed, and reaches beyond the operand.
    if matches!(instruction.mnemonic(), Bt | Btc | Btr | Bts)
        && instruction.op1_kind() == OpKind::Register
    {
        let unused = 64 - 8 * size;
        let bit = (step.value(instruction.op1_register(), 0, 0) << unused) as i64 >> unused;
        return (at + ((bit >> 3) & -(size as i64)) as u64, size);
    }
    (at, size)
}

/// How much of a written register gets the result. iced-x86 names the whole register where the
/// instruction names a part and zeroes the rest.
fn named_size(step: &Step, written: Register) -> usize {
    let instruction = step.instruction;
    let named = instruction.op0_register();
    let is_sole_target = instruction.op0_kind() == OpKind::Register
        && named.full_register() == written.full_register()
        && (named.is_gpr32() || named.is_xmm());
    if is_sole_target { named.size() } else { written.size() }
}

/// Whether it is a shift by `cl` that may have left the flags as they were.
fn shifts_by_nothing(step: &Step) -> bool {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    let instruction = step.instruction;
    matches!(instruction.mnemonic(), Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd)
        && instruction.op_kind(instruction.op_count() - 1) == OpKind::Register
        && step.before.gpr[gpr::RCX].is_multiple_of(32)
}
