//! Writes out one block or region: its entry tests, its instructions and its ways out.

use super::asm::{ADDEND, ADDRESS, BUDGET, JUMP, Mem, SCRATCH};
use super::decode::Decoded;
use super::flow::{Flow, Label};
use super::operand::LookUp;
use super::touch::Touch;
use super::{GuestSite, MAX_BLOCK, Request, Translator, leave};
use crate::jit::{JitContext, Reason, gate, unit};
use crate::memory::column;
use crate::table::Treatment;
use crate::{LandmarkFilter, PAGE_SIZE, PhysAddr, RegisterSet};
use iced_x86::Code;
use std::mem::offset_of;

pub(super) struct Block<'a> {
    pub(super) out: &'a mut Translator,
    pub(super) request: &'a Request<'a>,
    pub(super) instructions: &'a [Decoded],
    /// The instruction being written, and its offset in the page.
    pub(super) index: usize,
    pub(super) offset: u64,
    pub(super) start: u32,
    /// What is known before that instruction.
    pub(super) flow: Flow,
    /// The jumps to later instructions, by the index of their target.
    pub(super) labels: Vec<(usize, Label)>,

    /// Whether the last thing written is a host call.
    pub(super) ends_in_call: bool,
}

impl<'a> Block<'a> {
    pub(super) fn new(
        out: &'a mut Translator,
        request: &'a Request<'a>,
        instructions: &'a [Decoded],
    ) -> Self {
        Self {
            start: out.hot.here(),
            out,
            request,
            instructions,
            index: 0,
            offset: request.offset as u64,
            flow: Flow::at_entry(request.user),
            labels: Vec::new(),

            ends_in_call: false,
        }
    }

    /// Writes it all, and says whether it ends in a host call.
    pub(super) fn write(mut self) -> bool {
        if self.request.blocks.is_some() && self.request.binding.is_none() {
            self.out.entries.push((self.offset as u16, self.start));
            self.check_budget();
        }
        let mut is_reached = true;
        for (index, decoded) in self.instructions.iter().enumerate() {
            (self.index, self.offset) = (index, decoded.instruction.ip());
            if self.arrive(decoded, is_reached).is_break() {
                continue;
            }
            if self.flow.since_test == MAX_BLOCK {
                self.check_budget();
            }
            self.check_guards();
            self.flow.since_test += 1;
            self.ends_in_call = false;
            self.check_straddler(decoded);
            self.probe();
            is_reached = self.instruction(decoded);
            if is_reached && decoded.successors[0] != Some(index + 1) {
                self.jump_to(decoded.straight_on());
                is_reached = false;
            }
        }
        debug_assert!(self.labels.is_empty() && !is_reached, "every path ends in a branch");
        self.ends_in_call
    }

    /// Writes one instruction, and says whether execution can fall out of it.
    fn instruction(&mut self, decoded: &Decoded) -> bool {
        if !decoded.allows_stack_lag() {
            self.update_stack_pointer();
        }
        if decoded.aperture_page.is_some() && !matches!(decoded.memory, Touch::Nothing) {
            self.note_fault_site();
        }
        let handled = match decoded.treatment {
            Treatment::Ignored => true,
            Treatment::Native => {
                self.require_units(decoded.used);
                self.native(decoded)
            }
            Treatment::Expanded if decoded.is_branch() => {
                return self.branch(decoded);
            }
            Treatment::Expanded => self.expand(decoded),
            Treatment::Interpreted | Treatment::Undefined => false,
        };
        if handled {
            self.flow.uncounted += 1;
            self.flow.checked.pass(decoded);
        } else {
            let exit = self.interpreter_exit(decoded);
            self.out.hot.jump(exit);
        }
        handled
    }

    /// Writes a way out that hands the instruction to the interpreter.
    pub(super) fn interpreter_exit(&mut self, decoded: &Decoded) -> u32 {
        match decoded.instruction.code() {
            // They are the commonest by far, and the dispatcher needs nothing else to run them.
            Code::Syscall if decoded.instruction.len() == 2 && self.request.user => {
                return self.gate_exit(Reason::Syscall, gate::syscall());
            }
            Code::Sysretq if !self.request.user => {
                return self.gate_exit(Reason::Sysret, gate::sysret());
            }
            _ => {}
        }
        let start = self.out.cold.here();
        self.out.cold.constant(ADDRESS, self.out.interpreted.len() as u64);
        let defined = matches!(decoded.treatment, Treatment::Interpreted | Treatment::Expanded);
        self.out.interpreted.push(if defined { decoded.instruction } else { Default::default() });
        self.side_exit(Reason::Interpret);
        start
    }

    /// Writes a way to the code at the host address `gate`, which crosses to the other mode or leaves.
    fn gate_exit(&mut self, reason: Reason, gate: u64) -> u32 {
        self.count();
        self.page_address(ADDRESS, self.instructions[self.index].instruction.next_ip());
        let (code, cold) = (reason.with(self.offset, self.page_number()), &mut self.out.cold);
        let start = cold.here();
        cold.constant(SCRATCH, code.into());
        cold.constant(ADDEND, gate);
        cold.jump_to_register(ADDEND);
        start
    }

    pub(super) fn site(&self) -> GuestSite {
        GuestSite {
            offset: self.offset as u16,
            uncounted: self.flow.uncounted,
            stack_lag: self.flow.stack_lag,
            page: self.page_number(),
        }
    }

    /// Tells the dispatcher what offsets count from: a bound page, or else the context's `page`.
    pub(super) fn page_number(&self) -> u16 {
        self.request.binding.map_or(0, |binding| binding.number)
    }

    /// Notes that a fault of the host's in the code that follows is the current instruction's.
    pub(super) fn note_fault_site(&mut self) {
        let (start, site) = (self.out.hot.here(), self.site());
        self.out.area().fault_sites.push(start, site);
    }

    pub(super) fn update_stack_pointer(&mut self) {
        self.out.hot.move_stack_pointer(self.flow.stack_lag.into());
        self.flow.stack_lag = 0;
    }

    /// Brings the budget register and the stack pointer up to date.
    pub(super) fn count(&mut self) {
        self.update_stack_pointer();
        self.out.hot.count(self.flow.uncounted.into());
        self.flow.uncounted = 0;
    }

    /// Writes a way out before the current instruction, off the usual path, and returns where it starts.
    pub(super) fn side_exit(&mut self, reason: Reason) -> u32 {
        let code = reason.with(self.offset, self.page_number());
        let cold = &mut self.out.cold;
        let start = cold.here();
        cold.count(self.flow.uncounted.into());
        cold.move_stack_pointer(self.flow.stack_lag.into());
        leave(cold, code);
        start
    }

    /// Leaves once the budget register is no longer negative. It is then below one page's worth,
    /// because fewer than 64 instructions lie between two tests.
    fn check_budget(&mut self) {
        self.count();
        self.flow.since_test = 0;
        let exit = self.side_exit(Reason::At);
        self.out.hot.shrx(SCRATCH, BUDGET, BUDGET);
        self.out.hot.jump_if_zero(exit);
    }

    /// Leaves if an instruction from here to the next branch uses a guarded register. Only blocks test
    /// guards, so all that lies before has run.
    fn check_guards(&mut self) {
        let (before, rest) = self.instructions.split_at(self.index);
        let starts_run = before.last().is_none_or(Decoded::is_branch);
        if !self.out.guards || self.request.blocks.is_none() || !starts_run {
            return;
        }
        let run = rest.split_inclusive(Decoded::is_branch).next().unwrap_or_default();
        let used = |all: &[Decoded]| all.iter().fold(0, |set, decoded| set | decoded.used.0);
        let untested = used(run) & !used(before);
        if untested != 0 {
            let exit = self.side_exit(Reason::Step);
            let hot = &mut self.out.hot;
            hot.load(SCRATCH, Mem::slot(offset_of!(JitContext, guarded)));
            hot.constant(ADDRESS, untested);
            hot.pext(SCRATCH, SCRATCH, ADDRESS);
            hot.unless_zero(0, exit);
        }
    }

    /// If the instruction ends in the next page, checks that the same bytes still follow there.
    fn check_straddler(&mut self, decoded: &Decoded) {
        let end = decoded.instruction.next_ip() as usize;
        if end <= PAGE_SIZE {
            return;
        }
        let exit = self.side_exit(Reason::Step);
        self.page_address(ADDRESS, PAGE_SIZE as u64);
        let hot = &mut self.out.hot;
        LookUp::CODE.write(hot, JUMP, exit, 0);
        hot.shrx(SCRATCH, ADDRESS, BUDGET);
        hot.keep_low_word(SCRATCH);
        hot.load32(SCRATCH, Mem::indexed(super::asm::CONTEXT, SCRATCH, 2, column::FETCH_FRAME));
        hot.shlx(SCRATCH, SCRATCH, BUDGET);
        hot.constant(ADDEND, self.request.ram.host_address(PhysAddr(0)) - PAGE_SIZE as u64);
        hot.lea(ADDEND, Mem::indexed(ADDEND, SCRATCH, 0, 0));
        let tail = &self.request.bytes[PAGE_SIZE - self.request.offset..end - self.request.offset];
        for (at, &byte) in tail.iter().enumerate() {
            hot.load8(SCRATCH, Mem::at(ADDEND, at as i32));
            hot.lea32(SCRATCH, Mem::at(SCRATCH, -i32::from(byte)));
            hot.jump_unless_zero(exit);
        }
    }

    /// Hands over to the dispatcher at a breakpoint or a likely landmark.
    fn probe(&mut self) {
        let (request, offset) = (self.request, self.offset as usize);
        let here = || request.probes.iter().filter(move |at| at.offset() == offset);
        let filter = request.filter.filter(|it| request.user && here().any(|at| *at == it.rip));
        if here().any(|at| request.breakpoints.contains(at)) {
            let (exit, hot) = (self.side_exit(Reason::Step), &mut self.out.hot);
            let passes = Mem::slot(offset_of!(JitContext, passes_breakpoint));
            hot.load(SCRATCH, passes);
            hot.jump_if_zero(exit);
            hot.store_constant(passes, 0);
        } else if let Some(filter) = filter {
            self.compare_digest(filter);
        }
    }

    /// Computes [`LandmarkFilter::digest_of`].
    fn compare_digest(&mut self, filter: &LandmarkFilter) {
        self.update_stack_pointer();
        let add = |block: &mut Self, value| {
            block.out.hot.lea(SCRATCH, Mem::indexed(value, SCRATCH, 1, 0))
        };
        self.out.hot.constant(SCRATCH, 0);
        for guest in 0..16 {
            let value = self.read(guest, ADDRESS);
            add(self, value);
        }
        for (ymm, lane) in filter.lanes() {
            self.out.hot.store_vector(offset_of!(JitContext, scratch), ymm as u8);
            self.out.hot.load(ADDRESS, Mem::slot(offset_of!(JitContext, scratch) + 8 * lane));
            add(self, ADDRESS);
        }
        for word in filter.words(self.request.ram) {
            self.out.hot.constant(ADDRESS, self.request.ram.host_address(word));
            self.out.hot.load(ADDRESS, Mem::at(ADDRESS, 0));
            add(self, ADDRESS);
        }
        let exit = self.side_exit(Reason::Step);
        let hot = &mut self.out.hot;
        hot.constant(ADDRESS, filter.digest.wrapping_neg());
        hot.lea(SCRATCH, Mem::indexed(SCRATCH, ADDRESS, 0, 0));
        hot.jump_if_zero(exit);
    }

    /// Leaves unless the host's vector or x87 registers hold the guest's, where they are needed.
    fn require_units(&mut self, used: RegisterSet) {
        let (units, slot, reason) = match () {
            () if used.intersects(RegisterSet::X87) => {
                (unit::X87 | unit::VECTOR, offset_of!(JitContext, x87_loaded), Reason::NeedsX87)
            }
            () if used.intersects(RegisterSet::MXCSR) => {
                (unit::VECTOR, offset_of!(JitContext, vector_loaded), Reason::NeedsVectors)
            }
            () => return,
        };
        if units & !self.flow.units != 0 {
            self.flow.units |= units;
            let exit = self.side_exit(reason);
            self.out.hot.load32(SCRATCH, Mem::slot(slot));
            self.out.hot.jump_if_zero(exit);
        }
    }
}
