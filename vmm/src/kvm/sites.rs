//! Predicts which bursts of user code will be long.
//!
//! A server makes many short bursts for each request, and one long one in which it does the work. That
//! one starts at the same *site* each time: the same place in the code and on the stack.

use relog_cpu::Cpu;
use relog_cpu::gpr::RSP;
use rustc_hash::FxHashMap;

/// The score from which a burst is expected to be long, and the highest.
const LIKELY: i16 = 2;
const SURE: i16 = 8;
/// What a stay in KVM costs a site if it does not pay. It doubles while the site is not sure.
const PENALTIES: std::ops::RangeInclusive<i16> = 3..=192;
/// All is forgotten at this many sites, which short processes soon make.
const MOST_SITES: usize = 8192;

/// Where a burst starts.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Site {
    rip: u64,
    rsp: u64,
    /// The ticks since the guest was there. Reads of the clock are ticks that the caller does not see.
    pub(super) ticks_later: u64,
}

impl Site {
    pub(super) fn of(cpu: &Cpu) -> Self {
        Self { rip: cpu.registers().rip, rsp: cpu.registers().gpr[RSP], ticks_later: 0 }
    }
}

/// How a burst turned out.
#[derive(Clone, Copy)]
pub(super) enum Outcome {
    /// It was long enough for KVM, wherever it ran.
    Long,
    /// It ended soon, in the translator.
    Short,
    /// It left KVM before the trip had paid.
    Wasted,
}

#[derive(Default)]
struct Record {
    score: i16,
    penalty: i16,
}

#[derive(Default)]
pub(super) struct Sites(FxHashMap<Site, Record>);

impl Sites {
    pub(super) fn expects_long(&self, site: Site) -> bool {
        self.0.get(&site).is_some_and(|record| record.score >= LIKELY)
    }

    pub(super) fn note(&mut self, site: Site, outcome: Outcome) {
        if self.0.len() == MOST_SITES {
            self.0.clear();
        }
        let Record { score, penalty } = self.0.entry(site).or_default();
        match outcome {
            Outcome::Long if *score == SURE => *penalty = 0,
            Outcome::Long => *score += 1,
            Outcome::Short => *score -= i16::from(*score > 0),
            Outcome::Wasted => {
                *penalty = (*penalty * 2).clamp(*PENALTIES.start(), *PENALTIES.end());
                *score -= *penalty;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 1,000 bursts go to KVM, where the n-th has this outcome.
    fn entries(in_kvm: impl Fn(usize) -> Outcome, in_translator: Outcome) -> usize {
        let (mut sites, site) = (Sites::default(), Site::default());
        let enters = |&burst: &usize| {
            let enters = sites.expects_long(site);
            sites.note(site, if enters { in_kvm(burst) } else { in_translator });
            enters
        };
        (0..1000).filter(enters).count()
    }

    #[test]
    fn a_site_goes_to_kvm_while_that_mostly_pays() {
        let mostly = |burst| if burst % 10 == 9 { Outcome::Wasted } else { Outcome::Long };
        assert_eq!(entries(mostly, Outcome::Long), 998);
        assert_eq!(entries(|_| Outcome::Long, Outcome::Short), 0);
    }

    #[test]
    fn a_site_that_never_stays_in_kvm_is_seldom_tried() {
        assert!((5..15).contains(&entries(|_| Outcome::Wasted, Outcome::Long)));
    }
}
