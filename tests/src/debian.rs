//! Debian trees for `--rootfs`, built once by mmdebstrap and kept in relog's cache.

use std::{
    fs::{self, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use relog_images::Cache;

use crate::{Run, scratch};

const SUITE: &str = "bookworm";
/// What workloads.sh needs, and a CGI gateway and SQLite for Perl.
const PACKAGES: &str = "coreutils,tar,xz-utils,openssl,python3-minimal,perl,sqlite3,gcc,libc6-dev,\
                        make,nginx-light,apache2-utils,fcgiwrap,libdbd-sqlite3-perl";

/// A tree with the packages of the workloads, fcgiwrap and Perl's DBD::SQLite. Do not change it.
pub fn debian_root() -> PathBuf {
    debian_root_with(PACKAGES)
}

/// A tree with Python, PHP, node, Perl and nginx. Do not change it.
pub fn scripts_root() -> PathBuf {
    debian_root_with("python3-minimal,php-cli,nodejs,perl,nginx-light,apache2-utils")
}

/// A tree with the essential packages and those of a comma-separated list. Do not change it.
pub fn debian_root_with(packages: &str) -> PathBuf {
    let mut key = DefaultHasher::new();
    packages.hash(&mut key);
    let cache = Cache::from_environment().expect("there is a cache");
    let entry = cache.entry("test-roots", &format!("{SUITE}-{:x}", key.finish()), |draft| {
        // By way of an archive, so that the tree belongs to this user even if that is not root.
        let (archive, root) = (draft.join("root.tar"), draft.join("root"));
        Run::new("mmdebstrap")
            .args(["--variant=essential", &format!("--include={packages}")])
            .arg("--dpkgopt=path-exclude=/usr/share/doc/*")
            .arg("--dpkgopt=path-exclude=/usr/share/locale/*")
            // The folders stay, because Java's packages put links in them.
            .arg("--dpkgopt=path-exclude=/usr/share/man/*/*")
            .arg(SUITE)
            .arg(&archive)
            .limit(Duration::from_secs(1200))
            .succeeds();
        fs::create_dir(&root).expect("the cache is writable");
        Run::new("tar").args(["--exclude=./dev/*", "-xpf"]).arg(&archive).within(&root).succeeds();
        fs::remove_file(archive).expect("the cache is writable");
        Ok(())
    });
    entry.expect("the cache is writable").join("root")
}

/// A new tree with Debian's static busybox, and a shell script at the relative path `init`.
pub fn busybox_tree(init: &str, script: &str) -> PathBuf {
    let cache = Cache::from_environment().expect("there is a cache");
    let (tree, busybox) = (scratch("tree"), relog_images::find_busybox(&cache));
    for folder in ["bin", "sbin", "dev", "proc", "sys"] {
        fs::create_dir(tree.join(folder)).expect("the tree is ours");
    }
    fs::copy(busybox.expect("apt has busybox"), tree.join("bin/busybox")).expect("it is readable");
    fs::write(tree.join(init), format!("#!/bin/busybox sh\n{script}\n")).expect("the tree is ours");
    fs::set_permissions(tree.join(init), Permissions::from_mode(0o755)).expect("the tree is ours");
    tree
}

/// A shell command that runs natively in `root`, with `tmp` as /tmp and a loopback network of its own.
pub fn chroot(root: &Path, tmp: &Path, command: &str) -> Run {
    let enter = r#"set -e; export PATH=/usr/sbin:/usr/bin:/sbin:/bin; ip link set lo up
        mount --bind "$1" "$0/tmp"; mount --rbind /dev "$0/dev"; mount -t proc proc "$0/proc"
        exec env --default-signal -i PATH="$PATH" chroot "$0" sh -c "$2""#;
    Run::new("unshare")
        .args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"))
        .args(["--mount", "--ipc", "--net", "--pid", "--kill-child", "sh", "-c", enter])
        .args([root, tmp])
        .arg(command)
}
