//! Which bytes were made from which.
//!
//! # Invariants
//!
//! - Numbers are given out in the order of the replay, so a byte's parents have lower ones.
//! - The runs of a node are in order, and none is empty.

use std::ops::Range;
use std::rc::Rc;

use rangemap::RangeSet;
use relog_introspect::io::Actor;
use relog_introspect::scripts;
use relog_replay::Timestamp;
use relog_taint_engine::Origin;

use super::LineageError;
use super::numbering::Numbering;
use super::place::Site;

/// A process's reading or writing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Action {
    /// The process.
    pub by: Actor,
    /// When.
    pub at: Timestamp,
    /// The innermost frame of its stack that has a line, if any has.
    pub line: Option<scripts::Place>,
}

/// What a run of bytes was made from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Parents {
    /// Nothing that has a number.
    None,
    /// Each from one byte, counting up from this number.
    Each(u64),
    /// Each from all of these.
    All(Rc<[Range<u64>]>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Run {
    /// Offsets in a site, or in a node their numbers.
    pub bytes: Range<u64>,
    pub parents: Parents,
}

impl Run {
    /// As much of it as lies within `bytes`.
    pub fn clip(&self, bytes: &Range<u64>) -> Option<Self> {
        let part = overlap(&self.bytes, bytes)?;
        let parents = match self.parents {
            Parents::Each(first) => Parents::Each(first + (part.start - self.bytes.start)),
            ref others => others.clone(),
        };
        Some(Self { bytes: part, parents })
    }

    /// The numbers of all its parents.
    pub fn parent_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let (each, all) = match &self.parents {
            Parents::None => (None, &[][..]),
            Parents::Each(first) => {
                (Some(*first..first + (self.bytes.end - self.bytes.start)), &[][..])
            }
            Parents::All(ranges) => (None, &ranges[..]),
        };
        each.into_iter().chain(all.iter().cloned())
    }
}

pub(super) fn overlap(one: &Range<u64>, other: &Range<u64>) -> Option<Range<u64>> {
    Some(one.start.max(other.start)..one.end.min(other.end)).filter(|both| !both.is_empty())
}

/// The parts of `range` that are in `set`.
pub(super) fn parts_in<'a>(
    set: &'a RangeSet<u64>,
    range: &'a Range<u64>,
) -> impl Iterator<Item = Range<u64>> + 'a {
    set.overlapping(range).filter_map(|run| overlap(run, range))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Crossing {
    /// Into a site.
    Put(Site),
    /// Into a process, by a system call.
    Read,
    /// None: they are what a process still has after writing them to a pipe.
    Kept,
}

/// Bytes that crossed an edge together.
pub(super) struct Node {
    pub crossing: Crossing,
    /// Who did it. Bytes from outside have nobody.
    pub action: Option<Action>,
    /// The first number, and the offset of its byte.
    first: u64,
    offset: u64,
    runs: Vec<Run>,
}

impl Node {
    pub fn offset_of(&self, number: u64) -> u64 {
        number - self.first + self.offset
    }

    pub fn numbering(&self) -> Numbering {
        let mut numbering = Numbering::default();
        for Run { bytes, .. } in &self.runs {
            numbering.set(self.offset_of(bytes.start)..self.offset_of(bytes.end), bytes.start);
        }
        numbering
    }
}

#[derive(Default)]
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    next: u64,
}

impl Graph {
    /// Numbers the bytes of some runs, of which there must be one. Returns the node's index.
    pub fn add(
        &mut self,
        crossing: Crossing,
        action: Option<Action>,
        mut runs: Vec<Run>,
    ) -> Result<usize, LineageError> {
        let (first, offset) = (self.next, runs[0].bytes.start);
        let end = first.checked_add(runs[runs.len() - 1].bytes.end - offset);
        self.next = end.filter(|&end| end < Origin::END).ok_or(LineageError::TooManyBytes)?;
        for Run { bytes, .. } in &mut runs {
            *bytes = bytes.start - offset + first..bytes.end - offset + first;
        }
        runs.shrink_to_fit();
        self.nodes.push(Node { crossing, action, first, offset, runs });
        Ok(self.nodes.len() - 1)
    }

    /// Drops the bytes of a node from the offset `end` on, since they never crossed.
    pub fn cut(&mut self, node: usize, end: u64) {
        let node = &mut self.nodes[node];
        let kept = node.first..node.first + end.saturating_sub(node.offset);
        node.runs = node.runs.iter().filter_map(|run| run.clip(&kept)).collect();
    }

    /// The runs that have some `numbers`, cut to those, each with its node's index.
    pub fn runs_within<'a>(
        &'a self,
        numbers: &'a Range<u64>,
    ) -> impl Iterator<Item = (usize, Run)> + 'a {
        let first =
            self.nodes.partition_point(|node| node.first <= numbers.start).saturating_sub(1);
        let nodes = self.nodes[first..].iter().take_while(|node| node.first < numbers.end);
        nodes.zip(first..).flat_map(move |(node, index)| {
            let first = node.runs.partition_point(|run| run.bytes.end <= numbers.start);
            node.runs[first..]
                .iter()
                .map_while(|run| run.clip(numbers))
                .map(move |run| (index, run))
        })
    }

    /// Some bytes and all that they were made from, by way of those `within` a set if there is one.
    pub fn ancestors(&self, of: &RangeSet<u64>, within: Option<&RangeSet<u64>>) -> RangeSet<u64> {
        let (mut found, mut pending) = (RangeSet::new(), of.clone());
        // From the top down, so that ranges have been joined by the time that they are looked at.
        while let Some(numbers) = pending.last().cloned() {
            pending.remove(numbers.clone());
            found.insert(numbers.clone());
            for (_, run) in self.runs_within(&numbers) {
                for parents in run.parent_ranges() {
                    for new in found.gaps(&parents) {
                        match within {
                            Some(within) => pending.extend(parts_in(within, &new)),
                            None => pending.insert(new),
                        }
                    }
                }
            }
        }
        found
    }

    /// Some bytes and all that was made from them.
    pub fn descendants(&self, of: &RangeSet<u64>) -> RangeSet<u64> {
        let mut found = of.clone();
        for run in self.nodes.iter().flat_map(|node| &node.runs) {
            match run.parents {
                Parents::Each(first) => {
                    let parents = first..first + (run.bytes.end - run.bytes.start);
                    let child = |parent: u64| parent - first + run.bytes.start;
                    let children: Vec<_> = parts_in(&found, &parents)
                        .map(|it| child(it.start)..child(it.end))
                        .collect();
                    found.extend(children);
                }
                _ if run.parent_ranges().any(|it| found.overlaps(&it)) => {
                    found.insert(run.bytes.clone())
                }
                _ => {}
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_keep_their_bytes_apart_and_computations_do_not() {
        let mut graph = Graph::default();
        let mut add = |runs: Vec<(Range<u64>, Parents)>| {
            let runs = runs.into_iter().map(|(bytes, parents)| Run { bytes, parents });
            graph.add(Crossing::Read, None, runs.collect()).unwrap();
        };
        add(vec![(100..110, Parents::None)]);
        add(vec![(0..4, Parents::Each(6)), (6..10, Parents::Each(0))]);
        add(vec![(0..2, Parents::All([10..11, 17..19].into()))]);
        let set = |ranges: &[Range<u64>]| ranges.iter().cloned().collect::<RangeSet<u64>>();
        let one = |number: u64| RangeSet::from_iter(std::iter::once(number..number + 1));
        assert_eq!(graph.ancestors(&one(21), None), set(&[1..3, 6..7, 10..11, 17..19, 21..22]));
        assert_eq!(graph.descendants(&one(2)), set(&[2..3, 18..19, 20..22]));
        assert_eq!(graph.descendants(&one(7)), set(&[7..8, 11..12]));
        assert_eq!(graph.nodes[0].offset_of(7), 107);
    }
}
