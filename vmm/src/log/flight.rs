//! The flight recorder: keeps the end of a run, and saves it on request while the guest runs on.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use relog_recording::{Header, Result};

use super::Message;
use super::encoder::Encoder;
use super::spool::{Spool, Window};

/// Longer than a batch, unless the recorder is stuck or has stopped.
const BATCH_WAIT: Duration = Duration::from_secs(2);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

/// What a flight recorder keeps, and where.
#[derive(Clone, Debug)]
pub struct KeepLast {
    /// The least guest time that a saved file holds.
    pub window: Duration,
    /// The folder for the working files, which have no names and vanish with the process.
    pub folder: PathBuf,
}

impl KeepLast {
    /// A window starts at a checkpoint, so they must be at least this frequent.
    pub(super) fn checkpoint_interval(&self) -> Duration {
        (self.window / 2).max(SHORTEST_INTERVAL)
    }
}

/// Saves a flight recorder's window, from any thread.
#[derive(Clone)]
pub struct Saver(Arc<Shared>);

struct Shared {
    header: Header,
    spool: Mutex<Spool>,
    written: Condvar,
    /// The time of the last batch that ended. It may still be on its way to the spool.
    ended: AtomicU64,
    /// Whether the last save used the spool up. Held during each save, so that the spool can forget
    /// between two of them.
    used_up: Mutex<bool>,
}

impl Saver {
    pub(super) fn new(keep: KeepLast, header: &Header, frame_limit: usize) -> Result<Self> {
        Ok(Self(Arc::new(Shared {
            header: header.clone(),
            spool: Mutex::new(Spool::new(keep, frame_limit)?),
            written: Condvar::new(),
            ended: AtomicU64::new(0),
            used_up: Mutex::new(false),
        })))
    }

    /// Writes the window that ends now into the empty `output`, as a recording that stands alone.
    /// This blocks the calling thread, and not the guest.
    pub fn save(&self, output: impl Write) -> Result<()> {
        let used_up = lock(&self.0.used_up);
        if *used_up {
            return Err(io::Error::other("recording has ended").into());
        }
        // The present moment is in the batch that has yet to end.
        let (asked, spool) = (self.0.ended.load(Ordering::Relaxed), lock(&self.0.spool));
        let waited = self.0.written.wait_timeout_while(spool, BATCH_WAIT, |s| s.now() <= asked);
        let window = waited.unwrap_or_else(PoisonError::into_inner).0.window()?;
        encode(&window, Encoder::new(output, &self.0.header)?)
    }

    /// Saves the window at the end of the run. On a full disk it makes room as it goes.
    pub(super) fn save_last(&self, encoder: Encoder<impl Write>, disk_is_full: bool) -> Result<()> {
        *lock(&self.0.used_up) = disk_is_full;
        let mut window = lock(&self.0.spool).window()?;
        window.frees_pages = disk_is_full;
        encode(&window, encoder)
    }

    pub(super) fn batch_ended(&self, now: u64) {
        self.0.ended.store(now, Ordering::Relaxed);
    }

    pub(super) fn write(&self, message: Message) -> Result<()> {
        lock(&self.0.spool).write(message)?;
        self.0.written.notify_all();
        Ok(())
    }

    #[cfg(test)]
    pub(super) fn disk_bytes(&self) -> u64 {
        lock(&self.0.spool).disk_bytes()
    }
}

fn encode(window: &Window, mut encoder: Encoder<impl Write>) -> Result<()> {
    window.play(|message| encoder.write(message))?;
    encoder.finish()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
