//! Turns the description of a guest into what the machine boots.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use relog_guest_tools::{COPIES_DIR, INIT, INIT_PATH, JOB_PATH, Job, LIBRARIES_DIR};

use crate::{
    Cache, FileCopy, Kernel, busybox,
    error::{At, Error, Result},
    initramfs::Initramfs,
    modules, rootfs,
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
    "cryptomgr.notests pci=off noresume 8250.nr_uarts=1",
];

/// What Debian's kernels need to reach init, besides the initramfs.
const KERNEL_MEMORY: u64 = 96 << 20;

/// A guest to boot. The default is Debian's cloud kernel with a busybox shell.
#[derive(Debug, Default, Clone)]
pub struct Guest {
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
    /// How many disks the machine has, not counting [`Boot::root_image`].
    pub disks: usize,
    /// Whether the machine has a network card.
    pub network: bool,
    /// The command to run; if empty, a shell runs on the console.
    pub command: Vec<OsString>,
    /// The rows and columns of that console, or zeros if they are unknown.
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
    /// Whether relog's init runs, and not that of [`Guest::initrd`].
    pub own_init: bool,
}

impl Guest {
    /// Finds, fetches or builds everything that this guest boots from.
    pub fn prepare(&self, cache: &Cache) -> Result<Boot> {
        let kernel = match &self.kernel {
            Some(image) => Kernel::open(cache, image)?,
            None => Kernel::find_default(cache)?,
        };
        let mut initrd = match &self.initrd {
            Some(path) => fs::read(path).at("read the initrd", path)?,
            None => Vec::new(),
        };
        let own_init = self.initrd.is_none() || self.rootfs.is_some() || !self.command.is_empty();
        if own_init || !self.copies.is_empty() {
            self.files(cache)?.append_to(&mut initrd);
        }
        if own_init {
            self.append_job(&kernel, &mut initrd)?;
        }
        Ok(Boot {
            vmlinux: fs::read(&kernel.vmlinux).at("read the kernel", &kernel.vmlinux)?,
            initrd,
            cmdline: self.kernel_command_line(own_init),
            root_image: self.rootfs.as_ref().map(|root| rootfs::image(cache, root)).transpose()?,
            own_init,
        })
    }

    /// Whether the kernel's command line names an installed system to boot.
    fn names_root_disk(&self) -> bool {
        self.cmdline.iter().flat_map(|line| line.split(' ')).any(|word| word.starts_with("root="))
    }

    /// Init, busybox and the copies.
    fn files(&self, cache: &Cache) -> Result<Initramfs> {
        let mut initramfs = Initramfs::default();
        initramfs.add_file(INIT_PATH.as_ref(), 0o755, INIT.into());
        if self.initrd.is_none() && self.rootfs.is_none() {
            busybox::install(cache, &mut initramfs)?;
        }
        let on_disk = self.rootfs.is_some() || self.initrd.is_none() && self.names_root_disk();
        let (files, libraries) = if on_disk { (COPIES_DIR, LIBRARIES_DIR) } else { ("/", "/") };
        for copy in &self.copies {
            copy.add_to(&mut initramfs, files.as_ref(), libraries.as_ref())?;
        }
        Ok(initramfs)
    }

    /// Appends the drivers, and the job last of all: if init finds it, everything was unpacked.
    fn append_job(&self, kernel: &Kernel, initrd: &mut Vec<u8>) -> Result<()> {
        let mut job = Job {
            modules: Vec::new(),
            root: self.rootfs.as_ref().map(|_| disk_device(self.disks)),
            command: self.command.clone(),
            window: self.window,
        };
        let mut initramfs = Initramfs::default();
        // A kernel without modules may well have the drivers built in.
        if let Some(folder) = self.modules.as_ref().or(kernel.modules.as_ref()) {
            for module in modules::resolve(folder, &self.drivers())? {
                let path = Path::new(JOB_PATH).with_file_name("drivers").join(module.name);
                initramfs.add_file(&path, 0o644, module.bytes);
                job.modules.push(path);
            }
        }
        initramfs.add_file(JOB_PATH.as_ref(), 0o600, job.encode());
        initramfs.append_to(initrd);
        Ok(())
    }

    fn drivers(&self) -> Vec<&'static str> {
        let mut drivers = vec!["virtio_mmio", "virtio_console", "virtio_rng"];
        drivers.extend((self.disks > 0 || self.rootfs.is_some()).then_some("virtio_blk"));
        drivers.extend(self.network.then_some("virtio_net"));
        drivers
    }

    fn kernel_command_line(&self, own_init: bool) -> String {
        let init = format!("rdinit={INIT_PATH}");
        let mut words = KERNEL_OPTIONS.to_vec();
        words.extend((!self.verbose).then_some("quiet"));
        words.extend(own_init.then_some(init.as_str()));
        words.extend(self.cmdline.as_deref());
        words.join(" ")
    }
}

impl Boot {
    /// Refuses a memory size at which Linux would die before it could say why.
    pub fn check_memory(&self, given: u64) -> Result<()> {
        // The archive and its files are in memory together, and the files may fill only half of it.
        let needed = (KERNEL_MEMORY + self.initrd.len() as u64 * 9 / 4).next_multiple_of(16 << 20);
        if self.own_init && given < needed {
            return Err(Error::TooLittleMemory { needed, given });
        }
        Ok(())
    }
}

/// The guest's name for a disk. The machine has fewer disks than the alphabet has letters.
fn disk_device(index: usize) -> PathBuf {
    format!("/dev/vd{}", ('a'..='z').nth(index).unwrap_or('z')).into()
}
