//! Picks kernel modules with their dependencies. A package's tree has no modules.dep until it is
//! installed, so dependencies come from each module's own `.modinfo`.

use std::{
    collections::{HashMap, HashSet},
    fs,
    path::{Path, PathBuf},
};

use object::{Object, ObjectSection};

use crate::{
    compression::decompress,
    error::{At, Error, Result},
};

/// An uncompressed module.
pub(crate) struct Module {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// The modules of one kernel.
pub(crate) struct Modules<'a> {
    folder: &'a Path,
    files: HashMap<String, PathBuf>,
    /// Those that are built into the kernel, or have been picked.
    seen: HashSet<String>,
    order: Vec<Module>,
}

impl<'a> Modules<'a> {
    pub fn open(folder: &'a Path) -> Result<Self> {
        fs::read_dir(folder).at("read the modules in", folder)?;
        let files =
            walkdir::WalkDir::new(folder).into_iter().flatten().map(|file| file.into_path());
        let built_in = fs::read_to_string(folder.join("modules.builtin")).unwrap_or_default();
        Ok(Self {
            folder,
            files: files.filter_map(|file| Some((module_name(&file)?, file))).collect(),
            seen: built_in.lines().filter_map(|line| module_name(line.as_ref())).collect(),
            order: Vec::new(),
        })
    }

    /// Whether the kernel has this driver, as a module or built in.
    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name) || self.seen.contains(name)
    }

    /// The named modules and their dependencies in loading order, less those built into the kernel
    /// and the optional ones that the folder lacks.
    pub fn resolve(mut self, required: &[&str], optional: &[&str]) -> Result<Vec<Module>> {
        required.iter().try_for_each(|name| self.add(name))?;
        optional.iter().try_for_each(|name| self.add_if_present(name))?;
        Ok(self.order)
    }

    fn add_if_present(&mut self, name: &str) -> Result<()> {
        if self.files.contains_key(&name.replace('-', "_")) { self.add(name) } else { Ok(()) }
    }

    fn add(&mut self, name: &str) -> Result<()> {
        let name = name.replace('-', "_");
        if !self.seen.insert(name.clone()) {
            return Ok(());
        }
        let Some(path) = self.files.remove(&name) else {
            return Err(Error::NoModule { name, folder: self.folder.into() });
        };
        let bad = |reason: String| Error::BadModule { path: path.clone(), reason };
        let mut bytes = fs::read(&path).at("read", &path)?;
        if !bytes.starts_with(&object::elf::ELFMAG) {
            bytes = decompress(&bytes).map_err(|error| bad(error.to_string()))?;
        }
        let info = module_info(&bytes).ok_or_else(|| bad("it has no .modinfo".into()))?;
        // A file system asks for its checksum by an alias, such as crc32c or crypto-crc32c.
        for wish in values(info, "softdep=pre:").flat_map(str::split_whitespace) {
            self.add_if_present(wish)?;
            self.add_if_present(&format!("{}_generic", wish.trim_start_matches("crypto-")))?;
        }
        for dependency in values(info, "depends=").flat_map(|list| list.split_terminator(',')) {
            self.add(dependency)?;
        }
        self.order.push(Module { name, bytes });
        Ok(())
    }
}

/// `virtio_rng` for `kernel/drivers/virtio-rng.ko.xz`.
fn module_name(file: &Path) -> Option<String> {
    Some(file.file_name()?.to_str()?.split_once(".ko")?.0.replace('-', "_"))
}

fn module_info(module: &[u8]) -> Option<&[u8]> {
    object::File::parse(module).ok()?.section_by_name(".modinfo")?.data().ok()
}

/// What follows `key` in each entry of a `.modinfo` that starts with it.
fn values<'a>(info: &'a [u8], key: &str) -> impl Iterator<Item = &'a str> {
    info.split(|&byte| byte == 0)
        .filter_map(move |entry| str::from_utf8(entry).ok()?.strip_prefix(key))
}
