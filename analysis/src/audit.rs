//! Shows on many cores that a recording is free of some secrets.
//!
//! Each segment's memory is searched apart. A secret can arrive in pieces on both sides of a checkpoint, so
//! one more replay, which watches no memory, searches the streams. This only works ahead: what a search
//! finds bears on the rest of it, so the findings are those of an audit in one replay.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use relog_recording::Reader;
use relog_replay::{Replay, Result, STACK_BYTES};
use relog_slicers::internal::redact::{Options, Places, Secrets, finds_nothing, stores_nothing};

use crate::segments::{Analysis, Question, Workers};

struct Search<'a> {
    secrets: &'a Secrets,
    options: &'a Options,
    /// Whether anything has been found, or has gone wrong.
    is_in_doubt: AtomicBool,
}

/// Whether an audit would succeed and find nothing. It is false too if that cannot be told this way.
pub fn is_clean(
    recording: &Reader,
    secrets: &Secrets,
    options: &Options,
    workers: Workers,
) -> bool {
    let search = Search { secrets, options, is_in_doubt: false.into() };
    let search_the_rest = || {
        search.expect(stores_nothing(recording, secrets, options));
        let opened = Replay::plain(recording);
        search.expect(opened.is_ok_and(|mut it| search.run(&mut it, Places::Streams, &mut |_| {})));
    };
    thread::scope(|scope| {
        let rest =
            thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, search_the_rest);
        search.expect(rest.is_ok());
        search.expect(workers.replay(recording, &search, drop).is_ok());
    });
    !search.is_in_doubt.into_inner()
}

impl Search<'_> {
    fn expect(&self, is_well: bool) {
        self.is_in_doubt.fetch_or(!is_well, Ordering::Relaxed);
    }

    fn run(&self, replay: &mut Replay, places: Places, progress: &mut dyn FnMut(u64)) -> bool {
        finds_nothing(replay, places, self.secrets, self.options, &mut |time| {
            progress(time);
            match self.is_in_doubt.load(Ordering::Relaxed) {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        })
    }
}

impl Analysis for Search<'_> {
    type Part = ();
    /// There is none once the search has been given up.
    type Player = Option<Replay>;

    /// It would have to name the secrets in a shared folder.
    fn question(&self) -> Option<Question> {
        None
    }

    fn open(&self, recording: &Reader, segment: usize) -> Result<(Option<Replay>, usize)> {
        if self.is_in_doubt.load(Ordering::Relaxed) {
            return Ok((None, segment));
        }
        Replay::open_segment(recording, segment).map(|(replay, opened)| (Some(replay), opened))
    }

    fn play(
        &self,
        replay: &mut Option<Replay>,
        progress: &mut dyn FnMut(u64),
    ) -> Result<((), Option<usize>)> {
        let Some(replay) = replay else { return Ok(((), None)) };
        // The finder of the last segment had the TLB hide what this one must see.
        replay.cpu_mut().memory_mut().flush_tlb();
        let is_clean = self.run(replay, Places::Memory, progress);
        self.expect(is_clean);
        Ok(((), if is_clean { replay.next_segment() } else { None }))
    }
}
