//! Audits an output on another thread while it is written.
//!
//! This only works ahead. Unless it has found all of the output clean, the audit is made again
//! afterwards, and says what is wrong.

use std::fs::File;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use relog_recording::Reader;
use relog_replay::{Replay, STACK_BYTES};

use super::audit::{finds_nothing, stores_nothing};
use super::find::Places;
use super::secrets::Form;
use super::{Options, Secrets};
use crate::stages::{ProgressSink, Task};

const PROGRESS_PAUSE: Duration = Duration::from_millis(10);

/// What the two threads tell each other.
struct Shared {
    may_grow: Arc<AtomicBool>,
    is_wanted: AtomicBool,
    time: AtomicU64,
}

/// The thread gives up when this is dropped.
pub(super) struct Follower<'scope> {
    shared: Arc<Shared>,
    /// It gives whether the replay is clean.
    thread: Option<ScopedJoinHandle<'scope, bool>>,
    secrets: &'scope Secrets,
    options: Options,
}

impl<'scope> Follower<'scope> {
    /// Follows the empty file `output`, unless the audit needs what the pass is yet to learn.
    pub fn start(
        scope: &'scope Scope<'scope, '_>,
        output: File,
        secrets: &'scope Secrets,
        options: Options,
    ) -> Self {
        let (may_grow, is_wanted) = (Arc::new(true.into()), true.into());
        let shared = Arc::new(Shared { may_grow, is_wanted, time: 0.into() });
        let own = shared.clone();
        let follow = move || own.is_replay_clean(output, secrets, options).unwrap_or(false);
        let spawn = || thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, follow);
        let knows_all = secrets.list.iter().all(|secret| matches!(secret.form, Form::Text(_)));
        Self { shared, thread: knows_all.then(spawn).and_then(Result::ok), secrets, options }
    }

    /// Says that the output is of no use.
    pub fn give_up(&self) {
        self.shared.is_wanted.store(false, Ordering::Relaxed);
        self.shared.may_grow.store(false, Ordering::Release);
    }

    /// Whether the output, which is now `written`, is known to be sound and clean.
    pub fn finds_clean(mut self, written: &Reader, progress: &mut dyn ProgressSink) -> bool {
        let Some(thread) = self.thread.take() else { return false };
        self.shared.may_grow.store(false, Ordering::Release);
        progress.begin(Task::Auditing, written.summary().extent());
        let is_clean = stores_nothing(written, self.secrets, &self.options);
        while !thread.is_finished() {
            progress.advance(self.shared.time.load(Ordering::Relaxed));
            thread::sleep(PROGRESS_PAUSE);
        }
        is_clean && thread.join().unwrap_or(false)
    }
}

impl Drop for Follower<'_> {
    fn drop(&mut self) {
        self.give_up();
    }
}

impl Shared {
    fn is_replay_clean(&self, output: File, secrets: &Secrets, options: Options) -> Option<bool> {
        let recording = &Reader::follow(output, self.may_grow.clone()).ok()?;
        let replay = &mut Replay::open(recording, 0).ok()?;
        Some(finds_nothing(replay, Places::All, secrets, &options, &mut |time| {
            self.time.store(time, Ordering::Relaxed);
            match self.is_wanted.load(Ordering::Relaxed) {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            }
        }))
    }
}
