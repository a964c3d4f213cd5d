//! What to connect a guest to.

use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use relog_devices::VirtioBus;

use super::Allow;

/// Everything outside a guest that it may reach.
pub struct HostConfig {
    /// The size of guest RAM in bytes.
    pub memory: u64,
    /// The number of vCPUs, from 1 to [`Seat::MOST`](relog_cpu::Seat::MOST).
    pub cpus: u8,
    /// Where the guest finds its virtio devices.
    pub virtio_bus: VirtioBus,
    /// The disks, which the guest sees as `/dev/vda`, `/dev/vdb` and so on.
    pub disks: Vec<Disk>,
    /// The shared folders, which the guest knows as `volume0`, `volume1` and so on.
    pub volumes: Vec<Volume>,
    /// The TCP ports to forward to the guest, over its private network.
    pub publish: Vec<Publish>,
    /// What the guest may reach from its private network.
    pub allow: Vec<Allow>,
    /// Whether the guest has that network even if nothing is published or allowed. It is on the
    /// first card, and serves DHCP.
    pub private_network: bool,
    /// The name of an existing tap device, which gets the next network card.
    pub tap: Option<String>,
    /// What the guest reads. Without it, the command's input is empty.
    pub stdin: Option<OwnedFd>,
    /// Where in the guest `stdin` arrives.
    pub stdin_target: StdinTarget,
    /// Receives the command's output and that of the interactive console.
    pub stdout: Box<dyn Write + Send>,
    /// Receives the command's errors.
    pub stderr: Box<dyn Write + Send>,
    /// Whether the kernel's messages go to `stderr` too.
    pub show_kernel_messages: bool,
}

impl HostConfig {
    /// A guest with `memory` bytes of RAM that is connected to nothing.
    pub fn new(memory: u64) -> Self {
        Self {
            memory,
            cpus: 1,
            virtio_bus: VirtioBus::default(),
            disks: Vec::new(),
            volumes: Vec::new(),
            publish: Vec::new(),
            allow: Vec::new(),
            private_network: false,
            tap: None,
            stdin: None,
            stdin_target: StdinTarget::Command,
            stdout: Box::new(std::io::sink()),
            stderr: Box::new(std::io::sink()),
            show_kernel_messages: false,
        }
    }
}

/// Where in the guest standard input arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StdinTarget {
    /// The port from which init feeds the command.
    Command,
    /// The interactive console, `hvc0`.
    Console,
    /// The serial port, `ttyS0`, whose output then goes to standard output.
    Serial,
}

/// A disk image, raw or qcow2.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Disk {
    /// A file or a block device.
    pub path: PathBuf,
    /// What becomes of the guest's writes.
    pub mode: DiskMode,
}

/// What becomes of the guest's writes to a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskMode {
    /// They are refused.
    ReadOnly,
    /// They go to the image, which no other guest may use meanwhile.
    Writable,
    /// They go to a temporary file, and the image stays as it is.
    Scratch,
}

/// A folder of the host that the guest can use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// Its path on the host, which the guest never learns.
    pub folder: PathBuf,
    /// Whether changes are refused.
    pub read_only: bool,
}

/// A TCP port of the host that leads to one of the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish {
    /// Where to listen.
    pub host: SocketAddr,
    /// Where to connect in the guest.
    pub guest_port: u16,
}
