//! The file systems that hold kernels, read by libraries in safe Rust and never mounted.

use std::{
    cell::RefCell,
    io::{self, ErrorKind, Read, Seek},
};

use ext4_view::{Ext4, Ext4Error};
use lamxfs::Xfs;

use super::region::Region;

/// Far more than a folder of kernels has.
const MOST_NAMES: usize = 10_000;

/// What is known by its magic but cannot be read, each with its offset.
const UNREADABLE: [(&str, u64, &[u8]); 4] = [
    ("btrfs", 0x1_0040, b"_BHRfS_M"),
    ("LVM", 0x200, b"LABELONE"),
    ("encrypted", 0, b"LUKS\xba\xbe"),
    ("an ISO 9660 image", 0x8001, b"CD001"),
];

/// Paths are absolute.
pub(super) trait FileSystem {
    /// The contents of a regular file of at most `limit` bytes, or nothing if there is no such file.
    fn read(&self, path: &str, limit: u64) -> io::Result<Option<Vec<u8>>>;

    /// The names in a folder, or none if there is no such folder.
    fn list(&self, path: &str) -> io::Result<Vec<String>>;
}

/// The file system in `region`, or nothing if it holds none that is known.
pub(super) fn open(mut region: Region) -> io::Result<Option<Box<dyn FileSystem>>> {
    if region.has(0, b"XFSB")? {
        let size = region.len();
        return Ok(Some(Box::new(RefCell::new(
            Xfs::open(region, size).map_err(io::Error::other)?,
        ))));
    }
    if region.has(0x36, b"FAT1")? || region.has(0x52, b"FAT32")? {
        region.rewind()?;
        return Ok(Some(Box::new(fatfs::FileSystem::new(region, fatfs::FsOptions::new())?)));
    }
    for (name, offset, magic) in UNREADABLE {
        if region.has(offset, magic)? {
            return Err(io::Error::other(format!("it is {name}")));
        }
    }
    if region.has(0x438, b"\x53\xef")? {
        return Ok(Some(Box::new(Ext4::load(Box::new(region)).map_err(io::Error::other)?)));
    }
    Ok(None)
}

fn check_size(size: u64, limit: u64) -> io::Result<()> {
    if size > limit {
        return Err(io::Error::other(format!("it has more than {} MiB", limit >> 20)));
    }
    Ok(())
}

fn collect(names: impl Iterator<Item = io::Result<String>>) -> io::Result<Vec<String>> {
    let names: Vec<_> = names.take(MOST_NAMES + 1).collect::<Result<_, _>>()?;
    if names.len() > MOST_NAMES {
        return Err(io::Error::other(format!("it has more than {MOST_NAMES} files")));
    }
    Ok(names)
}

impl FileSystem for Ext4 {
    fn read(&self, path: &str, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = in_ext4(self.metadata(path))? else { return Ok(None) };
        if !file.file_type().is_regular_file() {
            return Ok(None);
        }
        check_size(file.len(), limit)?;
        in_ext4(Self::read(self, path))
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let entries = in_ext4(self.read_dir(path))?.into_iter().flatten();
        let names = entries.map(|entry| entry.map(|entry| entry.file_name().display().to_string()));
        collect(names.map(|name| name.map_err(io::Error::other)))
    }
}

fn in_ext4<T>(found: Result<T, Ext4Error>) -> io::Result<Option<T>> {
    match found {
        Err(Ext4Error::NotFound | Ext4Error::NotADirectory) => Ok(None),
        other => other.map(Some).map_err(io::Error::other),
    }
}

/// Links are not followed.
impl FileSystem for RefCell<Xfs<Region>> {
    fn read(&self, path: &str, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let (mut xfs, path) = (self.borrow_mut(), lamxfs::Path::new(path.as_bytes()));
        let file = xfs.resolve(path).and_then(|inode| xfs.metadata(&inode));
        let Some(file) = in_xfs(file)?.filter(|file| file.is_file()) else { return Ok(None) };
        check_size(file.size(), limit)?;
        in_xfs(xfs.read_file(path))
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let (mut xfs, path) = (self.borrow_mut(), lamxfs::Path::new(path.as_bytes()));
        let folder = xfs.resolve(path).and_then(|inode| xfs.metadata(&inode));
        if !in_xfs(folder)?.is_some_and(|folder| folder.is_dir()) {
            return Ok(Vec::new());
        }
        let entries = in_xfs(xfs.read_dir(path))?.into_iter().flatten();
        collect(entries.map(|entry| Ok(String::from_utf8_lossy(&entry.name).into())))
    }
}

fn in_xfs<T>(found: Result<T, lamxfs::Error>) -> io::Result<Option<T>> {
    match found {
        Err(lamxfs::Error::NotFound { .. }) => Ok(None),
        other => other.map(Some).map_err(io::Error::other),
    }
}

impl FileSystem for fatfs::FileSystem<Region> {
    fn read(&self, path: &str, limit: u64) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = in_fat(self.root_dir().open_file(path))? else { return Ok(None) };
        let mut bytes = Vec::new();
        file.take(limit + 1).read_to_end(&mut bytes)?;
        check_size(bytes.len() as u64, limit)?;
        Ok(Some(bytes))
    }

    fn list(&self, path: &str) -> io::Result<Vec<String>> {
        let folder = if path == "/" { Ok(self.root_dir()) } else { self.root_dir().open_dir(path) };
        let entries = in_fat(folder)?.into_iter().flat_map(|folder| folder.iter());
        collect(entries.map(|entry| entry.map(|entry| entry.file_name())))
    }
}

/// fatfs has only words to say that a path leads through a file.
fn in_fat<T>(found: io::Result<T>) -> io::Result<Option<T>> {
    match found {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) if error.to_string().ends_with(" a directory") => Ok(None),
        other => other.map(Some),
    }
}
