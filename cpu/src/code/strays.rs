//! Keeps regions from being made for places that the guest comes to only by chance.
//!
//! After an interrupt or a fault, code goes on in the middle of a region. Running single instructions
//! up to the next entry is quicker than translating, and leaves no copy behind.

use crate::VirtAddr;

const PLACES: usize = 1024;
/// A place that is asked for this often between two clearings is translated.
const REQUESTS: u8 = 3;

/// No more instructions than this are run singly in a row.
const MOST_STEPS: u64 = 32;

/// Counts recent requests, by a hash of their address.
pub(crate) struct Strays {
    requests: [u8; PLACES],
    total: usize,
    /// The counts of the first and the last of the latest requests in a row.
    row: [u64; 2],
}

impl Default for Strays {
    fn default() -> Self {
        Self { requests: [0; PLACES], total: 0, row: [0; 2] }
    }
}

impl Strays {
    /// Notes that code is wanted at an address and a count, and says whether to translate it.
    pub(crate) fn is_worth_a_region(&mut self, at: VirtAddr, count: u64) -> bool {
        let [first, last] = self.row;
        let first = if count == last.wrapping_add(1) { first } else { count };
        self.row = [first, count];
        self.is_common(at) || count.wrapping_sub(first) >= MOST_STEPS
    }

    fn is_common(&mut self, at: VirtAddr) -> bool {
        if self.total == PLACES / 4 {
            (self.requests, self.total) = ([0; PLACES], 0);
        }
        self.total += 1;
        let requests = &mut self.requests[(at.0 ^ at.0 >> 10) as usize % PLACES];
        *requests = requests.saturating_add(1);
        *requests >= REQUESTS
    }
}
