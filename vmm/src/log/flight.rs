//! The flight recorder: keeps the end of a run, and saves it on request while the guest runs on.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use relog_recording::{Header, Result};

use super::Message;
use super::encoder::Encoder;
use super::folder::Folder;
use super::room::{Fit, Lookout, fit, punch_hole};
use super::spool::Spool;
use super::window::Window;

/// Longer than a batch, unless the recorder is stuck or has stopped.
const BATCH_WAIT: Duration = Duration::from_secs(2);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// What a flight recorder keeps, and where.
#[derive(Clone, Debug)]
pub struct KeepLast {
    /// The least guest time that a saved file holds. With zero it holds what came after the last
    /// checkpoint, and the window asks for none.
    pub window: Duration,
    /// An empty folder on the output's disk, for the working files. They outlive the process, for
    /// [`recover`](super::recover). Remove it once the window [is saved](Saver::is_saved).
    pub folder: PathBuf,
}

impl KeepLast {
    /// A window starts at a checkpoint, so they must be at least this frequent.
    pub(super) fn checkpoint_interval(&self) -> Option<Duration> {
        (!self.window.is_zero()).then(|| (self.window / 2).max(SHORTEST_INTERVAL))
    }
}

/// How far a saved window must reach.
#[derive(Clone, Copy, Debug)]
pub enum WindowEnd {
    /// To the moment of the request, unless the recorder is stuck.
    Present,
    /// To this guest time, or to the end of the run.
    At(u64),
}

/// While this lives, a flight recorder forgets nothing.
pub struct Hold {
    _in_use: Option<Arc<()>>,
}

/// Tells those who wait for more of the window, when it is dropped, that no more will come.
pub(super) struct Closer(pub(super) Saver);

impl Drop for Closer {
    fn drop(&mut self) {
        let Self(Saver(shared)) = self;
        let _spool = lock(&shared.spool);
        shared.is_closed.store(true, Ordering::Relaxed);
        shared.written.notify_all();
    }
}

/// Saves a flight recorder's window, from any thread.
#[derive(Clone)]
pub struct Saver(Arc<Shared>);

struct Shared {
    header: Header,
    folder: PathBuf,
    spool: Mutex<Spool>,
    written: Condvar,
    is_closed: AtomicBool,
    in_use: Weak<()>,
    /// The time of the last batch that ended. It may still be on its way to the spool.
    ended: AtomicU64,
    /// Held during each save, so that the spool can forget between two of them.
    last_window: Mutex<LastWindow>,
    lookout: Mutex<Lookout>,
}

/// Where the end of the run is.
#[derive(Clone, Copy, PartialEq)]
enum LastWindow {
    InSpool,
    /// In the output as well.
    Copied,
    /// Only in the output, as far as that could be written.
    Moved,
    /// Nobody wants it.
    Discarded,
}

impl Saver {
    pub(super) fn new(keep: KeepLast, header: &Header, frame_limit: usize) -> Result<Self> {
        let folder = keep.folder.clone();
        let spool = Spool::new(keep, header, frame_limit)?;
        Ok(Self(Arc::new(Shared {
            header: header.clone(),
            folder,
            in_use: spool.in_use(),
            spool: Mutex::new(spool),
            written: Condvar::new(),
            is_closed: AtomicBool::new(false),
            ended: AtomicU64::new(0),
            last_window: Mutex::new(LastWindow::InSpool),
            lookout: Mutex::default(),
        })))
    }

    /// Keeps what the window has now for a later [save](Self::save). This never waits.
    pub fn hold(&self) -> Hold {
        Hold { _in_use: self.0.in_use.upgrade() }
    }

    /// Writes the window into the empty `output`, as a recording that stands alone, and returns the
    /// guest time at its end. This blocks the calling thread, and not the guest.
    pub fn save(&self, output: &File, end: WindowEnd) -> Result<u64> {
        self.wait_for(end);
        let last_window = lock(&self.0.last_window);
        if matches!(*last_window, LastWindow::Moved | LastWindow::Discarded) {
            return Err(io::Error::other("recording has ended").into());
        }
        let mut spool = lock(&self.0.spool);
        let (window, end) = (spool.window()?, spool.now());
        drop(spool);
        let encoder = Encoder::new(output, &self.0.header)?;
        // Trying would fill the disk, and so stop the recording.
        let shares_disk = output.metadata()?.dev() == window.pages.metadata()?.dev();
        if shares_disk && self.fit(&window)? != Fit::Beside {
            let problem = "the disk has no room for a copy of the window, which is still kept";
            return Err(io::Error::new(io::ErrorKind::StorageFull, problem).into());
        }
        window.encode(encoder, &mut |_, _| {}).map(|()| end)
    }

    fn wait_for(&self, end: WindowEnd) {
        let (time, patience) = match end {
            // The present moment is in the batch that has yet to end.
            WindowEnd::Present => (self.0.ended.load(Ordering::Relaxed) + 1, BATCH_WAIT),
            WindowEnd::At(time) => (time, Duration::MAX),
        };
        let is_short =
            |spool: &mut Spool| spool.now() < time && !self.0.is_closed.load(Ordering::Relaxed);
        drop(self.0.written.wait_timeout_while(lock(&self.0.spool), patience, is_short));
    }

    /// Spares the end of the run the work of saving the window, unless that has begun.
    pub fn discard(&self) {
        if let Ok(mut last_window) = self.0.last_window.try_lock()
            && *last_window == LastWindow::InSpool
        {
            *last_window = LastWindow::Discarded;
        }
    }

    /// Whether the run is over, and its output holds all that is left of the last window.
    pub fn is_saved(&self) -> bool {
        matches!(*lock(&self.0.last_window), LastWindow::Copied | LastWindow::Moved)
    }

    /// Saves the window at the end of the run. The spool is given up only if that is known to make
    /// enough room, so that after a failure the window can still be recovered.
    pub(super) fn save_last(&self, encoder: Encoder<impl Write>) -> Result<()> {
        let mut last_window = lock(&self.0.last_window);
        let window = lock(&self.0.spool).last_window()?;
        if *last_window == LastWindow::Discarded {
            return Ok(());
        }
        if self.fit(&window)? == Fit::InPlace {
            Folder(self.0.folder.clone()).remove_base()?;
            *last_window = LastWindow::Moved;
            // A hole that is not made shows as a failed write, if it matters.
            return window.encode(encoder, &mut |file, range| _ = punch_hole(file, range));
        }
        window.encode(encoder, &mut |_, _| {})?;
        *last_window = LastWindow::Copied;
        Ok(())
    }

    fn fit(&self, window: &Window) -> Result<Fit> {
        fit(window, &self.0.header, &self.0.folder, self.disk_bytes())
    }

    pub(super) fn batch_ended(&self, now: u64) {
        self.0.ended.store(now, Ordering::Relaxed);
    }

    pub(super) fn write(&self, message: Message) -> Result<()> {
        lock(&self.0.lookout).look(&self.0.folder, self.disk_bytes());
        lock(&self.0.spool).write(message)?;
        self.0.written.notify_all();
        Ok(())
    }

    fn disk_bytes(&self) -> u64 {
        lock(&self.0.spool).disk_bytes()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
