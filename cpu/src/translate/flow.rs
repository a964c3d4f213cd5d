//! Control flow within a region: what is known at each instruction, and where paths meet.
//!
//! Instructions are written in the order of their addresses, and only forward jumps carry knowledge.
//! So one pass is enough: when it comes to a label, it has seen every jump there. The target of a
//! backward jump, and the code after a call, are *entries*, where nothing is known.

use super::asm::{ADDRESS, Assembler, Mem};
use super::block::Block;
use super::checked::Checked;
use super::decode::Decoded;
use super::spills::Copies;
use super::{Binding, routines};
use crate::VirtAddr;
use crate::jit::unit;
use crate::memory::column;
use std::ops::ControlFlow;

/// What is known before an instruction.
#[derive(Clone, Copy)]
pub(super) struct Flow {
    pub(super) checked: Checked,
    /// The instructions that have run and are not yet in the budget register.
    pub(super) uncounted: u16,
    /// What pushes and pops have added to `rsp`, and is not yet in its register.
    pub(super) stack_lag: i16,
    /// The most that have run since the budget was tested.
    pub(super) since_test: u64,
    /// The host's register units that are known to hold the guest's state.
    pub(super) units: u8,
}

impl Flow {
    pub(super) fn at_entry(user: bool) -> Self {
        let units = if user { unit::VECTOR } else { 0 };
        Self { checked: Checked::default(), uncounted: 0, stack_lag: 0, since_test: 0, units }
    }

    fn meet(&mut self, other: &Self) {
        debug_assert_eq!((self.uncounted, self.stack_lag), (other.uncounted, other.stack_lag));
        self.checked.meet(&other.checked);
        self.since_test = self.since_test.max(other.since_test);
        self.units &= other.units;
    }
}

/// An instruction that jumps lead to, and that is yet to be written.
pub(super) struct Label {
    flow: Flow,
    copies: Copies,
    /// Where those jumps end.
    jumps: Vec<u32>,
}

impl Block<'_> {
    /// Writes a jump with the given opcode to a later instruction.
    pub(super) fn jump_ahead(&mut self, opcode: &[u8], target: usize) {
        self.update_stack_pointer();
        let known = self.labels.iter().position(|(index, _)| *index == target);
        match known {
            Some(label) => self.leave_uncounted(self.labels[label].1.flow.uncounted),
            None if self.instructions[target].is_entry => self.count(),
            None => {}
        }
        if known.is_none() {
            let (flow, copies) = (self.flow, self.out.hot.copies);
            self.labels.push((target, Label { flow, copies, jumps: Vec::new() }));
        }
        self.out.hot.relative(opcode, 0);
        for (_, label) in self.labels.iter_mut().filter(|(index, _)| *index == target) {
            label.flow.meet(&self.flow);
            label.copies.meet(self.out.hot.copies);
            label.jumps.push(self.out.hot.here());
        }
    }

    /// Changes the budget register so that it lags by just this many instructions.
    fn leave_uncounted(&mut self, uncounted: u16) {
        self.out.hot.count(i32::from(self.flow.uncounted) - i32::from(uncounted));
        self.flow.uncounted = uncounted;
    }

    /// Joins the paths to the current instruction. It breaks if there is none.
    pub(super) fn arrive(&mut self, decoded: &Decoded, falls_in: bool) -> ControlFlow<()> {
        let label = self.labels.iter().position(|(index, _)| *index == self.index);
        match label.map(|label| self.labels.swap_remove(label).1) {
            Some(label) => {
                if falls_in {
                    self.update_stack_pointer();
                    self.leave_uncounted(label.flow.uncounted);
                    self.flow.meet(&label.flow);
                    self.out.hot.copies.meet(label.copies);
                } else {
                    (self.flow, self.out.hot.copies) = (label.flow, label.copies);
                }
                for end in label.jumps {
                    self.out.hot.point(end, self.out.hot.here());
                }
            }
            None if falls_in => {}
            None if decoded.is_entry => self.flow = Flow::at_entry(self.request.user),
            None => return ControlFlow::Break(()),
        }
        if let Some(binding) = self.request.binding.filter(|_| decoded.is_entry) {
            self.count();
            self.write_entry(binding, decoded.needs_head);
        }
        ControlFlow::Continue(())
    }

    /// Look-ups test the budget and the page themselves, so they enter behind the head.
    fn write_entry(&mut self, binding: Binding, needs_head: bool) {
        let (out, mut since_test) = (&mut *self.out, self.flow.since_test);
        let mut entry = out.hot.here();
        if needs_head {
            let head = entry;
            write_head(&mut out.hot, &mut out.cold, binding.number, binding.address + self.offset);
            since_test = 0;
            // A return is predicted only if it comes to the byte after the host's call.
            entry = if self.ends_in_call { head } else { out.hot.here() };
            out.area().heads.push(entry, head);
        }
        out.hot.forget_copies();
        out.entries.push((self.offset as u16, entry));
        self.flow = Flow { since_test, ..Flow::at_entry(self.request.user) };
    }
}

/// Writes the test that a direct branch into a bound page passes first: that this address space has
/// the page in its TLB, and that the budget lasts.
pub(super) fn write_head(hot: &mut Assembler, cold: &mut Assembler, page: u16, address: VirtAddr) {
    let failed = write_look_up_of(cold, address);
    hot.unless_runnable(Mem::slot(column::MARKS as usize + 4 * usize::from(page)), failed);
}

/// Writes a jump to a canonical address by way of the TLB, and returns where it starts.
pub(super) fn write_look_up_of(code: &mut Assembler, address: VirtAddr) -> u32 {
    let start = code.here();
    code.constant(ADDRESS, address.0);
    code.jump(routines::JUMP);
    start
}
