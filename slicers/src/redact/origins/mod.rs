//! Traces a secret that was found too late back to where its bytes came from.
//!
//! A password typed key by key is recognised only once the last key is in, and a token only once
//! it has been decrypted. Each round replays parts of a `history` twice: `writes` finds the last
//! write to each byte, and `window` steps through the instructions before it and walks them
//! backwards. What was copied from elsewhere goes to the next round, until nothing is left.
//! `characters` takes over the bytes that an interpreter may have fetched from its cache, and
//! `bit_fields` finds those that a decompressor has looked up.

mod bit_fields;
mod characters;
mod history;
mod window;
mod writes;

use std::ops::Range;

use relog_recording::Reader;
use relog_taint_engine::{Cell, Grade, Label, Origin};

use super::find::Spot;
use super::{Limit, RedactError};
use crate::stages::{ProgressSink, Task};
use characters::{Characters, Clue};
use history::History;
use writes::Writer;

/// How many instructions before a write are looked at, and are cut if they computed a secret.
const WINDOW: u64 = 1000;
/// How many times a byte is followed from one place to the one before.
pub(super) const MOST_ROUNDS: usize = 250;
/// How many bytes are followed at once.
pub(super) const MOST_WANTED: usize = 1 << 20;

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

/// Why the past of a byte is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Aim {
    /// To taint it from the start. Its label says whether it is a secret or an ingredient of one.
    Origin,
    /// To learn when the character of this lookup was written.
    Age(usize),
    /// To find the character that chose the object of this lookup.
    Clue(usize, Clue),
}

/// A byte whose past is wanted.
#[derive(Clone, Copy, Debug)]
struct Wanted {
    byte: Seed,
    aim: Aim,
    /// How many instructions before it are to be looked at.
    reach: u64,
}

impl Wanted {
    fn new(byte: Seed, aim: Aim) -> Self {
        Self { byte, aim, reach: WINDOW }
    }
}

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
    ) -> Result<(), RedactError> {
        let seed = |Suspect { spot, origin }: &Suspect| Seed {
            count: spot.count,
            cell: spot.cell,
            label: Label::new(*origin, Grade::Copy),
        };
        self.seeds.extend(suspects.iter().map(seed));
        let mut wanted: Vec<_> =
            suspects.iter().map(|it| Wanted::new(seed(it), Aim::Origin)).collect();
        let mut characters = Characters::default();
        let last = suspects.iter().map(|suspect| suspect.spot.count).max();
        let history = &mut History::new(input, last.unwrap_or(0), progress)?;
        for round in 0.. {
            wanted.extend(characters.give_back(&wanted));
            wanted.sort_by_key(|each| (each.byte.count, each.byte.cell, each.aim));
            wanted.dedup_by_key(|it| (it.byte.count, it.byte.cell, it.byte.label, it.aim));
            match wanted.len() {
                0 => break,
                MOST_WANTED.. => return Err(Limit::Data.into()),
                _ if round == MOST_ROUNDS => return Err(Limit::Rounds.into()),
                bytes => tracing::debug!("following {bytes} bytes back"),
            }
            progress.begin(Task::Tracing, input.summary().extent());
            let writers = writes::find(history, &wanted, progress)?;
            let written = self.rewind(wanted.into_iter().zip(writers), &mut characters);
            wanted = window::walk(history, written, self, &mut characters, progress)?;
        }
        self.seeds.sort_by_key(|seed| std::cmp::Reverse(seed.count));
        self.cuts.sort_by_key(|cut| std::cmp::Reverse(cut.start));
        Ok(())
    }

    /// Moves each byte back to the instruction that wrote it. One from outside becomes a seed.
    fn rewind(
        &mut self,
        writers: impl Iterator<Item = (Wanted, Writer)>,
        characters: &mut Characters,
    ) -> Vec<Wanted> {
        let mut rewound = Vec::new();
        for (each, writer) in writers {
            let at = |count, cell| Wanted { byte: Seed { count, cell, ..each.byte }, ..each };
            match (each.aim, writer) {
                _ if each.byte.cell.address().is_none() => rewound.push(each),
                (Aim::Age(lookup), Writer::Instruction(count)) => {
                    characters.note_written(lookup, count)
                }
                (Aim::Age(_), _) | (Aim::Clue(..), Writer::Outside(_)) => {}
                (Aim::Origin, Writer::Outside(count)) => self.seed(Seed { count, ..each.byte }, 0),
                (_, Writer::Copy(count, cell)) => rewound.push(at(count.saturating_sub(1), cell)),
                (_, Writer::Instruction(count)) => rewound.push(at(count, each.byte.cell)),
            }
        }
        rewound.retain(|each| match each.aim {
            Aim::Clue(lookup, clue) => characters.is_open(lookup, clue, each.byte.count),
            Aim::Origin | Aim::Age(_) => true,
        });
        rewound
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
