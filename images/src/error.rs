//! What can go wrong, each with what to do about it.

use std::{
    io,
    path::{Path, PathBuf},
};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// A failure to get a guest's images.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("cannot {action} {}: {error}", path.display())]
    Io { action: &'static str, path: PathBuf, error: io::Error },
    #[error("there is no folder for the cache; set XDG_CACHE_HOME or HOME")]
    NoCache,
    #[error("{program} is not installed; it is in the package {package}")]
    NoTool { program: &'static str, package: &'static str },
    #[error("{program} failed: {message}")]
    Tool { program: &'static str, message: String },
    #[error("apt knows no package {0}")]
    NoPackage(String),
    #[error("the package {package} holds no {wanted}")]
    EmptyPackage { package: String, wanted: &'static str },
    #[error(
        "cannot fetch Debian's kernel ({0}), and the host's own is not readable; \
         pass --kernel FILE, and --modules DIR if its virtio drivers are modules"
    )]
    NoKernel(Box<Error>),
    #[error(
        "cannot fetch busybox ({0}), and the host has none; \
         install it, or pass --rootfs DIR or --initrd FILE"
    )]
    NoBusybox(Box<Error>),
    #[error("{} is not an x86-64 Linux kernel: {reason}; --kernel takes a bzImage or a vmlinux", path.display())]
    NotAKernel { path: PathBuf, reason: String },
    #[error("the kernel's driver {name} is not in {}; name that kernel's modules with --modules DIR", folder.display())]
    NoModule { name: String, folder: PathBuf },
    #[error("{} is not a usable kernel module: {reason}", path.display())]
    BadModule { path: PathBuf, reason: String },
    #[error("cannot copy {} into the guest: {reason}", path.display())]
    Copy { path: PathBuf, reason: String },
    #[error("{} is not a folder; --rootfs takes an unpacked tree, and --disk an image", .0.display())]
    NotAFolder(PathBuf),
    #[error("cannot use the image {}: {reason}", path.display())]
    Image { path: PathBuf, reason: String },
    #[error("two volumes are at {} in the guest; give each a folder of its own", .0.display())]
    TwoVolumes(PathBuf),
    #[error(transparent)]
    Disk(#[from] relog_disk::Error),
    #[error("cannot boot {}: {reason}", path.display())]
    Unbootable { path: PathBuf, reason: String },
    #[error("no --disk has the partition of root=PARTUUID={0}")]
    NoPartition(String),
    #[error("{0}")]
    NoAccount(String),
    #[error("--env, --workdir and --user need a command, since this guest runs an init of its own")]
    NoCommand,
    #[error("this guest needs at least {}M of memory but has {}M; raise --memory", needed >> 20, given >> 20)]
    TooLittleMemory { needed: u64, given: u64 },
}

/// Names the file and the action in an I/O error.
pub(crate) trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io { action, path: path.into(), error })
    }
}
