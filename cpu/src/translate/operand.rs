//! Computes guest addresses, and checks them against the TLB.

use super::asm::{ADDEND, ADDRESS, Assembler, BUDGET, CALL, CONTEXT, Mem, Reg, SCRATCH};
use super::block::Block;
use super::checked::{self, Addend, Plan};
use super::decode::Decoded;
use super::expand::KEPT;
use super::routines::{self, Use};
use super::touch::Simple;
use super::{Check, stretch_of};
use crate::PAGE_SIZE;
use crate::coverage::WriteRecord;
use crate::gpr::RSP;

use crate::jit::JitContext;
use crate::jit::registers::{HOMES, Home};
use crate::memory::{Need, column};
use iced_x86::{Code, Instruction, Register};
use std::mem::offset_of;

impl Block<'_> {
    /// Sets a register to the address of an offset from the block's page.
    pub(super) fn page_address(&mut self, to: Reg, offset: u64) {
        match self.request.binding {
            Some(binding) => self.out.hot.constant(to, (binding.address + offset).0),
            None => page_address(&mut self.out.hot, to, offset),
        }
    }

    /// Sets `to` to the memory operand's address, without a segment's base, and cut to 32 bits if
    /// `narrow`. It may use `SCRATCH` and `ADDRESS`.
    pub(super) fn effective_address(&mut self, to: Reg, instruction: &Instruction, narrow: bool) {
        let (base, index) = (instruction.memory_base(), instruction.memory_index());
        let displacement = instruction.memory_displacement64();
        let narrow = narrow || base.is_gpr32() || index.is_gpr32() || base == Register::EIP;
        if base.is_ip() {
            self.page_address(to, if narrow { displacement as i32 as u64 } else { displacement });
            if narrow {
                self.out.hot.lea32(to, Mem::at(to, 0));
            }
        } else if base == Register::None && index == Register::None {
            self.out.hot.constant(
                to,
                if narrow { displacement & u64::from(u32::MAX) } else { displacement },
            );
        } else {
            let scale = instruction.memory_index_scale().ilog2() as u8;
            let base = base.is_gpr().then(|| self.read_anywhere(base.number(), None));
            let index = index.is_gpr().then(|| (self.read_anywhere(index.number(), base), scale));
            let mem = Mem { base, index, displacement: displacement as i32 };
            if narrow { self.out.hot.lea32(to, mem) } else { self.out.hot.lea(to, mem) }
        }
    }

    /// Sets `ADDRESS` to the memory operand's address.
    pub(super) fn linear_address(&mut self, instruction: &Instruction) {
        self.effective_address(ADDRESS, instruction, false);
        let base = match instruction.memory_segment() {
            Register::FS => offset_of!(JitContext, fs_base),
            Register::GS => offset_of!(JitContext, gs_base),
            _ => return,
        };
        self.out.hot.load(SCRATCH, Mem::slot(base));
        self.out.hot.lea(ADDRESS, Mem::indexed(SCRATCH, ADDRESS, 0, 0));
    }

    /// Checks the instruction's memory operand, and returns where the host has it.
    pub(super) fn memory_operand(&mut self, decoded: &Decoded) -> Mem {
        if let Some(simple) = decoded.simple_operand() {
            return self.simple_access(simple);
        }
        self.linear_address(&decoded.instruction);
        self.check_address(decoded.instruction.memory_size().size() as u8, decoded.need())
    }

    /// Checks an access at `ADDRESS`, and returns where the host has it.
    pub(super) fn check_address(&mut self, size: u8, need: Need) -> Mem {
        if self.instructions[self.index].aperture_page.is_some() {
            return self.aperture_access();
        }
        self.check(Check { size, ..self.plain_check(need) });
        self.noted(Mem::indexed(ADDRESS, ADDEND, 0, 0), size, need)
    }

    /// Checks an access, along with those that follow from the same register, unless an earlier
    /// check has covered it. Returns where the host has it.
    pub(super) fn simple_access(&mut self, access: Simple) -> Mem {
        if let Some(page) = self.instructions[self.index].aperture_page {
            return self.simple_aperture_access(access, page);
        }
        let Simple { base, displacement, size, need } = access;
        // Among instructions that use apertures, what is known of a base is its aperture.
        let is_exception = self.request.binding.is_some_and(|it| it.apertures_but_for.is_some());
        match self.flow.checked.addend(access) {
            Addend::Loaded if !is_exception => {}
            Addend::Saved(slot) if !is_exception => self.restore_addend(slot),
            _ => {
                let merges = self.request.unmerged & stretch_of(self.offset) == 0 && !is_exception;
                let plan =
                    merges.then(|| checked::plan(self.instructions, self.index, access)).flatten();
                let covered = plan.map(|plan| plan.covered);
                let low = covered.map_or(displacement, |covered| covered.low);
                let (register, lag) = (self.read(base, ADDRESS), self.lag_of(base));
                if (register, low + lag) != (ADDRESS, 0) {
                    self.out.hot.lea(ADDRESS, Mem::at(register, low + lag));
                }
                self.check(Check {
                    size,
                    distance: (displacement - low) as u8,
                    span: covered.map(|covered| (covered.high - low - 1) as u8),
                    writes: covered.map_or(need.writes(), |covered| covered.writable),
                    ..self.plain_check(need)
                });
                // A check of just this access may be answered for this access alone.
                if let Some(plan) = plan {
                    self.follow_plan(base, plan);
                }
                if let Home::Slot(_) = HOMES[base] {
                    let mem = Mem::indexed(ADDRESS, ADDEND, 0, displacement - low);
                    return self.noted(mem, size, need);
                }
            }
        }
        let displacement = displacement + self.lag_of(base);
        let mem = Mem::indexed(self.read(base, ADDRESS), ADDEND, 0, displacement);
        self.noted(mem, size, need)
    }

    /// What must be added to a base's register to give the guest's value.
    pub(super) fn lag_of(&self, base: usize) -> i32 {
        if base == RSP { self.flow.stack_lag.into() } else { 0 }
    }

    /// Notes what the check that was just written covers.
    pub(super) fn follow_plan(&mut self, base: usize, plan: Plan) {
        self.flow.checked.add(base, plan.covered);
        if plan.saves {
            self.out.hot.store(saved_addend(self.flow.checked.save()), ADDEND);
        }
    }

    pub(super) fn restore_addend(&mut self, slot: usize) {
        self.out.hot.load(ADDEND, saved_addend(slot));
        self.flow.checked.restore(slot);
    }

    /// Adds a checked access to the write log, if it writes and there is one. Like a check, this uses
    /// `SCRATCH`.
    fn noted(&mut self, mem: Mem, size: u8, need: Need) -> Mem {
        if self.out.logs_writes && need.writes() {
            let (write_log, saved) =
                (Mem::slot(offset_of!(JitContext, write_log)), Mem::slot(KEPT + 8));
            let hot = &mut self.out.hot;
            hot.store(saved, ADDEND);
            hot.lea(ADDEND, mem);
            hot.load(SCRATCH, write_log);
            hot.store(Mem::at(SCRATCH, 0), ADDEND);
            hot.store_constant(Mem::at(SCRATCH, 8), size.into());
            hot.lea(SCRATCH, Mem::at(SCRATCH, size_of::<WriteRecord>() as i32));
            hot.store(write_log, SCRATCH);
            hot.load(ADDEND, saved);
        }
        mem
    }

    /// The check of one byte for the current instruction alone.
    fn plain_check(&self, need: Need) -> Check {
        let (site, follows_others) = (self.site(), self.flow.checked.has_saved());
        let instruction = &self.instructions[self.index].instruction;
        let is_store = matches!(instruction.code(), Code::Mov_rm64_r64 | Code::Mov_rm32_r32);
        // The stack pointer's register may lag.
        let source = Some(instruction.op1_register().number()).filter(|&it| is_store && it != RSP);
        Check {
            site,
            source: source.map(|it| it as u8),
            size: 1,
            distance: 0,
            span: None,
            need,
            writes: need.writes(),
            follows_others,
            failures: 0,
        }
    }

    fn check(&mut self, check: Check) {
        let last = check.span.unwrap_or(check.size - 1);
        let of = match check.span {
            _ if check.writes => Use::Writes,
            Some(_) => Use::Reads,
            None => Use::LoneRead,
        };
        let miss = routines::miss(of, last);
        LookUp::data(check.writes, last).write(&mut self.out.hot, CALL, miss, 0);
        self.flow.checked.displace();
        let end = self.out.hot.here();
        self.out.area().checks.push(end, check);
    }
}

/// A look-up in the TLB.
pub(super) struct LookUp {
    /// The columns of the tag, and of the value that goes to `ADDEND`.
    tags: i32,
    values: i32,
    /// The distance to the last byte that the entry must cover.
    last: u8,
}

impl LookUp {
    pub(super) const CODE: Self = Self { tags: column::FETCH, values: column::BLOCKS, last: 0 };

    pub(super) fn data(write: bool, last: u8) -> Self {
        Self {
            tags: if write { column::WRITE } else { column::READ },
            values: column::ADDEND,
            last,
        }
    }

    /// Looks `ADDRESS` up, with a jump or call to `miss`, and `depth` bytes on the host's stack.
    #[inline(always)]
    pub(super) fn write(&self, code: &mut Assembler, opcode: u8, miss: u32, depth: i32) {
        self.load(code, ADDRESS, depth);
        let hit = (code.expected() - 1) * PAGE_SIZE as i32;
        code.lea(SCRATCH, Mem::indexed(SCRATCH, ADDRESS, 0, hit + i32::from(self.last)));
        code.shrx(SCRATCH, SCRATCH, BUDGET);
        code.unless_expected_at(depth, opcode, miss);
    }

    /// Loads an address's entry into `ADDEND` and `SCRATCH`, with `depth` bytes on the host's stack.
    #[inline(always)]
    pub(super) fn load(&self, code: &mut Assembler, address: Reg, depth: i32) {
        code.shrx32(SCRATCH, address, BUDGET);
        if self.tags == column::FETCH {
            code.keep_low_word(SCRATCH);
        }
        code.load(ADDEND, Mem::indexed(CONTEXT, SCRATCH, 3, self.values + depth));
        code.load(SCRATCH, Mem::indexed(CONTEXT, SCRATCH, 3, self.tags + depth));
    }
}

fn saved_addend(slot: usize) -> Mem {
    Mem::slot(offset_of!(JitContext, addends) + 8 * slot)
}

fn page_address(code: &mut Assembler, to: Reg, offset: u64) {
    code.load(to, Mem::slot(offset_of!(JitContext, page)));
    // A 32-bit displacement from the end of a page can need a 33rd bit.
    let first = (offset as i64).min(i32::MAX.into());
    for part in [first, offset as i64 - first].into_iter().filter(|&part| part != 0) {
        code.lea(to, Mem::at(to, part as i32));
    }
}
