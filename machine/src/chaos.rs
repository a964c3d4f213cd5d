//! `RELOG_CHAOS=SEED` stops, flushes caches and switches engines and tiers at random, none of which the guest
//! may be able to tell.

use fastrand::Rng;
use relog_cpu::{Cpu, DirtySet, Tiering};

/// The seeded source of those disturbances.
pub struct Chaos {
    rng: Rng,
    /// The count at which it next acts.
    next: u64,
    /// Emptying it makes the next write to each of its frames miss the TLB.
    dirty: Option<DirtySet>,
}

impl Chaos {
    /// Chaos with the seed in `RELOG_CHAOS`, if that is set.
    pub fn from_environment() -> Option<Self> {
        let seed = std::env::var("RELOG_CHAOS").ok().filter(|seed| !seed.is_empty())?;
        let fold = |sum: u64, byte: u8| sum.wrapping_mul(31).wrapping_add(byte.into());
        Some(Self { rng: Rng::with_seed(seed.bytes().fold(0, fold)), next: 0, dirty: None })
    }

    /// A number up to `2.pow(bits)`, as likely to have any length.
    pub fn up_to(&mut self, bits: u32) -> u64 {
        let length = self.rng.u32(..=bits);
        self.rng.u64(1..=1 << length)
    }

    /// True once in `odds` calls, on average.
    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    /// Perhaps disturbs the processor's caches, and returns a count at which to stop it.
    pub fn disturb(&mut self, cpu: &mut Cpu) -> u64 {
        if cpu.count() < self.next {
            return self.next;
        }
        match self.rng.u32(..10_000) {
            0 => {
                cpu.check_invariants();
                cpu.flush_code();
                cpu.swap_check_form();
            }
            560 => cpu.sweep_code(),
            420..430 => cpu.set_tiering(Tiering::AtOnce),
            430..440 => cpu.set_tiering(Tiering::AtOnceWithApertures),
            440..460 => cpu.set_tiering(Tiering::BlocksOnly),
            460..560 => cpu.set_tiering(Tiering::WhenHot),
            1..60 => cpu.memory_mut().flush_tlb(),
            60..400 => {
                let dirty = self.dirty.get_or_insert_with(|| cpu.memory_mut().new_dirty_set());
                cpu.memory_mut().take_dirty(dirty);
            }
            400..420 => cpu.check_invariants(),
            _ => {}
        }
        self.next = cpu.count().saturating_add(self.up_to(20));
        self.next
    }
}
