//! `RELOG_AUDIT=1` tests the KVM engine while it records, and says which bytes it got wrong.
//!
//! A divergence in a replay names pages, long after the fact. Here a twin processor with a copy of
//! RAM runs each burst again in the translator as soon as it ends, and each check compares the
//! incremental fingerprint with a hash of every frame.

use std::collections::BTreeSet;
use std::fmt::Write;

use relog_cpu::gpr::{R11, RCX};
use relog_cpu::{Cpu, DirtySet, Exit, Frame, LandmarkFilter, Trap, Unobserved};
use relog_machine::event::MAX_BURST;

use crate::Error;

/// The most differing words that a report shows of one page.
const WORDS_SHOWN: usize = 8;

/// How a burst ended.
pub(super) enum BurstEnd<'a> {
    /// Before an instruction that traps or reads from outside.
    Exit(Exit),
    Landmark(&'a LandmarkFilter),
}

pub(super) struct Audit {
    twin: Cpu,
    /// The frames that the guest and the twin have written since they were last alike.
    guest_writes: DirtySet,
    twin_writes: DirtySet,
    /// The first failure.
    pub(super) failure: Option<Error>,
}

impl Audit {
    pub(super) fn from_environment(cpu: &mut Cpu) -> Result<Option<Self>, Error> {
        if std::env::var_os("RELOG_AUDIT").is_none_or(|value| value.is_empty()) {
            return Ok(None);
        }
        let mut twin = Cpu::new(cpu.profile(), cpu.ram().size())?;
        let guest_writes = cpu.memory_mut().new_dirty_set();
        let twin_writes = twin.memory_mut().new_dirty_set();
        Ok(Some(Self { twin, guest_writes, twin_writes, failure: None }))
    }

    /// Makes the twin like the guest, before a burst first enters KVM.
    pub(super) fn begin_burst(&mut self, cpu: &mut Cpu) {
        for frame in cpu.memory_mut().take_dirty(&self.guest_writes) {
            if let Some(page) = cpu.ram().page(frame).filter(|_| self.differs(cpu, frame)) {
                self.twin.memory_mut().write(frame.address(), page);
            }
        }
        self.twin.memory_mut().take_dirty(&self.twin_writes);
        self.twin.set_state(cpu.state().clone());
        self.twin.set_count(0);
    }

    /// Runs the burst again, and compares the results.
    pub(super) fn end_burst(&mut self, cpu: &Cpu, end: BurstEnd) {
        let began = self.twin.registers().rip;
        let (expected, filter) = match end {
            BurstEnd::Exit(exit) => (exit, None),
            BurstEnd::Landmark(filter) => (Exit::Candidate, Some(filter.clone())),
        };
        self.twin.seek(filter);
        let mut written = BTreeSet::new();
        let mut report = String::new();
        loop {
            let exit = self.twin.run(MAX_BURST, &mut Unobserved);
            if exit != expected {
                _ = write!(report, "\nthe translator came to {exit:x?}, not {expected:x?}");
                break;
            }
            written.extend(self.twin.memory_mut().take_dirty(&self.twin_writes));
            report = self.differences(cpu, exit, &written);
            if report.is_empty() {
                return;
            }
            // Many instants may pass a landmark's filter.
            if exit != Exit::Candidate {
                break;
            }
        }
        let ended = cpu.registers().rip;
        self.fail(format!("the burst from {began:#x} to {ended:#x} ran differently:{report}"));
    }

    /// Compares the fingerprint that was just taken with a hash of every frame.
    pub(super) fn check_fingerprint(&mut self, cpu: &Cpu) {
        let missed = cpu.memory().frames_with_stale_hashes();
        let missed: Vec<_> = missed.map(Frame::address).collect();
        if !missed.is_empty() {
            self.fail(format!("the fingerprint missed writes to the pages {missed:?}"));
        }
    }

    fn fail(&mut self, what: String) {
        self.failure.get_or_insert(Error::Audit(what));
    }

    fn differs(&self, cpu: &Cpu, frame: Frame) -> bool {
        cpu.ram().page(frame) != self.twin.ram().page(frame)
    }

    fn differences(&self, cpu: &Cpu, exit: Exit, written: &BTreeSet<Frame>) -> String {
        let mut ours = self.twin.registers().clone();
        if exit == Exit::Trap(Trap::Syscall) {
            // KVM stops only once `syscall` has overwritten these.
            for register in [RCX, R11] {
                ours.gpr[register] = cpu.registers().gpr[register];
            }
        }
        let mut report = String::new();
        for register in ours.differences(cpu.registers()) {
            _ = write!(report, "\n{register} differs");
        }
        for frame in written.iter().filter(|&&frame| self.differs(cpu, frame)) {
            let addresses = (0..4096).step_by(8).map(|offset| frame.address() + offset);
            let words = addresses
                .filter_map(|at| Some((at, cpu.ram().word(at)?, self.twin.ram().word(at)?)));
            for (at, kvm, twin) in words.filter(|(_, kvm, twin)| kvm != twin).take(WORDS_SHOWN) {
                _ = write!(report, "\n{at} holds {kvm:#x} after KVM, and {twin:#x} translated");
            }
        }
        report
    }
}
