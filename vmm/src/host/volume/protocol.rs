//! The messages of FUSE 7.31, as Linux's `include/uapi/linux/fuse.h` lays them out. A request's
//! struct ends at the last field that is used, unless something follows it.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};
use rustix::io::{Errno, Result};

pub(super) const VERSION: [u32; 2] = [7, 31];
/// The node of the folder itself.
pub(super) const ROOT: u64 = 1;

pub(super) mod opcode {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const INIT: u32 = 26;
    pub const OPENDIR: u32 = 27;
    pub const READDIR: u32 = 28;
    pub const RELEASEDIR: u32 = 29;
    pub const FSYNCDIR: u32 = 30;
    pub const CREATE: u32 = 35;
    pub const DESTROY: u32 = 38;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const RENAME2: u32 = 45;
}

/// The bits of [`InitIn::flags`].
pub(super) mod feature {
    pub const ASYNC_READ: u32 = 1 << 0;
    pub const BIG_WRITES: u32 = 1 << 5;
    /// The guest drops a file's cached pages when its modification time changes.
    pub const AUTO_INVAL_DATA: u32 = 1 << 12;
    pub const MAX_PAGES: u32 = 1 << 22;
}

/// The bits of [`SetattrIn::valid`].
pub(super) mod set {
    pub const MODE: u32 = 1 << 0;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const HANDLE: u32 = 1 << 6;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
}

/// In [`TransferIn::write_flags`]: the bytes come from a mapping, and not from a `write`.
pub(super) const WRITE_FROM_CACHE: u32 = 1;

macro_rules! messages {
    ($($name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name { $(pub $field: $kind),* }
    )*};
}

messages! {
    InHeader { length: u32, opcode: u32, unique: u64, node: u64, uid: u32, gid: u32, unused: u64 }
    OutHeader { length: u32, error: i32, unique: u64 }
    InitIn { version: [u32; 2], max_readahead: u32, flags: u32 }
    InitOut {
        version: [u32; 2], max_readahead: u32, flags: u32, unused: u32, max_write: u32,
        time_granularity: u32, max_pages: u32, reserved: [u32; 8],
    }
    Attributes {
        inode: u64, size: u64, blocks: u64, seconds: [i64; 3], nanoseconds: [u32; 3], mode: u32,
        links: u32, uid: u32, gid: u32, device: u32, block_size: u32, flags: u32,
    }
    AttributesOut { valid_seconds: u64, unused: u64, attributes: Attributes }
    EntryOut {
        node: u64, generation: u64, name_valid_seconds: u64, valid_seconds: u64, unused: u64,
        attributes: Attributes,
    }
    SetattrIn {
        valid: u32, padding: u32, handle: u64, size: u64, lock_owner: u64, seconds: [i64; 3],
        nanoseconds: [u32; 3], mode: u32, unused: u32, uid: u32, gid: u32, reserved: u32,
    }
    MknodIn { mode: u32, unused: [u32; 3] }
    MkdirIn { mode: u32, umask: u32 }
    CreateIn { flags: u32, mode: u32, unused: [u32; 2] }
    RenameIn { new_parent: u64, flags: u32, padding: u32 }
    OpenOut { handle: u64, unused: u64 }
    TransferIn {
        handle: u64, offset: u64, size: u32, write_flags: u32, lock_owner: u64, open_flags: u32,
        padding: u32,
    }
    WriteOut { size: u32, padding: u32 }
    FallocateIn { handle: u64, offset: u64, length: u64, mode: u32, padding: u32 }
    ForgetOne { node: u64, lookups: u64 }
    DirectoryEntry { inode: u64, next: u64, name_length: u32, kind: u32 }
    StatfsOut {
        blocks: u64, free_blocks: u64, available_blocks: u64, files: u64, free_files: u64,
        block_size: u32, max_name_length: u32, fragment_size: u32, reserved: [u32; 7],
    }
}

/// What is left of a request.
pub(super) struct Arguments<'a>(pub &'a [u8]);

impl<'a> Arguments<'a> {
    pub fn take<T: Pod>(&mut self) -> Result<T> {
        self.0.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned).ok_or(Errno::INVAL)
    }

    pub fn text(&mut self) -> Result<&'a CStr> {
        let text = CStr::from_bytes_until_nul(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = &self.0[text.count_bytes() + 1..];
        Ok(text)
    }

    pub fn name(&mut self) -> Result<Name<'a>> {
        let text = self.text()?;
        match text.to_bytes() {
            b"" | b"." | b".." => Err(Errno::INVAL),
            bytes if bytes.contains(&b'/') => Err(Errno::INVAL),
            _ => Ok(Name(text)),
        }
    }
}

/// The name of an entry of a folder: it has no slash, and is neither `.` nor `..`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Name<'a>(&'a CStr);

impl<'a> Name<'a> {
    pub fn text(self) -> &'a CStr {
        self.0
    }
}

/// A successful answer, without its header.
#[derive(Default)]
pub(super) struct Reply {
    /// Structs of a fixed size.
    pub fixed: Vec<u8>,
    /// What follows them: the contents of a file, a folder or a link.
    pub data: Vec<u8>,
}

impl Reply {
    pub fn of(value: impl Pod) -> Self {
        Self::default().and(value)
    }

    pub fn and(mut self, value: impl Pod) -> Self {
        self.fixed.extend_from_slice(bytemuck::bytes_of(&value));
        self
    }

    pub fn with_data(data: Vec<u8>) -> Self {
        Self { fixed: Vec::new(), data }
    }
}
