//! The files that have been seen, and their names.

use std::collections::BTreeMap;

use relog_introspect::Text;
use relog_introspect::io::{Inode, InodeKey, IoView, PageCache};
use rustc_hash::FxHashMap;

/// One file, from its creation or first use up to its end or the next gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FileId(usize);

pub(crate) struct KnownFile {
    /// Its inode when it was last used, and its size after the last change that was seen.
    pub inode: Inode,
    /// The name that it got last.
    pub path: Text,
}

#[derive(Default)]
pub(crate) struct FileTable {
    files: Vec<KnownFile>,
    by_key: FxHashMap<InodeKey, FileId>,
    by_path: BTreeMap<Text, FileId>,
}

impl FileTable {
    pub fn get(&self, file: FileId) -> &KnownFile {
        &self.files[file.0]
    }

    pub fn get_mut(&mut self, file: FileId) -> &mut KnownFile {
        &mut self.files[file.0]
    }

    pub fn find(&self, inode: &Inode) -> Option<FileId> {
        self.by_key.get(&inode.key).copied()
    }

    pub fn named(&self, path: &Text) -> Option<FileId> {
        self.by_path.get(path).copied()
    }

    /// The last name of every file, the newest file first.
    pub fn paths(&self) -> impl Iterator<Item = &Text> {
        self.files.iter().rev().map(|file| &file.path)
    }

    /// The names within a folder, at any depth.
    pub fn within(&self, folder: &Text) -> Vec<(Text, FileId)> {
        let prefix = Text([&folder.0[..], b"/"].concat());
        let inside =
            self.by_path.range(&prefix..).take_while(|(path, _)| path.0.starts_with(&prefix.0));
        inside.map(|(path, &file)| (path.clone(), file)).collect()
    }

    /// Adds a file that has no name yet.
    pub fn add(&mut self, inode: Inode) -> FileId {
        let file = FileId(self.files.len());
        self.files.push(KnownFile { inode, path: Text::default() });
        self.by_key.insert(inode.key, file);
        file
    }

    pub fn add_name(&mut self, file: FileId, path: &Text) {
        self.by_path.insert(path.clone(), file);
        self.get_mut(file).path = path.clone();
    }

    pub fn remove_name(&mut self, path: &Text) {
        self.by_path.remove(path);
    }

    /// Makes every file unknown from now on.
    pub fn cross_gap(&mut self) {
        self.by_key.clear();
        self.by_path.clear();
    }

    /// A file's page cache, unless the kernel has dropped the inode since.
    pub fn cache(&self, view: &IoView, file: FileId) -> Option<PageCache> {
        let inode = view.inode_of(self.get(file).inode.cache)?;
        (self.find(&inode) == Some(file)).then_some(inode.cache)
    }
}
