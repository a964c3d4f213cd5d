//! Returning to a stop, by way of a copy of the whole replay.

use super::{Player, Replay, Reported};
use crate::excerpt;
use crate::images::{Image, Images};
use crate::original::SavedTracked;
use crate::state::ReplayState;

/// A replay at one stop, with its RAM. It shares with other snapshots the pages that they have in
/// common. Breakpoints and guards are the client's, and not part of it.
pub struct Snapshot {
    player: SavedPlayer,
    state: ReplayState,
    reported: Reported,
    ram: Image,
    changed_pages: usize,
}

enum SavedPlayer {
    Original(Box<SavedTracked>),
    Excerpt(Box<excerpt::Saved>),
}

impl Snapshot {
    /// How many pages had been written since the last snapshot or rewind, which is what it cost.
    pub fn changed_pages(&self) -> usize {
        self.changed_pages
    }
}

impl Replay {
    /// Remembers the present stop. The first snapshot copies all RAM that is not zero, and later
    /// ones only what has changed.
    pub fn snapshot(&mut self) -> Snapshot {
        let memory = self.player.cpu_mut().memory_mut();
        let images = self.images.get_or_insert_with(|| Images::new(memory));
        let (ram, changed_pages) = images.take(memory);
        let player = match &self.player {
            Player::Original(original) => SavedPlayer::Original(Box::new(original.save())),
            Player::Excerpt(player) => SavedPlayer::Excerpt(Box::new(player.save())),
        };
        let (state, reported) = (self.state.clone(), self.reported.clone());
        Snapshot { player, state, reported, ram, changed_pages }
    }

    /// Goes to the stop of a snapshot, be that behind or ahead.
    ///
    /// # Panics
    ///
    /// It may, if the snapshot is of another recording.
    pub fn rewind(&mut self, snapshot: &Snapshot) {
        let memory = self.player.cpu_mut().memory_mut();
        let images = self.images.get_or_insert_with(|| Images::new(memory));
        images.restore(memory, &snapshot.ram);
        match (&mut self.player, &snapshot.player) {
            (Player::Original(original), SavedPlayer::Original(saved)) => original.restore(saved),
            (Player::Excerpt(player), SavedPlayer::Excerpt(saved)) => player.restore(saved),
            _ => panic!("the snapshot is of another recording"),
        }
        self.state.clone_from(&snapshot.state);
        self.reported.clone_from(&snapshot.reported);
        // An observer's verdicts were about another state.
        self.cpu_mut().memory_mut().flush_tlb();
    }

    /// The memory that the copies of RAM in live snapshots take.
    pub fn snapshot_bytes(&self) -> usize {
        self.images.as_ref().map_or(0, Images::bytes)
    }
}
