//! Logs a burst that ran on a worker, and ends it at a tick.
//!
//! Most bursts end at a system call or a fault, which is a tick anyway. One that ends at a page that it
//! could not have is named by its registers alone. Any other needs a landmark that hashes RAM, and that
//! leaves out whatever the bursts that are still away can write.

use relog_cpu::bits::page_fault;
use relog_cpu::{Exit, Trap, Unobserved, VirtAddr};
use relog_machine::event::{Action, Scope};
use relog_recording::Activity;

use super::parallel::Away;
use super::{Machine, landmark};
use crate::Error;
use crate::kvm::{Ending, Landing};

impl Machine {
    /// Gives the vCPU the turn, in the state that its burst has come to.
    pub(super) fn land(&mut self, away: Away) -> Result<(), Error> {
        let Away { vcpu, worker, paced, .. } = away;
        let (now, Some(parallel)) = (self.now(), &mut self.parallel) else { return Ok(()) };
        let landing = parallel.workers.land(worker, &mut self.vm.cpu)?;
        self.welcome_back(now, vcpu);
        self.act(Action::Defer);
        landing.adopt(&mut self.vm.cpu);

        let Landing { ending, is_disputed, stay, .. } = landing;
        self.account.add(Activity::Kvm, stay.nanoseconds);
        if let Some((kvm, parallel)) = self.kvm.as_mut().zip(self.parallel.as_mut()) {
            parallel.sharing.earn(&self.vm.cpu, stay.nanoseconds);
            // The pacing would keep a disputed one in the translator, where turns in KVM serve it better.
            if !is_disputed {
                kvm.pacing.resume(paced);
                kvm.pacing.learn(&mut self.vm.cpu, stay);
            }
        }
        if is_disputed {
            self.pay_for_early_end(away, now);
        }
        self.keep_worker_cheap(worker, now);
        match ending {
            Ending::Syscall => self.enter(Trap::Syscall),
            Ending::FirstAccess(address, error) if self.guest_allows(address, error) => {
                let filter = landmark::here(&self.vm.cpu);
                self.tick_at_landmark(stay.nanoseconds, filter, Scope::Registers);
            }
            Ending::FirstAccess(..) | Ending::Other => self.force_end(stay.nanoseconds),
        }
        if !self.vm.may_switch() {
            let exit = self.vm.step(&mut Unobserved);
            self.handle(exit);
        }
        if self.vm.is_user() {
            self.start_in_translator();
        }
        Ok(())
    }

    /// Whether the guest's own tables allow the access of a page fault in the sandbox.
    fn guest_allows(&self, address: VirtAddr, error: u32) -> bool {
        self.vm.cpu.translate(address).is_some_and(|page| {
            page.user
                && (page.writable || error & page_fault::WRITE == 0)
                && (page.executable || error & page_fault::FETCH == 0)
        })
    }

    /// Runs on to a tick or a landmark, whichever comes first.
    fn force_end(&mut self, nanos: u64) {
        let (now, ticks) = (self.now(), self.vm.ticks());
        self.account.switch(now, Some(Activity::Checks));
        while self.vm.ticks() == ticks {
            match self.approach_landmark() {
                Ok(filter) => self.force_tick(now, nanos, filter),
                // It has come to another burst's page. It will again, once it can give way.
                Err(Exit::Stopped) => {
                    self.vm.cpu.memory_mut().take_contention();
                    self.force_tick(now, nanos, landmark::here(&self.vm.cpu));
                }
                Err(exit) => self.handle(exit),
            }
        }
    }
}
