//! Answers requests. Those that change the folder are in [`changes`](super::changes).

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{FileType, Mode, OFlags, RawDir, SeekFrom};
use rustix::io::{Errno, Result, retry_on_intr};

use super::owners::{Owner, Owners};
use super::protocol::{
    Arguments, Attributes, AttributesOut, DirectoryEntry, EntryOut, ForgetOne, InHeader, InitIn,
    InitOut, Name, OpenOut, OutHeader, ROOT, Reply, SetattrIn, StatfsOut, TransferIn, VERSION,
    feature, opcode, set,
};
use super::tree::{self, Found, Tree, node_of};
use crate::host::{Error, Volume};

/// The most pages in one read or write. Each takes a buffer of the device's queue.
const MAX_PAGES: u32 = 64;
const MAX_TRANSFER: u32 = MAX_PAGES * 4096;
/// For how long the guest need not ask about a folder again, which spares it two requests for
/// each step of a path. It asks about any other file at every use.
const FOLDER_VALID_SECONDS: u64 = 1;
/// The sizes of entries of folders are multiples of this.
const ENTRY_ALIGNMENT: usize = 8;

pub(super) struct Server {
    pub tree: Tree,
    pub owners: Owners,
    volume: Volume,
    max_open: usize,
    has_warned: bool,
}

impl Server {
    pub fn new(volume: &Volume, max_open: usize) -> std::result::Result<Self, Error> {
        let path = || volume.folder.clone();
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let top = rustix::fs::open(&volume.folder, flags, Mode::empty())
            .and_then(|top| tree::walk(&top, b"."))
            .map_err(|cause| match cause {
                Errno::NOTDIR => Error::NotAFolder(path()),
                Errno::NOSYS => Error::VolumesNeedNewerKernel,
                _ => Error::OpenVolume { path: path(), cause: cause.into() },
            })?;
        let (tree, owners) = (Tree::new(top), Owners::default());
        Ok(Self { tree, owners, volume: volume.clone(), max_open, has_warned: false })
    }

    /// The answer to `message`, in two parts: the header with what has a fixed size, and the data.
    pub fn answer(&mut self, message: &[u8]) -> (Vec<u8>, Vec<u8>) {
        let arguments = &mut Arguments(message);
        let Ok(header) = arguments.take::<InHeader>() else { return Default::default() };
        if let opcode::FORGET | opcode::BATCH_FORGET = header.opcode {
            // These get no answer, not even if they are cut short.
            let _ = self.forget(&header, arguments);
            return Default::default();
        }
        let (error, Reply { fixed, data }) = match self.perform(&header, arguments) {
            Ok(reply) => (0, reply),
            Err(cause) => (-cause.raw_os_error(), Reply::default()),
        };
        let length = (size_of::<OutHeader>() + fixed.len() + data.len()) as u32;
        let header = OutHeader { length, error, unique: header.unique };
        ([bytemuck::bytes_of(&header), &fixed].concat(), data)
    }

    fn perform(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<Reply> {
        let node = header.node;
        match header.opcode {
            opcode::INIT => Ok(greet(arguments.take()?)),
            opcode::DESTROY => {
                self.tree.clear();
                Ok(Reply::default())
            }
            opcode::LOOKUP => {
                let name = arguments.name()?;
                let file = self.tree.find(node)?.child(name)?;
                Ok(Reply::of(self.entry(node, name, &file)))
            }
            opcode::GETATTR => Ok(self.describe(node, &self.tree.find(node)?)),
            opcode::SETATTR => self.set_attributes(node, &arguments.take()?),
            opcode::READLINK => {
                let link = self.tree.find(node)?.descriptor;
                Ok(Reply::with_data(rustix::fs::readlinkat(link, "", [])?.into_bytes()))
            }
            opcode::OPEN | opcode::OPENDIR => self.open(node, arguments.take()?),
            opcode::READ => self.read(node, &arguments.take()?),
            opcode::READDIR => self.list(node, &arguments.take()?),
            opcode::FSYNC | opcode::FSYNCDIR => {
                rustix::fs::fsync(self.tree.opened(node, arguments.take()?)?)?;
                Ok(Reply::default())
            }
            opcode::RELEASE | opcode::RELEASEDIR => {
                self.tree.close(node, arguments.take()?);
                Ok(Reply::default())
            }
            opcode::STATFS => self.measure(),
            opcode::CREATE
            | opcode::MKNOD
            | opcode::MKDIR
            | opcode::SYMLINK
            | opcode::LINK
            | opcode::UNLINK
            | opcode::RMDIR
            | opcode::RENAME
            | opcode::RENAME2
            | opcode::WRITE
            | opcode::FALLOCATE => {
                self.require_writable()?;
                self.change(header, arguments)
            }
            // Linux remembers this, and then does without or does the work itself.
            _ => Err(Errno::NOSYS),
        }
    }

    fn require_writable(&self) -> Result<()> {
        if self.volume.read_only { Err(Errno::ROFS) } else { Ok(()) }
    }

    fn forget(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<()> {
        let count: u64 = arguments.take()?;
        if header.opcode == opcode::FORGET {
            self.tree.forget(header.node, count);
        }
        while let Ok(ForgetOne { node, lookups }) = arguments.take() {
            self.tree.forget(node, lookups);
        }
        Ok(())
    }

    /// Gives the guest a node for `file`, which is `name` in `parent`.
    pub fn entry(&mut self, parent: u64, name: Name, file: &Found) -> EntryOut {
        let (node, generation) = self.tree.remember(parent, name, file);
        let valid_seconds = valid_seconds(file);
        let attributes = self.attributes(node, file);
        let name_valid_seconds = valid_seconds;
        EntryOut { node, generation, name_valid_seconds, valid_seconds, unused: 0, attributes }
    }

    fn describe(&self, node: u64, file: &Found) -> Reply {
        let attributes = self.attributes(node, file);
        Reply::of(AttributesOut { valid_seconds: valid_seconds(file), unused: 0, attributes })
    }

    fn attributes(&self, node: u64, Found { status, .. }: &Found) -> Attributes {
        let Owner { uid, gid } = self.owners.of(node);
        let nanoseconds = [status.st_atime_nsec, status.st_mtime_nsec, status.st_ctime_nsec];
        Attributes {
            inode: node_of(status.st_dev, status.st_ino),
            size: status.st_size as u64,
            blocks: status.st_blocks as u64,
            seconds: [status.st_atime, status.st_mtime, status.st_ctime],
            nanoseconds: nanoseconds.map(|part| part as u32),
            mode: status.st_mode,
            links: status.st_nlink as u32,
            uid,
            gid,
            block_size: status.st_blksize as u32,
            ..Attributes::default()
        }
    }

    /// An owner is not stored in the folder, so it can be set in a read-only one too.
    fn set_attributes(&mut self, node: u64, wanted: &SetattrIn) -> Result<Reply> {
        let file = self.tree.find(node)?;
        if wanted.valid & !(set::UID | set::GID) != 0 {
            self.require_writable()?;
            self.change_attributes(node, &file, wanted)?;
        }
        let Owner { uid, gid } = self.owners.of(node);
        let uid = if wanted.valid & set::UID != 0 { wanted.uid } else { uid };
        let gid = if wanted.valid & set::GID != 0 { wanted.gid } else { gid };
        if wanted.valid & (set::UID | set::GID) != 0 {
            self.owners.set(node, Owner { uid, gid });
        }
        Ok(self.describe(node, &Found::new(file.descriptor)?))
    }

    fn open(&mut self, node: u64, flags: u32) -> Result<Reply> {
        self.require_room()?;
        let (file, flags) = (self.tree.find(node)?, OFlags::from_bits_retain(flags));
        let opened = if flags & OFlags::RWMODE == OFlags::RDONLY {
            file.open(OFlags::RDONLY)?
        } else {
            self.require_writable()?;
            super::changes::open_to_write(&file, flags)?
        };
        Ok(Reply::of(self.handle(node, opened.into())))
    }

    /// Fails unless the guest may open one more file.
    pub fn require_room(&mut self) -> Result<()> {
        if self.tree.open_count() < self.max_open {
            return Ok(());
        }
        if !self.has_warned {
            tracing::warn!(
                "the guest has {} files open in {} and can open no more; ulimit -Hn sets that limit",
                self.max_open,
                self.volume.folder.display()
            );
        }
        self.has_warned = true;
        Err(Errno::NFILE)
    }

    /// Gives the guest a handle for `file`. The guest drops the pages that it has cached of it.
    pub fn handle(&mut self, node: u64, file: Arc<OwnedFd>) -> OpenOut {
        OpenOut { handle: self.tree.keep_open(node, file), unused: 0 }
    }

    /// To the guest, a short read is the end of the file.
    fn read(&self, node: u64, wanted: &TransferIn) -> Result<Reply> {
        let file = self.tree.opened(node, wanted.handle)?;
        if wanted.size > MAX_TRANSFER {
            return Err(Errno::INVAL);
        }
        let (mut data, mut filled) = (vec![0; wanted.size as usize], 0);
        while filled < data.len() {
            let offset = wanted.offset.saturating_add(filled as u64);
            match retry_on_intr(|| rustix::io::pread(file, &mut data[filled..], offset))? {
                0 => data.truncate(filled),
                length => filled += length,
            }
        }
        Ok(Reply::with_data(data))
    }

    fn list(&self, node: u64, wanted: &TransferIn) -> Result<Reply> {
        let folder = self.tree.opened(node, wanted.handle)?;
        let device = rustix::fs::fstat(folder)?.st_dev;
        rustix::fs::seek(folder, SeekFrom::Start(wanted.offset))?;
        let room = wanted.size.min(MAX_TRANSFER) as usize;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let (mut entries, mut data) = (RawDir::new(folder, &mut buffer), Vec::new());
        while let Some(entry) = entries.next().transpose()? {
            let name = entry.file_name().to_bytes();
            let length = size_of::<DirectoryEntry>() + name.len().next_multiple_of(ENTRY_ALIGNMENT);
            let end = data.len() + length;
            if end > room {
                break;
            }
            data.extend_from_slice(bytemuck::bytes_of(&DirectoryEntry {
                inode: node_of(device, entry.ino()),
                next: entry.next_entry_cookie(),
                name_length: name.len() as u32,
                kind: match entry.file_type() {
                    FileType::Unknown => 0,
                    known => known.as_raw_mode() >> libc::S_IFMT.trailing_zeros(),
                },
            }));
            data.extend_from_slice(name);
            data.resize(end, 0);
        }
        Ok(Reply::with_data(data))
    }

    fn measure(&self) -> Result<Reply> {
        let usage = rustix::fs::fstatvfs(self.tree.find(ROOT)?.descriptor)?;
        Ok(Reply::of(StatfsOut {
            blocks: usage.f_blocks,
            free_blocks: usage.f_bfree,
            available_blocks: usage.f_bavail,
            files: usage.f_files,
            free_files: usage.f_ffree,
            block_size: usage.f_bsize as u32,
            max_name_length: usage.f_namemax as u32,
            fragment_size: usage.f_frsize as u32,
            ..StatfsOut::default()
        }))
    }
}

fn greet(offer: InitIn) -> Reply {
    use feature::{ASYNC_READ, AUTO_INVAL_DATA, BIG_WRITES, MAX_PAGES as LARGE_REQUESTS};
    Reply::of(InitOut {
        version: VERSION,
        max_readahead: offer.max_readahead,
        flags: offer.flags & (ASYNC_READ | AUTO_INVAL_DATA | BIG_WRITES | LARGE_REQUESTS),
        max_write: MAX_TRANSFER,
        time_granularity: 1,
        max_pages: MAX_PAGES,
        ..InitOut::default()
    })
}

fn valid_seconds(file: &Found) -> u64 {
    if file.kind() == FileType::Directory { FOLDER_VALID_SECONDS } else { 0 }
}
