//! Going back to an earlier stop.

use super::{Replay, Source, Status};
use crate::excerpt;
use crate::original::SavedTracked;

/// Everything about a replay but its RAM and its breakpoints.
pub struct Saved {
    source: SavedSource,
    status: Status,
}

enum SavedSource {
    Original(Box<SavedTracked>),
    Excerpt(Box<excerpt::Saved>),
}

impl Replay {
    /// Remembers the present stop. This is cheap, as the copy shares what does not change.
    pub fn save(&self) -> Saved {
        let source = match &self.source {
            Source::Original(original) => SavedSource::Original(Box::new(original.save())),
            Source::Excerpt(player) => SavedSource::Excerpt(Box::new(player.save())),
        };
        Saved { source, status: self.status.clone() }
    }

    /// Goes back or forth to a saved stop. The caller restores RAM.
    ///
    /// # Panics
    ///
    /// If `saved` is from the replay of another kind of recording.
    pub fn restore(&mut self, saved: &Saved) {
        match (&mut self.source, &saved.source) {
            (Source::Original(original), SavedSource::Original(saved)) => original.restore(saved),
            (Source::Excerpt(player), SavedSource::Excerpt(saved)) => player.restore(saved),
            _ => panic!("the saved state belongs to another replay"),
        }
        self.status.clone_from(&saved.status);
    }
}
