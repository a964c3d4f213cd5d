//! The flight recorder's store: the recent past, in files without names.
//!
//! Pages lie uncompressed in the numbered slots of one file. Everything else goes into a row of
//! segments, each of which ends with a checkpoint. The base is the machine as it was before the
//! first segment. Forgetting that segment moves its slots into the base and frees those that they
//! replace, so it copies no page and the files stop growing.

use std::collections::VecDeque;
use std::fs::File;
use std::mem;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use relog_cpu::{Frame, PAGE_SIZE, Page};
use relog_machine::event::{Batch, Event, MachineState};
use relog_machine::log::is_zero;
use relog_recording::wire::{ToWire, v2};
use relog_recording::{Chunk, Effort, Header, Kind, Level, Origin, Reader, Result, Writer};
use rustix::fs::{FallocateFlags, fallocate};

use super::{EngineTime, KeepLast, Message, nanos};

/// Bounds the open files when checkpoints are frequent.
const SEGMENTS_IN_WINDOW: u64 = 16;
const PAGES_IN_MESSAGE: usize = 256;

/// The number of a page in the file of pages.
type Slot = u32;
/// Stands for the page of all zeros, and is never written.
const ZERO_SLOT: Slot = 0;

/// The entry flags, and events that each count their ticks from boot and hold their own data.
type StoredBatch = (Vec<u8>, Vec<v2::Event>);

/// A checkpoint that the window can start from.
#[derive(Clone)]
struct Boundary {
    state: Box<MachineState>,
    engines: EngineTime,
}

pub struct Spool {
    keep: KeepLast,
    pages: Arc<File>,
    free: Vec<Slot>,
    last_slot: Slot,
    /// The slot of each frame at `start`.
    base: Arc<Vec<Slot>>,
    start: Option<Boundary>,
    closed: VecDeque<(File, Boundary)>,
    open: Writer<File>,
    /// When the open segment began, unless it is that of the snapshot.
    opened: Option<u64>,
    /// The guest time at the end of the last batch.
    now: u64,
    engines: EngineTime,
}

impl Spool {
    pub fn new(keep: KeepLast, frame_limit: usize) -> Result<Self> {
        Ok(Self {
            pages: Arc::new(tempfile::tempfile_in(&keep.folder)?),
            free: Vec::new(),
            last_slot: ZERO_SLOT,
            base: Arc::new(vec![ZERO_SLOT; frame_limit]),
            start: None,
            closed: VecDeque::new(),
            open: new_segment(&keep)?,
            opened: None,
            now: 0,
            engines: EngineTime::default(),
            keep,
        })
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn write(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Pages(pages) => {
                let slots = pages.iter().map(|(frame, page)| Ok((frame.0, self.store(page)?)));
                let slots = slots.collect::<Result<Vec<_>>>()?;
                self.open.append_value(Kind::Map, self.now, &slots)?;
            }
            Message::Checkpoint(state) => {
                let (time, span) = (state.time(), nanos(self.keep.window) / SEGMENTS_IN_WINDOW);
                self.open.append_value::<v2::MachineState>(Kind::State, time, &state.to_wire())?;
                if self.opened.is_none_or(|opened| time.saturating_sub(opened) >= span) {
                    let segment = mem::replace(&mut self.open, new_segment(&self.keep)?);
                    let end = Boundary { state, engines: self.engines };
                    self.closed.push_back((segment.output().try_clone()?, end));
                    self.opened = Some(time);
                }
            }
            Message::Batch(batch, engines) => {
                let events = batch.events.iter().map(|event| event.to_wire_after(0)).collect();
                let stored: StoredBatch = (batch.entry_flags, events);
                self.open.append_value(Kind::Events, batch.time, &stored)?;
                (self.now, self.engines) = (batch.time, engines);
            }
        }
        self.forget()
    }

    fn store(&mut self, page: &Page) -> Result<Slot> {
        if is_zero(page) {
            return Ok(ZERO_SLOT);
        }
        let slot = self.free.pop().unwrap_or_else(|| {
            self.last_slot += 1;
            self.last_slot
        });
        self.pages.write_all_at(page, offset(slot))?;
        Ok(slot)
    }

    /// Moves the start up to the last boundary that leaves a whole window.
    fn forget(&mut self) -> Result<()> {
        // A window that is being saved shares the base, and needs all its slots.
        let Some(base) = Arc::get_mut(&mut self.base) else { return Ok(()) };
        let horizon = self.now.saturating_sub(nanos(self.keep.window));
        while let Some((file, end)) =
            self.closed.pop_front_if(|(_, end)| self.start.is_none() || end.state.time() <= horizon)
        {
            // Without a start no window is saved, should the base be left half moved.
            self.start = None;
            let segment = Reader::from_file(file)?;
            for chunk in segment.chunks() {
                let chunk = chunk?;
                if chunk.kind == Kind::Map {
                    let slots = read_slots(&segment, &chunk)?;
                    let replace = |(frame, slot): (Frame, Slot)| {
                        mem::replace(&mut base[frame.0 as usize], slot)
                    };
                    self.free.extend(slots.map(replace).filter(|&s| s != ZERO_SLOT));
                }
            }
            self.start = Some(end);
        }
        Ok(())
    }

    /// All that is kept now. Nothing is forgotten while the window lives.
    pub fn window(&mut self) -> Result<Window> {
        self.forget()?;
        let start = self.start.clone().ok_or(relog_recording::Error::CutShort("snapshot"))?;
        let files = self.closed.iter().map(|(file, _)| file).chain([self.open.output()]);
        let segments = files.map(|file| Reader::from_file(file.try_clone()?));
        Ok(Window {
            pages: self.pages.clone(),
            base: self.base.clone(),
            engines: self.engines.since(start.engines),
            start: start.state,
            segments: segments.collect::<Result<_>>()?,
            frees_pages: false,
        })
    }

    #[cfg(test)]
    pub fn disk_bytes(&self) -> u64 {
        let segments = self.closed.iter().map(|(file, _)| file).chain([self.open.output()]);
        segments.chain([&*self.pages]).map(|file| file.metadata().unwrap().len()).sum()
    }
}

fn new_segment(keep: &KeepLast) -> Result<Writer<File>> {
    let header = Header::new(Level::Machine, Origin::Original);
    Writer::new(tempfile::tempfile_in(&keep.folder)?, &header, Effort::Fast)
}

fn read_slots(
    segment: &Reader,
    chunk: &Chunk,
) -> Result<impl Iterator<Item = (Frame, Slot)> + use<>> {
    let slots: Vec<(u32, Slot)> = segment.read_value(chunk)?;
    Ok(slots.into_iter().map(|(frame, slot)| (Frame(frame), slot)))
}

fn read_batch(segment: &Reader, chunk: &Chunk) -> Result<Batch> {
    let (entry_flags, events): StoredBatch = segment.read_value(chunk)?;
    let events = events.into_iter().map(|event| Event::from_wire_after(0, event));
    Ok(Batch { time: chunk.time, events: events.collect::<Result<_>>()?, entry_flags })
}

fn offset(slot: Slot) -> u64 {
    u64::from(slot) * PAGE_SIZE as u64
}

/// A view of the spool that later writes do not disturb.
pub struct Window {
    pages: Arc<File>,
    base: Arc<Vec<Slot>>,
    start: Box<MachineState>,
    segments: Vec<Reader>,
    engines: EngineTime,
    /// Gives each page's disk space back once it is read, which ruins the spool.
    pub frees_pages: bool,
}

impl Window {
    /// Sends `sink` the messages of a recording that starts where the window does.
    pub fn play(&self, mut sink: impl FnMut(Message) -> Result<()>) -> Result<()> {
        let slots = (0..).map(Frame).zip(self.base.iter().copied());
        let mut slots = slots.filter(|&(_, slot)| slot != ZERO_SLOT).peekable();
        while slots.peek().is_some() {
            sink(self.load(slots.by_ref().take(PAGES_IN_MESSAGE))?)?;
        }
        sink(Message::Checkpoint(self.start.clone()))?;
        for segment in &self.segments {
            let last_state = segment.states().last().map(|state| state.id);
            for chunk in segment.chunks() {
                let chunk = chunk?;
                sink(match chunk.kind {
                    Kind::State => {
                        let stored = segment.read_value(&chunk)?;
                        let state = MachineState::from_wire(self.start.profile.model, stored)?;
                        Message::Checkpoint(Box::new(state))
                    }
                    Kind::Events => Message::Batch(read_batch(segment, &chunk)?, self.engines),
                    // These were copied ahead for a checkpoint that has not been taken.
                    _ if Some(chunk.id) > last_state => continue,
                    _ => self.load(read_slots(segment, &chunk)?)?,
                })?;
            }
        }
        Ok(())
    }

    fn load(&self, slots: impl IntoIterator<Item = (Frame, Slot)>) -> Result<Message> {
        let mut pages = Vec::with_capacity(PAGES_IN_MESSAGE);
        for (frame, slot) in slots {
            let mut page = [0; PAGE_SIZE];
            if slot != ZERO_SLOT {
                self.pages.read_exact_at(&mut page, offset(slot))?;
            }
            if self.frees_pages {
                // Where holes are not supported the save may still fit.
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = fallocate(&self.pages, hole, offset(slot), PAGE_SIZE as u64);
            }
            pages.push((frame, page));
        }
        Ok(Message::Pages(pages))
    }
}
