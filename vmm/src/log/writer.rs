//! The recorder's side of the log, and the thread behind it.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{iter, mem};

use relog_cpu::{DirtySet, GuestRam, PAGE_SIZE};
use relog_devices::Input;
use relog_machine::event::{Action, Batch, Event, MachineState};
use relog_machine::log::memory_bytes;
use relog_recording::{Error, Header, Result};

use super::encoder::Encoder;
use super::schedule::Schedule;
use super::{EngineTime, KeepLast, Message, Saver, nanos, queue};

/// The memory that a batch takes when it is full.
const BATCH_BYTES: usize = 4 << 20;
const PAGES_IN_MESSAGE: usize = 256;
/// Copying ahead fills the queue only this far. That leaves room for the pages of the pause, and
/// keeps events from waiting long behind pages.
const AHEAD_BYTES: usize = 8 << 20;
const MESSAGES_AHEAD_AT_ONCE: usize = 4;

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
        let needed = self.keep_last.as_ref().map(KeepLast::checkpoint_interval);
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
    /// The frames that have changed since `schedule` was last told.
    dirty: DirtySet,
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
        let schedule = Schedule::new(options.checkpoint_interval().map(nanos), frame_limit);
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
            dirty: memory.new_dirty_set(),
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
    pub fn end_batch(&mut self, now: u64, engines: EngineTime) {
        let batch = Batch { time: now, ..mem::take(&mut self.batch) };
        let bytes = size_of::<Message>() + mem::take(&mut self.batch_bytes);
        if let Some(saver) = &self.saver {
            saver.batch_ended(now);
        }
        self.queue.send(Message::Batch(batch, engines), bytes);
    }

    /// Whether it is time to [`copy_ahead`](Self::copy_ahead) for a checkpoint.
    pub fn checkpoint_is_due(&self, now: u64) -> bool {
        self.schedule.is_due(now) && !self.has_stopped()
    }

    /// Copies a few megabytes of the changed frames, without ever waiting for the disk. Returns
    /// whether now is the time for the [`checkpoint`](Self::checkpoint).
    pub fn copy_ahead(&mut self, memory: &mut GuestRam) -> bool {
        self.note_changes(memory);
        for _ in 0..MESSAGES_AHEAD_AT_ONCE {
            if self.queue.backlog() >= AHEAD_BYTES {
                return false;
            }
            if self.schedule.is_ready() {
                return true;
            }
            self.copy_pages(memory);
        }
        false
    }

    /// Takes a checkpoint, which must come right after [`end_batch`](Self::end_batch), with
    /// every write of the other engine [found](GuestRam::find_unseen_writes).
    pub fn checkpoint(&mut self, memory: &mut GuestRam, state: MachineState) {
        debug_assert_eq!(self.batch_bytes, 0, "checkpoints lie between batches");
        let started = Instant::now();
        self.note_changes(memory);
        let (now, pages) = (state.time(), self.schedule.remaining());
        while self.schedule.remaining() > 0 && !self.has_stopped() {
            self.copy_pages(memory);
        }
        self.queue.send(Message::Checkpoint(Box::new(state)), size_of::<MachineState>());
        let pause = nanos(started.elapsed());
        tracing::debug!(pages, pause_us = pause / 1000, "checkpoint");
        self.schedule.restart(now, pause);
    }

    /// Writes all batches that were ended, and completes the file.
    pub fn finish(self) -> Result<()> {
        drop(self.queue);
        self.thread.join().unwrap_or_else(|_| Err(io::Error::other("the log thread died").into()))
    }

    fn note_changes(&mut self, memory: &mut GuestRam) {
        let changed = memory.take_dirty(&self.dirty);
        changed.into_iter().for_each(|frame| self.schedule.mark(frame));
    }

    fn copy_pages(&mut self, memory: &mut GuestRam) {
        let mut pages = Vec::with_capacity(PAGES_IN_MESSAGE.min(self.schedule.remaining()));
        let frames = iter::from_fn(|| self.schedule.next_frame()).take(PAGES_IN_MESSAGE);
        for frame in frames {
            // KVM's writes show only as a changed hash. If that were not the hash of this copy, the
            // frame could change back unseen.
            memory.find_unseen_writes(frame);
            if let Some(page) = memory.ram().page(frame) {
                pages.push((frame, *page));
            }
        }
        // What settling found is in the copies.
        memory.take_dirty(&self.dirty);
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
        let written = messages.iter().try_for_each(|(message, _share)| match &self.saver {
            Some(saver) => saver.write(message),
            None => self.encoder.write(message),
        });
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
