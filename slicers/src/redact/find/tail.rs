//! The end of a stream so far, which the next piece may complete to a secret.

use std::collections::VecDeque;

use relog_taint_engine::Cell;

use super::Spot;
use super::streams::Context;

/// Bytes that lay side by side. They have no spot if they were known to be secret.
struct Run {
    first: Option<Spot>,
    length: usize,
}

impl Run {
    fn spot(&self, index: usize) -> Option<Spot> {
        self.first.map(|first| Spot { cell: first.cell.plus(index), ..first })
    }
}

#[derive(Default)]
pub(super) struct Tail {
    pub bytes: Vec<u8>,
    runs: VecDeque<Run>,
    /// For a connection, the sequence number of the next byte.
    pub sequence: Option<u32>,
}

impl Tail {
    pub fn extend(&mut self, cells: impl Iterator<Item = Cell>, context: &Context) {
        let count = context.cpu.count();
        for cell in cells {
            self.bytes.push(cell.value(context.cpu));
            let spot = (!(context.label)(cell).spreads()).then_some(Spot { cell, count });
            match self.runs.back_mut() {
                Some(run) if run.spot(run.length) == spot => run.length += 1,
                _ => self.runs.push_back(Run { first: spot, length: 1 }),
            }
        }
    }

    /// Where each byte was.
    pub fn spots(&self) -> Vec<Option<Spot>> {
        self.runs.iter().flat_map(|run| (0..run.length).map(|index| run.spot(index))).collect()
    }

    /// Forgets all but the last `length` bytes.
    pub fn keep_last(&mut self, length: usize) {
        let mut excess = self.bytes.len().saturating_sub(length);
        self.bytes.drain(..excess);
        while let Some(run) = self.runs.pop_front_if(|run| run.length <= excess) {
            excess -= run.length;
        }
        if let Some(run) = self.runs.front_mut() {
            *run = Run { first: run.spot(excess), length: run.length - excess };
        }
    }
}
