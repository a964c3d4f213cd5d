//! The default guest's programs.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use relog_guest_tools::{GROUPS_PATH, USERS_PATH};

use crate::{
    Cache, FileCopy, apt,
    error::{At, Error, Result},
    find_program,
    initramfs::Initramfs,
};

const GUEST_PATH: &str = "/bin/busybox";
pub(crate) const USERS: &str = "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n";
pub(crate) const GROUPS: &str = "root:x:0:\nnogroup:x:65534:\n";
pub(crate) const HOSTS_PATH: &str = "/etc/hosts";
pub(crate) const HOSTS: &str = "127.0.0.1 localhost guest\n";

/// Adds busybox, a link for each of its programs, and the few files that they expect.
pub(crate) fn install(cache: &Cache, initramfs: &mut Initramfs) -> Result<()> {
    let host = find_busybox(cache)?;
    let list = Command::new(&host).arg("--list").output().at("run", &host)?.stdout;
    for program in String::from_utf8_lossy(&list).lines() {
        initramfs.add_link(&Path::new("/bin").join(program), Path::new("busybox"));
    }
    let root = Path::new("/");
    FileCopy { host, guest: GUEST_PATH.into() }.add_to(initramfs, root, root)?;

    initramfs.add_link(Path::new("/usr/bin/env"), Path::new(GUEST_PATH));
    for (folder, mode) in
        [("/tmp", 0o1777), ("/var/tmp", 0o1777), ("/root", 0o700), ("/mnt", 0o755)]
    {
        initramfs.add_folder(Path::new(folder), mode);
    }
    for (file, text) in [(USERS_PATH, USERS), (GROUPS_PATH, GROUPS), (HOSTS_PATH, HOSTS)] {
        initramfs.add_file(Path::new(file), 0o644, text.into());
    }
    Ok(())
}

/// Debian's static busybox, or else the host's.
pub fn find_busybox(cache: &Cache) -> Result<PathBuf> {
    let program = |tree: &Path| {
        ["usr/bin/busybox", "bin/busybox"]
            .map(|path| tree.join(path))
            .into_iter()
            .find(|path| path.exists())
    };
    apt::fetch(cache, "busybox-static", &[], "busybox", program)
        .or_else(|error| find_program("busybox").ok_or(Error::NoBusybox(error.into())))
}
