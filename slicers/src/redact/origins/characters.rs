//! Follows a character back through an interpreter's cache of one-character objects.
//!
//! When a secret's byte was loaded from such an object, the object is not where it came from: the
//! pointer is. So the pointer is followed back, copy by copy, to where it was computed or looked up,
//! and then the index of that, to a load of the very same character. If there is none, the object
//! was no cached one, and its byte is followed like any other.

use relog_cpu::{Cpu, VirtAddr};
use relog_taint_engine::{Cell, CellSpan, Effect, Label, Link, Load, Source};
use rustc_hash::FxHashMap;

use super::bit_fields::BitUse;
use super::{Aim, Seed, Wanted};

/// How far a pointer to an object may be from its character.
const HEADER: u64 = 128;
/// How many instructions may lie between the load of a character and the pointer that it chooses.
const INDEX_LIFETIME: u64 = 300;

/// An instruction that has run, with the values that tell a pointer from an index.
pub(super) struct Executed {
    pub effect: Effect,
    pub bit_use: BitUse,
    registers_before: [u64; 16],
    loaded: Option<Loaded>,
}

#[derive(Clone, Copy)]
struct Loaded {
    load: Load,
    first: Cell,
    value: u64,
    /// Whether it is one character between zeros, in a program's memory.
    is_lone: bool,
}

impl Executed {
    /// Call just after the step.
    pub fn new(effect: &Effect, bit_use: BitUse, registers_before: [u64; 16], cpu: &Cpu) -> Self {
        let loaded = effect.load.filter(|load| load.width <= 8).map(|load| {
            let around = CellSpan::memory(cpu, VirtAddr(load.at.0.wrapping_sub(1)), 9);
            let bytes: [u8; 9] = std::array::from_fn(|index| around.cell(index).value(cpu));
            let value =
                bytes[1..][..load.width].iter().rev().fold(0, |all, &it| all << 8 | u64::from(it));
            let is_character = matches!(bytes, [0, 1..=255, 0, ..]) && value < 256;
            let is_lone = is_character && !load.at.is_high();
            Loaded { load, first: around.cell(1), value, is_lone }
        });
        Self { effect: effect.clone(), bit_use, registers_before, loaded }
    }

    /// The value of a source, if it is a whole general register or what was loaded.
    fn value(&self, source: &Source) -> Option<u64> {
        match source.from.whole_gpr() {
            Some(index) => Some(self.registers_before[index]),
            None => self.loaded.filter(|it| it.first == source.from.cell(0)).map(|it| it.value),
        }
    }
}

/// What a byte may be to a character that was loaded from an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Clue {
    /// The first byte of a pointer to the object.
    Pointer,
    /// Part of what that pointer was made from, if it was written at this count or later.
    Index { since: u64 },
}

/// A load of a secret's byte from what may be a cached object.
struct Lookup {
    /// The byte in the object, just before.
    byte: Seed,
    address: VirtAddr,
    value: u64,
    /// When the byte was written. No pointer from before then was chosen for it.
    written: u64,
    is_settled: bool,
}

/// The lookups of one tracing, and the clues at the present point of a backward walk.
#[derive(Default)]
pub(super) struct Characters {
    lookups: Vec<Lookup>,
    /// How many of them have had their age asked for.
    dated: usize,
    /// Each with the number of its lookup.
    live: FxHashMap<Cell, Vec<(usize, Clue)>>,
}

impl Characters {
    /// Takes over a secret byte that the step to `count` got from `cell`, if it is a lone character.
    pub fn adopt(&mut self, count: u64, step: &Executed, cell: Cell, label: Label) -> bool {
        let Some(loaded) = step.loaded.filter(|it| it.is_lone && it.first == cell) else {
            return false;
        };
        let byte = Seed { count: count - 1, cell, label };
        let (address, value) = (loaded.load.at, loaded.value);
        self.lookups.push(Lookup { byte, address, value, written: 0, is_settled: false });
        let sources = step.effect.assignments().flat_map(|(_, sources)| sources);
        for source in sources.filter(|source| matches!(source.link, Link::Lookup { .. })) {
            self.follow_part_of_pointer(self.lookups.len() - 1, count, step, source);
        }
        true
    }

    pub fn enter(&mut self, cell: Cell, lookup: usize, clue: Clue) {
        let clues = self.live.entry(cell).or_default();
        if !clues.contains(&(lookup, clue)) {
            clues.push((lookup, clue));
        }
    }

    fn follow_part_of_pointer(
        &mut self,
        lookup: usize,
        count: u64,
        step: &Executed,
        source: &Source,
    ) {
        let address = self.lookups[lookup].address.0;
        let clue = match step.value(source) {
            Some(value) if value.abs_diff(address) <= HEADER => Clue::Pointer,
            _ => Clue::Index { since: count.saturating_sub(INDEX_LIFETIME) },
        };
        self.enter(source.from.cell(0), lookup, clue);
    }

    /// Walks back over the step to `count`. Returns the bytes that it shows to be secret.
    pub fn undo(&mut self, count: u64, step: &Executed) -> Vec<(Cell, Label)> {
        let (mut written, mut secrets) = (Vec::new(), Vec::new());
        for (to, sources) in step.effect.assignments().rev() {
            for (index, cell) in to.cells().enumerate() {
                let clues = self.live.remove(&cell).into_iter().flatten();
                written.extend(clues.map(|(lookup, clue)| (index, sources, lookup, clue)));
            }
        }
        for (index, sources, lookup, clue) in written {
            if !self.is_open(lookup, clue, count) {
                continue;
            }
            let Lookup { value, byte, .. } = self.lookups[lookup];
            let is_character = |it: &Loaded| it.load.width <= 4 && it.value == value;
            if let Some(loaded) = step.loaded.filter(is_character).filter(|_| clue != Clue::Pointer)
            {
                self.lookups[lookup].is_settled = true;
                secrets.push((loaded.first, byte.label));
                continue;
            }
            for source in sources.iter().filter(|source| source.from.length() > 0) {
                let offset = if source.link.is_bytewise() { index } else { 0 };
                match (clue, source.link) {
                    (_, Link::Immediate) | (Clue::Index { .. }, Link::Lookup { .. }) => {}
                    (Clue::Pointer, Link::Copy) | (Clue::Index { .. }, _) => {
                        self.enter(source.from.cell(offset), lookup, clue);
                    }
                    (Clue::Pointer, _) => self.follow_part_of_pointer(lookup, count, step, source),
                }
            }
        }
        secrets
    }

    /// Moves the clues in bytes that no instruction wrote to where `source` says they came from.
    pub fn undo_injection(
        &mut self,
        is_written: impl Fn(&Cell) -> bool,
        source: impl Fn(Cell) -> Cell,
    ) {
        let written: Vec<_> = self.live.extract_if(|cell, _| is_written(cell)).collect();
        for (cell, clues) in written {
            clues.into_iter().for_each(|(lookup, clue)| self.enter(source(cell), lookup, clue));
        }
    }

    /// Whether a clue at this count can still lead anywhere.
    pub fn is_open(&self, lookup: usize, clue: Clue, count: u64) -> bool {
        let lookup = &self.lookups[lookup];
        let since = if let Clue::Index { since } = clue { since } else { 0 };
        !lookup.is_settled && count >= since.max(lookup.written)
    }

    pub fn note_written(&mut self, lookup: usize, count: u64) {
        self.lookups[lookup].written = count;
    }

    /// Ends a walk at `count`. Returns what the next round has to find out.
    pub fn leave(&mut self, count: u64) -> Vec<Wanted> {
        let mut wanted = Vec::new();
        for (cell, clues) in std::mem::take(&mut self.live) {
            for (lookup, clue) in clues.into_iter().filter(|it| self.is_open(it.0, it.1, count)) {
                let byte = Seed { count, cell, ..self.lookups[lookup].byte };
                wanted.push(Wanted::new(byte, Aim::Clue(lookup, clue)));
            }
        }
        let undated = self.lookups.iter().enumerate().skip(self.dated);
        let undated = undated.filter(|(_, lookup)| !lookup.is_settled);
        wanted.extend(undated.map(|(number, it)| Wanted::new(it.byte, Aim::Age(number))));
        self.dated = self.lookups.len();
        wanted
    }

    /// Settles the lookups that have no clue left among the `wanted`, and returns their own bytes.
    pub fn give_back(&mut self, wanted: &[Wanted]) -> Vec<Wanted> {
        let mut has_clue = vec![false; self.lookups.len()];
        for each in wanted {
            if let Aim::Clue(lookup, _) = each.aim {
                has_clue[lookup] = true;
            }
        }
        let mut bytes = Vec::new();
        for (lookup, has_clue) in self.lookups.iter_mut().zip(has_clue) {
            if !lookup.is_settled && !has_clue {
                lookup.is_settled = true;
                bytes.push(Wanted::new(lookup.byte, Aim::Origin));
            }
        }
        bytes
    }
}
