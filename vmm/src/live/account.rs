//! Keeps account of where the vCPU's thread spends its time.
//!
//! The run loop knows the time in each turn anyway, and books the turn under one activity. Finding
//! out which process runs costs more, so that is done only for a sample of the turns.

use std::mem;
use std::time::Duration;

use relog_cpu::Ram;
use relog_recording::{Activity, Costs, Obstacle};

use super::Machine;

/// One sample stands for this much translated user code, in nanoseconds.
const SAMPLE_TIME: u64 = 2_000_000;

/// Gives the name of the process that the guest's kernel is running, if it can tell.
pub type ProcessNamer = Box<dyn Fn(&Ram) -> Option<Vec<u8>> + Send>;

pub(super) struct Account {
    /// What has been done since the host's time `since`. Waiting is no activity.
    activity: Option<Activity>,
    since: u64,
    /// If that ran in both modes, the share of its instructions that were the kernel's.
    kernel_share: Option<f32>,
    /// Those of the current batch.
    costs: Costs,
    /// The time in translated user code that no sample stands for yet.
    unsampled: u64,
    /// What keeps the present burst out of KVM.
    pub(super) obstacle: Obstacle,
    /// The entries into KVM before the current batch.
    kvm_entries: u64,
    pub(super) namer: ProcessNamer,
}

impl Default for Account {
    fn default() -> Self {
        Self {
            activity: None,
            since: 0,
            kernel_share: None,
            costs: Costs::default(),
            unsampled: 0,
            obstacle: Obstacle::ShortBursts,
            kvm_entries: 0,
            namer: Box::new(|_| None),
        }
    }
}

impl Account {
    /// Ends the present activity at the host's time `now`, and returns it.
    #[inline]
    pub(super) fn switch(&mut self, now: u64, next: Option<Activity>) -> Option<Activity> {
        let mut spent = now.saturating_sub(self.since);
        self.since += spent;
        if let Some(share) = self.kernel_share.take() {
            let in_kernel = spent.min((spent as f32 * share) as u64);
            self.costs.spend(Activity::Kernel, in_kernel);
            spent -= in_kernel;
        }
        if let Some(activity) = self.activity {
            self.costs.spend(activity, spent);
        }
        if self.activity == Some(Activity::User) {
            self.unsampled += spent;
        }
        mem::replace(&mut self.activity, next)
    }

    /// Adds the time of another thread.
    pub(super) fn add(&mut self, activity: Activity, nanos: u64) {
        self.costs.spend(activity, nanos);
    }

    /// Divides the present turn between the modes, by their instructions.
    #[inline]
    pub(super) fn split(&mut self, instructions: u64, in_kernel: u64) {
        self.activity = Some(Activity::User);
        self.kernel_share = Some(in_kernel as f32 / instructions.max(1) as f32);
    }

    /// How long the thread has worked in the current batch.
    pub(super) fn busy(&self) -> Duration {
        Duration::from_nanos(self.costs.total())
    }
}

impl Machine {
    /// Books the turn that has just ended. The process that ran in it is still the current one.
    #[inline]
    pub(super) fn book_turn(&mut self, now: u64) {
        self.account.switch(now, Some(Activity::Kernel));
        if self.account.unsampled >= SAMPLE_TIME {
            self.sample(now);
        }
    }

    #[cold]
    fn sample(&mut self, now: u64) {
        let obstacle = self.lasting_obstacle(now).unwrap_or(self.account.obstacle);
        let account = &mut self.account;
        // The remainder is left for the next sample, so that a long turn is the likelier to get it.
        let nanos = account.unsampled - account.unsampled % SAMPLE_TIME;
        account.unsampled -= nanos;
        let name = (account.namer)(self.vm.cpu.ram()).unwrap_or_default();
        account.costs.keep_out(name, obstacle, nanos);
    }

    /// Does work that is too rare for two more looks at the clock to matter.
    pub(super) fn spend_on<T>(
        &mut self,
        activity: Activity,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let interrupted = self.account.switch(self.now(), Some(activity));
        let result = work(self);
        self.account.switch(self.now(), interrupted);
        result
    }

    /// The costs since the last call.
    pub(super) fn take_costs(&mut self) -> Costs {
        let entries = self.kvm.as_ref().map_or(0, |kvm| kvm.engine.entries())
            + self.parallel.as_ref().map_or(0, |parallel| parallel.workers.entries());
        let mut costs = mem::take(&mut self.account.costs);
        costs.kvm_entries = entries - mem::replace(&mut self.account.kvm_entries, entries);
        costs
    }
}
