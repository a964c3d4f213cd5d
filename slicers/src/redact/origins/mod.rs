//! Traces a secret that was found too late back to where its bytes came from.
//!
//! A password typed key by key is recognised only once the last key is in, and a token only once
//! it has been decrypted. Each round takes two replays: `writes` finds the last write to each byte,
//! and `window` steps through the instructions before it and walks them backwards. What was copied
//! from elsewhere goes to the next round.

mod window;
mod writes;

use std::ops::Range;

use relog_recording::Reader;
use relog_taint_engine::{Cell, Grade, Label, Origin};

use super::find::Spot;
use crate::error::Error;
use crate::stages::ProgressSink;

/// How many instructions before a write are looked at, and are cut if they computed a secret.
const WINDOW: u64 = 1000;
/// How many times a byte is followed from one place to the one before.
const MOST_ROUNDS: usize = 12;

/// A byte that held a secret but no taint.
#[derive(Clone, Copy, Debug)]
pub(super) struct Suspect {
    pub spot: Spot,
    pub origin: Origin,
}

/// Taint to plant when the replay is at `count`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seed {
    pub count: u64,
    pub cell: Cell,
    pub label: Label,
}

/// A byte whose past is wanted. Its label says whether it is a secret or an ingredient of one.
type Wanted = Seed;

/// Where secrets come into being, by the counts of the input.
#[derive(Clone, Default)]
pub(super) struct Origins {
    /// Latest first, like the cuts.
    seeds: Vec<Seed>,
    cuts: Vec<Range<u64>>,
}

impl Origins {
    /// Adds the origins of the suspects.
    pub(super) fn trace(
        &mut self,
        input: &Reader,
        suspects: &[Suspect],
        progress: &mut dyn ProgressSink,
    ) -> Result<(), Error> {
        let wanted = |Suspect { spot, origin }: &Suspect| Wanted {
            count: spot.count,
            cell: spot.cell,
            label: Label::new(*origin, Grade::Copy),
        };
        let mut wanted: Vec<_> = suspects.iter().map(wanted).collect();
        self.seeds.extend(&wanted);
        for _ in 0..MOST_ROUNDS {
            if wanted.is_empty() {
                break;
            }
            wanted.sort_by_key(|each| (each.count, each.cell));
            wanted.dedup_by_key(|each| (each.count, each.cell, each.label));
            tracing::debug!("following {} bytes back", wanted.len());
            let written = writes::rewind(input, wanted, self, progress)?;
            wanted = window::walk(input, written, self, progress)?;
        }
        for each in wanted {
            self.seed(each, WINDOW);
        }
        self.seeds.sort_by_key(|seed| std::cmp::Reverse(seed.count));
        self.cuts.sort_by_key(|cut| std::cmp::Reverse(cut.start));
        Ok(())
    }

    /// Adds a seed, and cuts this many instructions before it.
    fn seed(&mut self, seed: Seed, instructions: u64) {
        self.seeds.push(seed);
        let cut = seed.count.saturating_sub(instructions)..seed.count;
        if !cut.is_empty() && self.cuts.last() != Some(&cut) {
            self.cuts.push(cut);
        }
    }

    /// The seeds of this count. Earlier ones are forgotten.
    pub(super) fn seeds_at(&mut self, count: u64) -> impl Iterator<Item = &Seed> {
        while self.seeds.pop_if(|seed| seed.count < count).is_some() {}
        self.seeds.iter().rev().take_while(move |seed| seed.count == count)
    }

    /// Takes a cut that has begun by this count, and returns its end.
    pub(super) fn take_cut(&mut self, count: u64) -> Option<u64> {
        self.cuts.pop_if(|cut| cut.start <= count).map(|cut| cut.end)
    }

    /// The first count after this one that has a seed or begins a cut.
    pub(super) fn next_count(&self, count: u64) -> u64 {
        let seed = self.seeds.iter().rev().map(|seed| seed.count).find(|&at| at > count);
        seed.into_iter().chain(self.cuts.last().map(|cut| cut.start)).min().unwrap_or(u64::MAX)
    }
}
