//! The options that describe a guest.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{self, Path, PathBuf},
};

use clap::builder::{OsStringValueParser, TypedValueParser};
use relog_cpu::Seat;
use relog_images::{FileCopy, Guest, ImageName};
use relog_vmm::host::{Allow, Disk, DiskMode, Publish};

use super::{
    environment,
    volumes::{self, SharedFolder},
};
use crate::{error, units};

const MIB: u64 = 1 << 20;
/// What a system that starts by itself has no use for.
const NEED_RELOG_INIT: &[&str] = &[
    "kernel", "initrd", "modules", "copy", "rootfs", "image", "env", "env_file", "workdir", "user",
    "command",
];

#[derive(clap::Args)]
#[command(next_help_heading = "Guest")]
pub struct GuestArgs {
    /// Start an installed system, raw or qcow2, with its own kernel; with :ro its writes are dropped
    #[arg(long, value_name = "FILE[:ro]", value_parser = OsStringValueParser::new().map(boot_disk))]
    #[arg(conflicts_with_all = NEED_RELOG_INIT)]
    pub(super) boot: Option<Disk>,
    /// A bzImage or vmlinux [default: Debian's cloud kernel, fetched once]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// An initramfs in place of busybox
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// More options for the kernel; root=DEVICE boots the system on a disk
    #[arg(long, value_name = "TEXT")]
    cmdline: Option<String>,
    /// The kernel's modules [default: ../lib/modules/VERSION from the kernel's folder]
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// The guest's RAM
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = memory)]
    pub memory: u64,
    /// The guest's vCPUs, from 1 to 16 [default: 1]
    #[arg(long, value_name = "N", value_parser = cpus)]
    pub cpus: Option<u8>,
    /// Schedule threads and vCPUs so as to provoke races
    #[arg(long)]
    chaos: bool,
    /// Like --chaos, with the choices made from this number
    #[arg(long, value_name = "N")]
    pub chaos_seed: Option<u64>,
    /// Put a file or folder in the guest; a program brings its shared libraries
    #[arg(long, value_name = "HOST[:GUEST]", value_parser = OsStringValueParser::new().try_map(copy))]
    copy: Vec<FileCopy>,
    /// Use a folder as the root; the folder is not changed
    #[arg(long, value_name = "DIR")]
    rootfs: Option<PathBuf>,
    /// Run a container image: an OCI layout, as a folder or an archive, or a `docker save` archive
    #[arg(long, value_name = "PATH[:TAG]", conflicts_with = "rootfs", value_parser = OsStringValueParser::new().map(image))]
    image: Option<ImageName>,
    /// Set a variable for the command; a bare NAME passes on the host's value
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(environment::variable))]
    env: Vec<OsString>,
    /// Read such variables from a file, one on each line
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// The command's working directory, which is made if the guest lacks it
    #[arg(long, value_name = "DIR", value_parser = OsStringValueParser::new().try_map(workdir))]
    workdir: Option<PathBuf>,
    /// Run the command as this user of the guest; each part is a name or a number
    #[arg(long, value_name = "USER[:GROUP]", value_parser = user)]
    user: Option<String>,
    /// How long the command or the installed system has to end after a signal
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = units::time)]
    pub(super) stop_timeout: u64,
    /// Attach a raw or qcow2 image, as /dev/vda, /dev/vdb and so on
    #[arg(long, value_name = "FILE[:ro]", value_parser = OsStringValueParser::new().map(disk))]
    disk: Vec<Disk>,
    /// Share a folder with the guest, live and in both directions
    #[arg(long, value_name = "HOST:GUEST[:ro]", value_parser = OsStringValueParser::new().try_map(volumes::parse))]
    pub(super) volume: Vec<SharedFolder>,
    /// Forward a TCP port, by default from 127.0.0.1
    #[arg(long, value_name = "[ADDR:]HOSTPORT:GUESTPORT", value_parser = publish)]
    pub(super) publish: Vec<Publish>,
    /// Let the guest reach a port by TCP and UDP; 10.0.2.2 is the host's loopback, which `all` leaves out
    #[arg(long, value_name = "HOST:PORT|all")]
    pub(super) allow: Vec<Allow>,
    /// Attach to a tap device
    #[arg(long, value_name = "NAME")]
    pub(super) tap: Option<String>,
    /// Listen on this Unix socket for `relog exec` and `relog save`
    #[arg(long, value_name = "SOCKET")]
    pub(super) control: Option<PathBuf>,
    /// Which engines run the guest
    #[arg(long, value_enum, default_value_t)]
    pub(super) accel: Accel,
    /// Show the kernel's messages, on standard error
    #[arg(long)]
    pub(super) console: bool,
    /// The command to run; without one, the terminal is the guest's console
    #[arg(last = true, value_name = "COMMAND", help_heading = "Arguments")]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Accel {
    /// KVM where it works, and otherwise the translator alone
    #[default]
    Auto,
    /// KVM, or fail
    Kvm,
    /// The translator alone
    Soft,
}

impl From<Accel> for relog_vmm::Accel {
    fn from(accel: Accel) -> Self {
        match accel {
            Accel::Auto => Self::Auto,
            Accel::Kvm => Self::Kvm,
            Accel::Soft => Self::Soft,
        }
    }
}

impl GuestArgs {
    /// The host's files that the guest is made from.
    pub fn inputs(&self) -> Vec<&Path> {
        let images = self.kernel.iter().chain(&self.initrd).chain(&self.env_file);
        let disks = self.disks().map(|disk| &disk.path);
        images
            .chain(self.image.iter().map(|image| &image.path))
            .chain(disks)
            .chain(self.copy.iter().map(|copy| &copy.host))
            .map(AsRef::as_ref)
            .collect()
    }

    /// An option that was given, and that two guests cannot both have.
    pub fn option_for_one_guest(&self) -> Option<&'static str> {
        let given = [
            ("--boot", self.boot.is_some()),
            ("--publish", !self.publish.is_empty()),
            ("--tap", self.tap.is_some()),
            ("--control", self.control.is_some()),
        ];
        given.into_iter().find_map(|(name, is_given)| is_given.then_some(name))
    }

    /// The seed to provoke races with, if that is asked for.
    pub(super) fn chaos(&self) -> Option<u64> {
        self.chaos_seed.or_else(|| self.chaos.then(super::random_seed))
    }

    /// The disks, in the order of their names in the guest.
    pub(super) fn disks(&self) -> impl Iterator<Item = &Disk> {
        self.boot.iter().chain(&self.disk)
    }

    pub fn describe(&self) -> error::Result<Guest> {
        let mut variables = Vec::new();
        for file in &self.env_file {
            variables.extend(environment::read(file)?);
        }
        variables.extend_from_slice(&self.env);
        Ok(Guest {
            boots_from_disk: self.boot.is_some(),
            kernel: self.kernel.clone(),
            modules: self.modules.clone(),
            initrd: self.initrd.clone(),
            cmdline: self.cmdline.clone(),
            verbose: self.console,
            copies: self.copy.clone(),
            rootfs: self.rootfs.clone(),
            image: self.image.clone(),
            disks: self.disks().map(|disk| disk.path.clone()).collect(),
            network: !self.publish.is_empty() || self.tap.is_some(),
            volumes: self.volume.iter().map(|shared| shared.guest.clone()).collect(),
            gateway: !self.allow.is_empty(),
            command: self.command.clone(),
            environment: variables,
            directory: self.workdir.clone(),
            user: self.user.clone(),
            repeat: None,
            window: super::terminal::window(),
        })
    }
}

fn memory(text: &str) -> Result<u64, String> {
    let size = units::size(text)?;
    if size < MIB && text.ends_with(|last: char| last.is_ascii_digit()) {
        return Err(format!("that is {size} bytes; add a unit, as in 512M"));
    }
    size.checked_next_multiple_of(MIB).ok_or_else(|| "that is too much".into())
}

fn cpus(text: &str) -> Result<u8, String> {
    let count = text.parse().ok().filter(|count| (1..=Seat::MOST).contains(count));
    count.ok_or_else(|| format!("a guest has from 1 to {} vCPUs", Seat::MOST))
}

/// A name that exists is taken whole, even if it has a colon.
fn copy(text: OsString) -> std::io::Result<FileCopy> {
    let bytes = text.as_bytes();
    let colon = bytes.iter().rposition(|&byte| byte == b':').filter(|_| !Path::new(&text).exists());
    let Some(colon) = colon else {
        return Ok(FileCopy { guest: path::absolute(&text)?, host: text.into() });
    };
    let [host, guest] = [&bytes[..colon], &bytes[colon + 1..]].map(OsStr::from_bytes);
    let (host, mut guest) = (PathBuf::from(host), PathBuf::from(guest));
    // As with cp, a file goes into a folder that is written with a slash.
    if bytes.ends_with(b"/") && host.is_file() {
        guest.extend(host.file_name());
    }
    Ok(FileCopy { host, guest })
}

/// A path may hold colons and so may a tag, so the path is the longest start that exists.
fn image(text: OsString) -> ImageName {
    let bytes = text.as_bytes();
    let path = |end: usize| Path::new(OsStr::from_bytes(&bytes[..end]));
    let mut colons = (0..bytes.len()).rev().filter(|&at| bytes[at] == b':');
    match colons.find(|&at| path(at).exists()).filter(|_| !Path::new(&text).exists()) {
        Some(colon) => {
            let tag = String::from_utf8_lossy(&bytes[colon + 1..]);
            ImageName { path: path(colon).into(), tag: Some(tag.into()) }
        }
        None => ImageName { path: text.into(), tag: None },
    }
}

fn workdir(text: OsString) -> Result<PathBuf, &'static str> {
    Some(text.into()).filter(|path: &PathBuf| path.is_absolute()).ok_or("it must start with /")
}

fn user(text: &str) -> Result<String, &'static str> {
    let is_valid = text.split(':').count() <= 2 && !text.split(':').any(str::is_empty);
    is_valid.then(|| text.into()).ok_or("it looks like www-data, 1000 or 1000:staff")
}

fn disk(text: OsString) -> Disk {
    match text.as_bytes().strip_suffix(b":ro") {
        Some(path) => Disk { path: OsStr::from_bytes(path).into(), mode: DiskMode::ReadOnly },
        None => Disk { path: text.into(), mode: DiskMode::Writable },
    }
}

/// A system needs to write, so its writes are kept apart from an image that must not change.
fn boot_disk(text: OsString) -> Disk {
    match disk(text) {
        Disk { path, mode: DiskMode::ReadOnly } => Disk { path, mode: DiskMode::Scratch },
        writable => writable,
    }
}

fn publish(text: &str) -> Result<Publish, String> {
    let parsed = text.rsplit_once(':').and_then(|(host, guest)| {
        let guest_port = guest.parse().ok().filter(|&port| port != 0)?;
        Some(Publish { host: units::socket_address(host).ok()?, guest_port })
    });
    parsed.ok_or_else(|| "it looks like 8080:80 or 0.0.0.0:8080:80".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_lands_at_the_same_path_or_where_it_is_told() {
        let guest = |text: &str| copy(text.into()).unwrap().guest;
        assert_eq!(guest("/bin/sh"), Path::new("/bin/sh"));
        assert_eq!(guest("/bin/sh:/opt/shell"), Path::new("/opt/shell"));
        assert_eq!(guest("/bin/sh:/opt/"), Path::new("/opt/sh"));
        assert_eq!(guest("Cargo.toml"), std::env::current_dir().unwrap().join("Cargo.toml"));
    }

    #[test]
    fn a_port_is_published_on_loopback_unless_told_otherwise() {
        assert_eq!(publish("8080:80").unwrap().host.to_string(), "127.0.0.1:8080");
        assert_eq!(publish("[::1]:8080:80").unwrap().guest_port, 80);
        assert!(["80", "8080:0", "a:80"].map(publish).iter().all(Result::is_err));
    }
}
