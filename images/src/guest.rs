//! Turns the description of a guest into what the machine boots.

use std::{
    collections::HashSet,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use relog_guest_tools::{
    Account, COPIES_DIR, GROUPS_PATH, INIT, INIT_PATH, JOB_PATH, Job, LIBRARIES_DIR, Mount,
    USERS_PATH,
};

use crate::{
    Cache, FileCopy, ImageName, Kernel, busybox,
    container::Image,
    error::{At, Error, Result},
    initramfs::Initramfs,
    installed::{self, Installed},
    kernel,
    modules::{Module, Modules},
    rootfs,
};

/// The start of every kernel command line.
const KERNEL_OPTIONS: &[&str] = &[
    // Messages go to the serial port, and a panic resets the machine at once.
    "console=ttyS0 panic=-1",
    // The guest's kernel is translated, so these would only cost time.
    "mitigations=off init_on_alloc=0",
    // The clock is exact, and jumps when the recorder was stopped.
    "tsc=reliable no_timer_check nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
    // Self-tests, and probes for what the machine lacks.
    "cryptomgr.notests noresume 8250.nr_uarts=1",
    // A seventh of the boot, which only hides weak functions from ftrace.
    "initcall_blacklist=ftrace_check_for_weak_functions",
];

const RESOLVER_PATH: &str = "etc/resolv.conf";
const RESOLVER_SETTINGS: &str = "nameserver 10.0.2.3\n";

/// What Debian's kernels need to reach init, besides the initramfs.
const KERNEL_MEMORY: u64 = 96 << 20;

/// A guest to boot. The default is Debian's cloud kernel with a busybox shell.
#[derive(Debug, Default, Clone)]
pub struct Guest {
    /// Whether the first disk holds the kernel and the initramfs. Then only
    /// [`cmdline`](Self::cmdline) and [`verbose`](Self::verbose) apply.
    pub boots_from_disk: bool,
    /// A bzImage or vmlinux.
    pub kernel: Option<PathBuf>,
    /// The kernel's modules, if they are not beside it.
    pub modules: Option<PathBuf>,
    /// An initramfs in place of busybox. Its own init runs, unless there is a command or a root.
    pub initrd: Option<PathBuf>,
    /// More options for the kernel, which override the defaults.
    pub cmdline: Option<String>,
    /// Whether the kernel prints all its messages, and not only the grave ones.
    pub verbose: bool,
    /// Files to bring along.
    pub copies: Vec<FileCopy>,
    /// A folder that becomes the root.
    pub rootfs: Option<PathBuf>,
    /// A container image that becomes the root, and gives defaults for the command.
    pub image: Option<ImageName>,
    /// The machine's disks, not counting [`Boot::root_image`].
    pub disks: Vec<PathBuf>,
    /// Where the machine's volumes go, in order.
    pub volumes: Vec<Mount>,
    /// Whether the machine has a network card.
    pub network: bool,
    /// Whether it has a card that leads out, by way of a router and a name server.
    pub gateway: bool,
    /// The command to run; if empty, a shell runs on the console.
    pub command: Vec<OsString>,
    /// Changes to the command's environment, in order: `NAME=VALUE` sets, and `NAME` unsets.
    pub environment: Vec<OsString>,
    /// The command's working directory.
    pub directory: Option<PathBuf>,
    /// `USER[:GROUP]`, whom the command runs as.
    pub user: Option<String>,
    /// Runs the command until it fails, or takes longer than this.
    pub repeat: Option<Duration>,
    /// The rows and columns of the console, or zeros if they are unknown.
    pub window: [u16; 2],
}

/// What the machine boots.
pub struct Boot {
    /// The kernel's ELF file.
    pub vmlinux: Vec<u8>,
    /// The initramfs.
    pub initrd: Vec<u8>,
    /// The kernel's command line.
    pub cmdline: String,
    /// The root's image, to attach after the other disks. The guest's writes must not reach it.
    pub root_image: Option<PathBuf>,
    /// The folder that has the same files as that image.
    pub root_folder: Option<PathBuf>,
    /// What the guest runs.
    pub start: Start,
    /// Whether the virtio devices must be on a PCI bus.
    pub needs_pci: bool,
}

/// What a guest runs once its kernel has booted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Start {
    /// These words, under relog's init.
    Command(Vec<OsString>),
    /// A shell on the console, under relog's init.
    Shell,
    /// The init of an installed system, which replaces relog's.
    System,
    /// The init of [`Guest::initrd`].
    Initrd,
    /// The init of an installed system, which an initramfs of its own starts.
    InitrdSystem,
}

impl Start {
    /// Whether relog's init runs at all, and so mounts the volumes.
    pub fn mounts_volumes(&self) -> bool {
        self.is_supervised() || *self == Self::System
    }

    /// Whether relog's init stays, and passes signals on.
    pub fn is_supervised(&self) -> bool {
        matches!(self, Self::Command(_) | Self::Shell)
    }

    /// Whether relog's init is the first process.
    fn has_relog_init(&self) -> bool {
        !matches!(self, Self::Initrd | Self::InitrdSystem)
    }
}

impl Guest {
    /// Finds, fetches or builds everything that this guest boots from.
    pub fn prepare(&self, cache: &Cache) -> Result<Boot> {
        if let Some(disk) = self.disks.first().filter(|_| self.boots_from_disk) {
            return self.prepare_installed(cache, disk);
        }
        let kernel = match &self.kernel {
            Some(image) => Kernel::open(cache, image)?,
            None => Kernel::find_default(cache)?,
        };
        let mut initrd = match &self.initrd {
            Some(path) => fs::read(path).at("read the initrd", path)?,
            None => Vec::new(),
        };
        let image = self.image.as_ref().map(|name| Image::open(cache, name)).transpose()?;
        let root_image = match &self.rootfs {
            Some(folder) => Some(rootfs::image(cache, folder)?),
            None => image.as_ref().map(Image::disk),
        };
        self.check_volumes()?;
        let job = self.job(image.as_ref())?;
        let start = self.start(&job)?;
        let own_init = start.has_relog_init();
        let vmlinux = fs::read(&kernel.vmlinux).at("read the kernel", &kernel.vmlinux)?;
        let modules = self.modules.as_ref().or(kernel.modules.as_ref());
        let modules = modules.map(|folder| Modules::open(folder)).transpose()?;
        let needs_pci = kernel::has_only_virtio_pci(&vmlinux, modules.as_ref());
        if own_init || !self.copies.is_empty() {
            self.files(cache)?.append_to(&mut initrd);
        }
        if own_init {
            let (required, optional) = (self.drivers(needs_pci), self.optional_drivers(&start));
            // A kernel without modules may well have the drivers built in.
            let drivers = modules.map(|modules| modules.resolve(&required, &optional));
            append_job(job, drivers.transpose()?.unwrap_or_default(), &mut initrd);
        }
        Ok(Boot {
            vmlinux,
            initrd,
            cmdline: self.kernel_command_line(own_init, needs_pci, &[])?,
            root_folder: self.root_folder(image.as_ref()).and_then(|root| root.canonicalize().ok()),
            root_image,
            start,
            needs_pci,
        })
    }

    /// Refuses a volume that would hide another.
    fn check_volumes(&self) -> Result<()> {
        let mut paths = HashSet::new();
        let repeated = self.volumes.iter().find(|volume| !paths.insert(&volume.path));
        repeated.map_or(Ok(()), |volume| Err(Error::TwoVolumes(volume.path.clone())))
    }

    /// An initramfs that was made for any virtual machine has the drivers for virtio on PCI.
    fn prepare_installed(&self, cache: &Cache, disk: &Path) -> Result<Boot> {
        let system = Installed::open(disk)?;
        let vmlinux = system.vmlinux(cache, disk)?;
        let is_kept = |word: &&str| !word.starts_with("console=") && *word != "quiet";
        let mut options: Vec<_> =
            system.options.iter().map(String::as_str).filter(is_kept).collect();
        // systemd would offer a second login, which prints on the same terminal.
        options.insert(0, "systemd.mask=serial-getty@hvc0.service");
        Ok(Boot {
            vmlinux,
            cmdline: self.kernel_command_line(false, true, &options)?,
            initrd: system.initrd,
            root_image: None,
            root_folder: None,
            start: Start::InitrdSystem,
            needs_pci: true,
        })
    }

    /// The job, as yet without its modules.
    fn job(&self, image: Option<&Image>) -> Result<Job> {
        let mut job = Job {
            root: self.has_root_image().then(|| disk_device(self.disks.len())),
            command: self.command.clone(),
            environment: self.environment.clone(),
            directory: self.directory.clone(),
            user: self.user.clone(),
            volumes: self.volumes.clone(),
            gateway: self.gateway,
            repeat: self.repeat,
            window: self.window,
            ..Job::default()
        };
        if let Some(image) = image {
            image.configure(&mut job)?;
        }
        if let Some(user) = &job.user
            && let Some([users, groups]) = self.account_files(image)
        {
            Account::find(user, &users, &groups).map_err(Error::NoAccount)?;
        }
        Ok(job)
    }

    /// The guest's lists of users and groups, if they are plain to see before it boots.
    fn account_files(&self, image: Option<&Image>) -> Option<[String; 2]> {
        let paths = [USERS_PATH, GROUPS_PATH];
        let is_replaced = |path: &str| self.copies.iter().any(|copy| copy.covers(path.as_ref()));
        if paths.into_iter().any(is_replaced) {
            return None;
        }
        let Some(root) = self.root_folder(image) else {
            let is_busybox = self.initrd.is_none() && !self.names_root_disk();
            return is_busybox.then(|| [busybox::USERS, busybox::GROUPS].map(Into::into));
        };
        let root = root.canonicalize().ok()?;
        let [users, groups] = paths.map(|path| {
            // A link may mean another file in the guest than it does here.
            let file = root.join(&path[1..]);
            let is_plain = file.is_file() && file.canonicalize().ok()? == file;
            is_plain.then(|| fs::read_to_string(&file).ok())?
        });
        Some([users?, groups?])
    }

    fn start(&self, job: &Job) -> Result<Start> {
        let start = if !job.command.is_empty() {
            Start::Command(job.command.clone())
        } else if self.has_root_image() {
            Start::Shell
        } else if self.initrd.is_some() {
            if self.names_root_disk() { Start::InitrdSystem } else { Start::Initrd }
        } else if self.names_root_disk() {
            Start::System
        } else {
            Start::Shell
        };
        let has_settings =
            !job.environment.is_empty() || job.directory.is_some() || job.user.is_some();
        if has_settings && !start.is_supervised() { Err(Error::NoCommand) } else { Ok(start) }
    }

    fn root_folder<'a>(&'a self, image: Option<&'a Image>) -> Option<&'a PathBuf> {
        self.rootfs.as_ref().or(image.map(|image| &image.folder))
    }

    fn has_root_image(&self) -> bool {
        self.rootfs.is_some() || self.image.is_some()
    }

    /// Whether the kernel's command line names an installed system to boot.
    fn names_root_disk(&self) -> bool {
        self.kernel_option("root=").is_some()
    }

    fn kernel_option(&self, key: &str) -> Option<&str> {
        self.cmdline.as_ref()?.split_whitespace().rev().find_map(|word| word.strip_prefix(key))
    }

    /// Init, busybox and the copies.
    fn files(&self, cache: &Cache) -> Result<Initramfs> {
        let mut initramfs = Initramfs::default();
        initramfs.add_file(INIT_PATH.as_ref(), 0o755, INIT.into());
        if self.initrd.is_none() && !self.has_root_image() {
            busybox::install(cache, &mut initramfs)?;
        }
        if self.image.is_some() {
            // Images leave this file to whatever runs them.
            let hosts = format!("{COPIES_DIR}{}", busybox::HOSTS_PATH);
            initramfs.add_file(hosts.as_ref(), 0o644, busybox::HOSTS.into());
        }
        let on_disk = self.has_root_image() || self.initrd.is_none() && self.names_root_disk();
        let (files, libraries) = if on_disk { (COPIES_DIR, LIBRARIES_DIR) } else { ("/", "/") };
        // The disk of an installed system is the user's own, and learns its name server by DHCP.
        if self.gateway && (self.has_root_image() || !on_disk) {
            let path = Path::new(files).join(RESOLVER_PATH);
            initramfs.add_file(&path, 0o644, RESOLVER_SETTINGS.into());
        }
        for copy in &self.copies {
            copy.add_to(&mut initramfs, files.as_ref(), libraries.as_ref())?;
        }
        Ok(initramfs)
    }

    fn drivers(&self, needs_pci: bool) -> Vec<&'static str> {
        let mut drivers =
            vec![if needs_pci { "virtio_pci" } else { "virtio_mmio" }, "virtio_console"];
        drivers.extend((!self.disks.is_empty() || self.has_root_image()).then_some("virtio_blk"));
        drivers.extend((self.network || self.gateway).then_some("virtio_net"));
        drivers.extend((!self.volumes.is_empty()).then_some("virtiofs"));
        drivers
    }

    /// Linux also has `rdrand` for entropy. A file system may be built in under another name, so it
    /// is init that notices its lack. An installed system may not have this kernel's modules, and
    /// hears the power button through two of them.
    fn optional_drivers(&self, start: &Start) -> Vec<&str> {
        let file_system = match self.kernel_option("rootfstype=") {
            _ if self.has_root_image() => Some("ext4"),
            _ if !self.names_root_disk() => None,
            None | Some("ext2" | "ext3") => Some("ext4"),
            other => other,
        };
        let button = ["button", "evdev"].into_iter().filter(|_| *start == Start::System);
        ["virtio_rng"].into_iter().chain(file_system).chain(button).collect()
    }

    fn kernel_command_line(
        &self,
        own_init: bool,
        needs_pci: bool,
        from_disk: &[&str],
    ) -> Result<String> {
        let root = if own_init { self.root_by_partition_uuid()? } else { None };
        let init = format!("rdinit={INIT_PATH}");
        let mut words = KERNEL_OPTIONS.to_vec();
        words.extend((!needs_pci).then_some("pci=off"));
        words.extend((!self.verbose).then_some("quiet"));
        words.extend(own_init.then_some(init.as_str()));
        words.extend(from_disk);
        words.extend(self.cmdline.as_deref());
        // Init takes the last root that is named.
        words.extend(root.as_deref());
        Ok(words.join(" "))
    }

    /// `root=DEVICE` for `root=PARTUUID=`, which relog's init cannot look up.
    fn root_by_partition_uuid(&self) -> Result<Option<String>> {
        let uuid = self.kernel_option("root=").and_then(|root| root.strip_prefix("PARTUUID="));
        let Some(uuid) = uuid else { return Ok(None) };
        for (index, disk) in self.disks.iter().enumerate() {
            if let Some(number) = installed::partition_with_uuid(disk, uuid)? {
                return Ok(Some(format!("root={}{number}", disk_device(index).display())));
            }
        }
        Err(Error::NoPartition(uuid.into()))
    }
}

impl Boot {
    /// Refuses a memory size at which Linux would die before it could say why.
    pub fn check_memory(&self, given: u64) -> Result<()> {
        // The archive and its files are in memory together, and the files may fill only half of it.
        let needed = (KERNEL_MEMORY + self.initrd.len() as u64 * 9 / 4).next_multiple_of(16 << 20);
        if self.start.has_relog_init() && given < needed {
            return Err(Error::TooLittleMemory { needed, given });
        }
        Ok(())
    }
}

/// Appends the drivers, and the job last of all: if init finds it, everything was unpacked.
fn append_job(mut job: Job, drivers: Vec<Module>, initrd: &mut Vec<u8>) {
    let mut initramfs = Initramfs::default();
    for module in drivers {
        let path = Path::new(JOB_PATH).with_file_name("drivers").join(module.name);
        initramfs.add_file(&path, 0o644, module.bytes);
        job.modules.push(path);
    }
    initramfs.add_file(JOB_PATH.as_ref(), 0o600, job.encode());
    initramfs.append_to(initrd);
}

/// The guest's name for a disk. The machine has fewer disks than the alphabet has letters.
fn disk_device(index: usize) -> PathBuf {
    format!("/dev/vd{}", ('a'..='z').nth(index).unwrap_or('z')).into()
}
