//! Which accesses need no check, because an earlier one covered them.
//!
//! A check of `[base + low, base + high)` holds until `base` changes by anything but a constant, or
//! the dispatcher drops a TLB entry, which it then does not resume after. Its addend is in `ADDEND`
//! until the next check, and for longer if it is saved in the context.

use super::decode::{Decoded, Simple, Touch};
use crate::gpr::RSP;

/// The widest range of bytes that one check covers.
const MAX_SPAN: i32 = 256;
/// How many instructions ahead a check looks for accesses to cover.
const LOOK_AHEAD: usize = 48;

/// Bytes that have been checked, as distances from a register's present value.
#[derive(Clone, Copy)]
pub(super) struct Covered {
    pub(super) low: i32,
    pub(super) high: i32,
    pub(super) writable: bool,
    /// Whether the addend is in the context.
    pub(super) saved: bool,
}

/// Where the addend for an access is.
pub(super) enum Addend {
    Loaded,
    Saved,
    Unknown,
}

/// What has been checked on every path to an instruction, for each base register.
#[derive(Clone, Copy, Default)]
pub(super) struct Checked {
    covered: [Option<Covered>; 16],
    /// The register whose addend is in `ADDEND`.
    pub(super) loaded: Option<usize>,
}

impl Checked {
    pub(super) fn addend(&self, access: Simple) -> Addend {
        let covers = |it: &Covered| {
            (it.writable || !access.need.writes())
                && it.low <= access.displacement
                && access.displacement + i32::from(access.size) <= it.high
        };
        match self.covered[access.base].filter(covers) {
            Some(_) if self.loaded == Some(access.base) => Addend::Loaded,
            Some(Covered { saved: true, .. }) => Addend::Saved,
            _ => Addend::Unknown,
        }
    }

    /// Notes a check whose addend is now in `ADDEND`.
    pub(super) fn add(&mut self, base: usize, covered: Covered) {
        self.covered[base] = Some(covered);
        self.loaded = Some(base);
    }

    /// Whether code after a new check may still rely on an older one.
    pub(super) fn has_saved(&self) -> bool {
        self.covered.iter().flatten().any(|covered| covered.saved)
    }

    /// Follows what an instruction does to the registers.
    pub(super) fn pass(&mut self, decoded: &Decoded) {
        let mut written = decoded.written;
        while written != 0 {
            let base = written.trailing_zeros() as usize;
            written &= written - 1;
            self.covered[base] = self.covered[base].and_then(|it| {
                let moved = decoded.movement(base)?;
                Some(Covered { low: it.low - moved, high: it.high - moved, ..it })
            });
        }
    }

    /// Keeps only what also holds on another path.
    pub(super) fn meet(&mut self, other: &Self) {
        for (ours, theirs) in self.covered.iter_mut().zip(other.covered) {
            *ours = ours.zip(theirs).map(|(one, other)| Covered {
                low: one.low.max(other.low),
                high: one.high.min(other.high),
                writable: one.writable && other.writable,
                saved: one.saved && other.saved,
            });
        }
        self.loaded = self.loaded.filter(|&base| other.loaded == Some(base));
    }
}

/// How a path from a check arrives at an instruction.
#[derive(Clone, Copy)]
struct Path {
    /// What has been added to the base register.
    moved: i32,
    /// Whether `ADDEND` may have been used for something else.
    displaced: bool,
}

/// What a check of the access by `instructions[index]` should cover, if later ones can share it.
/// A bad plan costs only time, since each access asks [`Checked`] whether it is covered.
pub(super) fn plan(instructions: &[Decoded], index: usize, first: Simple) -> Option<Covered> {
    let (base, low) = (first.base, first.displacement);
    let (high, writable) = (low + i32::from(first.size), first.need.writes());
    let (mut range, mut is_shared) = (Covered { low, high, writable, saved: false }, false);
    let mut paths = [None; LOOK_AHEAD];
    paths[0] = Some(Path { moved: 0, displaced: false });
    for (ahead, decoded) in instructions[index..].iter().take(LOOK_AHEAD).enumerate() {
        let Some(mut path) = paths[ahead].filter(|_| ahead == 0 || !decoded.is_entry) else {
            continue;
        };
        match decoded.memory {
            _ if ahead == 0 => {}
            Touch::Nothing => {}
            // A page that is only read may never be cached for writing, but a stack is.
            Touch::Simple(next)
                if next.base == base && (range.writable || base == RSP || !next.need.writes()) =>
            {
                let start = next.displacement + path.moved;
                let (low, high) =
                    (range.low.min(start), range.high.max(start + i32::from(next.size)));
                if high.abs_diff(low) > MAX_SPAN as u32 {
                    continue;
                }
                let writable = range.writable || next.need.writes();
                range = Covered { low, high, writable, saved: range.saved || path.displaced };
                is_shared = true;
            }
            Touch::Simple(next) if next.base == base => continue,
            _ => path.displaced = true,
        }
        let Some(moved) = decoded.movement(base) else { continue };
        path.moved += moved;
        for next in decoded.successors.into_iter().flatten() {
            if let Some(known) = paths.get_mut(next - index) {
                // Where paths meet, `ADDEND` may differ.
                let displaced = path.displaced || known.is_some_and(|other: Path| other.displaced);
                *known = Some(Path { displaced, ..path });
            }
        }
    }
    is_shared.then_some(range)
}
