//! Puts the host's files in the guest, and with each program its shared libraries.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
    process::Command,
};

use object::Object;

use crate::{
    error::{At, Error, Result},
    initramfs::Initramfs,
};

/// The dynamic loader that the x86-64 ABI names.
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
/// Where loaders look without an ld.so.cache: Debian's folder, and that of most others.
const LIBRARY_FOLDERS: [&str; 2] = ["/lib/x86_64-linux-gnu", "/lib64"];
/// An initramfs has to fit below 3 GiB along with the kernel.
const MAX_FILE_SIZE: u64 = 2 << 30;

/// A file or folder of the host that appears in the guest.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileCopy {
    /// Where it is on the host.
    pub host: PathBuf,
    /// Where it appears, from the guest's root.
    pub guest: PathBuf,
}

impl FileCopy {
    /// Whether the guest's `path` is this copy, or lies in it.
    pub(crate) fn covers(&self, path: &Path) -> bool {
        path.starts_with(under(Path::new("/"), &self.guest))
    }

    /// Adds the files under `files` in the initramfs, and their libraries under `libraries`.
    pub(crate) fn add_to(&self, to: &mut Initramfs, files: &Path, libraries: &Path) -> Result<()> {
        let top = under(files, &self.guest);
        for entry in walkdir::WalkDir::new(&self.host) {
            let entry = entry.map_err(|error| {
                let reason =
                    error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                refuse(error.path().unwrap_or(&self.host), reason)
            })?;
            let host = entry.path();
            let guest = under(&top, host.strip_prefix(&self.host).unwrap_or(host));
            if entry.depth() > 0 && entry.path_is_symlink() {
                to.add_link(&guest, &fs::read_link(host).at("read", host)?);
                continue;
            }
            let metadata = fs::metadata(host).at("read", host)?;
            if metadata.is_dir() {
                to.add_folder(&guest, metadata.mode());
            } else if !metadata.is_file() {
                return Err(refuse(host, "it is not a file, a folder or a link"));
            } else if metadata.len() > MAX_FILE_SIZE {
                return Err(refuse(host, "it is too large; use --disk or --rootfs"));
            } else if guest == files {
                return Err(refuse(host, "a file cannot be the guest's root; name it in full"));
            } else {
                let content = fs::read(host).at("read", host)?;
                if is_dynamic(&content) {
                    add_libraries(host, to, libraries)?;
                }
                to.add_file(&guest, metadata.mode(), content);
            }
            to.set_modified(&guest, metadata.mtime());
        }
        Ok(())
    }
}

fn refuse(path: &Path, reason: impl Into<String>) -> Error {
    Error::Copy { path: path.into(), reason: reason.into() }
}

/// `path` as seen from a root at `root`, without `.` and `..`.
fn under(root: &Path, path: &Path) -> PathBuf {
    let mut joined = root.to_path_buf();
    for component in path.components() {
        match component {
            Component::Normal(name) => joined.push(name),
            Component::ParentDir if joined != root => _ = joined.pop(),
            _ => {}
        }
    }
    joined
}

fn is_dynamic(content: &[u8]) -> bool {
    object::File::parse(content).is_ok_and(|file| file.section_by_name(".dynamic").is_some())
}

fn add_libraries(program: &Path, to: &mut Initramfs, root: &Path) -> Result<()> {
    for library in libraries(program)? {
        let guest = under(root, &library);
        if to.contains(&guest) {
            continue;
        }
        to.add_file(&guest, 0o755, fs::read(&library).at("read", &library)?);
        // The host found it through ld.so.cache or $ORIGIN, which the guest cannot do.
        if let Some(name) = library.file_name()
            && !LIBRARY_FOLDERS.iter().any(|folder| library.starts_with(folder))
        {
            for folder in LIBRARY_FOLDERS {
                let link = under(root, &Path::new(folder).join(name));
                if !to.contains(&link) {
                    to.add_link(&link, &under(Path::new("/"), &library));
                }
            }
        }
    }
    Ok(())
}

/// Asks the host's loader, which runs none of the program's code to answer.
fn libraries(program: &Path) -> Result<Vec<PathBuf>> {
    let mut loader = Command::new(LOADER);
    loader.arg("--list").arg(program.canonicalize().at("read", program)?);
    let output = loader.env_remove("LD_PRELOAD").output().at("run", LOADER.as_ref())?;
    let messages = String::from_utf8_lossy(&output.stderr);
    if messages.contains("cannot open shared object") {
        tracing::warn!("{}", messages.trim());
    }
    // Lines read "libc.so.6 => /lib/libc.so.6 (0x7f...)", or for the loader "/lib64/ld.so (0x7f...)".
    let lines = String::from_utf8_lossy(&output.stdout);
    let paths = lines.lines().filter_map(|line| line.rsplit_once(" (")?.0.rsplit("=> ").next());
    Ok(paths.map(|path| PathBuf::from(path.trim())).filter(|path| path.is_absolute()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_brings_its_libraries_and_stays_under_the_root() {
        let mut initramfs = Initramfs::default();
        let copy = FileCopy { host: "/bin/sh".into(), guest: "../../a/./b/../shell".into() };
        copy.add_to(&mut initramfs, Path::new("/files"), Path::new("/libraries")).unwrap();
        assert!(initramfs.contains(Path::new("/files/a")));
        assert!(initramfs.contains(Path::new("/files/a/shell")));
        assert!(initramfs.contains(&under(Path::new("/libraries"), LOADER.as_ref())));
    }
}
