//! Finds the calls that the first release sent to an old target while it recorded.
//!
//! Its translator could keep the old target of a call that a JIT had rewritten near the end of a
//! page. Whether it did depended on what it had translated, which no file says. So a batch that
//! diverges is played again with one guess after another, until its check matches.

mod rewrites;
mod trial;

use std::iter::zip;
use std::sync::Arc;

use relog_machine::event::Batch;

use super::{Player, SavedPlayer};
use crate::images::{Image, Images};
use rewrites::Rewrites;
use trial::{Guess, Trial};

/// A batch that no guess has mended after this many playings stays lost.
const MOST_TRIALS: usize = 500;

/// What the search carries from one batch to the next.
pub(super) struct StaleCalls {
    images: Images,
    rewrites: Rewrites,
    /// The guesses that still held at the end of the last batch.
    holding: Vec<Guess>,
}

impl StaleCalls {
    pub fn new(player: &mut Player) -> Self {
        let images = Images::new(player.vm.cpu.memory_mut());
        Self { images, rewrites: Rewrites::default(), holding: Vec::new() }
    }

    /// The batch with the events that make it replay, or unchanged if none are found or needed.
    /// The player is at its start, and stays there.
    pub fn mend(&mut self, player: &mut Player, batch: Arc<Batch>) -> Arc<Batch> {
        let start = (player.save(), self.images.take(player.vm.cpu.memory_mut()).0);
        let guesses = std::mem::take(&mut self.holding);
        let mut search = Search { calls: self, player, batch: &batch, start, trials: 0 };
        let matched = search.run(guesses);
        search.rewind();
        let Some(trial) = matched else { return batch };
        let mended = Arc::new(trial.amend(&batch));
        let holding = trial.guesses.iter().filter(|guess| guess.holds(&trial.rewrites));
        self.holding = holding.map(|guess| guess.with_limit(Guess::NO_LIMIT)).collect();
        self.rewrites = trial.rewrites;
        mended
    }
}

/// The search in one batch.
struct Search<'a> {
    calls: &'a mut StaleCalls,
    player: &'a mut Player,
    batch: &'a Arc<Batch>,
    start: (SavedPlayer, Image),
    trials: usize,
}

impl Search<'_> {
    /// Changes the guesses for as long as that gets further. Returns the trial that matches.
    fn run(&mut self, guesses: Vec<Guess>) -> Option<Trial> {
        let mut best = self.play(guesses)?;
        while best.failed.is_some() {
            best = self.improve(&best)?;
        }
        Some(best)
    }

    /// A trial that differs in a guess or two, and matches or gets further.
    fn improve(&mut self, failed: &Trial) -> Option<Trial> {
        let suspects = self.suspects(failed)?;
        for round in rounds_of_changes(&suspects) {
            let mut best: Option<Trial> = None;
            for changed in round {
                let is_kept = |given: &&Guess| changed.iter().all(|it| it.rewrite != given.rewrite);
                let guesses = failed.given.iter().filter(is_kept).chain(&changed).cloned();
                let trial = self.play(guesses.collect())?;
                if trial.failed.is_none() {
                    return Some(trial);
                }
                if trial.failed > best.as_ref().unwrap_or(failed).failed {
                    best = Some(trial);
                }
            }
            if best.is_some() {
                return best;
            }
        }
        None
    }

    /// The rewritten calls that ran in a trial, the likeliest first, with how often they ran.
    fn suspects(&mut self, failed: &Trial) -> Option<Vec<Guess>> {
        let mut all = failed.given.clone();
        for &rewrite in &failed.rewritten {
            if all.iter().all(|guess| guess.rewrite != rewrite) {
                all.push(Guess::new(rewrite, 0));
            }
        }
        let counted = self.play(all.clone())?.guesses;
        zip(&mut all, counted).for_each(|(guess, counted)| guess.runs = counted.runs);
        all.retain(|guess| guess.runs > 0);
        Some(all)
    }

    /// Plays the batch from its start, unless that was done too often.
    fn play(&mut self, guesses: Vec<Guess>) -> Option<Trial> {
        self.trials += 1;
        if self.trials > MOST_TRIALS {
            return None;
        }
        self.rewind();
        self.player.playback.cursor.load(self.batch.clone(), self.player.vm.ticks()).ok()?;
        Some(Trial::play(self.player, guesses, self.calls.rewrites.clone()))
    }

    fn rewind(&mut self) {
        let memory = self.player.vm.cpu.memory_mut();
        self.calls.images.restore(memory, &self.start.1);
        self.player.restore(&self.start.0);
        // What one trial's observer let be cached would be hidden from the next.
        self.player.vm.cpu.memory_mut().flush_tlb();
    }
}

/// Changes to try, the likeliest first. The release mostly kept an old target until the page was
/// written, and that of two calls in one batch is rare. Rarer still, it dropped one sooner.
fn rounds_of_changes(suspects: &[Guess]) -> impl Iterator<Item = Vec<Vec<Guess>>> {
    let each_with = move |limit| -> Vec<Vec<Guess>> {
        let changed = suspects.iter().filter(|suspect| suspect.differs_with(limit));
        changed.map(|suspect| vec![suspect.with_limit(limit)]).collect()
    };
    let singles = each_with(Guess::NO_LIMIT);
    let mut pairs = Vec::new();
    for (index, second) in singles.iter().enumerate() {
        pairs.extend(singles[..index].iter().map(|first| [&first[..], second].concat()));
    }
    let most_runs = suspects.iter().map(|suspect| suspect.runs).max().unwrap_or(0);
    [singles, pairs].into_iter().chain((0..=most_runs).map(each_with))
}
