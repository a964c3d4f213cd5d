//! A disk image on the host, raw or qcow2: opening it, locking it, and reading and writing it.
//!
//! An image is untrusted, and a guest can write a qcow2 header to a raw one. So no file that an
//! image names is ever opened.

#![forbid(unsafe_code)]

use std::fs::{File, TryLockError};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::{Path, PathBuf};

use imago::qcow2::Qcow2;
use imago::{FormatAccess, StorageOpenOptions};

const QCOW2_MAGIC: [u8; 4] = *b"QFI\xfb";

/// Why an image cannot be opened.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("cannot open the disk image {path}: {cause}")]
    Open { path: PathBuf, cause: io::Error },
    #[error("the disk image {0} is neither a file nor a block device")]
    NotAnImage(PathBuf),
    #[error(
        "the disk image {0} is in use; guests can share an image only if all attach it with :ro"
    )]
    InUse(PathBuf),
    #[error(
        "cannot use the qcow2 image {path}: {reason}; unless it is damaged, make a raw one of it \
         with: qemu-img convert -O raw {path:?} disk.raw",
        reason = cause.to_string().escape_debug()
    )]
    Qcow2 { path: PathBuf, cause: io::Error },
}

/// An open image, which is locked for as long as this lives.
pub struct DiskFile {
    file: File,
    size: u64,
    qcow2: Option<FormatAccess<imago::file::File>>,
}

impl DiskFile {
    /// Opens a file or a block device. Only readers can share one.
    pub fn open(path: &Path, writable: bool) -> Result<Self, Error> {
        let failed = |cause| Error::Open { path: path.into(), cause };
        // Looked at first, because opening a named pipe would wait for a writer.
        let kind = path.metadata().map_err(failed)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(Error::NotAnImage(path.into()));
        }
        let mut file = File::options().read(true).write(writable).open(path).map_err(failed)?;
        match if writable { file.try_lock() } else { file.try_lock_shared() } {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::InUse(path.into())),
            Err(TryLockError::Error(cause)) => return Err(failed(cause)),
        }
        let mut magic = [0; 4];
        if file.read_exact_at(&mut magic, 0).is_ok() && magic == QCOW2_MAGIC {
            let qcow2 = open_qcow2(&file, writable);
            let qcow2 = qcow2.map_err(|cause| Error::Qcow2 { path: path.into(), cause })?;
            return Ok(Self { file, size: qcow2.size(), qcow2: Some(qcow2) });
        }
        let size = file.seek(SeekFrom::End(0)).map_err(failed)?;
        Ok(Self { file, size, qcow2: None })
    }

    /// The size of the disk in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The file itself, if it holds the disk's bytes as they are.
    pub fn as_raw(&self) -> Option<&File> {
        self.qcow2.is_none().then_some(&self.file)
    }

    /// Fills `bytes`, which must lie within the disk.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        match &self.qcow2 {
            Some(qcow2) => qcow2.read(bytes, offset),
            None => self.file.read_exact_at(bytes, offset),
        }
    }

    /// Writes within the disk. When this returns, the host's kernel has the bytes.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        match &self.qcow2 {
            Some(qcow2) => qcow2.write(bytes, offset),
            None => self.file.write_all_at(bytes, offset),
        }
    }

    /// Makes every completed write durable, with the tables of a qcow2 image that lead to it.
    pub fn flush(&self) -> io::Result<()> {
        self.qcow2.as_ref().map_or(Ok(()), FormatAccess::flush)?;
        self.file.sync_data()
    }
}

fn open_qcow2(file: &File, writable: bool) -> io::Result<FormatAccess<imago::file::File>> {
    let options = StorageOpenOptions::new().write(writable);
    let storage = imago::file::File::from_open_file(file.try_clone()?, options)?;
    let qcow2: Qcow2<_> = Qcow2::open_image(storage, writable)?;
    if qcow2.implicit_backing_file().is_some() || qcow2.requires_external_data_file() {
        return Err(io::Error::other("it keeps data in another file, which relog does not open"));
    }
    Ok(FormatAccess::new(qcow2))
}
