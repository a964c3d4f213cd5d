//! Finds the instructions that are better off with the TLB than with apertures.
//!
//! Some keep coming to fresh pages, as `memset` does, or to pages that no aperture shows, such as page
//! tables. A fault costs a thousand checks of the TLB.

/// An instruction goes back to the TLB after this many faults.
const MOST_FAULTS: u64 = 64;
/// One fault is forgiven for this many instructions that the guest runs.
const FORGIVEN_AFTER: u64 = 4_000_000;

/// What a fault led to.
#[derive(PartialEq)]
pub(crate) enum Exceptions {
    Same,
    More,
}

/// The faults of one page's instructions.
#[derive(Default)]
pub(crate) struct FaultySites {
    /// For each offset, the count at which all its faults will have been forgiven.
    debts: Vec<(u16, u64)>,
    /// The offsets that use the TLB.
    pub(crate) exceptions: Vec<u16>,
}

impl FaultySites {
    /// Notes a fault at an offset, at the instruction count `now`.
    pub(crate) fn note(&mut self, offset: u16, now: u64) -> Exceptions {
        // A count can also go back, when a debugger rewinds.
        let most = MOST_FAULTS * FORGIVEN_AFTER;
        self.debts.retain(|&(_, until)| until.wrapping_sub(now) <= most);
        let known = self.debts.iter().position(|&(other, _)| other == offset);
        let (_, until) = match known {
            Some(index) => &mut self.debts[index],
            None => self.debts.push_mut((offset, now)),
        };
        *until = until.wrapping_add(FORGIVEN_AFTER);
        if until.wrapping_sub(now) <= most {
            return Exceptions::Same;
        }
        // The page is translated again, so those that are halfway there go along.
        let worst = self.debts.extract_if(.., |(_, until)| until.wrapping_sub(now) > most / 2);
        self.exceptions.extend(worst.map(|(offset, _)| offset));
        Exceptions::More
    }
}
