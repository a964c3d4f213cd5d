//! The files that the guest knows of, and the only way to them.
//!
//! The guest names a file by a *node*, a number that it got from a lookup. A node holds no
//! descriptor, as a guest remembers far more files than the host lets a process open. It holds the
//! folder and the name under which the file was last seen, and each use walks that path again.
//!
//! The guest stays inside because of three rules:
//!
//! 1. The host's kernel does the walk, from the top folder, and refuses to leave it or to follow
//!    any symbolic link. Links are only read out to the guest, which follows them in its own tree.
//! 2. Whatever else takes a path takes one [`Name`] in a folder that was reached in that way, and
//!    does not follow a link there.
//! 3. Only regular files and folders are opened for I/O.
//!
//! If the host has moved a file, the walk fails or ends at another. The guest then gets `ESTALE`,
//! which makes Linux look the name up again.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::protocol::{Name, ROOT};

const MAX_PATH: usize = 4096;

struct Node {
    parent: u64,
    name: CString,
    kind: FileType,
    /// Tells this file from earlier ones that had the same inode.
    generation: u64,
    /// How many times the guest has been given the node, and has not forgotten it.
    lookups: u64,
}

/// A file inside the folder, held by a descriptor that may be good only for naming it.
pub(super) struct Found {
    pub descriptor: Arc<OwnedFd>,
    pub status: Stat,
}

impl Found {
    pub fn new(descriptor: Arc<OwnedFd>) -> Result<Self> {
        Ok(Self { status: rustix::fs::fstat(&descriptor)?, descriptor })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.status.st_mode)
    }

    /// A path that leads to this very file, even if it is a symbolic link.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.descriptor.as_raw_fd())
    }

    /// Opens it for I/O, with the access mode of `flags`.
    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        if !matches!(self.kind(), FileType::RegularFile | FileType::Directory) {
            return Err(Errno::PERM);
        }
        rustix::fs::open(self.path(), flags & OFlags::RWMODE | OFlags::CLOEXEC, Mode::empty())
    }

    /// The entry `name` of this folder.
    pub fn child(&self, name: Name) -> Result<Self> {
        Self::new(walk(&self.descriptor, name.text().to_bytes())?.into())
    }
}

/// The node of a file, which is also its inode number in the guest. It is the same for the whole
/// run, so that a replay can follow data that is written to a file and read back.
pub(super) fn node_of(device: u64, inode: u64) -> u64 {
    xxh3_64(bytemuck::bytes_of(&[device, inode])).max(ROOT + 1)
}

pub(super) struct Tree {
    top: Arc<OwnedFd>,
    nodes: HashMap<u64, Node>,
    /// What the guest has open, by node and handle.
    open: BTreeMap<(u64, u64), Arc<OwnedFd>>,
    last_handle: u64,
}

impl Tree {
    pub fn new(top: OwnedFd) -> Self {
        Self { top: top.into(), nodes: HashMap::new(), open: BTreeMap::new(), last_handle: 0 }
    }

    /// Forgets all that the guest knew.
    pub fn clear(&mut self) {
        self.nodes.clear();
        self.open.clear();
    }

    pub fn find(&self, node: u64) -> Result<Found> {
        if node == ROOT {
            return Found::new(self.top.clone());
        }
        let kind = self.nodes.get(&node).ok_or(Errno::STALE)?.kind;
        // An open file may have no name any more.
        if kind == FileType::RegularFile
            && let Some((_, file)) = self.open.range((node, 0)..=(node, u64::MAX)).next()
        {
            return Found::new(file.clone());
        }
        let found = match walk(&self.top, &self.path(node)?) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Err(Errno::STALE),
            other => Found::new(other?.into())?,
        };
        let is_same = node_of(found.status.st_dev, found.status.st_ino) == node;
        if is_same && found.kind() == kind { Ok(found) } else { Err(Errno::STALE) }
    }

    fn path(&self, mut node: u64) -> Result<Vec<u8>> {
        let (mut names, mut length) = (Vec::new(), 0);
        while node != ROOT {
            let Node { parent, name, .. } = self.nodes.get(&node).ok_or(Errno::STALE)?;
            // This also ends a circle, which the host can cause by moving folders.
            length += name.count_bytes() + 1;
            if length > MAX_PATH {
                return Err(Errno::NAMETOOLONG);
            }
            names.push(name.to_bytes());
            node = *parent;
        }
        names.reverse();
        Ok(names.join(&b'/'))
    }

    /// Notes that the guest is given `file` as `name` in `parent`. Returns its node and generation.
    pub fn remember(&mut self, parent: u64, name: Name, file: &Found) -> (u64, u64) {
        let node = node_of(file.status.st_dev, file.status.st_ino);
        let (generation, lookups) =
            self.nodes.get(&node).map_or((0, 0), |known| (known.generation, known.lookups));
        let (name, kind) = (name.text().into(), file.kind());
        self.nodes.insert(node, Node { parent, name, kind, generation, lookups: lookups + 1 });
        (node, generation)
    }

    /// Notes that `node` is a file that was just made, whatever had its inode before.
    pub fn renew(&mut self, node: u64) {
        if let Some(known) = self.nodes.get_mut(&node) {
            known.generation += 1;
        }
    }

    /// Notes that the entry `name` of `folder`, whose node is `parent`, may have been moved there.
    pub fn note_move(&mut self, parent: u64, folder: &Found, name: Name) {
        let status = rustix::fs::statat(&folder.descriptor, name.text(), AtFlags::SYMLINK_NOFOLLOW);
        if let Ok(status) = status
            && let Some(known) = self.nodes.get_mut(&node_of(status.st_dev, status.st_ino))
        {
            known.parent = parent;
            known.name = name.text().into();
        }
    }

    pub fn forget(&mut self, node: u64, lookups: u64) {
        let Some(known) = self.nodes.get_mut(&node) else { return };
        known.lookups = known.lookups.saturating_sub(lookups);
        if known.lookups == 0 {
            self.nodes.remove(&node);
        }
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// Keeps `file` open, and returns its handle.
    pub fn keep_open(&mut self, node: u64, file: Arc<OwnedFd>) -> u64 {
        self.last_handle += 1;
        self.open.insert((node, self.last_handle), file);
        self.last_handle
    }

    pub fn opened(&self, node: u64, handle: u64) -> Result<&OwnedFd> {
        self.open.get(&(node, handle)).map(AsRef::as_ref).ok_or(Errno::BADF)
    }

    pub fn close(&mut self, node: u64, handle: u64) {
        self.open.remove(&(node, handle));
    }
}

/// Goes down `path` from `folder`. If that ends at a symbolic link, this is the link itself.
pub(super) fn walk(folder: &OwnedFd, path: &[u8]) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let confined = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(folder, path, flags, Mode::empty(), confined)
}
