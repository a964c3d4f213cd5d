//! Replaying one [segment](crate::segment) at a time.

use relog_recording::{Origin, Reader};

use super::{Player, Processes, Replay, Reported};
use crate::excerpt::{self, Pieces, Place};
use crate::state::ReplayState;
use crate::{Error, Known, Result, segment};

impl Replay {
    /// Opens a recording at the start of a segment, at whose end comes [`Stop::End`](crate::Stop).
    /// Returns the segment's number too, which is another if that checkpoint is damaged.
    ///
    /// A thread that is half way through its exit is not in the table, but its end is reported.
    pub fn open_segment(recording: &Reader, wanted: usize) -> Result<(Self, usize)> {
        if recording.header().origin == Origin::Excerpt {
            let later = (1..=wanted.min(segment::count(recording) - 1)).rev();
            let mut sound =
                later.filter_map(|it| Some((Self::in_excerpt(recording, it).ok()?, it)));
            return sound.next().map_or_else(|| Ok((Self::in_excerpt(recording, 0)?, 0)), Ok);
        }
        let mut replay = Self::open(recording, segment::start_time(recording, wanted))?;
        if let Player::Original(original) = &mut replay.player {
            original.keep_to_segment();
        }
        let opened = segment::opened(recording, wanted, replay.time());
        Ok((replay, opened))
    }

    /// Goes to where [`open_segment`](Self::open_segment) would start, and returns that segment's
    /// number. It keeps its RAM and its translated code, and its count goes on.
    ///
    /// If it cannot, as in an excerpt, the replay is of no more use: open another.
    pub fn reopen_segment(&mut self, wanted: usize) -> Option<usize> {
        let Player::Original(original) = &mut self.player else { return None };
        original.reopen(segment::start_time(&self.recording, wanted)).ok()?;
        self.start_over();
        Some(segment::opened(&self.recording, wanted, self.time()))
    }

    fn in_excerpt(recording: &Reader, segment: usize) -> Result<Self> {
        let mut state = ReplayState::new(Known::default());
        let mut player = match segment {
            0 => excerpt::Player::open(recording, &mut state)?,
            _ => excerpt::Player::open_at(recording, recording.states()[segment], &mut state)?,
        };
        player.keep_to_segment(true);
        Ok(Self::new(recording, Player::Excerpt(Box::new(player)), state, Processes::Followed))
    }

    /// Makes the replay of an excerpt's segment run on to the end of the file.
    pub fn ignore_checkpoints(&mut self) {
        if let Player::Excerpt(player) = &mut self.player {
            player.keep_to_segment(false);
        }
    }

    /// Goes on from the end of a segment, and returns the number of the next, if there is one.
    ///
    /// The replay forgets its processes and finds them again, and so reports just what one that was
    /// opened here would. That of an original is spared loading the checkpoint and translating the
    /// code again, and only its count goes on.
    pub fn next_segment(&mut self) -> Option<usize> {
        let original = match &mut self.player {
            Player::Original(original) => original,
            Player::Excerpt(player) => {
                let next = player.pass_checkpoint()?;
                // It can do without a damaged checkpoint.
                if let Ok(mut opened) = Self::in_excerpt(&self.recording, next) {
                    opened.set_breakpoints(self.breakpoints.iter().copied());
                    *self = opened;
                }
                return Some(next);
            }
        };
        let next = original.reached_segment()?;
        self.start_over();
        Some(next)
    }

    /// Forgets all that an original has shown before the segment at whose start it stands.
    fn start_over(&mut self) {
        let Player::Original(original) = &mut self.player else { return };
        self.state = ReplayState::new(Known::everything());
        self.state.starts_in_thread = original.cpu().system().is_user();
        original.follow_processes(&mut self.state.threads);
        original.keep_to_segment();
        self.reported = Reported { time: original.now().time, ..Reported::default() };
        self.resume_if_in_thread();
    }

    /// Goes on from the end of an excerpt's segment. Returns the number of the next, and whether its
    /// checkpoint is the state that this replay has reached.
    pub(crate) fn compare_checkpoint(&mut self) -> Option<(usize, Result<()>)> {
        let Player::Excerpt(player) = &mut self.player else { return None };
        let next = player.pass_checkpoint()?;
        let compared = Self::in_excerpt(&self.recording, next).and_then(|stored| {
            let difference = match (self.restate()?, stored.restate()?) {
                _ if stored.now() != self.now() => "it is for another instant",
                (Some(own), Some(other)) if own == other => return Ok(()),
                _ => "its snapshot gives another state",
            };
            Err(Error::WrongCheckpoint { at: self.now(), difference: difference.into() })
        });
        Some((next, compared))
    }

    /// Completes the kernel entry that an excerpt has just announced, and returns the place and the
    /// snapshot of a checkpoint there, if it can have one.
    pub(crate) fn checkpoint_after_entry(&mut self) -> Result<Option<(Place, Pieces)>> {
        let Player::Excerpt(player) = &mut self.player else { return Ok(None) };
        Ok(player.complete_entry(&mut self.state)?.zip(self.restate()?))
    }

    fn restate(&self) -> Result<Option<Pieces>> {
        match (&self.player, self.running()) {
            (Player::Excerpt(player), None) => player.restate(&self.state),
            _ => Ok(None),
        }
    }
}
