//! The flight recorder's store: the recent past, in the files of a [`Folder`].
//!
//! Pages lie uncompressed in the numbered slots of one file. Everything else goes into a row of
//! segments, each of which ends with a checkpoint. The base is the machine as it was before the
//! first segment. Forgetting that segment moves its slots into the base and frees those that they
//! replace, so it copies no page and the files stop growing.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::{io, mem};

use relog_cpu::{Frame, Page};
use relog_machine::event::MachineState;
use relog_machine::log::is_zero;
use relog_recording::wire::{ToWire, v2};
use relog_recording::{Costs, Error, Header, Kind, Reader, Result, Writer};

use super::folder::{Base, Commit, Folder, Slot, ZERO_SLOT, append_slots, extent, read_slots};
use super::room::punch_hole;
use super::window::{StoredBatch, Window};
use super::{KeepLast, Message, nanos};

/// Bounds the open files when checkpoints are frequent.
const SEGMENTS_IN_WINDOW: u64 = 16;

struct ClosedSegment {
    file: Arc<File>,
    bytes: u64,
    costs: Costs,
    /// A checkpoint that the window can start from.
    end: Box<MachineState>,
}

pub struct Spool {
    /// The least guest time to keep.
    window: u64,
    folder: Folder,
    header: Arc<File>,
    pages: Arc<File>,
    free: Vec<Slot>,
    last_slot: Slot,
    /// The slot of each frame at `start`.
    base: Vec<Slot>,
    start: Option<Box<MachineState>>,
    /// Shared with each window that is being saved.
    in_use: Arc<()>,
    /// The number of the first segment that is not forgotten.
    first_segment: u64,
    closed: VecDeque<ClosedSegment>,
    open: Writer<File>,
    /// When the open segment began, unless it is that of the snapshot.
    opened: Option<u64>,
    commit: Option<JoinHandle<Result<Vec<Slot>>>>,
    /// Why a commit failed, until a write reports it.
    failure: Option<Error>,
    /// The guest time at the end of the last batch.
    now: u64,
    /// Those of the open segment.
    costs: Costs,
}

impl Spool {
    pub fn new(keep: KeepLast, header: &Header, frame_limit: usize) -> Result<Self> {
        let folder = Folder(keep.folder);
        folder.create_reserve()?;
        Ok(Self {
            window: nanos(keep.window),
            header: Arc::new(folder.create_header(header)?),
            pages: Arc::new(folder.create_pages()?),
            free: Vec::new(),
            last_slot: ZERO_SLOT,
            base: vec![ZERO_SLOT; frame_limit],
            start: None,
            in_use: Arc::default(),
            first_segment: 0,
            closed: VecDeque::new(),
            open: folder.create_segment(0)?,
            opened: None,
            commit: None,
            failure: None,
            now: 0,
            costs: Costs::default(),
            folder,
        })
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    /// Nothing is forgotten while anyone has upgraded this.
    pub fn in_use(&self) -> Weak<()> {
        Arc::downgrade(&self.in_use)
    }

    /// The room that the pages and the segments take.
    pub fn disk_bytes(&self) -> u64 {
        let closed: u64 = self.closed.iter().map(|segment| segment.bytes).sum();
        extent(self.last_slot).end + closed + self.open.position().0
    }

    pub fn write(&mut self, message: Message) -> Result<()> {
        if self.commit.as_ref().is_some_and(JoinHandle::is_finished) {
            self.finish_commit();
        }
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        match message {
            Message::Pages(pages) => {
                let slots = pages.iter().map(|(frame, page)| Ok((*frame, self.store(page)?)));
                let slots = slots.collect::<Result<Vec<_>>>()?;
                append_slots(&mut self.open, self.now, &slots)?;
            }
            Message::Checkpoint(state) => {
                let (time, span) = (state.time(), self.window / SEGMENTS_IN_WINDOW);
                self.open.append_value::<v2::MachineState>(Kind::State, time, &state.to_wire())?;
                if self.opened.is_none_or(|opened| time.saturating_sub(opened) >= span) {
                    self.close_segment(state)?;
                }
            }
            Message::Batch(batch, costs) => {
                let events = batch.events.iter().map(|event| event.to_wire_after(0)).collect();
                let stored: StoredBatch = (batch.entry_flags, events);
                self.open.append_value(Kind::Events, batch.time, &stored)?;
                self.now = batch.time;
                self.costs.add(&costs);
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
        self.pages.write_all_at(page, extent(slot).start)?;
        Ok(slot)
    }

    fn close_segment(&mut self, end: Box<MachineState>) -> Result<()> {
        let (file, bytes) = (Arc::new(self.open.output().try_clone()?), self.open.position().0);
        let next = self.first_segment + self.closed.len() as u64 + 1;
        self.open = self.folder.create_segment(next)?;
        self.opened = Some(end.time());
        let costs = mem::take(&mut self.costs);
        self.closed.push_back(ClosedSegment { file, bytes, costs, end });
        Ok(())
    }

    /// Moves the start up to the last checkpoint that leaves a whole window.
    fn forget(&mut self) -> Result<()> {
        // A window that is held or being saved needs all its slots.
        let horizon =
            (Arc::strong_count(&self.in_use) == 1).then(|| self.now.saturating_sub(self.window));
        let (old_first, mut old_slots) = (self.first_segment, Vec::new());
        while let Some(segment) = self.closed.front()
            && (self.start.is_none() || Some(segment.end.time()) <= horizon)
        {
            for (frame, slot) in slots_in(&segment.file)? {
                old_slots.push(mem::replace(&mut self.base[frame.0 as usize], slot));
            }
            self.start = self.closed.pop_front().map(|segment| segment.end);
            self.first_segment += 1;
        }
        if self.first_segment == old_first {
            return Ok(());
        }
        old_slots.retain(|&slot| slot != ZERO_SLOT);
        let mut files = self.segment_files()?;
        files.extend([self.header.clone(), self.pages.clone()]);
        let (folder, old_segments) = (self.folder.clone(), old_first..self.first_segment);
        let commit = Commit { folder, base: self.base()?, files, old_segments, old_slots };
        self.finish_commit();
        self.commit = Some(thread::Builder::new().name("sync".into()).spawn(|| commit.run())?);
        Ok(())
    }

    fn finish_commit(&mut self) {
        let Some(commit) = self.commit.take() else { return };
        let died = |_| Err(io::Error::other("the thread that syncs the window died").into());
        match commit.join().unwrap_or_else(died) {
            Ok(slots) => self.free.extend(slots),
            Err(error) => self.failure = Some(error),
        }
    }

    fn base(&self) -> Result<Base> {
        let start = self.start.as_ref().ok_or(Error::CutShort("snapshot"))?;
        let slots = (0..).map(Frame).zip(self.base.iter().copied());
        Ok(Base {
            state: start.clone(),
            slots: slots.filter(|&(_, slot)| slot != ZERO_SLOT).collect(),
            first_segment: self.first_segment,
        })
    }

    fn segment_files(&self) -> io::Result<Vec<Arc<File>>> {
        let closed = self.closed.iter().map(|segment| segment.file.clone());
        Ok(closed.chain([Arc::new(self.open.output().try_clone()?)]).collect())
    }

    /// All that is kept now. Nothing is forgotten while the window lives.
    pub fn window(&mut self) -> Result<Window> {
        self.forget()?;
        let open = |file: Arc<File>| Ok((file.clone(), Reader::from_file(file.try_clone()?)?));
        let mut costs = self.costs.clone();
        self.closed.iter().for_each(|segment| costs.add(&segment.costs));
        Ok(Window {
            pages: self.pages.clone(),
            base: self.base()?,
            segments: self.segment_files()?.into_iter().map(open).collect::<Result<_>>()?,
            costs,
            _in_use: self.in_use.clone(),
        })
    }

    /// The window at the end of the run. This gives back all room that it does not need.
    pub fn last_window(&mut self) -> Result<Window> {
        // Without these the save has less room, and may still fit.
        _ = self.folder.remove_reserve();
        let window = self.window();
        self.finish_commit();
        for slot in self.free.drain(..) {
            _ = punch_hole(&self.pages, extent(slot));
        }
        window
    }
}

/// The slots that a segment gives to frames, oldest first.
fn slots_in(segment: &File) -> Result<Vec<(Frame, Slot)>> {
    let (segment, mut slots) = (Reader::from_file(segment.try_clone()?)?, Vec::new());
    for chunk in segment.chunks() {
        let chunk = chunk?;
        if chunk.kind == Kind::Map {
            slots.extend(read_slots(&segment, &chunk)?);
        }
    }
    Ok(slots)
}
