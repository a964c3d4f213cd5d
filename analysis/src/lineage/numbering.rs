//! Between the offsets of a site, the numbers of its bytes, and the labels in RAM.

use std::ops::Range;

use rangemap::RangeMap;
use relog_introspect::io::Piece;
use relog_taint_engine::{Cell, CellSpan, Label, Origin, Shadow};

use super::graph::{Parents, Run, overlap};

/// The numbers that some bytes of a site have.
#[derive(Clone, Default)]
pub(super) struct Numbering {
    /// What to add to an offset, with wrapping.
    shifts: RangeMap<u64, u64>,
}

impl Numbering {
    pub fn set(&mut self, bytes: Range<u64>, first: u64) {
        self.shifts.insert(bytes.clone(), first.wrapping_sub(bytes.start));
    }

    /// Takes over the numbers that `other` has for some `bytes`.
    pub fn adopt(&mut self, other: &Self, bytes: &Range<u64>) {
        other.within(bytes).for_each(|(bytes, first)| self.set(bytes, first));
    }

    pub fn forget(&mut self, bytes: Range<u64>) {
        if !bytes.is_empty() {
            self.shifts.remove(bytes);
        }
    }

    /// The runs of numbered bytes among these, each with its first number.
    pub fn within<'a>(
        &'a self,
        bytes: &'a Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, u64)> + 'a {
        self.shifts.overlapping(bytes).filter_map(|(run, shift)| {
            let part = overlap(run, bytes)?;
            Some((part.clone(), part.start.wrapping_add(*shift)))
        })
    }

    /// The numbers of some bytes, as their parents.
    pub fn as_parents(&self, bytes: &Range<u64>) -> Vec<Run> {
        let numbered =
            self.within(bytes).map(|(bytes, first)| Run { bytes, parents: Parents::Each(first) });
        let others = self.shifts.gaps(bytes).map(|bytes| Run { bytes, parents: Parents::None });
        let mut runs: Vec<_> = numbered.chain(others).collect();
        runs.sort_by_key(|run| run.bytes.start);
        runs
    }

    /// Whether the bytes of a run have their own numbers for parents.
    pub fn is_unchanged(&self, run: &Run) -> bool {
        let Parents::Each(first) = run.parents else { return false };
        self.within(&run.bytes).next() == Some((run.bytes.clone(), first))
    }

    /// Labels those that have numbers among the bytes from `offset`, which lie in `pieces`.
    pub fn stamp(&self, shadow: &mut Shadow, mut offset: u64, pieces: &[Piece]) {
        for piece in pieces {
            let bytes = offset..offset + piece.length as u64;
            for (part, first) in self.within(&bytes) {
                let cell = Cell::memory(piece.at + (part.start - offset));
                shadow.number(CellSpan::new(cell, (part.end - part.start) as usize), Origin(first));
            }
            offset = bytes.end;
        }
    }
}

/// The labels of the bytes from `offset`, which lie in `pieces`, as their parents.
pub(super) fn parents_of(shadow: &Shadow, mut offset: u64, pieces: &[Piece]) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    let mut previous = Label::CLEAN;
    let mut add = |label: Label, length: u64| {
        let sole = label.sole_origin().map(|origin| origin.0);
        let goes_on = |run: &&mut Run| match run.parents {
            Parents::Each(first) => sole == Some(first + (run.bytes.end - run.bytes.start)),
            Parents::None | Parents::All(_) => label == previous,
        };
        match runs.last_mut().filter(goes_on) {
            Some(run) => run.bytes.end += length,
            None => {
                let parents = match sole {
                    Some(origin) => Parents::Each(origin),
                    None if label.is_tainted() => Parents::All(shadow.origins(label).into()),
                    None => Parents::None,
                };
                runs.push(Run { bytes: offset..offset + length, parents });
            }
        }
        (previous, offset) = (label, offset + length);
    };
    for piece in pieces {
        match shadow.frame(piece.at.frame()) {
            Some(labels) => {
                labels[piece.at.offset()..][..piece.length].iter().for_each(|&it| add(it, 1))
            }
            None => add(Label::CLEAN, piece.length as u64),
        }
    }
    runs
}
