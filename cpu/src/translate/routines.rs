//! The code at the start of the buffer that all blocks share.

use super::asm::{
    ADDEND, ADDRESS, Assembler, BUDGET, CONTEXT, JRCXZ, Mem, RETURN, Reg, SCRATCH, SHORT_JUMP,
};
use super::leave;
use super::look_up::{write_look_up, write_recent_look_up};
use super::operand::LookUp;
use crate::clock::ClockContext;
use crate::gpr::{RAX, RCX, RDI, RDX, RSI};
use crate::jit::registers::{HOMES, Home, host_register};
use crate::jit::{Budget, JitContext, Reason, holes, read_log};
use crate::memory::{HOLED, LOGGED};
use crate::{LentClock, PAGE_SIZE, State};
use std::mem::offset_of;

/// Leaves for the guest address in `ADDRESS`. An empty entry in a table of blocks leads here.
pub(super) const NO_BLOCK: u32 = 0;
/// Hands a miss to the dispatcher, which returns to the check.
const MISS: u32 = 32;
const STRINGS: u32 = 64;
const STRING_SIZE: u32 = 256;
const MISSES: u32 = STRINGS + 8 * STRING_SIZE;
const MISS_SIZE: u32 = 12;
/// Where the misses of each [`Use`] get a second chance.
const RETRIES: u32 = MISSES + 3 * 256 * MISS_SIZE;
const ROUTINE_SIZE: u32 = 256;
/// Loads the guest's general registers and flags, and goes to the context's `code`.
pub(crate) const ENTER: u32 = RETRIES + 3 * ROUTINE_SIZE;
/// Stores them, with the [`Reason`] in `SCRATCH`, and goes back to the host.
pub(crate) const LEAVE: u32 = ENTER + ROUTINE_SIZE;
/// Goes to the canonical guest address in `ADDRESS`.
pub(crate) const JUMP: u32 = LEAVE + ROUTINE_SIZE;
/// Returns to the guest address in `ADDRESS`, or else leaves with the reason in `SCRATCH`.
pub(super) const RETURN_TO: u32 = JUMP + ROUTINE_SIZE;
/// The same by way of the recent targets, which serve only regions.
pub(super) const RETURN_TO_RECENT: u32 = RETURN_TO + ROUTINE_SIZE;
/// Called to set `SCRATCH` to the code for `ADDRESS`, or else it leaves with the reason there.
pub(super) const LOOK_UP: u32 = RETURN_TO_RECENT + 2 * ROUTINE_SIZE;
pub(super) const LOOK_UP_RECENT: u32 = LOOK_UP + ROUTINE_SIZE;
/// The ways out of those four.
const FAILED_CALL: u32 = LOOK_UP_RECENT + 2 * ROUTINE_SIZE;
const FAILED: u32 = FAILED_CALL + 1;
const CLOCKS: u32 = FAILED_CALL + 64;
const END: u32 = CLOCKS + 2 * ROUTINE_SIZE;

const POP_SCRATCH: u8 = 0x59;
const PUSH_SCRATCH: u8 = 0x51;

/// Inside a routine, the stack pointer is below the context by the return address.
const DEPTH: i32 = 8;

/// Runs a `rep movs` or `rep stos` that is a single chunk in cached pages, and then gives zero in
/// `SCRATCH`. Otherwise it does nothing.
pub(super) fn string(copies: bool, size: usize) -> u32 {
    STRINGS + (u32::from(copies) << 2 | size.ilog2()) * STRING_SIZE
}

/// Runs `rdtsc` if the [`LentClock`](crate::LentClock) allows. Otherwise it gives zero in `SCRATCH`.
/// The budget register must be up to date.
pub(super) fn clock(user: bool) -> u32 {
    CLOCKS + u32::from(user) * ROUTINE_SIZE
}

/// What a check is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    /// One read, of all its bytes.
    LoneRead,
    Reads,
    Writes,
}

impl Use {
    const ALL: [Self; 3] = [Self::LoneRead, Self::Reads, Self::Writes];
}

/// Called when the check of `ADDRESS` and the `last` bytes after it has missed.
pub(super) fn miss(of: Use, last: u8) -> u32 {
    MISSES + ((of as u32) << 8 | u32::from(last)) * MISS_SIZE
}

fn slot(offset: usize) -> Mem {
    Mem::at(CONTEXT, offset as i32 + DEPTH)
}

/// Writes all routines, from the start of the buffer. `recent` is the host's address of the recent targets.
pub(super) fn write(code: &mut Assembler, recent: u64) {
    let start = |code: &mut Assembler, at: u32| {
        assert!(code.here() <= at, "a routine has outgrown its room");
        code.bytes.resize(at as usize, 0xcc);
    };
    leave(code, Reason::Jump.with(0, 0));

    start(code, MISS);
    code.raw(&[POP_SCRATCH]);
    code.store(Mem::slot(offset_of!(JitContext, code)), SCRATCH);
    leave(code, Reason::Miss.with(0, 0));

    for (copies, size) in
        [false, true].into_iter().flat_map(|copies| [1, 2, 4, 8].map(|size| (copies, size)))
    {
        start(code, string(copies, size));
        write_string(code, copies, size);
    }
    let retry = |of: Use| RETRIES + of as u32 * ROUTINE_SIZE;
    for of in Use::ALL {
        for last in 0..=u8::MAX {
            start(code, miss(of, last));
            code.constant(SCRATCH, !u64::from(last));
            code.jump(retry(of));
        }
    }
    for of in Use::ALL {
        start(code, retry(of));
        write_retry(code, of);
    }
    start(code, ENTER);
    write_enter(code);
    start(code, LEAVE);
    write_leave(code);

    let reason = offset_of!(JitContext, reason);
    start(code, JUMP);
    write_look_up(code, NO_BLOCK, 0);
    code.jump_to_register(SCRATCH);
    start(code, RETURN_TO);
    code.store(Mem::slot(reason), SCRATCH);
    write_look_up(code, FAILED, 0);
    code.raw(&[PUSH_SCRATCH, RETURN]);
    start(code, RETURN_TO_RECENT);
    code.store(Mem::slot(reason), SCRATCH);
    write_recent_look_up(code, recent, FAILED, 0, |code| code.raw(&[PUSH_SCRATCH, RETURN]));
    start(code, LOOK_UP);
    code.store(slot(reason), SCRATCH);
    write_look_up(code, FAILED_CALL, DEPTH);
    code.raw(&[RETURN]);
    start(code, LOOK_UP_RECENT);
    code.store(slot(reason), SCRATCH);
    write_recent_look_up(code, recent, FAILED_CALL, DEPTH, |code| code.raw(&[RETURN]));
    start(code, FAILED_CALL);
    code.raw(&[POP_SCRATCH]);
    code.load(SCRATCH, Mem::slot(reason));
    code.jump_through(Mem::slot(offset_of!(JitContext, leave)));
    for user in [false, true] {
        start(code, clock(user));
        write_clock(code, user);
    }
    start(code, END);
}

/// Where the guest's register is stored while `SCRATCH` points at its [`State`].
fn stored(guest: usize) -> Mem {
    Mem::at(SCRATCH, (offset_of!(State, registers.gpr) + 8 * guest) as i32)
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
    code.store(Mem::slot(offset_of!(JitContext, addend)), ADDEND);
    code.store(Mem::slot(offset_of!(JitContext, budget)), BUDGET);
    code.load(SCRATCH, Mem::slot(offset_of!(JitContext, state)));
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

/// Returns at once if the bytes keep clear of the holes in their page, if their read can be logged, or
/// if they cross into a page that follows it in RAM too. `SCRATCH` holds their number, negated.
fn write_retry(code: &mut Assembler, of: Use) {
    // The first two words may hold a value of the instruction's.
    let kept = slot(holes::LENGTH);
    // Leaves `SCRATCH` zero if the page of an address is cached.
    let look_up = |code: &mut Assembler| {
        LookUp::data(of == Use::Writes, 0).load(code, ADDRESS, DEPTH);
        code.lea(SCRATCH, Mem::indexed(SCRATCH, ADDRESS, 0, -(PAGE_SIZE as i32)));
        code.shrx(SCRATCH, SCRATCH, BUDGET);
    };
    code.store(kept, SCRATCH);
    look_up(code);
    let crossing = code.short_branch(JRCXZ);
    let try_with = |code: &mut Assembler, function| {
        code.constant(SCRATCH, function);
        code.call_register(SCRATCH);
        code.jump_unless_zero(MISS);
        code.raw(&[RETURN]);
    };
    code.lea(SCRATCH, Mem::at(SCRATCH, -i32::from(HOLED)));
    if of == Use::LoneRead {
        let holed = code.short_branch(JRCXZ);
        code.lea(SCRATCH, Mem::at(SCRATCH, -i32::from(LOGGED - HOLED)));
        code.jump_unless_zero(MISS);
        try_with(code, read_log::note());
        code.land(holed);
    } else {
        code.jump_unless_zero(MISS);
    }
    try_with(code, holes::test());

    code.land(crossing);
    code.not(ADDEND);
    code.store(kept, ADDEND);
    code.lea(ADDRESS, Mem::at(ADDRESS, PAGE_SIZE as i32));
    look_up(code);
    code.lea(ADDRESS, Mem::at(ADDRESS, -(PAGE_SIZE as i32)));
    code.jump_unless_zero(MISS);
    code.load(SCRATCH, kept);
    code.lea(SCRATCH, Mem::indexed(SCRATCH, ADDEND, 0, 1));
    code.jump_unless_zero(MISS);
    code.raw(&[RETURN]);
}

fn write_clock(code: &mut Assembler, user: bool) {
    let field = |offset: usize| slot(offset_of!(JitContext, clock) + offset);
    let [low, high] = [RAX, RDX].map(host_register);
    let give_up_if_zero = |code: &mut Assembler| code.raw(&[JRCXZ, 2, SHORT_JUMP, 1, RETURN]);
    let sum = |code: &mut Assembler, to, one, other| code.lea(to, Mem::indexed(one, other, 0, 0));
    // Sets `to` to the instructions that have run since translated code was entered.
    let spent = |code: &mut Assembler, to| {
        code.load(to, field(offset_of!(ClockContext, first_budget_negated)));
        sum(code, to, to, BUDGET);
        code.constant(SCRATCH, Budget::SHIFT.into());
        code.sarx(to, to, SCRATCH);
    };
    spent(code, ADDRESS);
    code.load(SCRATCH, field(offset_of!(ClockContext, instructions_negated)));
    sum(code, ADDEND, SCRATCH, ADDRESS);
    code.constant(SCRATCH, 63);
    code.shrx(SCRATCH, ADDEND, SCRATCH);
    give_up_if_zero(code);
    code.load(SCRATCH, field(offset_of!(ClockContext, reads)));
    give_up_if_zero(code);
    code.lea(SCRATCH, Mem::at(SCRATCH, -1));
    code.store(field(offset_of!(ClockContext, reads)), SCRATCH);
    code.lea(SCRATCH, Mem::at(ADDRESS, 1));
    code.store(field(offset_of!(ClockContext, last_tick)), SCRATCH);

    code.load(low, field(offset_of!(ClockContext, next)));
    code.load(high, field(offset_of!(ClockContext, per_read)));
    code.lea(high, Mem::indexed(high, low, 0, user.into()));
    code.store(field(offset_of!(ClockContext, next)), high);
    if user {
        code.load(SCRATCH, field(offset_of!(ClockContext, user_reads)));
        code.lea(SCRATCH, Mem::at(SCRATCH, 1));
        code.store(field(offset_of!(ClockContext, user_reads)), SCRATCH);
    } else {
        sum(code, low, low, ADDRESS);
    }
    code.constant(SCRATCH, LentClock::UNITS_A_NANOSECOND.ilog2().into());
    code.shrx(low, low, SCRATCH);
    code.constant(SCRATCH, 32);
    code.shrx(high, low, SCRATCH);
    code.lea32(low, Mem::at(low, 0));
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
        code.lea(SCRATCH, Mem::indexed(SCRATCH, register, 0, -(PAGE_SIZE as i32)));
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
