//! One disk of a guest: its image, and the guest's writes where they must not reach that.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use relog_devices::DiskConfig;
use relog_disk::DiskFile;
use rustix::io::{ReadWriteFlags, preadv2};

use super::{Disk, DiskMode, Error};

const SECTOR: usize = 512;
/// An overlay takes a bit of memory for each sector, and a small qcow2 file can claim any size.
pub(super) const LARGEST_SCRATCH_DISK: u64 = 1 << 40;

/// Where large temporary files go. Not /tmp, which is often RAM.
pub fn scratch_folder() -> PathBuf {
    let chosen = std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty());
    chosen.map_or_else(|| "/var/tmp".into(), PathBuf::from)
}

/// An open image. Offsets and lengths are whole sectors within it, as the board ensures.
pub(super) struct Image {
    pub path: PathBuf,
    pub config: DiskConfig,
    file: DiskFile,
    overlay: Option<Overlay>,
}

impl Image {
    pub fn open(disk: &Disk) -> Result<Self, Error> {
        let file = DiskFile::open(&disk.path, disk.mode == DiskMode::Writable)?;
        let size = file.size();
        if disk.mode == DiskMode::Scratch && size > LARGEST_SCRATCH_DISK {
            return Err(Error::ScratchTooLarge(disk.path.clone()));
        }
        let overlay = (disk.mode == DiskMode::Scratch).then(|| Overlay::new(size));
        Ok(Self {
            path: disk.path.clone(),
            config: DiskConfig { size, read_only: disk.mode == DiskMode::ReadOnly },
            file,
            overlay: overlay.transpose().map_err(Error::Scratch)?,
        })
    }

    pub fn read(&self, offset: u64, length: u32) -> io::Result<Vec<u8>> {
        self.read_with(offset, length, |overlay, bytes, offset| match overlay {
            Some(overlay) => overlay.read_exact_at(bytes, offset),
            None => self.file.read(offset, bytes),
        })
    }

    /// Like [`read`](Self::read), but only if the host has all of it in memory, as it is.
    pub fn read_cached(&self, offset: u64, length: u32) -> Option<Vec<u8>> {
        let read = self.read_with(offset, length, |overlay, bytes, offset| {
            let file = overlay.or(self.file.as_raw()).ok_or(io::ErrorKind::WouldBlock)?;
            let wanted = bytes.len();
            let got = preadv2(file, &mut [IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT)?;
            if got == wanted { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
        });
        read.ok()
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        match &self.overlay {
            Some(overlay) => overlay.write(offset, data),
            None => self.file.write(offset, data),
        }
    }

    pub fn flush(&self) -> io::Result<()> {
        if self.overlay.is_some() || self.config.read_only { Ok(()) } else { self.file.flush() }
    }

    /// Reads each run of sectors from the overlay's file if that holds it, and else from the image.
    fn read_with(
        &self,
        offset: u64,
        length: u32,
        read: impl Fn(Option<&File>, &mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<Vec<u8>> {
        let overlay_at = |start: usize| {
            self.overlay.as_ref().filter(|overlay| overlay.holds(offset + start as u64))
        };
        let mut data = vec![0; length as usize];
        let mut start = 0;
        while start < data.len() {
            let overlay = overlay_at(start);
            let end = (start + SECTOR..data.len())
                .step_by(SECTOR)
                .find(|&next| overlay_at(next).is_some() != overlay.is_some())
                .unwrap_or(data.len());
            read(
                overlay.map(|overlay| &overlay.file),
                &mut data[start..end],
                offset + start as u64,
            )?;
            start = end;
        }
        Ok(data)
    }
}

/// The sectors that the guest wrote to a scratch disk, at their offsets in a nameless sparse file.
struct Overlay {
    file: File,
    /// One bit for each sector.
    written: Vec<AtomicU64>,
}

impl Overlay {
    fn new(size: u64) -> io::Result<Self> {
        let words = size.div_ceil(64 * SECTOR as u64);
        let file = tempfile::tempfile_in(scratch_folder())?;
        Ok(Self { file, written: (0..words).map(|_| 0.into()).collect() })
    }

    fn holds(&self, offset: u64) -> bool {
        let (word, bit) = self.bit(offset);
        word.load(Ordering::Acquire) & bit != 0
    }

    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.file.write_all_at(data, offset)?;
        for start in (0..data.len()).step_by(SECTOR) {
            let (word, bit) = self.bit(offset + start as u64);
            word.fetch_or(bit, Ordering::Release);
        }
        Ok(())
    }

    fn bit(&self, offset: u64) -> (&AtomicU64, u64) {
        let sector = offset as usize / SECTOR;
        (&self.written[sector / 64], 1 << (sector % 64))
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    #[test]
    fn a_guests_writes_are_kept_in_var_tmp_unless_tmpdir_says_otherwise() {
        let overlay = Overlay::new(1 << 20).unwrap();
        let file = std::fs::read_link(format!("/proc/self/fd/{}", overlay.file.as_raw_fd()));
        let folder = PathBuf::from(std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into()));
        assert_eq!(file.unwrap().parent().unwrap(), folder.canonicalize().unwrap());
    }
}
