//! Carries taint across what a recording leaves out: its gaps, and the kernel of a process slice.
//!
//! There are no instructions to follow there, so values are recognised when they come back.

use relog_cpu::{Cpu, PAGE_SIZE, Registers};
use relog_introspect::Tid;
use rustc_hash::FxHashMap;

use super::find::{FRAGMENT, is_distinctive};
use crate::Injected;
use crate::taint::cell::{layout, register_bytes};
use crate::taint::{Cell, Grade, Label, RegisterLabels, Shadow, Span};

const MOST_VALUES: usize = 1 << 21;

/// Tainted values that went out of sight.
#[derive(Default)]
pub(super) struct Handover {
    /// The registers of each thread that left with tainted ones; of the machine under `None`.
    threads: FxHashMap<Option<Tid>, Option<Box<(Registers, RegisterLabels)>>>,
    /// The thread that left last, which a new thread has its registers from.
    last: Option<Tid>,
    values: FxHashMap<[u8; FRAGMENT], Label>,
}

impl Handover {
    /// Call when `thread` goes out of sight. Its registers keep their taint until [`Self::resume`].
    pub(super) fn suspend(&mut self, cpu: &Cpu, shadow: &mut Shadow, thread: Option<Tid>) {
        shadow.visit_grown(|frame, labels| {
            cpu.ram().page(frame).into_iter().for_each(|page| self.remember(page, labels));
        });
        let tainted = shadow.registers().iter().any(|label| label.is_tainted());
        if tainted {
            self.remember(&register_bytes(cpu.registers()), shadow.registers());
        }
        let saved = tainted.then(|| Box::new((cpu.registers().clone(), *shadow.registers())));
        self.threads.insert(thread, saved);
        self.last = thread;
    }

    fn remember(&mut self, bytes: &[u8], labels: &[Label]) {
        for (value, labels) in bytes.array_windows().zip(labels.array_windows::<FRAGMENT>()) {
            let tainted = labels.iter().all(|label| label.spreads());
            if tainted && is_distinctive(value) && self.values.len() < MOST_VALUES {
                self.values.insert(*value, labels[0].with_grade(Grade::Derived));
            }
        }
    }

    /// Call when `thread` is in sight again. Registers that it left with are as tainted as then.
    pub(super) fn resume(&mut self, cpu: &Cpu, shadow: &mut Shadow, thread: Option<Tid>) {
        let now = register_bytes(cpu.registers());
        let labels = shadow.registers_mut();
        labels.fill(Label::CLEAN);
        let saved = self.threads.get(&thread).or_else(|| self.threads.get(&self.last));
        if let Some((registers, old_labels)) = saved.and_then(Option::as_deref) {
            let old = register_bytes(registers);
            labels[layout::X87_STATUS..].copy_from_slice(&old_labels[layout::X87_STATUS..]);
            for word in (0..layout::X87_STATUS).step_by(8).map(|at| at..at + 8) {
                if old[word.clone()] == now[word.clone()] {
                    labels[word.clone()].copy_from_slice(&old_labels[word]);
                }
            }
            // `syscall` leaves the flags in r11.
            let flags = shadow.join(Span::FLAGS);
            Span::gpr(relog_cpu::gpr::R11)
                .part(0, 2)
                .cells()
                .for_each(|cell| shadow.add(cell, flags));
        }
        self.recognise(&now, |index, label| shadow.add(Cell::register(index), label));
    }

    /// Taints the values in injected memory that were tainted when they went out of sight.
    pub(super) fn inject(&self, cpu: &Cpu, shadow: &mut Shadow, injected: &Injected) {
        for (at, part) in injected.phys.pieces(injected.length).filter(|_| !self.values.is_empty())
        {
            let Some(page) = cpu.ram().page(at.frame()) else { continue };
            let start = at.offset().saturating_sub(FRAGMENT - 1);
            let end = PAGE_SIZE.min(at.offset() + part.len() + FRAGMENT - 1);
            self.recognise(&page[start..end], |index, label| {
                shadow.add(Cell::memory(at.page() + (start + index) as u64), label);
            });
        }
    }

    /// Calls `taint` with the index of each byte that is part of a remembered value.
    pub(super) fn recognise(&self, bytes: &[u8], mut taint: impl FnMut(usize, Label)) {
        for (start, value) in bytes.array_windows().enumerate().filter(|_| !self.values.is_empty())
        {
            if let Some(&label) = self.values.get(value) {
                (start..start + FRAGMENT).for_each(|index| taint(index, label));
            }
        }
    }
}
