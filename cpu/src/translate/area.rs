//! The parts of the code buffer.
//!
//! ```text
//! | routines, young code | mature regions | ways out | counters |
//! ```
//!
//! Large programs overflow the host's TLB for code, which in a VM may hold only small pages. A jump to
//! a page that it lacks costs several times a jump within them. So the regions that have been made
//! from counts lie by themselves, with nothing between them that has stopped running or never ran.

use super::{Check, GuestSite};
use crate::code::ByOffset;
use std::ops::Range;

pub(super) const YOUNG: Range<u32> = 0..80 << 20;
pub(super) const MATURE: Range<u32> = YOUNG.end..YOUNG.end + (24 << 20);
pub(super) const WAYS_OUT: Range<u32> = MATURE.end..MATURE.end + (32 << 20);
pub(super) const COUNTERS: Range<u32> = WAYS_OUT.end..WAYS_OUT.end + (4 << 20);

/// Which area holds the usual path of some code.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Age {
    /// Blocks, and regions that count their branches.
    #[default]
    Young,
    Mature,
}

impl Age {
    pub(super) fn of(offset: u32) -> Self {
        if MATURE.contains(&offset) { Self::Mature } else { Self::Young }
    }
}

/// What is known about the code in one area, which is written from front to back.
#[derive(Default)]
pub(super) struct Area {
    /// Where its code ends, while the translator writes in the other.
    pub(super) end: u32,
    /// The TLB checks, by where they end.
    pub(super) checks: ByOffset<Check>,
    /// For the entries of regions, the heads that direct branches come to.
    pub(super) heads: ByOffset<u32>,
    /// The guest instructions for which the host may fault, by where they start.
    pub(super) fault_sites: ByOffset<GuestSite>,
    /// Where the code starts that has not been inspected.
    pub(super) unchecked: u32,
}

impl Area {
    pub(super) fn starting_at(start: u32) -> Self {
        Self {
            end: start,
            checks: ByOffset::starting_at(start),
            heads: ByOffset::starting_at(start),
            fault_sites: ByOffset::starting_at(start),
            unchecked: start,
        }
    }
}
