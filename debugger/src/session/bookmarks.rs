//! Going to where the session has been, and on into a child.

use relog_cpu::Unobserved;
use relog_replay::{Mark, Moment, Stop, Timestamp};

use super::Session;
use crate::Result;

/// A stop to come back to.
#[derive(Clone, Copy, Debug)]
pub struct Bookmark {
    /// When it is.
    pub at: Timestamp,
    mark: Mark,
}

impl Session {
    /// The present stop.
    pub fn bookmark(&self) -> Bookmark {
        Bookmark { at: self.replay().now(), mark: self.timeline.mark() }
    }

    /// Goes to a bookmark, or as near as there is a state to show.
    pub fn go_to_bookmark(&mut self, bookmark: Bookmark) -> Result<()> {
        // An original may have been opened anew since, and then has other marks.
        if self.is_original() {
            return self.seek(Moment::Position(bookmark.at.position));
        }
        self.timeline.go_to(bookmark.mark)?;
        self.stay_in_process()
    }

    /// Goes to where the session started.
    pub fn restart(&mut self) -> Result<()> {
        match self.began_late() {
            true => self.seek(Moment::Time(self.replay().recording().summary().extent().start)),
            false => self.go_to(self.launch),
        }
    }

    /// From the return of a fork, goes to the child's first instruction, and debugs that process from
    /// then on. It stays, and returns false, if the child does not run in the slice.
    pub fn follow_child(&mut self) -> Result<bool> {
        let (present, thread) = (self.timeline.mark(), self.current_thread());
        let fork = self.visits().departures.get(&thread);
        let Some((call, child)) = fork.and_then(|it| Some((it.at, it.child?))) else {
            return Ok(false);
        };
        // The child may have run before its parent.
        self.timeline.go_to(call)?;
        while self.replay().running().is_none_or(|running| running.process != child) {
            if self.timeline.advance(u64::MAX, &mut Unobserved)? == Stop::End {
                self.timeline.go_to(present)?;
                return Ok(false);
            }
        }
        self.launch = self.replay().count();
        self.timeline.seek_count(self.launch)?;
        (self.focus, self.begin, self.began) =
            (Some(child), self.timeline.mark(), self.replay().now());
        Ok(true)
    }
}
