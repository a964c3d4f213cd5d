//! What the host's side of a guest needs of the sandbox.

use relog_vmm::host::{Allow, DiskMode, HostConfig, scratch_folder};

use crate::sandbox::{Calls, Needs};

/// What the C library reads to look a name up: its settings, which are replaced as the host's
/// network changes, and its plug-ins.
const RESOLVER: [&str; 8] = [
    "/etc",
    "/run/systemd/resolve",
    "/run/NetworkManager",
    "/run/resolvconf",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
];
const DNS_PORT: u16 = 53;

/// Adds to a verb's `needs` those of the devices in `config`.
pub fn of_host(config: &HostConfig, needs: Needs) -> Needs {
    let mut needs = needs.calls(Calls::Guest).calls(Calls::Kvm).changes("/dev/kvm");
    for disk in &config.disks {
        needs = match disk.mode {
            DiskMode::Writable => needs.changes(&disk.path),
            DiskMode::ReadOnly => needs.reads(&disk.path),
            DiskMode::Scratch => needs.reads(&disk.path).temporary_files_in(scratch_folder()),
        };
    }
    for volume in &config.volumes {
        let folder = &volume.folder;
        needs = needs.calls(Calls::Volume);
        needs = if volume.read_only { needs.reads(folder) } else { needs.changes(folder) };
    }
    if config.tap.is_some() {
        needs = needs.changes("/dev/net/tun");
    }
    if !config.allow.is_empty() {
        let ports = config.allow.iter().map(port).chain([Some(DNS_PORT)]).collect();
        needs = needs.connects(ports).reads_all(RESOLVER).reads("/etc/resolv.conf");
    }
    needs
}

/// The port that a rule allows, unless it allows all.
fn port(rule: &Allow) -> Option<u16> {
    match rule {
        Allow::All => None,
        Allow::Address(address) => Some(address.port()),
        Allow::Name { port, .. } => Some(*port),
    }
}
