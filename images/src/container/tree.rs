//! The files of an image while its layers are merged.
//!
//! Names, links and owners exist only in memory, and contents in numbered files. Paths are relative
//! to the root and have no `.` or `..`. The parent of every path is in the tree, and is a folder.

use std::{
    collections::BTreeMap,
    io,
    ops::Bound,
    path::{Component, Path, PathBuf},
};

use super::invalid;

/// How many links one path may pass through, as in Linux.
const MAX_LINKS: u32 = 40;
/// The longest path that Linux takes.
const MAX_PATH_BYTES: usize = 4096;

/// A file, apart from its names. Hard links share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub usize);

pub struct Node {
    pub kind: Kind,
    pub attributes: Attributes,
}

#[derive(PartialEq, Eq)]
pub enum Kind {
    Folder,
    File,
    Link(PathBuf),
    Pipe,
}

#[derive(Clone, Copy)]
pub struct Attributes {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    /// In seconds since 1970.
    pub modified: i32,
}

/// A folder that a layer uses without listing it.
const PLAIN_FOLDER: Node = Node {
    kind: Kind::Folder,
    attributes: Attributes { permissions: 0o755, uid: 0, gid: 0, modified: 0 },
};

pub struct Tree {
    /// The host's folder for contents.
    contents: PathBuf,
    nodes: Vec<Node>,
    /// Sorted, so that each folder is followed by all that it holds.
    names: BTreeMap<PathBuf, NodeId>,
}

impl Tree {
    pub fn new(contents: &Path) -> Self {
        let names = [(PathBuf::new(), NodeId(0))].into();
        Self { contents: contents.into(), nodes: vec![PLAIN_FOLDER], names }
    }

    /// Every path, the root first and each folder before what it holds.
    pub fn entries(&self) -> impl Iterator<Item = (&Path, NodeId)> {
        self.names.iter().map(|(path, &node)| (path.as_path(), node))
    }

    pub fn node(&self, node: NodeId) -> &Node {
        &self.nodes[node.0]
    }

    /// The host's file for the content of a node.
    pub fn content(&self, node: NodeId) -> PathBuf {
        self.contents.join(node.0.to_string())
    }

    /// The same for the file that `path` leads to, if there is one.
    pub fn content_at(&self, path: &Path) -> Option<PathBuf> {
        let node = *self.names.get(&self.resolve(path).ok()?)?;
        (self.node(node).kind == Kind::File).then(|| self.content(node))
    }

    /// Adds a node that has no name yet.
    pub fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        NodeId(self.nodes.len() - 1)
    }

    /// Names a node. It replaces what was there, but a folder keeps the contents of a folder.
    pub fn place(&mut self, path: &Path, node: NodeId) -> io::Result<()> {
        let path = self.resolve_parent(path)?;
        let not_a_folder =
            |path: &Path| invalid(format_args!("/{} is not a folder", path.display()));
        for parent in path.ancestors().skip(1) {
            match self.kind_at(parent) {
                Some(Kind::Folder) => break,
                Some(_) => return Err(not_a_folder(parent)),
                None => {
                    let folder = self.add(PLAIN_FOLDER);
                    self.names.insert(parent.into(), folder);
                }
            }
        }
        if self.node(node).kind != Kind::Folder {
            if path.parent().is_none() {
                return Err(not_a_folder(&path));
            }
            self.remove_contents(&path);
        }
        self.names.insert(path, node);
        Ok(())
    }

    /// Gives what is at `target` another name.
    pub fn link(&mut self, path: &Path, target: &Path) -> io::Result<()> {
        match self.names.get(&self.resolve_parent(target)?) {
            Some(&node) if self.node(node).kind != Kind::Folder => self.place(path, node),
            _ => {
                let (path, target) = (path.display(), target.display());
                Err(invalid(format_args!("{path} is a hard link to {target}, which is no file")))
            }
        }
    }

    /// Removes a path below the root, without following any link.
    pub fn remove(&mut self, path: &Path) {
        self.remove_contents(path);
        self.names.remove(path);
    }

    pub fn remove_contents(&mut self, folder: &Path) {
        let after = self.names.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        let inside =
            after.map(|(path, _)| path.clone()).take_while(|path| path.starts_with(folder));
        for path in inside.collect::<Vec<_>>() {
            self.names.remove(&path);
        }
    }

    fn kind_at(&self, path: &Path) -> Option<&Kind> {
        self.names.get(path).map(|&node| &self.node(node).kind)
    }

    fn resolve_parent(&self, path: &Path) -> io::Result<PathBuf> {
        let mut resolved = self.resolve(path.parent().unwrap_or(path))?;
        resolved.extend(path.file_name());
        Ok(resolved)
    }

    /// Follows the links in `path` as the guest would.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let mut ahead: Vec<_> = path.components().rev().collect();
        let (mut resolved, mut links) = (PathBuf::new(), 0);
        while let Some(component) = ahead.pop() {
            step(&mut resolved, component, path)?;
            if let Some(Kind::Link(target)) = self.kind_at(&resolved) {
                links += 1;
                if links > MAX_LINKS {
                    return Err(invalid(format_args!("{} has too many links", path.display())));
                }
                resolved.pop();
                ahead.extend(target.components().rev());
            }
        }
        Ok(resolved)
    }
}

/// A path from an archive in the tree's form, unless it climbs out of the root.
pub fn within_root(path: &Path) -> io::Result<PathBuf> {
    let mut inside = PathBuf::new();
    path.components().try_for_each(|component| step(&mut inside, component, path))?;
    Ok(inside)
}

/// Takes `place` one component further along `path`.
fn step(place: &mut PathBuf, component: Component, path: &Path) -> io::Result<()> {
    match component {
        Component::Normal(name) => place.push(name),
        Component::RootDir => place.clear(),
        Component::ParentDir if place.parent().is_none() => {
            return Err(invalid(format_args!("{} leads outside the image's root", path.display())));
        }
        Component::ParentDir => _ = place.pop(),
        Component::CurDir | Component::Prefix(_) => {}
    }
    if place.as_os_str().len() > MAX_PATH_BYTES {
        return Err(invalid(format_args!("a path is longer than {MAX_PATH_BYTES} bytes")));
    }
    Ok(())
}
