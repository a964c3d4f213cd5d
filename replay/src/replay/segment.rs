//! Replaying one [segment](crate::segment) at a time.

use relog_recording::Reader;

use super::{Player, Replay, Reported};
use crate::state::ReplayState;
use crate::{Known, Result, segment};

impl Replay {
    /// Opens a recording at the start of a segment, at whose end comes [`Stop::End`](crate::Stop).
    /// Returns the segment's number too, which is another if that checkpoint is damaged.
    ///
    /// A thread that is half way through its exit is not in the table, but its end is reported.
    pub fn open_segment(recording: &Reader, wanted: usize) -> Result<(Self, usize)> {
        let mut replay = Self::open(recording, segment::start_time(recording, wanted))?;
        if let Player::Original(original) = &mut replay.player {
            original.keep_to_segment();
        }
        let opened = segment::opened(recording, wanted, replay.time());
        Ok((replay, opened))
    }

    /// Goes on from the end of a segment, and returns the number of the next, if there is one.
    ///
    /// The replay forgets its processes and finds them again, and so reports just what one that was
    /// opened here would. It is spared loading the checkpoint and translating the code again. Only
    /// the count goes on.
    pub fn next_segment(&mut self) -> Option<usize> {
        let Player::Original(original) = &mut self.player else { return None };
        let next = original.reached_segment()?;
        self.state = ReplayState::new(Known::everything());
        self.state.starts_in_thread = original.cpu().system().is_user();
        original.follow_processes(&mut self.state.threads);
        original.keep_to_segment();
        self.reported = Reported { time: original.now().time, ..Reported::default() };
        self.resume_if_in_thread();
        Some(next)
    }
}
