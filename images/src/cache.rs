//! Keeps what is slow to fetch or make. An entry is a folder that appears whole or not at all.

use std::{
    env,
    fs::{self, DirBuilder, File, Metadata},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use crate::error::{At, Error, Result};

/// relog's folder in the user's cache. Any number of processes may use it at once.
#[derive(Debug, Clone)]
pub struct Cache(PathBuf);

impl Cache {
    /// `$XDG_CACHE_HOME/relog`, by default `~/.cache/relog`.
    pub fn from_environment() -> Result<Self> {
        let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|p| p.is_absolute());
        let base = base.or_else(|| Some(env::home_dir()?.join(".cache"))).ok_or(Error::NoCache)?;
        Ok(Self::at(base.join("relog")))
    }

    /// A cache in the given folder.
    pub fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// The cache's folder.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the entry `kind/name`. If it is missing, `make` fills an empty folder that then
    /// becomes the entry, while other callers for the same kind wait.
    pub fn entry(
        &self,
        kind: &str,
        name: &str,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let shelf = self.0.join(kind);
        let entry = shelf.join(name);
        if entry.exists() {
            return Ok(entry);
        }
        // Root images hold copies of files that may be private.
        DirBuilder::new().recursive(true).mode(0o700).create(&shelf).at("create", &shelf)?;
        let lock = File::open(&shelf).at("open", &shelf)?;
        lock.lock().at("lock", &shelf)?;
        if !entry.exists() {
            let draft = shelf.join(".draft");
            // A maker that was killed leaves its draft behind.
            _ = fs::remove_dir_all(&draft);
            fs::create_dir(&draft).at("create", &draft)?;
            make(&draft).inspect_err(|_| _ = fs::remove_dir_all(&draft))?;
            fs::rename(&draft, &entry).at("create", &entry)?;
        }
        Ok(entry)
    }
}

/// Bytes that change whenever a file does. Unlike the modification time, the change time cannot be
/// set back.
pub(crate) fn stamp(file: &Metadata) -> Vec<u8> {
    let (seconds, nanoseconds) = (file.ctime().cast_unsigned(), file.ctime_nsec().cast_unsigned());
    [file.ino(), file.size(), file.mode().into(), seconds, nanoseconds]
        .map(u64::to_le_bytes)
        .concat()
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicU32, Ordering},
        thread,
    };

    use super::*;

    #[test]
    fn concurrent_callers_make_an_entry_once_and_a_failure_leaves_none() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::at(folder.path().into());
        assert!(cache.entry("kind", "name", |_| Err(Error::NoCache)).is_err());

        let made = AtomicU32::new(0);
        let make = |draft: &Path| {
            made.fetch_add(1, Ordering::Relaxed);
            thread::yield_now();
            fs::write(draft.join("file"), "whole").at("write", draft)
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let entry = cache.entry("kind", "name", make).unwrap();
                    assert_eq!(fs::read(entry.join("file")).unwrap(), b"whole");
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }
}
