//! Lists the changes to files and the connections of a recording, in segments.
//!
//! A segment hands on its packets, and the merge makes connections of them. A change to a file is
//! put together from several hooks, though, and a checkpoint may fall between those. So the segment
//! in which it began *runs over* into the next until it is complete:
//!
//! ```text
//!                 checkpoint
//! one segment   ------|--+        runs over, up to the write's return
//! a write          [-----]
//! the next            |..+------  whatever it saw until then is dropped
//! ```

use relog_cpu::Unobserved;
use relog_introspect::io::{Hook, KernelCall};
use relog_introspect::{Change, Profile, Tid, Tracker};
use relog_recording::Reader;
use relog_replay::{Error, Position, Replay, Result, Stop};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{IoError, Progress, Seen, Unseen, Watch};
use crate::files::{FileEvent, FileWatcher, Note};
use crate::network::{Connection, Flows, Sighting, Sightings};
use crate::segments::{Analysis, Question, Workers};

/// A thread that has come to no hook for so many nanoseconds waits for something other than a file.
const PATIENCE: u64 = 1_000_000_000;

/// What to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topic {
    /// The changes to files.
    Files,
    /// The connections.
    Connections,
    /// Both, in one replay.
    Both,
}

/// What a recording shows of files and connections, oldest first.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct IoHistory {
    /// Every change to a file, if those were asked for.
    pub files: Vec<FileEvent>,
    /// Every connection, if those were asked for.
    pub connections: Vec<Connection>,
    /// Where there may have been more.
    pub unseen: Unseen,
}

impl IoHistory {
    /// Replays a recording.
    pub fn of(
        recording: &Reader,
        topic: Topic,
        workers: Workers,
    ) -> std::result::Result<Self, IoError> {
        // No job is started for a recording that does not show its kernel.
        Watch::new(Replay::plain(recording)?, topic.hooks())?;
        let (mut history, mut flows, mut covered) = (Self::default(), Flows::default(), None);
        workers.replay(recording, &IoScan(topic), |part| {
            let is_new = |event: &FileEvent| Some(event.at.position) > covered;
            history.files.extend(part.files.into_iter().filter(is_new));
            covered = covered.max(part.ran_over_to);
            part.network.into_iter().for_each(|sighting| flows.add(sighting));
            history.unseen.gaps.extend(part.unseen.gaps);
            history.unseen.memory |= part.unseen.memory;
        })?;
        Ok(Self { connections: flows.connections(), ..history })
    }
}

impl Topic {
    fn hooks(self) -> fn(Hook) -> bool {
        match self {
            Self::Files => Hook::is_for_files,
            Self::Connections => Hook::is_for_network,
            Self::Both => |_| true,
        }
    }
}

pub(crate) struct IoScan(pub Topic);

#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    files: Vec<FileEvent>,
    /// Up to where in later segments those go.
    ran_over_to: Option<Position>,
    network: Vec<Sighting>,
    unseen: Unseen,
}

impl Analysis for IoScan {
    type Part = Part;
    type Player = Watch;

    fn question(&self) -> Option<Question> {
        Some(Question::Io(self.0))
    }

    fn open(&self, recording: &Reader, segment: usize) -> Result<(Watch, usize)> {
        let (replay, opened) = Replay::open_segment(recording, segment)?;
        match Watch::new(replay, self.0.hooks()) {
            Ok(watch) => Ok((watch, opened)),
            Err(IoError::Replay(error)) => Err(error),
            // The recording's start has shown its kernel.
            Err(error) => Err(Error::malformed(&error.to_string())),
        }
    }

    fn reopen(&self, _: &Reader, watch: &mut Watch, segment: usize) -> Option<usize> {
        watch.replay.reopen_segment(segment).inspect(|_| watch.start_over())
    }

    fn play(&self, watch: &mut Watch, progress: Progress) -> Result<(Part, Option<usize>)> {
        let mut changes = (self.0 != Topic::Connections).then(|| Changes::new(watch));
        let mut network = Sightings::default();
        loop {
            let seen = match &mut changes {
                Some(changes) => changes.next(watch)?,
                None => watch.next(&mut Unobserved)?,
            };
            if self.0 != Topic::Files {
                Sighting::all(watch, &seen).into_iter().for_each(|(it, _)| network.add(it));
            }
            progress(watch.replay.time());
            if let Seen::Stop(Stop::End) = seen {
                break;
            }
        }

        let (unseen, mut next) = (watch.unseen(), watch.replay.next_segment());
        let mut ran_over_to = None;
        if let Some((changes, segment)) = changes.as_mut().zip(next) {
            ran_over_to = changes.run_over(watch)?;
            if ran_over_to.is_some() {
                next = go_back(&mut watch.replay, segment)?;
            }
        }
        watch.start_over();
        let files = changes.map(|changes| changes.events).unwrap_or_default();
        Ok((Part { files, ran_over_to, network: network.list, unseen }, next))
    }
}

/// Takes a replay to the start of a segment, even if that checkpoint is damaged.
fn go_back(replay: &mut Replay, wanted: usize) -> Result<Option<usize>> {
    let mut segment = replay.reopen_segment(wanted);
    if segment.is_none() {
        let opened;
        (*replay, opened) = Replay::open_segment(replay.recording(), wanted)?;
        segment = Some(opened);
    }
    while segment.is_some_and(|segment| segment < wanted) {
        while replay.run_unwatched()? != Stop::End {}
        segment = replay.next_segment();
    }
    Ok(segment)
}

/// Follows the changes to files from the start of one segment.
struct Changes {
    watcher: FileWatcher,
    events: Vec<FileEvent>,
    tracker: Option<Tracker>,
    /// The threads that have entered the kernel, and when each last did something to a file there.
    in_kernel: FxHashMap<Tid, Option<u64>>,
}

impl Changes {
    fn new(watch: &Watch) -> Self {
        let profile = Profile::decode(&watch.replay.recording().header().kernel_profile);
        Self {
            watcher: FileWatcher::new(watch),
            events: Vec::new(),
            tracker: profile.ok().map(Tracker::new),
            in_kernel: FxHashMap::default(),
        }
    }

    fn next(&mut self, watch: &mut Watch) -> Result<Seen> {
        let seen = self.watcher.next(watch)?;
        self.events.extend(self.watcher.take_notes().into_iter().filter_map(Note::into_event));
        let running = watch.replay.running().map(|running| running.thread);
        match (&seen, running) {
            (Seen::Stop(Stop::Entering(_)), Some(it)) => _ = self.in_kernel.insert(it, None),
            (Seen::Stop(Stop::Returned), Some(it)) => _ = self.in_kernel.remove(&it),
            (Seen::Stop(Stop::Process(event)), _) => match event.change {
                Change::ThreadExited(it) | Change::Exec { caller: it, .. } => {
                    self.in_kernel.remove(&it);
                }
                _ => {}
            },
            (Seen::Stop(Stop::Gap(_)), _) => self.in_kernel.clear(),
            (Seen::Call(call), _) => _ = self.note_call(watch, call),
            _ => {}
        }
        Ok(seen)
    }

    /// Notes a call that a later hook may depend on.
    fn note_call(&mut self, watch: &Watch, call: &KernelCall) -> Option<()> {
        match *call {
            KernelCall::Opens(file) | KernelCall::Uses(file) => _ = watch.view().inode(file)?,
            KernelCall::ChoosesMount(_) | KernelCall::Writes(_) => {}
            _ => return None,
        }
        let task = self.tracker.as_ref()?.current_task(watch.replay.cpu().ram())?;
        *self.in_kernel.get_mut(&task.thread)? = Some(watch.replay.time());
        Some(())
    }

    fn is_busy(&self, thread: Tid, now: u64) -> bool {
        let last = self.in_kernel.get(&thread).copied().flatten();
        last.is_some_and(|last| now.saturating_sub(last) < PATIENCE)
    }

    /// Goes on until all that is under way has ended. Returns where that is, unless it is here.
    fn run_over(&mut self, watch: &mut Watch) -> Result<Option<Position>> {
        let mut threads: Vec<_> = self.in_kernel.keys().copied().collect();
        let (mut calls, mut reached) = (Vec::from_iter(watch.unfinished_on_files()), None);
        loop {
            threads.retain(|&thread| self.is_busy(thread, watch.replay.time()));
            calls.retain(|&call| watch.unfinished_on_files().any(|other| other == call));
            if threads.is_empty() && calls.is_empty() {
                return Ok(reached);
            }
            let seen = self.next(watch)?;
            reached = Some(watch.replay.position());
            if matches!(seen, Seen::Stop(Stop::End)) && watch.replay.next_segment().is_none() {
                return Ok(reached);
            }
        }
    }
}
