//! Finds the blocks that nothing points to, as a conservative garbage collector would.

use std::collections::BTreeMap;
use std::ops::Range;

use relog_cpu::PAGE_SIZE;
use relog_introspect::{Mapping, Process};
use relog_replay::Position;

use super::heap::{Block, Heap};
use super::shadow::CLEAN;
use crate::check::code::Allocator;
use crate::check::faults::{Diagnosis, Fault, bytes};
use crate::check::tool::Context;
use crate::check::{Kind, Relation};

/// Of the blocks that one call has lost, this many have their stacks read. The others count with the last.
const MOST_LOCATED: usize = 1000;

/// What the threads still hold.
#[derive(Default)]
pub struct Roots {
    pub registers: Vec<u64>,
    /// For each thread, the lowest address of its stack that is in use. Live threads come last.
    pub stack_pointers: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unseen,
    Reachable,
    /// Nothing points to it. With the blocks that only it leads to, it has this many bytes.
    Lost(u64),
    /// Only lost blocks point to it.
    Follows,
}

struct Search<'a, 'b, 'c> {
    context: &'a Context<'b, 'c>,
    heap: &'a Heap,
    blocks: Vec<Block>,
    states: Vec<State>,
}

/// The leaks among the blocks from `since` on. Older ones count as reachable, since a slice may lack
/// the pages that point to them.
pub fn find(context: &Context, heap: &Heap, roots: &Roots, since: Position) -> Vec<Fault> {
    let blocks: Vec<_> = heap.live.values().copied().collect();
    let Some(process) = context.replay.processes().get(context.who.process) else {
        return Vec::new();
    };
    if blocks.is_empty() {
        return Vec::new();
    }
    let mut search = Search { context, heap, states: vec![State::Unseen; blocks.len()], blocks };
    let is_old = |&index: &usize| search.blocks[index].allocated.position < since;
    let mut found: Vec<_> = (0..search.blocks.len()).filter(is_old).collect();
    found.extend(roots.registers.iter().filter_map(|&word| search.target(word)));
    for range in root_ranges(process, roots) {
        search.for_pointers(range, |at, word| {
            if search.target(at).is_none() {
                found.extend(search.target(word).filter(|&it| !search.is_next_chunk(it, word)));
            }
        });
    }
    search.spread(found, State::Reachable, None);
    for index in 0..search.blocks.len() {
        if search.states[index] == State::Unseen {
            let followers = search.spread(search.targets_in(index), State::Follows, Some(index));
            search.states[index] = State::Lost(search.blocks[index].size + followers);
        }
    }
    search.faults()
}

/// The writable memory, without the dead parts of stacks.
fn root_ranges(process: &Process, roots: &Roots) -> Vec<Range<u64>> {
    let is_stack = |mapping: &Mapping| {
        let below = process.mapping_at(mapping.range.start.wrapping_sub(1));
        mapping.path.0 == b"[stack]"
            || !mapping.is_file() && below.is_some_and(|it| !it.rights.read)
    };
    let in_use = |mapping: &Mapping| {
        let pointer = roots.stack_pointers.iter().rfind(|it| mapping.range.contains(it));
        pointer.filter(|_| is_stack(mapping)).map_or(mapping.range.start, |it| *it)
            ..mapping.range.end
    };
    // The start of a file's data is made read-only once it has been set up.
    let was_writable = |mapping: &Mapping| {
        let next = process.mapping_at(mapping.range.end);
        mapping.is_file()
            && !mapping.rights.execute
            && next.is_some_and(|it| it.rights.write && it.path == mapping.path)
    };
    process.mappings.values().filter(|it| it.rights.write || was_writable(it)).map(in_use).collect()
}

impl Search<'_, '_, '_> {
    /// The block that a pointer leads to, or into.
    fn target(&self, pointer: u64) -> Option<usize> {
        let index = self.blocks.partition_point(|block| block.address <= pointer).checked_sub(1)?;
        (pointer - self.blocks[index].address < self.blocks[index].size.max(1)).then_some(index)
    }

    /// Whether it is glibc's name for the chunk after a block, which lies in that block's last word.
    fn is_next_chunk(&self, index: usize, pointer: u64) -> bool {
        let block = &self.blocks[index];
        self.context.code.allocator == Some(Allocator::Glibc)
            && pointer != block.address
            && pointer.is_multiple_of(16)
            && block.range().end - pointer <= 8
    }

    /// Shows the address and the value of each aligned word that may be a pointer.
    fn for_pointers(&self, range: Range<u64>, mut visit: impl FnMut(u64, u64)) {
        let (mut page, mut at) = ([0; PAGE_SIZE], range.start.next_multiple_of(8));
        while at < range.end {
            let end = (at + 1).next_multiple_of(PAGE_SIZE as u64).min(range.end);
            let length = self.context.read(at, &mut page[..(end - at) as usize]);
            for (bytes, at) in page[..length].as_chunks().0.iter().zip((at..).step_by(8)) {
                let word = u64::from_le_bytes(*bytes);
                if word >= self.blocks[0].address && self.heap.shadow.at(at) == CLEAN {
                    visit(at, word);
                }
            }
            at = end;
        }
    }

    fn targets_in(&self, index: usize) -> Vec<usize> {
        let mut targets = Vec::new();
        self.for_pointers(self.blocks[index].range(), |_, word| targets.extend(self.target(word)));
        targets
    }

    /// Gives `state` to all that `pending` leads to, other than `leader`, and returns its bytes.
    fn spread(&mut self, mut pending: Vec<usize>, state: State, leader: Option<usize>) -> u64 {
        let mut total = 0;
        while let Some(index) = pending.pop() {
            match self.states[index] {
                State::Unseen if Some(index) != leader => {
                    total += self.blocks[index].size;
                    pending.extend(self.targets_in(index));
                }
                State::Lost(size) => total += size,
                _ => continue,
            }
            self.states[index] = state;
        }
        total
    }

    fn faults(&self) -> Vec<Fault> {
        let mut by_caller = BTreeMap::<u64, Vec<Fault>>::new();
        for (block, state) in self.blocks.iter().zip(&self.states) {
            let &State::Lost(lost_bytes) = state else { continue };
            let faults = by_caller.entry(block.caller).or_default();
            if let Some(last) = faults.get_mut(MOST_LOCATED - 1) {
                last.count += 1;
                last.lost_bytes += lost_bytes;
                continue;
            }
            let diagnosis = Diagnosis {
                kind: Kind::Leak,
                description: format!(
                    "nothing points to a block of {} at the exit",
                    bytes(block.size)
                ),
                related: vec![(Relation::Allocation, block.allocated)],
            };
            faults.push(Fault { diagnosis, site: block.allocated, count: 1, lost_bytes });
        }
        by_caller.into_values().flatten().collect()
    }
}
