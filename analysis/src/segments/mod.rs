//! Answers a question on many cores: maps [segments](relog_replay::segment) to partial results,
//! and merges those in order.
//!
//! ```text
//! segments   0  1  2  3  4  5  6  7  8  9
//! jobs       a ------->  b->b ---------->      each arrow loads one checkpoint
//! merge      0  1  2  3  4  5  6  7  8  9      on the caller's thread
//! ```
//!
//! # Invariants
//!
//! - A segment's part is the same whether its player was opened there or came from another.
//!   So the answer does not depend on the number of jobs.
//! - Each part names the segment that follows it, and the merge takes only the parts on that chain.
//!   A gap or a damaged checkpoint takes a segment off the chain.
//! - Jobs and clusters only work ahead. Whatever they fail to deliver, the merge plays itself, and so it
//!   meets every error that matters at first hand.

mod cluster;
mod helper;
mod plan;
mod question;
mod threads;

use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::unix::net::UnixStream;

use relog_recording::Reader;
use relog_replay::{Result, segment};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use cluster::{Cluster, Order, Results, lacks_features};
pub use helper::help;
pub(crate) use question::Question;

/// Progress is told in steps of at least this much guest time, since all threads share its counter.
const PROGRESS_STEP: u64 = 10_000_000;

/// A question that each segment answers in part.
pub(crate) trait Analysis: Sync {
    /// What one segment yields.
    type Part: Serialize + DeserializeOwned + Send;
    /// A replay that stands at the start of a segment.
    type Player;
    /// For each job, how many segments may be played before their turn. Their parts wait in memory.
    const AHEAD: usize = 32;

    /// How another process is told of this analysis, unless it must stay in this one.
    fn question(&self) -> Option<Question>;

    /// The segments that have anything to say.
    fn segments(&self, recording: &Reader) -> Range<usize> {
        0..segment::count(recording)
    }

    /// Starts at a segment, and returns its number, which is another if that checkpoint is damaged.
    fn open(&self, recording: &Reader, segment: usize) -> Result<(Self::Player, usize)>;

    /// Does the same with a player that has played another segment, if that is cheaper. If it
    /// returns no number, the player is dropped and another is opened.
    fn reopen(&self, _: &Reader, _: &mut Self::Player, _segment: usize) -> Option<usize> {
        None
    }

    /// Plays one segment, and tells `progress` the guest's time as it passes. Returns the number of
    /// the next segment too, if there is one.
    fn play(
        &self,
        player: &mut Self::Player,
        progress: &mut dyn FnMut(u64),
    ) -> Result<(Self::Part, Option<usize>)>;
}

/// Who replays the segments.
#[derive(Clone, Copy)]
pub struct Workers<'a> {
    /// The most segments to replay at once. Fewer are if memory is short.
    pub jobs: NonZeroUsize,
    /// Lines to processes that [`help`]. Each takes over the replays of one job.
    pub helpers: &'a [UnixStream],
    /// Replays them instead of the jobs.
    pub cluster: Option<&'a dyn Cluster>,
    /// Is told of each stretch of guest time that has been replayed, by its length.
    pub progress: &'a (dyn Fn(u64) + Sync),
}

/// The part of one segment.
#[derive(Serialize, Deserialize)]
struct Played<P> {
    segment: usize,
    part: P,
    next: Option<usize>,
}

/// What came of a job's turn at a segment.
#[derive(Serialize, Deserialize)]
struct Outcome<P> {
    /// There is none if a replay does not come to that segment.
    played: Option<Played<P>>,
    /// The segment at which the job now stands.
    next: Option<usize>,
}

impl<'a> Workers<'a> {
    /// Up to `jobs` threads of this process.
    pub fn new(jobs: NonZeroUsize, progress: &'a (dyn Fn(u64) + Sync)) -> Self {
        Self { jobs, helpers: &[], cluster: None, progress }
    }

    /// Gives `merge` the part of each segment, in order.
    pub(crate) fn replay<A: Analysis>(
        self,
        recording: &Reader,
        analysis: &A,
        merge: impl FnMut(A::Part),
    ) -> Result<()> {
        let segments = analysis.segments(recording);
        let work = Work { recording, analysis, progress: self.progress };
        let mut chain = Chain { work, expected: Some(segments.start), own: None, merge };
        if let Some((cluster, question)) = self.cluster.zip(analysis.question()) {
            cluster::delegate(work, question, segments.clone(), cluster, |played| {
                chain.take(played)
            })?;
        } else if let jobs @ 2.. = plan::jobs(recording, self.jobs.get().min(segments.len())) {
            threads::play(work, segments.clone(), jobs, self.helpers, |played| chain.take(played))?;
        }
        chain.play_up_to(segments.end)
    }
}

/// What every thread needs.
struct Work<'a, A> {
    recording: &'a Reader,
    analysis: &'a A,
    progress: &'a (dyn Fn(u64) + Sync),
}

impl<A> Clone for Work<'_, A> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A> Copy for Work<'_, A> {}

/// A player, and the segment that it plays next.
struct Cursor<A: Analysis> {
    player: A::Player,
    segment: Option<usize>,
}

impl<A: Analysis> Work<'_, A> {
    /// Brings a cursor to the first segment from `wanted` on that a replay comes to.
    fn seek(self, old: Option<Cursor<A>>, wanted: usize) -> Result<Cursor<A>> {
        let mut cursor = match old.and_then(|old| self.reuse(old, wanted)) {
            Some(old) => old,
            None => {
                let (player, segment) = self.analysis.open(self.recording, wanted)?;
                Cursor { player, segment: Some(segment) }
            }
        };
        while cursor.segment.is_some_and(|segment| segment < wanted) {
            cursor.segment = self.analysis.play(&mut cursor.player, &mut |_| {})?.1;
        }
        Ok(cursor)
    }

    fn reuse(self, mut old: Cursor<A>, wanted: usize) -> Option<Cursor<A>> {
        if old.segment != Some(wanted) {
            old.segment = Some(self.analysis.reopen(self.recording, &mut old.player, wanted)?);
        }
        Some(old)
    }

    /// Plays a segment for a job, which keeps its cursor unless this fails.
    fn carry_out(self, own: &mut Option<Cursor<A>>, segment: usize) -> Result<Outcome<A::Part>> {
        let mut cursor = self.seek(own.take(), segment)?;
        let played = if cursor.segment == Some(segment) { self.play(&mut cursor)? } else { None };
        Ok(Outcome { played, next: own.insert(cursor).segment })
    }

    /// Plays the segment at a cursor, unless the recording has ended.
    fn play(self, cursor: &mut Cursor<A>) -> Result<Option<Played<A::Part>>> {
        let Some(segment) = cursor.segment else { return Ok(None) };
        tracing::debug!(segment, "replaying a segment");
        let mut told = self.recording.states().get(segment).map_or(0, |state| state.time);
        let (part, next) = self.analysis.play(&mut cursor.player, &mut |time| {
            if time.saturating_sub(told) >= PROGRESS_STEP {
                (self.progress)(time - told);
                told = time;
            }
        })?;
        cursor.segment = next;
        Ok(Some(Played { segment, part, next }))
    }
}

/// The merge, which follows the chain of segments.
struct Chain<'a, A: Analysis, M> {
    work: Work<'a, A>,
    /// The segment whose part comes next, unless the recording has ended.
    expected: Option<usize>,
    /// For the segments that nobody else has played.
    own: Option<Cursor<A>>,
    merge: M,
}

impl<A: Analysis, M: FnMut(A::Part)> Chain<'_, A, M> {
    fn take(&mut self, played: Played<A::Part>) -> Result<()> {
        self.play_up_to(played.segment)?;
        if self.expected == Some(played.segment) {
            self.own = None;
            self.expected = played.next;
            (self.merge)(played.part);
        }
        Ok(())
    }

    fn play_up_to(&mut self, end: usize) -> Result<()> {
        while let Some(wanted) = self.expected.filter(|&wanted| wanted < end) {
            let mut cursor = self.work.seek(self.own.take(), wanted)?;
            if let Some(played) = self.work.play(&mut cursor)? {
                (self.merge)(played.part);
            }
            self.expected = cursor.segment;
            self.own = Some(cursor);
        }
        Ok(())
    }
}
