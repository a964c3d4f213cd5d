//! Which accesses need no check, because an earlier one covered them.
//!
//! A check of `[base + low, base + high)` holds until `base` changes by anything but a constant, or
//! the dispatcher drops a TLB entry, which it then does not resume after. It also holds for copies of
//! `base`. Its addend is in `ADDEND` until the next check, and for longer if it is saved in the context.
//! The look-up of an aperture counts as a check of everything within [`REACH`].

use super::decode::Decoded;
use super::touch::{BASES, CONSTANT, GS_BASE, LOW, Simple, Touch};
use crate::gpr::RSP;
use crate::jit::SAVED_ADDENDS;
use crate::memory::REACH;
use iced_x86::Code;

/// The widest range of bytes that one check of the TLB covers.
const MAX_SPAN: i32 = 256;
/// How many instructions ahead a check looks for accesses to cover.
const LOOK_AHEAD: usize = 48;

/// Bytes that have been checked, as distances from a base's present value.
#[derive(Clone, Copy)]
pub(super) struct Covered {
    pub(super) low: i32,
    pub(super) high: i32,
    pub(super) writable: bool,
}

impl Covered {
    /// What the look-up of a base's aperture covers.
    pub(super) fn by_aperture(base: usize) -> Self {
        let reach = if base == CONSTANT { i32::MAX } else { REACH };
        Self { low: -reach, high: reach, writable: true }
    }
}

/// Where the addend for an access is.
pub(super) enum Addend {
    Loaded,
    /// In one of the context's `addends`.
    Saved(usize),
    Unknown,
}

/// A set of bases, one bit each.
type Bases = u32;

/// What has been checked on every path to an instruction.
#[derive(Clone, Copy, Default)]
pub(super) struct Checked {
    covered: [Option<Covered>; BASES],
    /// The bases whose addend is in `ADDEND`, and in each of the context's `addends`.
    loaded: Bases,
    saved: [Bases; SAVED_ADDENDS],
    /// The registers that are below 2^32.
    low: Bases,
    /// The slot that was last saved to.
    newest: usize,
}

impl Checked {
    pub(super) fn addend(&self, access: Simple) -> Addend {
        let covers = |it: &Covered| {
            (it.writable || !access.need.writes())
                && it.low <= access.displacement
                && access.displacement + i32::from(access.size) <= it.high
        };
        let has_base = |bases: &Bases| bases & 1 << access.base != 0;
        match self.covered[access.base].filter(covers) {
            Some(_) if has_base(&self.loaded) => Addend::Loaded,
            Some(_) => self.saved.iter().position(has_base).map_or(Addend::Unknown, Addend::Saved),
            None => Addend::Unknown,
        }
    }

    /// The base whose look-up serves a register.
    pub(super) fn aperture_base(&self, base: usize) -> usize {
        if self.low & 1 << base != 0 { LOW } else { base }
    }

    /// Notes a check whose addend is now in `ADDEND`.
    pub(super) fn add(&mut self, base: usize, covered: Covered) {
        self.forget(base);
        self.covered[base] = Some(covered);
        self.loaded = 1 << base;
    }

    /// Chooses a slot for `ADDEND`, and notes that it is saved there. The first slot is the stack's.
    pub(super) fn save(&mut self) -> usize {
        let mut slot = 0;
        if self.loaded & 1 << RSP == 0 {
            self.newest = self.newest % (SAVED_ADDENDS - 1) + 1;
            slot = self.newest;
        }
        self.saved[slot] = self.loaded;
        slot
    }

    /// Notes that `ADDEND` has been loaded from a slot.
    pub(super) fn restore(&mut self, slot: usize) {
        self.loaded = self.saved[slot];
    }

    /// Notes that `ADDEND` has been used for something else.
    pub(super) fn displace(&mut self) {
        self.loaded = 0;
    }

    /// Whether code after a new check may still rely on an older one.
    pub(super) fn has_saved(&self) -> bool {
        self.saved.iter().any(|&bases| bases != 0)
    }

    fn forget(&mut self, base: usize) {
        self.covered[base] = None;
        self.each_place(|bases| bases & !(1 << base));
    }

    fn each_place(&mut self, change: impl Fn(Bases) -> Bases) {
        self.loaded = change(self.loaded);
        self.saved = self.saved.map(change);
    }

    /// Follows what an instruction does to the bases.
    pub(super) fn pass(&mut self, decoded: &Decoded) {
        let mut lost = Bases::from(decoded.written);
        let copied =
            decoded.derivation.filter(|copy| copy.plus == 0 && self.low & 1 << copy.from != 0);
        let narrowed = decoded.narrows.or(copied.map(|copy| copy.to));
        self.low = self.low & !lost | narrowed.map_or(0, |register| 1 << register);
        if let Some(copy) = decoded.derivation {
            let shifted =
                |it: Covered| Covered { low: it.low - copy.plus, high: it.high - copy.plus, ..it };
            self.covered[copy.to] = self.covered[copy.from].map(shifted);
            self.each_place(|bases| copy.apply_to(bases));
            lost &= !(1 << copy.to);
        }
        if decoded.instruction.code() == Code::Swapgs {
            lost |= 1 << GS_BASE;
        }
        while lost != 0 {
            self.forget(lost.trailing_zeros() as usize);
            lost &= lost - 1;
        }
    }

    /// Keeps only what also holds on another path.
    pub(super) fn meet(&mut self, other: &Self) {
        for (ours, theirs) in self.covered.iter_mut().zip(other.covered) {
            *ours = ours.zip(theirs).map(|(one, other)| Covered {
                low: one.low.max(other.low),
                high: one.high.min(other.high),
                writable: one.writable && other.writable,
            });
        }
        self.loaded &= other.loaded;
        self.low &= other.low;
        self.saved.iter_mut().zip(other.saved).for_each(|(ours, theirs)| *ours &= theirs);
    }
}

/// What a check should cover, and whether its addend is needed again after another's.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) covered: Covered,
    pub(super) saves: bool,
}

/// How a path from a check arrives at an instruction.
#[derive(Clone, Copy)]
struct Path {
    /// What has been added to the base register.
    moved: i32,
    /// Whether `ADDEND` may have been used for something else.
    displaced: bool,
}

/// Plans a TLB check of the access by `instructions[index]`, if later ones can share it.
/// A bad plan costs only time, since each access asks [`Checked`] whether it is covered.
pub(super) fn plan(instructions: &[Decoded], index: usize, first: Simple) -> Option<Plan> {
    let (base, low) = (first.base, first.displacement);
    let (high, writable) = (low + i32::from(first.size), first.need.writes());
    let (mut range, mut is_shared, mut saves) = (Covered { low, high, writable }, false, false);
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
                range = Covered { low, high, writable: range.writable || next.need.writes() };
                saves |= path.displaced;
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
    is_shared.then_some(Plan { covered: range, saves })
}

/// Plans the look-up of an aperture for the access by `instructions[index]`.
pub(super) fn plan_aperture(instructions: &[Decoded], index: usize, base: usize) -> Plan {
    let covered = Covered::by_aperture(base);
    let (mut copies, mut is_displaced): (Bases, _) = (1 << base, false);
    for (ahead, decoded) in instructions[index..].iter().take(LOOK_AHEAD).enumerate() {
        match decoded.memory {
            _ if ahead == 0 => {}
            _ if decoded.is_entry || copies == 0 => break,
            Touch::Nothing => {}
            // A constant's addend is as quick to look up again.
            Touch::Simple(next) if copies & 1 << next.base != 0 && is_displaced => {
                return Plan { covered, saves: !matches!(base, CONSTANT | LOW) };
            }
            Touch::Simple(next) if copies & 1 << next.base != 0 => {}
            _ => is_displaced = true,
        }
        let derived = decoded.derivation.map_or(0, |copy| copy.apply_to(copies) & 1 << copy.to);
        copies = copies & !Bases::from(decoded.written) | derived;
    }
    Plan { covered, saves: false }
}
