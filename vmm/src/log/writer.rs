//! The recorder's side of the log, and the thread behind it.

use std::io::{self, Write};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use relog_cpu::{DirtySet, Frame, GuestRam, PAGE_SIZE, Page};
use relog_devices::Input;
use relog_machine::event::{Action, Batch, Event, MachineState};
use relog_machine::log::memory_bytes;
use relog_recording::{Costs, Error, Header, Result};

use super::encoder::Encoder;
use super::flight::Closer;
use super::schedule::Schedule;
use super::{KeepLast, Message, Saver, nanos, queue};

/// The memory that a batch takes when it is full.
const BATCH_BYTES: usize = 4 << 20;
const PAGES_IN_MESSAGE: usize = 64;
/// Copying ahead fills the queue only this far. That leaves room for the pages of the pause, and
/// keeps events from waiting long behind pages.
const AHEAD_BYTES: usize = 8 << 20;

/// How far copying ahead for a checkpoint has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copying {
    /// Too much is left for one pause.
    Unfinished,
    /// Now is the time for the [checkpoint](Writer::checkpoint).
    Ready,
}

/// How to record.
#[derive(Clone)]
pub struct Options {
    /// The guest time between checkpoints. With `None` there is only the snapshot.
    pub checkpoint_every: Option<Duration>,
    /// Keeps only the end of the run, and writes the file when the run is over.
    pub keep_last: Option<KeepLast>,
    /// Called once, on another thread, if recording stops while the guest runs on.
    pub on_stop: Arc<dyn Fn(&Error) + Send + Sync>,
}

impl Options {
    fn checkpoint_interval(&self) -> Option<Duration> {
        let needed = self.keep_last.as_ref().and_then(KeepLast::checkpoint_interval);
        self.checkpoint_every.into_iter().chain(needed).min()
    }
}

/// Writes an original recording. Its methods are for the vCPU's thread.
///
/// They do not fail. If the file cannot be written, recording stops, what was written stays
/// replayable, [`Options::on_stop`] is told, and [`finish`](Self::finish) returns the error.
pub struct Writer {
    queue: queue::Sender,
    thread: JoinHandle<Result<()>>,
    stopped: Arc<AtomicBool>,
    saver: Option<Saver>,
    batch: Batch,
    batch_bytes: usize,
    schedule: Schedule,
    /// The frames that have changed since they were last copied.
    changed: DirtySet,
    /// Where copying goes on.
    cursor: Frame,
    /// The copies that do not fill a message yet.
    pages: Vec<(Frame, Page)>,
}

impl Writer {
    /// Starts a recording in the empty `output` with a snapshot of `state` and `memory`.
    pub fn start(
        output: impl Write + Send + 'static,
        header: &Header,
        options: Options,
        memory: &mut GuestRam,
        state: MachineState,
    ) -> Result<Self> {
        let frame_limit = memory.ram().frame_limit();
        let schedule = Schedule::new(options.checkpoint_interval().map(nanos));
        let saver = options.keep_last.map(|keep| Saver::new(keep, header, frame_limit));
        let saver = saver.transpose()?;
        let stopped = Arc::new(AtomicBool::new(false));
        let log = LogThread {
            encoder: Encoder::new(output, header)?,
            saver: saver.clone(),
            stopped: stopped.clone(),
            on_stop: options.on_stop,
        };
        let (queue, messages) = queue::channel();
        let thread = thread::Builder::new().name("log".into()).spawn(|| log.run(messages))?;
        let batch = Batch::default();
        let mut writer = Self {
            queue,
            thread,
            stopped,
            saver,
            batch,
            batch_bytes: 0,
            schedule,
            changed: memory.new_dirty_set(),
            cursor: Frame(0),
            pages: Vec::new(),
        };
        writer.checkpoint(memory, state);
        Ok(writer)
    }

    /// Whether recording has stopped, so that events and fingerprints are no longer of any use.
    pub fn has_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }

    /// What saves the window of a flight recorder, if this is one.
    pub fn saver(&self) -> Option<Saver> {
        self.saver.clone()
    }

    /// Adds an event to the current batch.
    pub fn event(&mut self, event: Event) {
        self.batch_bytes += memory_bytes(&event);
        self.batch.events.push(event);
    }

    /// Adds the flags of a kernel entry to the current batch.
    pub fn entry_flags(&mut self, flags: u8) {
        self.batch_bytes += 1;
        self.batch.entry_flags.push(flags);
    }

    /// Whether the current batch must end before more input is taken.
    pub fn batch_is_full(&self) -> bool {
        self.batch_bytes >= BATCH_BYTES
    }

    /// Whether the current batch has input other than entropy, which even an idle guest asks for.
    pub fn batch_has_input(&self) -> bool {
        let is_input = |event: &Event| match &event.action {
            Action::Input(input) => !matches!(input, Input::Entropy(_)),
            _ => false,
        };
        self.batch.events.iter().any(is_input)
    }

    /// Ends the current batch at the guest time `now`. This waits if the disk is far behind.
    pub fn end_batch(&mut self, now: u64, costs: Costs) {
        let batch = Batch { time: now, ..mem::take(&mut self.batch) };
        let bytes = size_of::<Message>() + mem::take(&mut self.batch_bytes);
        if let Some(saver) = &self.saver {
            saver.batch_ended(now);
        }
        self.queue.send(Message::Batch(batch, costs), bytes);
    }

    /// Whether it is time to [`copy_ahead`](Self::copy_ahead) for a checkpoint.
    pub fn checkpoint_is_due(&self, now: u64) -> bool {
        self.schedule.is_due(now) && !self.has_stopped()
    }

    /// The number of frames that the next checkpoint still needs.
    pub fn changed_frames(&self, memory: &GuestRam) -> usize {
        memory.dirty_frames(&self.changed)
    }

    /// Whether the guest must be slowed down, or the checkpoint would never be ready.
    #[inline]
    pub fn is_braking(&self) -> bool {
        self.schedule.is_braked() && !self.has_stopped()
    }

    /// Notes a time for which the guest was slowed down.
    pub fn note_delay(&mut self, delay: Duration) {
        self.schedule.note_delay(delay);
    }

    /// Whether enough has been copied ahead, and the queue has room for the rest.
    pub fn copying(&self, memory: &GuestRam) -> Copying {
        let has_room = self.queue.backlog() < 2 * AHEAD_BYTES;
        if has_room && self.schedule.is_ready(self.changed_frames(memory)) {
            Copying::Ready
        } else {
            Copying::Unfinished
        }
    }

    /// Copies up to `most` changed frames, without ever waiting for the disk. Returns how many.
    pub fn copy_ahead(&mut self, memory: &mut GuestRam, most: usize) -> usize {
        let changed = self.changed_frames(memory);
        self.schedule.note_changed(changed);
        let room = AHEAD_BYTES.saturating_sub(self.queue.backlog()) / PAGE_SIZE;
        let count = most.min(changed).min(room);
        (0..count).for_each(|_| self.copy_page(memory));
        self.schedule.note_copied(count);
        count
    }

    /// Takes a checkpoint, which must come right after [`end_batch`](Self::end_batch), with
    /// every write of the other engine [found](GuestRam::find_unseen_writes).
    pub fn checkpoint(&mut self, memory: &mut GuestRam, state: MachineState) {
        debug_assert_eq!(self.batch_bytes, 0, "checkpoints lie between batches");
        let (started, now) = (Instant::now(), state.time());
        while self.changed_frames(memory) > 0 && !self.has_stopped() {
            self.copy_page(memory);
        }
        self.send_pages();
        self.queue.send(Message::Checkpoint(Box::new(state)), size_of::<MachineState>());
        let (pause, braked) = (started.elapsed(), self.schedule.is_braked());
        tracing::debug!(braked, pause_us = nanos(pause) / 1000, "checkpoint");
        self.schedule.note_delay(pause);
        self.schedule.restart(now);
    }

    /// Writes all batches that were ended, and completes the file.
    pub fn finish(self) -> Result<()> {
        drop(self.queue);
        self.thread.join().unwrap_or_else(|_| Err(io::Error::other("the log thread died").into()))
    }

    fn copy_page(&mut self, memory: &mut GuestRam) {
        let Some(frame) = memory.take_next_dirty(&self.changed, self.cursor) else { return };
        self.cursor = Frame(frame.0 + 1);
        self.pages.extend(memory.ram().page(frame).map(|page| (frame, *page)));
        if self.pages.len() == PAGES_IN_MESSAGE {
            self.send_pages();
        }
    }

    fn send_pages(&mut self) {
        let pages = mem::replace(&mut self.pages, Vec::with_capacity(PAGES_IN_MESSAGE));
        let bytes = pages.len() * PAGE_SIZE;
        self.queue.send(Message::Pages(pages), bytes);
    }
}

struct LogThread<W> {
    encoder: Encoder<W>,
    /// In a flight recorder, takes the messages in place of `encoder` until the run is over.
    saver: Option<Saver>,
    stopped: Arc<AtomicBool>,
    on_stop: Arc<dyn Fn(&Error) + Send + Sync>,
}

impl<W: Write> LogThread<W> {
    fn run(mut self, messages: queue::Receiver) -> Result<()> {
        let closer = self.saver.clone().map(Closer);
        let written = messages.iter().try_for_each(|(message, _share)| match &self.saver {
            Some(saver) => saver.write(message),
            None => self.encoder.write(message),
        });
        drop(closer);
        if let Err(error) = &written {
            self.stopped.store(true, Ordering::Relaxed);
            drop(messages);
            (self.on_stop)(error);
        }
        match self.saver {
            Some(saver) => {
                let saved = saver.save_last(self.encoder);
                written.and(saved)
            }
            None => written.and_then(|()| self.encoder.finish()),
        }
    }
}
