//! The flight recorder's files, which hold a window even if the recorder or its host dies.
//!
//! | File | Holds |
//! | --- | --- |
//! | `header` | the recording's header. The recorder keeps it locked. |
//! | `pages` | pages, uncompressed, in numbered slots |
//! | `base` | a machine's state, the slot of each of its frames, and the number of the next segment |
//! | `segment-N` | batches, checkpoints and their slots; all but the last end with a checkpoint |
//! | `reserve` | nothing; deleting it lets a save begin on a full disk |
//!
//! # Invariant
//!
//! The `base` on disk is whole, and so is every slot that it names. A [`Commit`] keeps it so: it
//! syncs the pages, replaces `base` by a rename, and only then gives up what the old one needed.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use relog_cpu::{Frame, PAGE_SIZE, Ram};
use relog_machine::event::MachineState;
use relog_recording::wire::{ToWire, v2};
use relog_recording::{Chunk, Effort, Error, Header, Kind, Level, Origin, Reader, Result, Writer};

const HEADER: &str = "header";
const PAGES: &str = "pages";
const BASE: &str = "base";
const NEXT_BASE: &str = "base.new";
const RESERVE: &str = "reserve";

/// More than an output can get ahead of the room that saving it frees.
const RESERVE_BYTES: usize = 4 << 20;
const SLOTS_IN_CHUNK: usize = 1 << 16;

/// The number of a page in the file of pages.
pub type Slot = u32;
/// Stands for the page of all zeros, and is never written.
pub const ZERO_SLOT: Slot = 0;

/// The bytes of a slot in the file of pages.
pub fn extent(slot: Slot) -> Range<u64> {
    let start = u64::from(slot) * PAGE_SIZE as u64;
    start..start + PAGE_SIZE as u64
}

/// Whether a flight recorder has left a window in `folder`, or is keeping one there.
pub fn holds_window(folder: &Path) -> bool {
    folder.join(BASE).is_file()
}

/// The machine where a window starts.
pub struct Base {
    pub state: Box<MachineState>,
    /// The frames that are not zero.
    pub slots: Vec<(Frame, Slot)>,
    pub first_segment: u64,
}

#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    fn create(&self, name: &str) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(true).mode(0o600);
        options.open(self.0.join(name))
    }

    fn open(&self, name: &str) -> Result<File> {
        let path = self.0.join(name);
        // Opening a named pipe would wait for its writer.
        if fs::metadata(&path)?.is_file() { Ok(File::open(path)?) } else { Err(Error::NotAFile) }
    }

    fn create_chunks(&self, name: &str) -> Result<Writer<File>> {
        Writer::new(
            self.create(name)?,
            &Header::new(Level::Machine, Origin::Original),
            Effort::Fast,
        )
    }

    /// Writes the header, and returns the file that holds the lock.
    pub fn create_header(&self, header: &Header) -> Result<File> {
        let file = self.create(HEADER)?;
        file.lock()?;
        Writer::new(&file, header, Effort::Fast)?;
        Ok(file)
    }

    /// Fails if the recorder is alive, and so may be changing the files.
    pub fn require_no_recorder(&self) -> Result<()> {
        let Ok(header) = self.open(HEADER) else { return Ok(()) };
        match header.try_lock_shared() {
            Ok(()) => Ok(()),
            Err(TryLockError::WouldBlock) => {
                Err(io::Error::other("its recorder still runs; SIGUSR1 saves the window").into())
            }
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    pub fn read_header(&self) -> Result<Header> {
        Ok(Reader::from_file(self.open(HEADER)?)?.header().clone())
    }

    pub fn create_pages(&self) -> io::Result<File> {
        self.create(PAGES)
    }

    pub fn open_pages(&self) -> Result<File> {
        self.open(PAGES)
    }

    pub fn create_reserve(&self) -> io::Result<()> {
        self.create(RESERVE)?.write_all(&vec![0; RESERVE_BYTES])
    }

    pub fn remove_reserve(&self) -> io::Result<()> {
        fs::remove_file(self.0.join(RESERVE))
    }

    pub fn create_segment(&self, number: u64) -> Result<Writer<File>> {
        self.create_chunks(&segment_name(number))
    }

    /// A segment as a crash may have left it, unless there is none of that number.
    pub fn open_segment(&self, number: u64) -> Result<Option<(File, Reader)>> {
        let name = segment_name(number);
        if !self.0.join(&name).exists() {
            return Ok(None);
        }
        Ok(Some((self.open(&name)?, Reader::open_tolerant(self.0.join(name), |_| {})?)))
    }

    fn replace_base(&self, base: &Base) -> Result<()> {
        let (mut file, time) = (self.create_chunks(NEXT_BASE)?, base.state.time());
        let start: (v2::MachineState, u64) = ((*base.state).to_wire(), base.first_segment);
        file.append_value(Kind::State, time, &start)?;
        for slots in base.slots.chunks(SLOTS_IN_CHUNK) {
            append_slots(&mut file, time, slots)?;
        }
        file.output().sync_data()?;
        fs::rename(self.0.join(NEXT_BASE), self.0.join(BASE))?;
        Ok(File::open(&self.0)?.sync_all()?)
    }

    pub fn read_base(&self, header: &Header) -> Result<Base> {
        let file = Reader::from_file(self.open(BASE)?)?;
        let mut chunks = file.chunks();
        let first = chunks.next().ok_or(Error::CutShort("snapshot"))??;
        let (state, first_segment) = file.read_value(&first)?;
        let state = Box::new(MachineState::from_wire(header.model, state));
        let (mut slots, most) = (Vec::new(), Ram::MAX_SIZE / PAGE_SIZE as u64);
        for chunk in chunks {
            slots.extend(read_slots(&file, &chunk?)?);
            Error::check_limit("the number of pages in a checkpoint", slots.len() as u64, most)?;
        }
        Ok(Base { state, slots, first_segment })
    }

    /// Says that the folder holds no window any more.
    pub fn remove_base(&self) -> io::Result<()> {
        fs::remove_file(self.0.join(BASE))
    }
}

fn segment_name(number: u64) -> String {
    format!("segment-{number}")
}

pub fn append_slots(file: &mut Writer<File>, time: u64, slots: &[(Frame, Slot)]) -> Result<()> {
    let slots: Vec<_> = slots.iter().map(|&(frame, slot)| (frame.0, slot)).collect();
    file.append_value(Kind::Map, time, &slots).map(drop)
}

pub fn read_slots(file: &Reader, chunk: &Chunk) -> Result<Vec<(Frame, Slot)>> {
    let slots: Vec<(u32, Slot)> = file.read_value(chunk)?;
    Ok(slots.into_iter().map(|(frame, slot)| (Frame(frame), slot)).collect())
}

/// Moves the start of the window on disk. It waits for the disk, and so gets a thread of its own.
pub struct Commit {
    pub folder: Folder,
    pub base: Base,
    /// What must be on disk before the new base is.
    pub files: Vec<Arc<File>>,
    /// The segments and the slots that only the old base needs.
    pub old_segments: Range<u64>,
    pub old_slots: Vec<Slot>,
}

impl Commit {
    /// Returns the slots that may now be used again.
    pub fn run(self) -> Result<Vec<Slot>> {
        self.files.iter().try_for_each(|file| file.sync_data())?;
        self.folder.replace_base(&self.base)?;
        for number in self.old_segments {
            fs::remove_file(self.folder.0.join(segment_name(number)))?;
        }
        Ok(self.old_slots)
    }
}
