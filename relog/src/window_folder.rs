//! The folder beside its output in which a flight recorder keeps its window.

use std::{
    fs::{self, DirBuilder},
    io::ErrorKind,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use relog_vmm::log::holds_window;

use crate::error::{About, Result};

/// Dropping it removes the folder, unless that holds a window.
pub struct WindowFolder(PathBuf);

impl WindowFolder {
    /// Makes `OUT.window`, or `OUT.window.2` and so on. An earlier run's window is never replaced.
    pub fn create(output: &Path) -> Result<Self> {
        let mut number = 1;
        loop {
            let path = name(output, number);
            match DirBuilder::new().mode(0o700).create(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => mention(&path),
                created => return created.about(output).map(|()| Self(path)),
            }
            number += 1;
        }
    }

    /// The last of the folders that recorders with this output have left.
    pub fn find(output: &Path) -> Option<PathBuf> {
        let paths = (1..).map(|number| name(output, number));
        paths.take_while(|path| path.exists()).filter(|path| holds_window(path)).last()
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Removes the folder, whose window is safe elsewhere.
    pub fn discard(&self) {
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                tracing::warn!("cannot remove {}: {error}", self.0.display());
            }
            _ => {}
        }
    }
}

impl Drop for WindowFolder {
    fn drop(&mut self) {
        if holds_window(&self.0) { mention(&self.0) } else { self.discard() }
    }
}

fn name(output: &Path, number: u64) -> PathBuf {
    let first = output.with_added_extension("window");
    if number == 1 { first } else { first.with_added_extension(number.to_string()) }
}

/// Says how to get at the window in `folder`, if there is one.
pub fn mention(folder: &Path) {
    if holds_window(folder) {
        let folder = folder.display();
        tracing::warn!(
            "{folder} holds an unsaved window; save it with: relog repair {folder} -o OUT"
        );
    }
}
