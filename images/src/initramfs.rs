//! Writes an initramfs: a "newc" cpio archive, uncompressed because the guest would have to unpack
//! it in the translator.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

const FOLDER: u32 = 0o040_000;
const FILE: u32 = 0o100_000;
const LINK: u32 = 0o120_000;
const KIND: u32 = 0o170_000;

struct Entry {
    mode: u32,
    modified: u32,
    content: Vec<u8>,
}

/// A tree of files owned by root. Paths are absolute, and a later entry replaces an earlier one.
#[derive(Default)]
pub(crate) struct Initramfs {
    /// Sorted, so that each folder comes before its contents.
    entries: BTreeMap<PathBuf, Entry>,
}

impl Initramfs {
    pub fn contains(&self, path: &Path) -> bool {
        self.entries.contains_key(path)
    }

    pub fn add_folder(&mut self, path: &Path, permissions: u32) {
        self.add(path, FOLDER | permissions & !KIND, Vec::new());
    }

    pub fn add_file(&mut self, path: &Path, permissions: u32, content: Vec<u8>) {
        self.add(path, FILE | permissions & !KIND, content);
    }

    pub fn add_link(&mut self, path: &Path, target: &Path) {
        self.add(path, LINK | 0o777, target.as_os_str().as_encoded_bytes().into());
    }

    /// Sets an entry's modification time, which `make` and Python's caches go by.
    pub fn set_modified(&mut self, path: &Path, seconds: i64) {
        if let Some(entry) = self.entries.get_mut(path) {
            entry.modified = seconds.try_into().unwrap_or_default();
        }
    }

    fn add(&mut self, path: &Path, mode: u32, content: Vec<u8>) {
        let Some(parent) = path.parent() else { return };
        if self.entries.get(parent).is_none_or(|entry| entry.mode & KIND == FILE) {
            self.add_folder(parent, 0o755);
        }
        self.entries.insert(path.into(), Entry { mode, modified: 0, content });
    }

    /// Appends the archive to `out`, which may hold other archives: the kernel unpacks them in turn.
    pub fn append_to(self, out: &mut Vec<u8>) {
        for (path, entry) in self.entries {
            append_entry(out, &path.as_os_str().as_encoded_bytes()[1..], &entry);
        }
        append_entry(out, b"TRAILER!!!", &Entry { mode: 0, modified: 0, content: Vec::new() });
    }
}

fn append_entry(out: &mut Vec<u8>, name: &[u8], entry: &Entry) {
    let align = |out: &mut Vec<u8>| out.resize(out.len().next_multiple_of(4), 0);
    let (inode, owner, links, device, checksum) = (0, 0, 1, 0, 0);
    let (size, name_size) = (entry.content.len() as u32, name.len() as u32 + 1);
    align(out);
    out.extend(b"070701");
    let file = [inode, entry.mode, owner, owner, links, entry.modified, size];
    for field in file.into_iter().chain([device; 4]).chain([name_size, checksum]) {
        out.extend(format!("{field:08x}").bytes());
    }
    out.extend(name);
    out.push(0);
    align(out);
    out.extend(&entry.content);
    align(out);
}
