//! Where taint comes from: numbered origins, and interned sets of them.
//!
//! # Invariants
//!
//! - A set is kept as sorted ranges that are not empty and do not touch.
//! - Equal sets have equal names, and a set of one origin is named by that origin. So labelling each
//!   byte of an input, and copying it about, adds nothing to the table.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// One source of taint, such as a secret or a byte of some input. Whoever plants the taint gives
/// the numbers their meaning. Neighbouring bytes should get neighbouring numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin(pub u64);

impl Origin {
    /// All numbers are below this.
    pub const END: u64 = 1 << 44;
}

/// The name of a set: its only origin, or [`Origin::END`] plus its place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OriginSet(pub u64);

impl OriginSet {
    pub const BITS: u32 = Origin::END.ilog2() + 1;

    pub fn of(origin: Origin) -> Self {
        assert!(origin.0 < Origin::END, "{origin:?} is too high");
        Self(origin.0)
    }

    pub fn sole(self) -> Option<Origin> {
        (self.0 < Origin::END).then_some(Origin(self.0))
    }
}

type Ranges = Arc<[Range<u64>]>;

/// The sets of more than one origin.
#[derive(Default)]
pub(crate) struct OriginSets {
    table: Vec<Ranges>,
    names: FxHashMap<Ranges, OriginSet>,
    /// The unions of pairs that have been worked out.
    unions: FxHashMap<(OriginSet, OriginSet), OriginSet>,
    /// How many ranges the table holds.
    ranges: usize,
}

impl OriginSets {
    /// A measure of the memory that the sets take.
    pub fn size(&self) -> usize {
        self.ranges + self.unions.len()
    }

    pub fn ranges(&self, set: OriginSet) -> impl Iterator<Item = Range<u64>> {
        let listed = set.0.checked_sub(Origin::END).map(|place| &self.table[place as usize][..]);
        let sole = set.sole().map(|origin| origin.0..origin.0 + 1);
        sole.into_iter().chain(listed.unwrap_or_default().iter().cloned())
    }

    pub fn union(&mut self, one: OriginSet, other: OriginSet) -> OriginSet {
        let pair = (one.min(other), one.max(other));
        if let Some(&known) = self.unions.get(&pair) {
            return known;
        }
        let union = self.intern(self.ranges(one).chain(self.ranges(other)).collect());
        self.unions.insert(pair, union);
        union
    }

    /// The union of at least one set.
    pub fn union_of(&mut self, sets: impl Iterator<Item = OriginSet>) -> OriginSet {
        let mut sets: Vec<_> = sets.collect();
        sets.sort_unstable();
        sets.dedup();
        if let [one, other] = sets[..] {
            return self.union(one, other);
        }
        let ranges = sets.into_iter().flat_map(|set| self.ranges(set)).collect();
        self.intern(ranges)
    }

    /// The name of the set that some ranges cover. There must be one, and none may be empty.
    pub fn intern(&mut self, mut ranges: Vec<Range<u64>>) -> OriginSet {
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        if let [only] = &ranges[..]
            && only.end - only.start == 1
        {
            return OriginSet(only.start);
        }
        if let Some(&known) = self.names.get(&ranges[..]) {
            return known;
        }
        let (name, ranges) =
            (OriginSet(Origin::END + self.table.len() as u64), Ranges::from(ranges));
        self.ranges += ranges.len();
        self.table.push(ranges.clone());
        self.names.insert(ranges, name);
        name
    }
}

/// Moves the sets that are still in use from one table to a new one.
pub(crate) struct Sweep {
    old: OriginSets,
    pub new: OriginSets,
    moved: FxHashMap<OriginSet, OriginSet>,
}

impl Sweep {
    pub fn new(old: OriginSets) -> Self {
        Self { old, new: OriginSets::default(), moved: FxHashMap::default() }
    }

    /// The new name of a set.
    pub fn keep(&mut self, set: OriginSet) -> OriginSet {
        if set.sole().is_some() {
            return set;
        }
        *self.moved.entry(set).or_insert_with(|| self.new.intern(self.old.ranges(set).collect()))
    }
}
