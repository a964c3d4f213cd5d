//! Weighs the samples of one segment with the CPU time that the guest's kernel charges.

use relog_introspect::{ProcessId, Tid};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::NodeId;

/// A look at what ran.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Sample {
    /// The guest's time, which stands still in user mode.
    pub time: u64,
    /// The pid, or 0 for the kernel's own work.
    pub pid: u32,
    pub thread: Tid,
    pub stack: NodeId,
    /// The nanoseconds that it stands for.
    pub weight: u64,
}

#[derive(Default)]
pub(super) struct Scales {
    samples: Vec<Sample>,
    accounts: FxHashMap<ProcessId, Account>,
    /// The samples that belong to no process.
    unowned: Vec<usize>,
    /// The time that was shared out, and among how many samples.
    shared: (u64, u64),
}

#[derive(Default)]
struct Account {
    /// The process's CPU time at its last charge.
    total: Option<u64>,
    /// Its samples since then.
    waiting: Vec<usize>,
    /// Time that it was charged while it had no such sample.
    carried: u64,
    last: Option<usize>,
}

impl Scales {
    pub fn add(&mut self, process: Option<ProcessId>, sample: Sample) {
        let waiting = match process {
            Some(process) => &mut self.accounts.entry(process).or_default().waiting,
            None => &mut self.unowned,
        };
        waiting.push(self.samples.len());
        self.samples.push(sample);
    }

    /// Notes a process's CPU time without sharing it out. With `None`, the next charge does that.
    pub fn reset(&mut self, process: ProcessId, total: Option<u64>) {
        self.accounts.entry(process).or_default().total = total;
    }

    /// Shares out what a process's CPU time has grown by.
    pub fn charge(&mut self, process: ProcessId, total: u64) {
        let account = self.accounts.entry(process).or_default();
        let Some(before) = account.total.replace(total) else { return };
        account.carried = account.carried.saturating_add(total.saturating_sub(before));
        let count = account.waiting.len() as u64;
        let Some(weight) = account.carried.checked_div(count) else { return };
        self.shared = (self.shared.0.saturating_add(account.carried), self.shared.1 + count);
        (account.carried, account.last) = (0, account.waiting.last().copied());
        account.waiting.drain(..).for_each(|index| self.samples[index].weight = weight);
    }

    /// The samples in their order. `period` is the weight of one if nothing was charged at all.
    pub fn finish(mut self, period: u64) -> Vec<Sample> {
        let mean = self.shared.0.checked_div(self.shared.1).unwrap_or(period);
        let waiting = self.accounts.values().flat_map(|account| &account.waiting);
        waiting.chain(&self.unowned).for_each(|&index| self.samples[index].weight = mean);
        for account in self.accounts.values() {
            if let Some(last) = account.last.map(|index| &mut self.samples[index]) {
                last.weight = last.weight.saturating_add(account.carried);
            }
        }
        self.samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_share_their_own_charge_and_the_rest_get_the_mean() {
        let process = ProcessId { pid: 7, birth: 1 };
        let sample = Sample { time: 0, pid: 7, thread: Tid(7), stack: NodeId(0), weight: 0 };
        let mut scales = Scales::default();
        scales.reset(process, Some(1000));
        for (samples, total) in [(4, 1040), (0, 1060), (2, 1120)] {
            (0..samples).for_each(|_| scales.add(Some(process), sample));
            scales.charge(process, total);
        }
        scales.add(None, sample);
        let weights: Vec<_> = scales.finish(1).iter().map(|sample| sample.weight).collect();
        assert_eq!(weights, [10, 10, 10, 10, 40, 40, 20]);
    }
}
