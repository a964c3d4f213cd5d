//! What it cost to record an original: where the time went, and who was kept out of KVM.

use std::collections::BTreeMap;

use crate::mirror;
use crate::wire::{FromWire, ToWire, v2};

/// What the recorder's main thread can be busy with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// User code in KVM, with the work of entering it.
    Kvm,
    /// User code in the translator.
    User,
    /// Kernel code, which always runs in the translator, and the devices.
    Kernel,
    /// Hashing the state, for checks and landmarks.
    Checks,
    /// Copying RAM for checkpoints, and waiting for the disk.
    Checkpoints,
}

impl Activity {
    /// All, in the order in which they are stored.
    pub const ALL: [Self; 5] =
        [Self::Kvm, Self::User, Self::Kernel, Self::Checks, Self::Checkpoints];
}

/// Why user code ran in the translator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// The recorder did not use KVM at all.
    NoKvm,
    /// It enters the kernel or reads the clock too often for a trip into KVM to pay.
    ShortBursts,
    /// So much memory is being written that a landmark would take too long.
    LargeWrites,
    /// It needs instructions, or writes pages, that KVM must be kept from.
    Code,
    /// Its flags or segments are ones that KVM cannot take on.
    State,
    /// A checkpoint had to see its writes.
    Checkpoint,
}

mirror! {
    enum Obstacle = v2::Obstacle { NoKvm, ShortBursts, LargeWrites, Code, State, Checkpoint }
}

/// The costs of a stretch of a recording. Times are nanoseconds of the host's clock.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    /// How often KVM was entered.
    pub kvm_entries: u64,
    spent: [u64; Activity::ALL.len()],
    kept_out: BTreeMap<(Vec<u8>, Obstacle), u64>,
}

/// The time for which the processes of one name were kept out of KVM for one reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeptOut<'a> {
    /// As the guest gave it. It is empty where it is unknown, and once there are too many names.
    pub name: &'a [u8],
    /// The reason.
    pub obstacle: Obstacle,
    /// An estimate, from samples.
    pub nanos: u64,
}

impl Costs {
    /// The time spent on one activity.
    pub fn spent(&self, activity: Activity) -> u64 {
        self.spent[activity as usize]
    }

    /// The time spent on all of them.
    pub fn total(&self) -> u64 {
        self.spent.into_iter().fold(0, u64::saturating_add)
    }

    /// Who was kept out of KVM, from the longest time down.
    pub fn kept_out(&self) -> Vec<KeptOut<'_>> {
        let all = self.kept_out.iter();
        let mut all: Vec<_> =
            all.map(|(&(ref name, obstacle), &nanos)| KeptOut { name, obstacle, nanos }).collect();
        all.sort_by_key(|entry| std::cmp::Reverse(entry.nanos));
        all
    }

    /// Adds to the time of an activity.
    #[inline]
    pub fn spend(&mut self, activity: Activity, nanos: u64) {
        let spent = &mut self.spent[activity as usize];
        *spent = spent.saturating_add(nanos);
    }

    /// Adds to the time for which the processes called `name` were kept out of KVM.
    pub fn keep_out(&mut self, name: Vec<u8>, obstacle: Obstacle, nanos: u64) {
        let mut key = (name, obstacle);
        if self.kept_out.len() >= MOST_NAMED && !self.kept_out.contains_key(&key) {
            key.0.clear();
        }
        let total = self.kept_out.entry(key).or_default();
        *total = total.saturating_add(nanos);
    }

    /// Adds the costs of another stretch.
    pub fn add(&mut self, other: &Self) {
        self.kvm_entries += other.kvm_entries;
        Activity::ALL.into_iter().for_each(|activity| self.spend(activity, other.spent(activity)));
        for ((name, obstacle), &nanos) in &other.kept_out {
            self.keep_out(name.clone(), *obstacle, nanos);
        }
    }
}

/// Leaves room for an entry without a name for each obstacle.
const MOST_NAMED: usize = v2::MOST_KEPT_OUT / 2;

impl ToWire<v2::Costs> for Costs {
    fn to_wire(&self) -> v2::Costs {
        let stored = |((name, obstacle), &nanos): (&(Vec<u8>, Obstacle), _)| v2::KeptOut {
            name: name.to_wire(),
            obstacle: obstacle.to_wire(),
            nanos,
        };
        let kept_out = self.kept_out.iter().map(stored).collect();
        v2::Costs { kvm_entries: self.kvm_entries, spent: self.spent, kept_out }
    }
}

impl FromWire<v2::Costs> for Costs {
    fn from_wire(v2::Costs { kvm_entries, spent, kept_out }: v2::Costs) -> Self {
        let live = |v2::KeptOut { name, obstacle, nanos }| {
            ((name.into_vec(), Obstacle::from_wire(obstacle)), nanos)
        };
        Self { kvm_entries, spent, kept_out: kept_out.into_iter().map(live).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_of_too_many_names_is_kept_without_them() {
        let mut costs = Costs::default();
        (0..5000_u32).for_each(|name| costs.keep_out(name.to_le_bytes().into(), Obstacle::Code, 1));
        let kept_out = costs.kept_out();
        assert_eq!(kept_out.iter().map(|entry| entry.nanos).sum::<u64>(), 5000);
        assert_eq!((kept_out.len(), kept_out[0].name), (MOST_NAMED + 1, &[][..]));
    }
}
