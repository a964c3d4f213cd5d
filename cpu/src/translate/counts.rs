//! How often branches have gone each way.
//!
//! A region that meets branches of which nothing is known is *young*: it takes in all that may run, and
//! counts. Once its page has been found hot again, it is translated as *mature* regions, which hold only
//! the ways that were common, in a straight line.

use super::Translator;
use super::area::COUNTERS;
use super::asm::{Assembler, Mem, SCRATCH};

/// A way that has less than this part of a branch's runs is left out of a mature region.
const UNCOMMON: u32 = 6;
/// One that has less than this part is not worth an instruction on the usual path.
const RARE: u32 = 48;
const COUNTER: u32 = size_of::<u32>() as u32;

/// Where in the code buffer a branch's two counters are: of its runs, and of those that fell through.
#[derive(Clone, Copy)]
pub(crate) struct Counters(u32);

/// The counters of a page's branches, by their offsets.
pub(crate) type Branches = Vec<(u16, Counters)>;

/// How often a branch goes one way.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Frequency {
    Rare,
    Uncommon,
    Common,
}

/// What is known about a conditional branch.
#[derive(Clone, Copy)]
pub(super) struct Ways {
    pub(super) falls: Frequency,
    pub(super) jumps: Frequency,
}

impl Counters {
    pub(super) fn count_run(self, code: &mut Assembler) {
        add_one(code, self.0);
    }

    pub(super) fn count_fall(self, code: &mut Assembler) {
        add_one(code, self.0 + COUNTER);
    }
}

fn add_one(code: &mut Assembler, counter: u32) {
    const LOAD_ECX_BY_RIP: &[u8] = &[0x8b, 0x0d];
    const STORE_ECX_BY_RIP: &[u8] = &[0x89, 0x0d];
    code.relative(LOAD_ECX_BY_RIP, counter);
    code.lea32(SCRATCH, Mem::at(SCRATCH, 1));
    code.relative(STORE_ECX_BY_RIP, counter);
}

pub(super) fn counters_at(branches: &[(u16, Counters)], offset: u64) -> Option<Counters> {
    branches.iter().find(|&&(other, _)| u64::from(other) == offset).map(|&(_, counters)| counters)
}

impl Translator {
    /// Makes counters for the branch at an offset.
    pub(super) fn new_counters(&mut self, offset: u64) -> Counters {
        let counters = Counters(self.next_counters);
        self.next_counters += 2 * COUNTER;
        debug_assert!(self.next_counters <= COUNTERS.end);
        self.buffer.write(counters.0, &[0; 2 * COUNTER as usize]);
        self.branches.push((offset as u16, counters));
        counters
    }

    /// What a branch's counters say, if it has run.
    pub(super) fn ways(&self, counters: Counters) -> Option<Ways> {
        let [runs, falls] = [counters.0, counters.0 + COUNTER].map(|at| {
            bytemuck::pod_read_unaligned::<u32>(
                &self.buffer.bytes()[at as usize..][..COUNTER as usize],
            )
        });
        let frequency = |times: u32| match times {
            _ if times <= runs / RARE => Frequency::Rare,
            _ if times <= runs / UNCOMMON => Frequency::Uncommon,
            _ => Frequency::Common,
        };
        (runs > 0)
            .then(|| Ways { falls: frequency(falls), jumps: frequency(runs.saturating_sub(falls)) })
    }
}
