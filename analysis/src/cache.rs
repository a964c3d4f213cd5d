//! Keeps answers, so that one replay serves for good.
//!
//! An answer holds a guest's arguments and output, and may outlive its recording. So it is sealed
//! with a key that is made from the recording's own bytes and stored nowhere:
//!
//! ```text
//! name     = hash(device, inode, question)
//! key      = hash(the file's identity, the question, this build of relog)
//! contents = nonce | XChaCha20-Poly1305(key, nonce, answer)
//! ```
//!
//! Without the recording an entry is noise. One that is stale, damaged or another file's does not
//! open, and is replaced. The cache only saves time, so none of its failures is an error.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use chacha20poly1305::XChaCha20Poly1305;
use chacha20poly1305::aead::{Aead, KeyInit};
use relog_recording::{Reader, decode, encoded};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

/// The entries that were used longest ago make room beyond this size.
const MOST_BYTES: u64 = 256 << 20;
/// What a small file takes on a disk.
const BLOCK_BYTES: u64 = 4096;

type Nonce = [u8; 24];

/// The place of one answer about one recording.
pub struct CachedAnswer {
    folder: PathBuf,
    name: String,
    cipher: XChaCha20Poly1305,
}

impl CachedAnswer {
    /// Names the answer to `question` in `folder`. Call this before the replay, so that a file that
    /// changes meanwhile does not get the answer. A recording in memory has no place.
    pub fn new(folder: PathBuf, recording: &Reader, question: &impl Serialize) -> Option<Self> {
        let identity = recording.identity().ok()??;
        let name = file_name(&(identity.place, question));
        let key = Sha256::digest(encoded(&(identity.place, identity.contents, question, build()?)));
        Some(Self { folder, name, cipher: XChaCha20Poly1305::new(&key) })
    }

    /// The answer, if it is there and sound.
    pub fn load<T: DeserializeOwned>(&self) -> Option<T> {
        let (file, mut sealed) = (File::open(self.folder.join(&self.name)).ok()?, Vec::new());
        (&file).take(MOST_BYTES).read_to_end(&mut sealed).ok()?;
        let (nonce, sealed): (&Nonce, _) = sealed.split_first_chunk()?;
        let answer = decode(&self.cipher.decrypt(nonce.into(), sealed).ok()?).ok()?;
        _ = file.set_modified(SystemTime::now());
        tracing::debug!("the answer is in the cache, as {}", self.name);
        Some(answer)
    }

    /// Keeps the answer, if it can.
    pub fn store(&self, answer: &impl Serialize) {
        if let Err(error) = self.write(&encoded(answer)) {
            tracing::debug!("the answer is not kept in {}: {error}", self.folder.display());
        }
    }

    fn write(&self, answer: &[u8]) -> io::Result<()> {
        let room = MOST_BYTES.checked_sub(answer.len() as u64 + BLOCK_BYTES);
        let room = room.ok_or_else(|| {
            tracing::warn!("the answer is too large for the cache, and will be computed again");
            io::ErrorKind::FileTooLarge
        })?;
        let mut nonce = Nonce::default();
        getrandom(&mut nonce, GetRandomFlags::empty())?;
        let sealed = self.cipher.encrypt((&nonce).into(), answer);
        let sealed = sealed.map_err(|error| io::Error::other(error.to_string()))?;

        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        shrink(&self.folder, room)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        draft.write_all(&nonce)?;
        draft.write_all(&sealed)?;
        draft.persist(self.folder.join(&self.name))?;
        Ok(())
    }
}

/// A name that changes with the file, the question and the build of relog, and gives no key away.
pub fn digest(recording: &Reader, question: &impl Serialize) -> Option<String> {
    Some(file_name(&(recording.identity().ok()??.contents, question, build()?)))
}

fn file_name(subject: &impl Serialize) -> String {
    data_encoding::HEXLOWER.encode(&Sha256::digest(encoded(subject))[..16])
}

/// Another build may have other answers, or encode them otherwise.
fn build() -> Option<(u64, i64, i64)> {
    let program = fs::metadata("/proc/self/exe").ok()?;
    Some((program.size(), program.mtime(), program.mtime_nsec()))
}

/// Removes the files that were used longest ago, until the rest take no more than `room`.
fn shrink(folder: &Path, room: u64) -> io::Result<()> {
    let described = fs::read_dir(folder)?.filter_map(|entry| {
        let entry = entry.ok()?;
        let file = entry.metadata().ok()?;
        Some((file.modified().ok()?, file.len().next_multiple_of(BLOCK_BYTES), entry.path()))
    });
    let mut entries: Vec<_> = described.collect();
    entries.sort();
    let mut total = 0;
    for (_, bytes, path) in entries.into_iter().rev() {
        total += bytes;
        if total > room {
            // Another relog may have been faster.
            _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_entries_that_were_used_longest_ago_make_room() {
        let folder = tempfile::tempdir().unwrap();
        for (name, used) in [("recent", 3), ("old", 1), ("middle", 2)] {
            let mut file = File::create(folder.path().join(name)).unwrap();
            file.write_all(b"an answer").unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(used)).unwrap();
        }
        shrink(folder.path(), 2 * BLOCK_BYTES).unwrap();
        let is_kept = ["recent", "middle", "old"].map(|name| folder.path().join(name).exists());
        assert_eq!(is_kept, [true, true, false]);
    }
}
