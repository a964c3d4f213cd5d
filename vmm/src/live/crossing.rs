//! Lets the translator run through system calls, while nothing needs to see each of them.

use relog_cpu::{Exit, Gate, Unobserved};

use super::Machine;
use super::turns::TurnEnd;

impl Machine {
    /// Whether the turns of vCPUs, chaos and KVM's pacing can do without the start of each burst.
    #[inline]
    fn may_cross(&mut self) -> bool {
        let count = self.vm.cpu.count();
        let is_wanted = match &mut self.vm.chaos {
            Some(chaos) => chaos.one_in(2),
            None => self.kvm.as_ref().is_none_or(|kvm| !kvm.pacing.is_watchful(count)),
        };
        is_wanted
            && !matches!(self.turns.end, TurnEnd::At(_))
            && self.holds.is_none()
            && self.uncounted().is_none()
    }

    /// Gives the translator a turn that may span many system calls, if it can have one.
    #[inline]
    pub(super) fn translate_across(&mut self, now: u64) -> Option<Exit> {
        if !self.may_cross() {
            return None;
        }
        let (room, reads, mut gate) = (self.stretch(now), self.quiet_reads(now), Gate::noting());
        let before = (self.vm.cpu.count(), self.vm.cpu.kernel_count());
        let exit = self.vm.run_across(room, reads, &mut gate, &mut Unobserved)?;
        if let Some(writer) = &mut self.writer {
            gate.calls().iter().for_each(|&flags| writer.entry_flags(flags));
        }
        self.account.split(self.vm.cpu.count() - before.0, self.vm.cpu.kernel_count() - before.1);
        if self.vm.is_user() {
            self.go_on_in_translator();
        }
        Some(exit)
    }
}
