//! Carries taint across what a recording leaves out: its gaps, and the kernel of a process slice.
//!
//! There are no instructions to follow there, so values are recognised when they come back.

use relog_cpu::{Cpu, PAGE_SIZE, Registers, Trap, gpr};
use relog_introspect::abi::{self, Sysno};
use relog_introspect::{Change, ProcessEvent, Tid};
use relog_replay::{Injected, Stop};
use relog_taint_engine::{
    Cell, CellSpan, Grade, Label, RegisterLabels, Shadow, layout, register_bytes,
};
use rustc_hash::FxHashMap;

use super::Limit;
use super::find::{FRAGMENT, is_distinctive};

const MOST_VALUES: usize = 1 << 21;

/// Registers with some taint, as a thread left them.
#[derive(Clone)]
struct Departure {
    registers: Registers,
    labels: RegisterLabels,
    /// Whether the thread may be making a new one, which starts with these registers.
    may_create: bool,
}

/// Tainted values that went out of sight.
#[derive(Default)]
pub(super) struct Handover {
    /// What each thread may come back with; the machine under `None`. For a thread that has not run
    /// yet, that is what any of its possible creators left.
    threads: FxHashMap<Option<Tid>, Vec<Departure>>,
    /// The thread that left last, which stands in for the creator of one that was made in a gap.
    last: Option<Tid>,
    values: FxHashMap<[u8; FRAGMENT], Label>,
}

impl Handover {
    /// Call when `thread` goes out of sight at `stop`. Its registers keep their taint until
    /// [`Self::resume`].
    pub(super) fn suspend(
        &mut self,
        cpu: &Cpu,
        shadow: &mut Shadow,
        thread: Option<Tid>,
        stop: &Stop,
    ) {
        shadow.visit_grown(|frame, labels| {
            cpu.ram().page(frame).into_iter().for_each(|page| self.remember(page, labels));
        });
        let mut departures = Vec::new();
        if shadow.registers().iter().any(|label| label.is_tainted()) {
            let (registers, labels) = (cpu.registers().clone(), *shadow.registers());
            self.remember(&register_bytes(&registers), &labels);
            let may_create = match stop {
                Stop::Entering(Trap::Syscall) => matches!(
                    abi::system_call(&registers),
                    Some(Sysno::fork | Sysno::vfork | Sysno::clone | Sysno::clone3)
                ),
                Stop::Entering(_) => false,
                _ => true,
            };
            departures.push(Departure { registers, labels, may_create });
        }
        self.threads.insert(thread, departures);
        self.last = thread;
    }

    /// Call for each event of a process slice. By the time that a new thread runs, its creator may
    /// have gone on and wiped the registers that it handed down.
    pub(super) fn note_event(&mut self, event: &ProcessEvent) {
        let new = match &event.change {
            Change::Started { threads, since: None, .. } => &threads[..],
            Change::ThreadStarted(thread) => std::slice::from_ref(thread),
            _ => return,
        };
        let creators = self.threads.values().flatten().filter(|departure| departure.may_create);
        let heritage: Vec<_> =
            creators.map(|creator| Departure { may_create: false, ..creator.clone() }).collect();
        self.threads.extend(new.iter().map(|&thread| (Some(thread), heritage.clone())));
    }

    /// Fails if more values have gone out of sight than there is room for.
    pub(super) fn check_limit(&self) -> Result<(), Limit> {
        if self.values.len() > MOST_VALUES { Err(Limit::Data) } else { Ok(()) }
    }

    fn remember(&mut self, bytes: &[u8], labels: &[Label]) {
        for (value, labels) in bytes.array_windows().zip(labels.array_windows::<FRAGMENT>()) {
            let tainted = labels.iter().all(|label| label.spreads());
            if tainted && is_distinctive(value) {
                self.values.insert(*value, labels[0].with_grade(Grade::Derived));
            }
        }
    }

    /// Call when `thread` is in sight again. Registers that it left with are as tainted as then.
    pub(super) fn resume(&mut self, cpu: &Cpu, shadow: &mut Shadow, thread: Option<Tid>) {
        let now = register_bytes(cpu.registers());
        shadow.registers_mut().fill(Label::CLEAN);
        let departures = self.threads.get(&thread).or_else(|| self.threads.get(&self.last));
        for Departure { registers, labels, .. } in departures.into_iter().flatten() {
            let old = register_bytes(registers);
            // The flags and the x87 status have no bytes to compare, so they count as unchanged.
            let word =
                |bytes: &[u8], index: usize| bytes.as_chunks::<8>().0.get(index / 8).copied();
            for index in (0..layout::END).filter(|&index| word(&old, index) == word(&now, index)) {
                shadow.add(Cell::register(index), labels[index]);
            }
        }
        // `syscall` leaves the flags in r11.
        let flags = shadow.join_all(CellSpan::FLAGS);
        CellSpan::gpr(gpr::R11).part(0, 2).cells().for_each(|cell| shadow.add(cell, flags));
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
