//! What can go wrong on the host's side.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use relog_devices::BoardConfig;

/// Why a guest cannot be connected to the host, or its output was lost.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("a guest can have at most {} disks", BoardConfig::MAX_DISKS)]
    TooManyDisks,
    #[error(
        "a guest can have at most {} disks and volumes together, its root included",
        BoardConfig::MAX_DISKS
    )]
    TooManyVolumes,
    #[error("cannot share the folder {path}: {cause}")]
    OpenVolume { path: PathBuf, cause: io::Error },
    #[error("cannot share {0}, which is not a folder; share its folder, or use --copy")]
    NotAFolder(PathBuf),
    #[error("volumes need the system call openat2, which this host lacks; Linux has it since 5.6")]
    VolumesNeedNewerKernel,
    #[error(transparent)]
    Image(#[from] relog_disk::Error),
    #[error(
        "the guest's writes cannot be kept apart from {0}, which has more than {most} GiB; boot a copy of it",
        most = super::image::LARGEST_SCRATCH_DISK >> 30
    )]
    ScratchTooLarge(PathBuf),
    #[error(
        "cannot create a file for the guest's writes in {folder} (TMPDIR chooses where): {0}",
        folder = super::scratch_folder().display()
    )]
    Scratch(io::Error),
    #[error("cannot publish on {0}: the port is in use; choose another")]
    PortInUse(SocketAddr),
    #[error("cannot publish on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot allow {name}, for which the host finds no IPv4 address: {cause}")]
    LookUp { name: String, cause: io::Error },
    #[error(
        "cannot allow {name}, which is the host's loopback; allow 10.0.2.2:{port}, and connect to that"
    )]
    NameOfLoopback { name: String, port: u16 },
    #[error("cannot allow {name}, which is {address}; a name may not lead to such an address")]
    NameOfSpecialAddress { name: String, address: Ipv4Addr },
    #[error(
        "there is no tap device {0}; create it with: ip tuntap add dev {0} mode tap user $USER"
    )]
    NoTap(String),
    #[error("cannot attach to {name}, which must be an unused tap device of this user: {cause}")]
    AttachTap { name: String, cause: io::Error },
    #[error("cannot start the threads that serve the guest's devices: {0}")]
    Resources(io::Error),
    #[error("cannot write the guest's output: {0}")]
    Output(io::Error),
}
