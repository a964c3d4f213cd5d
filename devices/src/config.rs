//! What a board is built from.

use relog_recording::mirror;
use relog_recording::wire::v1;

/// The devices on a board, apart from those that every board has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BoardConfig {
    /// The size of guest RAM in bytes.
    pub memory: u64,
    /// The vCPUs beside the first.
    pub other_cpus: u8,
    /// The wall-clock time at guest time zero, in nanoseconds since 1970.
    pub wall_clock: u64,
    /// Whether the serial port is the user's terminal, and not only the kernel's log.
    pub serial_is_terminal: bool,
    /// The disks, in the order of their names in the guest.
    pub disks: Vec<DiskConfig>,
    /// The number of shared folders.
    pub volumes: u8,
    /// The network cards, in the order of their names in the guest.
    pub networks: Vec<NetworkConfig>,
    /// Where the guest finds the virtio devices.
    pub virtio_bus: VirtioBus,
}

/// Where a guest finds its virtio devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VirtioBus {
    /// At fixed addresses. The board has no PCI bus, which saves the kernel a search.
    #[default]
    Mmio,
    /// On a PCI bus, which machine model 1 lacks.
    Pci,
}

impl BoardConfig {
    /// The most disks and volumes that a board holds. Each needs an interrupt pin of its own.
    pub const MAX_DISKS: usize = 15;
    /// The most network cards that a board holds.
    pub(crate) const MAX_NETWORKS: usize = 2;

    /// The number of vCPUs.
    pub fn cpus(&self) -> u8 {
        self.other_cpus + 1
    }
}

/// One disk, as the guest sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskConfig {
    /// Its size in bytes. The guest sees whole 512-byte sectors only.
    pub size: u64,
    /// Whether writes are refused.
    pub read_only: bool,
}

/// One network card, as the guest sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetworkConfig {
    /// Its Ethernet address.
    pub mac: [u8; 6],
    /// The largest packet that the link carries, without the Ethernet header.
    pub mtu: u16,
    /// Whether the guest may skip TCP and UDP checksums in both directions. The other end of the
    /// link must then not verify them.
    pub skip_checksums: bool,
}

/// A saved state that no board could have been in.
#[derive(Debug, thiserror::Error)]
#[error("the saved state of the devices is invalid: {0}")]
pub struct InvalidState(&'static str);

impl InvalidState {
    /// Fails with `problem` unless `holds`.
    pub(crate) fn unless(holds: bool, problem: &'static str) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self(problem)) }
    }
}

mirror! {
    struct DiskConfig = v1::DiskConfig { size, read_only }
    struct NetworkConfig = v1::NetworkConfig { mac, mtu, skip_checksums }
}
