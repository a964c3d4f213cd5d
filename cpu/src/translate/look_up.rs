//! Finds the code for the guest address in `ADDRESS`.
//!
//! Each sequence may run with `depth` bytes on the host's stack, and goes to `failed` if the page is not
//! in the TLB or the budget is spent.

use super::asm::{
    ADDEND, ADDRESS, Assembler, BUDGET, CONTEXT, JRCXZ, JUMP, Mem, Reg, SCRATCH, ShortBranch,
};
use super::operand::LookUp;
use crate::code::RecentTarget;
use crate::jit::JitContext;
use crate::memory::column;
use std::mem::offset_of;

const INVERTED: i32 = offset_of!(RecentTarget, inverted) as i32;
const CODE: i32 = offset_of!(RecentTarget, code) as i32;
const MARK: i32 = offset_of!(RecentTarget, mark) as i32;

/// Sets `SCRATCH` to the host address of the code, by way of the TLB.
pub(super) fn write_look_up(code: &mut Assembler, failed: u32, depth: i32) {
    write_entry(code, failed, depth);
    write_host_address(code);
}

/// The same, but it tries the table of recent targets at the host address `table` first. `then` writes
/// what goes on from there, and must not fall through.
pub(super) fn write_recent_look_up(
    code: &mut Assembler,
    table: u64,
    failed: u32,
    depth: i32,
    then: impl Fn(&mut Assembler),
) {
    write_recent_entry(code, table);
    code.load(SCRATCH, Mem::at(ADDEND, INVERTED));
    code.lea(SCRATCH, Mem::indexed(SCRATCH, ADDRESS, 0, 1));
    code.unless_zero(depth, 0);
    let is_other = code.here();
    code.load32(SCRATCH, Mem::at(ADDEND, MARK));
    code.unless_runnable(mark(SCRATCH, depth), 0);
    let is_unmarked = code.here();
    code.load32(SCRATCH, Mem::at(ADDEND, CODE));
    write_host_address(code);
    then(code);

    [is_other, is_unmarked].into_iter().for_each(|end| code.point(end, code.here()));
    let [entry, found] =
        [0, 8].map(|at| Mem::at(CONTEXT, offset_of!(JitContext, scratch) as i32 + at + depth));
    code.store(entry, ADDEND);
    write_entry(code, failed, depth);
    code.store(found, SCRATCH);
    for not_to_keep in write_filling(code, entry, found, depth) {
        code.land(not_to_keep);
    }
    code.load(SCRATCH, found);
    write_host_address(code);
    then(code);
}

/// Points `ADDEND` at the address's entry in the table of recent targets.
fn write_recent_entry(code: &mut Assembler, table: u64) {
    code.shrx32(SCRATCH, ADDRESS, BUDGET);
    code.lea32(SCRATCH, Mem::indexed(SCRATCH, ADDRESS, 0, 0));
    code.lea32(SCRATCH, Mem { base: None, index: Some((SCRATCH, 3)), displacement: 0 });
    code.keep_low_word(SCRATCH);
    code.constant(ADDEND, table);
    code.lea(ADDEND, Mem::indexed(ADDEND, SCRATCH, 1, 0));
}

/// Fills a recent target with what was found, which is in `SCRATCH` too. It branches if there is no
/// block, or the page is not bound.
fn write_filling(code: &mut Assembler, entry: Mem, found: Mem, depth: i32) -> [ShortBranch; 2] {
    let no_block = code.short_branch(JRCXZ);
    code.shrx32(SCRATCH, ADDRESS, BUDGET);
    code.keep_low_word(SCRATCH);
    code.load16(ADDEND, Mem::indexed(CONTEXT, SCRATCH, 1, column::FETCH_MARKS + depth));
    code.load32(SCRATCH, mark(ADDEND, depth));
    let not_bound = code.short_branch(JRCXZ);
    code.load(SCRATCH, entry);
    code.store32(Mem::at(SCRATCH, MARK), ADDEND);
    code.load(ADDEND, found);
    code.store32(Mem::at(SCRATCH, CODE), ADDEND);
    code.mov(ADDEND, ADDRESS);
    code.not(ADDEND);
    code.store(Mem::at(SCRATCH, INVERTED), ADDEND);
    [no_block, not_bound]
}

fn mark(number: Reg, depth: i32) -> Mem {
    Mem::indexed(CONTEXT, number, 2, column::MARKS + depth)
}

/// Sets `SCRATCH` to what the page's table of blocks holds.
fn write_entry(code: &mut Assembler, failed: u32, depth: i32) {
    LookUp::CODE.write(code, JUMP, failed, depth);
    code.shrx(SCRATCH, BUDGET, BUDGET);
    code.jump_if_zero(failed);
    write_entry_to_page(code, depth);
}

/// After a look-up of `ADDRESS` in the TLB, makes its page current and sets `SCRATCH` to its block.
pub(super) fn write_entry_to_page(code: &mut Assembler, depth: i32) {
    code.shrx(SCRATCH, ADDRESS, BUDGET);
    code.shlx(SCRATCH, SCRATCH, BUDGET);
    code.store(Mem::at(CONTEXT, offset_of!(JitContext, page) as i32 + depth), SCRATCH);
    code.load32(SCRATCH, Mem::indexed(ADDEND, ADDRESS, 2, 0));
}

/// Adds the start of the code buffer to `SCRATCH`.
fn write_host_address(code: &mut Assembler) {
    const LEA_ADDEND_FROM_RIP: &[u8] = &[0x4c, 0x8d, 0x25];
    code.relative(LEA_ADDEND_FROM_RIP, 0);
    code.lea(SCRATCH, Mem::indexed(SCRATCH, ADDEND, 0, 0));
}
