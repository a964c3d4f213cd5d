//! Descriptors, open files and names.

use std::fmt;

use super::{Direction, Endpoints, Inode, IoView};
use crate::Text;
use crate::kernel::field;

const PIPEFS_MAGIC: u64 = 0x5049_5045;
const SOCKFS_MAGIC: u64 = 0x534f_434b;
const ANON_INODE_FS_MAGIC: u64 = 0x0904_1934;
/// In `file.f_mode`: it is open for reading, and for writing.
const FMODE_READ: u32 = 1 << 0;
const FMODE_WRITE: u32 = 1 << 1;
/// In `file.f_mode`: opening the file has created it.
const FMODE_CREATED: u32 = 1 << 20;

/// An open file: a `struct file`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct File(pub(super) u64);

/// A name in a folder: a `struct dentry`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dentry(pub(super) u64);

/// A mounted file system: a `struct vfsmount`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mount(pub(super) u64);

/// What an open file is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Descriptor {
    /// Something with a path: a file, a folder, a device or a named pipe.
    Named {
        /// Its path, from the running process's root.
        path: Text,
        /// Its type, such as `S_IFREG`.
        kind: u32,
        /// Whether it has no name left.
        is_deleted: bool,
    },
    /// A pipe, by its inode's number, which both ends share.
    Pipe(u64),
    /// A TCP or UDP socket.
    Internet(Endpoints),
    /// Any other socket, by its inode's number.
    Socket(u64),
    /// An object such as an eventfd, by the kernel's name for its kind.
    Anonymous(Text),
}

impl Descriptor {
    /// Like its link in /proc, but a TCP or UDP socket has its addresses.
    pub fn text(&self) -> Text {
        Text(match self {
            Self::Named { path, is_deleted: false, .. } => path.0.clone(),
            Self::Named { path, .. } => [&path.0[..], b" (deleted)"].concat(),
            Self::Pipe(number) => format!("pipe:[{number}]").into(),
            Self::Internet(endpoints) => endpoints.to_string().into(),
            Self::Socket(number) => format!("socket:[{number}]").into(),
            Self::Anonymous(name) => [b"anon_inode:", &name.0[..]].concat(),
        })
    }
}

impl fmt::Display for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text().fmt(f)
    }
}

impl IoView<'_> {
    /// What a descriptor of the running thread has open.
    pub fn file(&self, descriptor: u32) -> Option<File> {
        let (kernel, at) = (&self.kernel, self.at);
        let table =
            kernel.pointer(kernel.pointer(self.task()?.0, at.task_files)?, at.files_table)?;
        if descriptor >= kernel.u32(table, at.table_length)? {
            return None;
        }
        let slot = kernel.pointer(table, at.table_files)?.wrapping_add(8 * u64::from(descriptor));
        kernel.pointer(slot, 0).map(File)
    }

    /// What an open file is.
    pub fn describe(&self, file: File) -> Option<Descriptor> {
        let inode = self.kernel.pointer(file.0, self.at.file_inode)?;
        let number = || self.kernel.u64(inode, self.at.inode_number);
        Some(match self.magic(inode)? {
            PIPEFS_MAGIC => Descriptor::Pipe(number()?),
            SOCKFS_MAGIC => match self.endpoints(file) {
                Some(endpoints) => Descriptor::Internet(endpoints),
                None => Descriptor::Socket(number()?),
            },
            ANON_INODE_FS_MAGIC => {
                let (_, dentry) = self.location(file)?;
                let name = self.kernel.pointer(dentry, self.kernel.at.dentry_name)?;
                Descriptor::Anonymous(self.kernel.short_string(name)?)
            }
            _ => Descriptor::Named {
                path: self.path(file)?,
                kind: self.kind(inode)?,
                is_deleted: self.kernel.u32(inode, self.at.inode_links)? == 0,
            },
        })
    }

    /// The `struct sock` of an open file, if that is a socket.
    pub(super) fn sock(&self, file: File) -> Option<u64> {
        let inode = self.kernel.pointer(file.0, self.at.file_inode)?;
        let socket = self.kernel.pointer(file.0, self.at.file_private)?;
        (self.magic(inode)? == SOCKFS_MAGIC).then_some(())?;
        self.kernel.pointer(socket, self.at.socket_state)
    }

    /// The number that tells the type of an inode's file system.
    pub(super) fn magic(&self, inode: u64) -> Option<u64> {
        self.kernel.u64(self.kernel.pointer(inode, self.at.inode_volume)?, self.at.volume_magic)
    }

    pub(super) fn kind(&self, inode: u64) -> Option<u32> {
        Some(u32::from(self.u16(inode, self.at.inode_mode)?) & libc::S_IFMT)
    }

    fn location(&self, file: File) -> Option<(u64, u64)> {
        self.kernel.location(field(file.0, self.kernel.at.file_path))
    }

    /// The path that an open file has or last had, from the running process's root.
    pub fn path(&self, file: File) -> Option<Text> {
        let (mount, dentry) = self.location(file)?;
        self.path_within(Mount(mount), Dentry(dentry))
    }

    /// The path of a name within a mount, from the running process's root.
    pub fn path_within(&self, mount: Mount, name: Dentry) -> Option<Text> {
        let path = self.kernel.path_at(mount.0, name.0, self.task()?)?;
        Some(if path.0.is_empty() { "/".into() } else { path })
    }

    /// The inode of an open file, if that is a stored one.
    pub fn inode(&self, file: File) -> Option<Inode> {
        self.stored_inode(self.kernel.pointer(file.0, self.at.file_inode)?)
    }

    /// The inode that a name stands for, if that is a stored file's.
    pub fn inode_named(&self, name: Dentry) -> Option<Inode> {
        self.stored_inode(self.kernel.pointer(name.0, self.at.dentry_inode)?)
    }

    /// Whether a name is a folder's.
    pub fn is_folder(&self, name: Dentry) -> bool {
        let inode = self.kernel.pointer(name.0, self.at.dentry_inode);
        inode.and_then(|inode| self.kind(inode)) == Some(libc::S_IFDIR)
    }

    /// Whether opening the file has created it.
    pub fn is_new(&self, file: File) -> bool {
        let mode = self.kernel.u32(file.0, self.at.file_mode);
        mode.is_some_and(|mode| mode & FMODE_CREATED != 0) || self.has_flag(file, libc::O_TMPFILE)
    }

    /// Whether the file is open for bytes to go this way.
    pub fn allows(&self, file: File, direction: Direction) -> bool {
        let bit = if direction == Direction::In { FMODE_READ } else { FMODE_WRITE };
        self.kernel.u32(file.0, self.at.file_mode).is_some_and(|mode| mode & bit != 0)
    }

    /// Whether the file's reads and writes go around the page cache.
    pub fn is_direct(&self, file: File) -> bool {
        self.has_flag(file, libc::O_DIRECT)
    }

    fn has_flag(&self, file: File, flag: i32) -> bool {
        self.kernel.u32(file.0, self.at.file_flags).is_some_and(|flags| flags as i32 & flag == flag)
    }
}
