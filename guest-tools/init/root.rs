//! The guest's file systems: the kernel's own, and a root on a disk.

use std::{
    env,
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::{
        fs::{chroot, symlink},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    Context,
    job::{COPIES_DIR, LIBRARIES_DIR},
    sys,
};

const NEW_ROOT: &str = "/.relog/root";

pub fn mount_devices() -> io::Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", "")
}

pub fn mount_kernel_views() -> io::Result<()> {
    mount("proc", "/proc", "proc", "")?;
    mount("sysfs", "/sys", "sysfs", "")
}

/// Adds what programs expect under /dev besides devices.
pub fn mount_conveniences() -> io::Result<()> {
    mount("devpts", "/dev/pts", "devpts", "gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", "")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    ["stdin", "stdout", "stderr"].iter().enumerate().try_for_each(|(descriptor, name)| {
        symlink(format!("/proc/self/fd/{descriptor}"), format!("/dev/{name}"))
    })
}

/// Makes the image of `--rootfs` the root.
pub fn enter_image(device: &Path) -> io::Result<()> {
    // The image is sparse and short-lived: zeroing its inode tables would be wasted work.
    enter(device, "ext4", "noinit_itable")
}

/// An installed system that the kernel's command line names with `root=`.
pub struct System {
    root: String,
    file_system: String,
    options: String,
    init: String,
}

impl System {
    pub fn from_command_line() -> io::Result<Option<Self>> {
        let line = fs::read_to_string("/proc/cmdline")?;
        let value = |key| line.split_whitespace().rev().find_map(|word| word.strip_prefix(key));
        Ok(value("root=").map(|root| Self {
            root: root.into(),
            file_system: value("rootfstype=").unwrap_or("ext4").into(),
            options: value("rootflags=").unwrap_or_default().into(),
            init: value("init=").unwrap_or("/sbin/init").into(),
        }))
    }

    pub fn enter(&self) -> io::Result<()> {
        enter(&self.device()?, &self.file_system, &self.options)
    }

    /// Becomes the system's own init, or returns why not.
    pub fn exec_init(&self) -> io::Error {
        let error = Command::new(&self.init).exec();
        io::Error::other(format!("starting {} on {}: {error}", self.init, self.root))
    }

    fn device(&self) -> io::Result<PathBuf> {
        if self.root.starts_with('/') {
            return Ok(self.root.clone().into());
        }
        let found = Command::new("/bin/busybox").args(["findfs", &self.root]).output()?;
        match String::from_utf8_lossy(&found.stdout).trim() {
            "" => Err(io::Error::other(format!("no disk matches root={}", self.root))),
            device => Ok(device.into()),
        }
    }
}

/// Mounts a disk in place of the initramfs, taking along the mounts and the copied files.
fn enter(device: &Path, file_system: &str, options: &str) -> io::Result<()> {
    crate::wait_for_device(device)?;
    if !fs::read_to_string("/proc/filesystems")?.split_whitespace().any(|name| name == file_system)
    {
        return Err(io::Error::other(format!(
            "the kernel has no driver for the root's file system, {file_system}; \
             name its modules with --modules DIR"
        )));
    }
    mount(&device.to_string_lossy(), NEW_ROOT, file_system, options)?;
    for path in ["/dev", "/proc", "/sys"] {
        let target = format!("{NEW_ROOT}{path}");
        fs::create_dir_all(&target).context(format_args!("making {path} on the root"))?;
        sys::move_mount(path, &target).context(format_args!("moving {path}"))?;
    }
    let initramfs = File::open("/")?;
    env::set_current_dir(NEW_ROOT)?;
    sys::move_mount(".", "/")?;
    chroot(".")?;

    // Relative paths now lead into the initramfs, and absolute ones into the new root.
    sys::change_directory(&initramfs)?;
    for (tree, replace) in [(LIBRARIES_DIR, false), (COPIES_DIR, true)] {
        let tree = Path::new(tree.trim_start_matches('/'));
        if tree.exists() {
            move_tree(tree, Path::new("/"), replace)?;
        }
    }
    env::set_current_dir("/")
}

fn move_tree(from: &Path, to: &Path, replace: bool) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        let copying = format!("copying to {}", to.display());
        if entry.file_type()?.is_dir() {
            if !to.is_dir() {
                fs::create_dir(&to).context(&copying)?;
                fs::set_permissions(&to, entry.metadata()?.permissions())?;
            }
            move_tree(&from, &to, replace)?;
            continue;
        }
        if replace || !to.exists() {
            replace_file(&from, &to).context(&copying)?;
        }
        fs::remove_file(from)?;
    }
    Ok(())
}

fn replace_file(from: &Path, to: &Path) -> io::Result<()> {
    match fs::remove_file(to) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ if from.is_symlink() => symlink(fs::read_link(from)?, to),
        _ => fs::copy(from, to).map(drop),
    }
}

fn mount(source: &str, target: &str, file_system: &str, options: &str) -> io::Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| sys::mount(source, target.as_ref(), file_system, options))
        .context(format_args!("mounting {source} as {file_system}"))
}
