//! Finding a guest's files on this host, by build id.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use relog_recording::Header;

use crate::{Mapping, Process, Program, Text};

use super::Module;
use super::debuginfod::Debuginfod;
use super::elf::Elf;

/// Every command begins as a fork of this program, which is part of relog and no file of the user's.
const RELOG_INIT: &[u8] = b"/.relog/init";

/// Why a guest's file has no symbols, or may have the wrong ones.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Warning {
    /// No file was found.
    #[error(
        "no symbols for {path} (build id {}): put a copy under a folder and name that with --sysroot",
        hex(wanted)
    )]
    Missing {
        /// The path in the guest.
        path: Text,
        /// The guest's build id.
        wanted: Vec<u8>,
    },
    /// Only another build was found.
    #[error(
        "no symbols for {path}: the guest ran build id {}, but {host:?} has build id {}; \
         put the right build under a folder and name that with --sysroot",
        hex(wanted),
        hex(found)
    )]
    Mismatch {
        /// The path in the guest.
        path: Text,
        /// The guest's build id.
        wanted: Vec<u8>,
        /// The file on this host.
        host: PathBuf,
        /// That file's build id.
        found: Vec<u8>,
    },
    /// A file was taken for its path alone.
    #[error("the recording has no build id for {path}, so {host:?} may be another build")]
    Unchecked {
        /// The path in the guest.
        path: Text,
        /// The file on this host.
        host: PathBuf,
    },
}

fn hex(build_id: &[u8]) -> String {
    match build_id {
        [] => "none".into(),
        _ => data_encoding::HEXLOWER.encode(build_id),
    }
}

/// Finds the host's copies of the programs and libraries that a guest ran.
#[derive(Debug, Default)]
pub struct Files {
    sysroot: Option<PathBuf>,
    recorded_root: Option<PathBuf>,
    debuginfod: Option<Debuginfod>,
    searched: HashMap<(Text, Vec<u8>), Option<Rc<Elf>>>,
    warnings: Vec<Warning>,
}

impl Files {
    /// Looks under `sysroot` first, then on this host, then asks debuginfod if it is set up.
    ///
    /// Asking debuginfod takes a process, so call this before entering a sandbox.
    pub fn new(sysroot: Option<PathBuf>) -> Self {
        Self { sysroot, debuginfod: Debuginfod::start(), ..Self::default() }
    }

    /// Also looks, after the sysroot, in the folder that a recording's root was made from.
    pub fn with_root_of(self, header: &Header) -> Self {
        Self { recorded_root: header.root.clone(), ..self }
    }

    /// The program and the libraries of `process` that were found, in address order.
    pub fn modules(&mut self, process: &Process) -> Vec<Module> {
        let mut modules: Vec<Module> = Vec::new();
        for mapping in process.mappings.values().filter(|m| m.is_file() && m.rights.execute) {
            modules.extend(self.module(mapping, &process.program));
        }
        modules.dedup();
        modules
    }

    /// The file of an executable mapping, if it is found.
    pub fn module(&mut self, mapping: &Mapping, program: &Program) -> Option<Module> {
        Module::new(self.find(&mapping.path, &mapping.build_id)?, mapping, program)
    }

    /// What went wrong since the last call. Each file is named once.
    pub fn take_warnings(&mut self) -> Vec<Warning> {
        std::mem::take(&mut self.warnings)
    }

    /// Whether `path` is one of the files that were found.
    pub fn has_found(&self, path: &Path) -> bool {
        self.searched.values().flatten().any(|elf| elf.path == path)
    }

    /// The separate debug information of a module, if there is any.
    pub(super) fn debug_file(&self, module: &Module) -> Option<Elf> {
        let build_id = &module.elf.build_id;
        (self.roots().filter_map(|root| build_id_path(root, build_id, ".debug")))
            .chain(std::iter::once_with(|| self.fetch("debuginfo", build_id)).flatten())
            .filter_map(|path| Elf::open(&path))
            .find(|elf| elf.build_id == *build_id)
    }

    fn find(&mut self, path: &Text, build_id: &[u8]) -> Option<Rc<Elf>> {
        let key = (path.clone(), build_id.to_vec());
        if let Some(known) = self.searched.get(&key) {
            return known.clone();
        }
        let (found, warning) = self.search(path, build_id);
        self.warnings.extend(warning.filter(|_| path.0 != RELOG_INIT));
        self.searched.entry(key).or_insert(found.map(Rc::new)).clone()
    }

    fn search(&self, guest_path: &Text, wanted: &[u8]) -> (Option<Elf>, Option<Warning>) {
        let path = || guest_path.clone();
        let mut warning = Warning::Missing { path: path(), wanted: wanted.to_vec() };
        for elf in self.candidates(guest_path, wanted).filter_map(|path| Elf::open(&path)) {
            if wanted.is_empty() {
                let host = elf.path.clone();
                return (Some(elf), Some(Warning::Unchecked { path: path(), host }));
            } else if elf.build_id == wanted {
                return (Some(elf), None);
            } else if let Warning::Missing { path, wanted } = warning {
                warning = Warning::Mismatch { path, wanted, host: elf.path, found: elf.build_id };
            }
        }
        (None, Some(warning))
    }

    fn fetch(&self, kind: &str, build_id: &[u8]) -> Option<PathBuf> {
        self.debuginfod.as_ref().filter(|_| !build_id.is_empty())?.fetch(kind, build_id)
    }

    fn roots(&self) -> impl Iterator<Item = &Path> {
        self.sysroot.iter().chain(&self.recorded_root).map(PathBuf::as_path).chain([Path::new("/")])
    }

    fn candidates(&self, path: &Text, build_id: &[u8]) -> impl Iterator<Item = PathBuf> {
        let path = Path::new(OsStr::from_bytes(&path.0));
        let relative = path.strip_prefix("/").unwrap_or(path);
        let by_name = self.sysroot.as_ref().zip(path.file_name()).map(|(root, n)| root.join(n));
        (self.roots().map(move |root| root.join(relative)))
            .chain(by_name)
            .chain(self.roots().filter_map(|root| build_id_path(root, build_id, "")))
            .chain(std::iter::once_with(|| self.fetch("executable", build_id)).flatten())
    }
}

/// Where distributions file things by build id.
fn build_id_path(root: &Path, build_id: &[u8], suffix: &str) -> Option<PathBuf> {
    let (first, rest) = build_id.split_at_checked(1)?;
    Some(root.join(format!("usr/lib/debug/.build-id/{}/{}{suffix}", hex(first), hex(rest))))
}
