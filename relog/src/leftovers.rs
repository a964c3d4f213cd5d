//! The drafts and empty folders that must not outlast relog, however it ends.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use signal_hook::{iterator::Signals, low_level::emulate_default_handler};

use crate::signals;

pub struct Leftovers {
    pub drafts: Vec<PathBuf>,
    folders: Vec<PathBuf>,
}

/// While this is held, no signal removes anything.
pub fn lock() -> MutexGuard<'static, Leftovers> {
    static LEFTOVERS: Mutex<Leftovers> =
        Mutex::new(Leftovers { drafts: Vec::new(), folders: Vec::new() });
    LEFTOVERS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Leftovers {
    pub fn remove(&self) {
        self.drafts.iter().for_each(|draft| _ = fs::remove_file(draft));
        self.folders.iter().for_each(|folder| _ = fs::remove_dir(folder));
    }
}

/// Makes a private folder, which stays only if it is filled. Whoever needs it reports a failure.
pub fn make_folder(path: &Path) {
    let mut leftovers = lock();
    if DirBuilder::new().mode(0o700).create(path).is_ok() {
        leftovers.folders.push(path.into());
    }
}

/// Catches the signals that end relog, unless another guard does.
pub struct Guard(Option<Signals>);

impl Guard {
    pub fn new() -> Self {
        static EXISTS: AtomicBool = AtomicBool::new(false);
        let is_first = !EXISTS.swap(true, Ordering::Relaxed);
        Self(is_first.then(|| Signals::new(signals::ending()).ok()).flatten())
    }

    /// Starts the thread that, at such a signal, removes the leftovers and ends relog.
    pub fn start(self) {
        let Self(Some(mut signals)) = self else { return };
        thread::spawn(move || {
            let Some(signal) = signals.forever().next() else { return };
            let leftovers = lock();
            leftovers.remove();
            _ = emulate_default_handler(signal);
        });
    }
}
