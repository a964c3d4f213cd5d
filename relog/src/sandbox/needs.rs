//! What a verb can ask of the sandbox.

use std::{
    env,
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use relog_vmm::host::scratch_folder;

use super::{Calls, files::Right};
use crate::{
    jobs::answers_folder,
    output::{OutputArgs, folder_of},
};

/// Where the standard library and relog learn of the host's cores, memory and limits.
const ABOUT_THE_HOST: [&str; 3] = ["/proc", "/sys/fs/cgroup", "/sys/devices/system/cpu"];

/// A list of needs. A path is a file, or a folder with all that lies beneath it. One that does not
/// exist is passed over, and the verb finds that out for itself.
#[must_use]
pub struct Needs {
    pub(super) paths: Vec<(PathBuf, Right)>,
    /// To be made if they are missing, and then removed at the end if they are empty.
    pub(super) folders: Vec<PathBuf>,
    /// The TCP ports that may be connected to, unless any may.
    pub(super) ports: Option<Vec<u16>>,
    pub(super) calls: Vec<Calls>,
}

impl Needs {
    pub fn nothing() -> Self {
        let (paths, folders, calls) = Default::default();
        Self { paths, folders, ports: Some(Vec::new()), calls }.reads_all(ABOUT_THE_HOST)
    }

    /// To read a recording.
    pub fn of_reader(recording: &Path) -> Self {
        Self::nothing().reads(recording)
    }

    fn with(mut self, path: impl AsRef<Path>, right: Right) -> Self {
        self.paths.push((path.as_ref().into(), right));
        self
    }

    pub fn reads(self, path: impl AsRef<Path>) -> Self {
        self.with(path, Right::Read)
    }

    pub fn reads_all(self, paths: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        paths.into_iter().fold(self, Self::reads)
    }

    /// To read the guest's programs and libraries, which may lie anywhere on this host.
    pub fn reads_programs(self) -> Self {
        self.reads("/")
    }

    /// To read and write a file, or to do anything within a folder.
    pub fn changes(self, path: impl AsRef<Path>) -> Self {
        self.with(path, Right::Change)
    }

    /// The same for a folder that may not exist yet, and to remove it.
    pub fn fills(mut self, folder: &Path) -> Self {
        self.folders.push(folder.into());
        self.changes(folder).with(folder_of(folder), Right::RemoveEmptyFolders)
    }

    /// To [create](OutputArgs::create) one draft of an output, and to commit it.
    pub fn writes(self, output: &OutputArgs) -> Self {
        self.fills(&output.private_folder()).commits(output)
    }

    /// To move drafts to an output and beside it, from a folder within the output's.
    pub fn commits(self, output: &OutputArgs) -> Self {
        self.with(output.folder(), if output.force { Right::Replace } else { Right::Add })
    }

    /// To make temporary files in a folder.
    pub fn temporary_files_in(self, folder: impl AsRef<Path>) -> Self {
        self.with(folder, Right::Temporary)
    }

    /// To make them where the standard library and SQLite do.
    pub fn temporary_files(self) -> Self {
        let folders = [env::temp_dir(), scratch_folder()].into_iter();
        folders
            .chain(env::var_os("SQLITE_TMPDIR").map(PathBuf::from))
            .fold(self, Self::temporary_files_in)
    }

    /// What it only reads.
    pub fn readable(&self) -> impl Iterator<Item = &Path> {
        self.paths.iter().filter(|it| matches!(it.1, Right::Read)).map(|it| it.0.as_path())
    }

    /// The folders of its temporary files.
    pub fn temporary(&self) -> impl Iterator<Item = &Path> {
        self.paths.iter().filter(|it| matches!(it.1, Right::Temporary)).map(|it| it.0.as_path())
    }

    /// To use the cache of answers.
    pub fn keeps_answers(self) -> Self {
        let Some(folder) = answers_folder() else { return self };
        // The cache only saves time.
        _ = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        self.changes(folder)
    }

    /// To connect to these TCP ports, or else to any, and to use UDP.
    pub fn connects(self, ports: Option<Vec<u16>>) -> Self {
        Self { ports, ..self }.calls(Calls::Outbound)
    }

    /// To make more system calls than a replay does.
    pub fn calls(mut self, calls: Calls) -> Self {
        self.calls.push(calls);
        self
    }
}
