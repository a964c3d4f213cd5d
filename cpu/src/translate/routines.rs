//! The code at the start of the buffer that all blocks share.

use super::asm::{ADDEND, ADDRESS, Assembler, BUDGET, CONTEXT, JRCXZ, Mem, RETURN, Reg, SCRATCH};
use super::leave;
use super::operand::LookUp;
use crate::Registers;
use crate::gpr::{RCX, RDI, RSI};
use crate::jit::registers::{HOMES, Home, host_register};
use crate::jit::{JitContext, Reason};
use crate::memory::{HOLED, column};
use std::mem::offset_of;

/// Leaves for the guest address in `ADDRESS`. An empty entry in a table of blocks leads here.
pub(super) const NO_BLOCK: u32 = 0;
/// Hands a miss to the dispatcher, which returns to the check.
const MISS: u32 = 32;
const STRINGS: u32 = 64;
const STRING_SIZE: u32 = 256;
const MISSES: u32 = STRINGS + 8 * STRING_SIZE;
const MISS_SIZE: u32 = 48;
/// Loads the guest's general registers and flags, and goes to the context's `code`.
pub(crate) const ENTER: u32 = MISSES + 256 * MISS_SIZE;
/// Stores them, with the [`Reason`] in `SCRATCH`, and goes back to the host.
pub(crate) const LEAVE: u32 = ENTER + 256;
const END: u32 = LEAVE + 256;

/// Inside a routine, the stack pointer is below the context by the return address.
const DEPTH: i32 = 8;

/// Runs a `rep movs` or `rep stos` that is a single chunk in cached pages, and then gives zero in
/// `SCRATCH`. Otherwise it does nothing.
pub(super) fn string(copies: bool, size: usize) -> u32 {
    STRINGS + (u32::from(copies) << 2 | size.ilog2()) * STRING_SIZE
}

/// Called when the check of `ADDRESS` and the `last` bytes after it has missed.
pub(super) fn miss(last: u8) -> u32 {
    MISSES + u32::from(last) * MISS_SIZE
}

fn slot(offset: usize) -> Mem {
    Mem::at(CONTEXT, offset as i32 + DEPTH)
}

/// Writes all routines, from the start of the buffer.
pub(super) fn write(code: &mut Assembler) {
    let start = |code: &mut Assembler, at: u32| {
        assert!(code.here() <= at, "a routine has outgrown its room");
        code.bytes.resize(at as usize, 0xcc);
    };
    leave(code, Reason::Jump.with(0, 0));

    start(code, MISS);
    const POP_SCRATCH: u8 = 0x59;
    code.raw(&[POP_SCRATCH]);
    code.store(Mem::slot(offset_of!(JitContext, code)), SCRATCH);
    leave(code, Reason::Miss.with(0, 0));

    for (copies, size) in
        [false, true].into_iter().flat_map(|copies| [1, 2, 4, 8].map(|size| (copies, size)))
    {
        start(code, string(copies, size));
        write_string(code, copies, size);
    }
    for last in 0..=u8::MAX {
        start(code, miss(last));
        write_miss(code, last);
    }
    start(code, ENTER);
    write_enter(code);
    start(code, LEAVE);
    write_leave(code);
    start(code, END);
}

/// Where the guest's register is stored while `SCRATCH` points at its [`Registers`].
fn stored(guest: usize) -> Mem {
    Mem::at(SCRATCH, (offset_of!(Registers, gpr) + 8 * guest) as i32)
}

fn write_enter(code: &mut Assembler) {
    const ADD_127_TO_AL_THEN_SAHF: &[u8] = &[0x04, 0x7f, 0x9e];
    code.load(Reg(0), Mem::slot(offset_of!(JitContext, arithmetic)));
    code.raw(ADD_127_TO_AL_THEN_SAHF);
    for (guest, home) in HOMES.into_iter().enumerate() {
        match home {
            Home::Register(host) => code.load(host, stored(guest)),
            Home::Slot(slot) => {
                code.load(ADDRESS, stored(guest));
                code.store(Mem::spilled(slot), ADDRESS);
            }
        }
    }
    code.load(ADDRESS, Mem::slot(offset_of!(JitContext, address)));
    code.load(ADDEND, Mem::slot(offset_of!(JitContext, addend)));
    code.load(BUDGET, Mem::slot(offset_of!(JitContext, budget)));
    // A miss came to the host by a call, so the host's processor expects a return.
    let target = Mem::slot(offset_of!(JitContext, code));
    code.load(SCRATCH, Mem::slot(offset_of!(JitContext, reason)));
    let to_jump = code.short_branch(JRCXZ);
    code.push(target);
    code.raw(&[RETURN]);
    code.land(to_jump);
    code.jump_through(target);
}

fn write_leave(code: &mut Assembler) {
    const LAHF_THEN_SETO_AL: &[u8] = &[0x9f, 0x0f, 0x90, 0xc0];
    code.store(Mem::slot(offset_of!(JitContext, reason)), SCRATCH);
    code.store(Mem::slot(offset_of!(JitContext, address)), ADDRESS);
    code.store(Mem::slot(offset_of!(JitContext, budget)), BUDGET);
    code.load(SCRATCH, Mem::slot(offset_of!(JitContext, registers)));
    for (guest, home) in HOMES.into_iter().enumerate() {
        match home {
            Home::Register(host) => code.store(stored(guest), host),
            Home::Slot(slot) => {
                code.load(ADDRESS, Mem::spilled(slot));
                code.store(stored(guest), ADDRESS);
            }
        }
    }
    code.raw(LAHF_THEN_SETO_AL);
    code.store(Mem::slot(offset_of!(JitContext, arithmetic)), Reg(0));
    code.jump_through(Mem::slot(offset_of!(JitContext, back)));
}

/// Returns at once if the page is cached around a hole that the bytes keep clear of.
fn write_miss(code: &mut Assembler, last: u8) {
    code.lea(SCRATCH, Mem::at(SCRATCH, -i32::from(HOLED)));
    code.jump_unless_zero(MISS);
    code.mov(SCRATCH, ADDRESS);
    code.keep_low_word_of_scratch();
    code.load8(SCRATCH, Mem::indexed(CONTEXT, SCRATCH, 0, column::ROOM + DEPTH));
    code.lea(SCRATCH, Mem::at(SCRATCH, -1 - i32::from(last)));
    code.shrx(SCRATCH, SCRATCH, BUDGET);
    code.jump_unless_zero(MISS);
    code.raw(&[RETURN]);
}

fn write_string(code: &mut Assembler, copies: bool, size: usize) {
    let [source, destination, count] = [RSI, RDI, RCX].map(host_register);
    let give_up_unless_zero = |code: &mut Assembler| code.raw(&[JRCXZ, 1, RETURN]);
    code.load(SCRATCH, slot(offset_of!(JitContext, backwards)));
    give_up_unless_zero(code);
    // The distance to the last element, and then to the last byte, must be within a page.
    for scale in [0, size.ilog2() as u8] {
        code.lea(ADDRESS, Mem { base: None, index: Some((count, scale)), displacement: -1 });
        code.shrx(SCRATCH, ADDRESS, BUDGET);
        give_up_unless_zero(code);
    }
    let operands = [(destination, true), (source, false)];
    let operands = operands[..1 + usize::from(copies)].iter().enumerate();
    let kept = |index: usize| slot(offset_of!(JitContext, scratch) + 8 * index);
    for (index, &(register, write)) in operands.clone() {
        LookUp::data(write, 0).load(code, register, DEPTH);
        code.lea(SCRATCH, Mem::indexed(SCRATCH, register, 0, 0));
        code.lea(SCRATCH, Mem::indexed(SCRATCH, ADDRESS, 0, 0));
        code.shrx(SCRATCH, SCRATCH, BUDGET);
        give_up_unless_zero(code);
        code.store(kept(index), ADDEND);
    }
    for (index, &(register, _)) in operands.clone() {
        code.load(ADDEND, kept(index));
        code.lea(SCRATCH, Mem::indexed(register, ADDRESS, 0, 1));
        code.store(kept(index), SCRATCH);
        code.lea(register, Mem::indexed(register, ADDEND, 0, 0));
    }
    code.mov(SCRATCH, count);
    let prefixes: [&[u8]; 4] = [&[0xf3], &[0x66, 0xf3], &[0xf3], &[0xf3, 0x48]];
    code.raw(prefixes[size.ilog2() as usize]);
    code.raw(&[if copies { 0xa4 } else { 0xaa } | u8::from(size > 1)]);
    code.mov(count, SCRATCH);
    for (index, &(register, _)) in operands {
        code.load(register, kept(index));
    }
    code.raw(&[RETURN]);
}
