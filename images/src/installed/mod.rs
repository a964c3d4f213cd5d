//! Does a boot loader's work on an installed system: finds its kernel, its initramfs and its options.
//!
//! ```text
//! disk --partitions--> regions --file_system--> volumes --loaders, grub--> an entry --> its files
//! ```
//!
//! All of it is untrusted. It is only read, and each step has a bound on its memory and its time.

mod file_system;
mod grub;
mod loaders;
mod partitions;
mod region;
#[cfg(test)]
mod tests;
mod volumes;

use std::{io, path::Path, rc::Rc};

use relog_disk::DiskFile;

use crate::{
    Cache, Kernel,
    error::{Error, Result},
};
use volumes::Volume;

/// Each may have 256 MiB. Systems have one, and perhaps another with microcode.
const MOST_INITRDS: usize = 8;

/// What a disk's boot loader would start.
pub(crate) struct Installed {
    /// The kernel's path on the disk.
    kernel_path: String,
    kernel: Vec<u8>,
    pub initrd: Vec<u8>,
    /// The words of the kernel's command line, for a disk that is the guest's first.
    pub options: Vec<String>,
}

impl Installed {
    pub fn open(path: &Path) -> Result<Self> {
        let disk = Rc::new(DiskFile::open(path, false)?);
        let found =
            volumes::open(&disk).and_then(|(volumes, remarks)| Self::find(&volumes, &remarks));
        found.map_err(|reason| unbootable(path, reason))
    }

    /// The kernel's ELF file. `disk` is what [`open`](Self::open) was given.
    pub fn vmlinux(&self, cache: &Cache, disk: &Path) -> Result<Vec<u8>> {
        Kernel::unpack_cached(cache, &self.kernel, |reason| {
            unbootable(
                disk,
                format_args!("its {:?} is not an x86-64 Linux kernel: {reason}", self.kernel_path),
            )
        })
    }

    fn find(volumes: &[Volume], remarks: &[String]) -> io::Result<Self> {
        let lacking = |what: &str| io::Error::other([&[what.into()], remarks].concat().join("; "));
        if volumes.is_empty() {
            return Err(lacking("it holds no ext2, ext3, ext4, XFS or FAT file system"));
        }
        let (entry, home) = loaders::find(volumes)?.ok_or_else(|| lacking("it holds no kernel"))?;
        if entry.initrds.len() > MOST_INITRDS {
            return Err(io::Error::other(format!(
                "it has more than {MOST_INITRDS} initramfs files"
            )));
        }
        // A boot loader's files need not be on the volume of its configuration.
        let read = |path: &str| {
            let absolute = format!("/{}", path.trim_start_matches('/'));
            let mut files = [home].into_iter().chain(volumes).map(|volume| volume.read(&absolute));
            let missing =
                || Err(lacking(&format!("its boot loader names {path:?}, which it lacks")));
            files.find_map(io::Result::transpose).unwrap_or_else(missing)
        };
        let (kernel, mut initrd) = (read(&entry.kernel)?, Vec::new());
        for path in &entry.initrds {
            // The kernel looks for the next archive at a multiple of four.
            initrd.resize(initrd.len().next_multiple_of(4), 0);
            initrd.extend(read(path)?);
        }
        Ok(Self { kernel_path: entry.kernel, kernel, initrd, options: entry.options })
    }
}

/// The number of the partition on a disk that `root=PARTUUID=` names, if it has that one.
pub(crate) fn partition_with_uuid(disk: &Path, uuid: &str) -> Result<Option<u32>> {
    // To Linux too, a disk with a damaged table has no partitions.
    let partitions = partitions::read(&Rc::new(DiskFile::open(disk, false)?)).unwrap_or_default();
    Ok(partitions.iter().find(|one| one.uuid.eq_ignore_ascii_case(uuid)).map(|one| one.number))
}

fn unbootable(disk: &Path, reason: impl ToString) -> Error {
    Error::Unbootable { path: disk.into(), reason: reason.to_string() }
}
