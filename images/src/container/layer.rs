//! Reads a layer: a tar archive of what changed, in which a whiteout stands for a deletion.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, BufReader, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use tar::{Entry, EntryType};

use super::{
    invalid,
    store::Hashing,
    tree::{Attributes, Kind, Node, NodeId, Tree, within_root},
};
use crate::compression;

/// `.wh.NAME` deletes NAME.
const WHITEOUT: &[u8] = b".wh.";
/// This deletes everything beside it.
const OPAQUE: &[u8] = b".wh..wh..opq";
const CAPABILITIES: &[u8] = b"SCHILY.xattr.security.capability";

enum Addition {
    Node(NodeId),
    /// Another name for what is at this path.
    HardLink(PathBuf),
}

/// Lays a layer over `tree`. `digest` is that of the layer without its compression.
pub fn apply(blob: impl Read, digest: &str, tree: &mut Tree) -> io::Result<()> {
    let mut archive = tar::Archive::new(Hashing::new(compression::stream(BufReader::new(blob))?));
    // Whiteouts hide only what lower layers have, wherever they stand, so additions come after all.
    let mut additions = Vec::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = within_root(&entry.path()?)?;
        let name = path.file_name().unwrap_or_default().as_bytes();
        if name == OPAQUE {
            tree.remove_contents(path.parent().unwrap_or(&path));
        } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            if matches!(hidden, b"" | b"." | b"..") {
                return Err(invalid(format_args!("the whiteout {} names no file", path.display())));
            }
            tree.remove(&path.with_file_name(OsStr::from_bytes(hidden)));
        } else if let Some(addition) = read_entry(&mut entry, &path, tree)? {
            additions.push((path, addition));
        }
    }
    if digest != format!("sha256:{}", archive.into_inner().finish()?) {
        return Err(invalid(format_args!("its content does not match its digest, {digest}")));
    }
    additions.into_iter().try_for_each(|(path, addition)| match addition {
        Addition::Node(node) => tree.place(&path, node),
        Addition::HardLink(target) => tree.link(&path, &target),
    })
}

fn read_entry(
    entry: &mut Entry<impl Read>,
    path: &Path,
    tree: &mut Tree,
) -> io::Result<Option<Addition>> {
    let target = entry.link_name()?.map(PathBuf::from);
    let target = target.ok_or_else(|| invalid(format_args!("{} links to nothing", path.display())));
    let kind = match entry.header().entry_type() {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Kind::File,
        EntryType::Directory => Kind::Folder,
        EntryType::Symlink => Kind::Link(target?),
        EntryType::Fifo => Kind::Pipe,
        EntryType::Link => return Ok(Some(Addition::HardLink(within_root(&target?)?))),
        // The guest's kernel provides the devices.
        EntryType::Char | EntryType::Block | EntryType::XGlobalHeader => return Ok(None),
        _ => return Err(invalid(format_args!("{} is of an unknown kind", path.display()))),
    };
    let mut extensions = entry.pax_extensions()?.into_iter().flatten().flatten();
    if extensions.any(|extension| extension.key_bytes() == CAPABILITIES) {
        tracing::warn!("the image's file {path:?} loses its capabilities");
    }

    let header = entry.header();
    let id = |id: u64| {
        u32::try_from(id)
            .map_err(|_| invalid(format_args!("{} has no valid owner", path.display())))
    };
    let attributes = Attributes {
        permissions: (header.mode()? & 0o7777) as u16,
        uid: id(header.uid()?)?,
        gid: id(header.gid()?)?,
        modified: header.mtime()?.try_into().unwrap_or(i32::MAX),
    };
    let has_content = kind == Kind::File;
    let node = tree.add(Node { kind, attributes });
    if has_content && io::copy(entry, &mut File::create(tree.content(node))?)? != entry.size() {
        return Err(invalid(format_args!("it is cut short in {}", path.display())));
    }
    Ok(Some(Addition::Node(node)))
}

#[cfg(test)]
mod tests {
    use super::{super::store::sha256, *};

    /// A layer from lines such as `dir/`, `file`, `link -> target` and `hard = target`.
    fn layer(lines: &[&str]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for line in lines {
            let (name, kind, target) = match line.split(' ').collect::<Vec<_>>()[..] {
                [name, "->", target] => (name, EntryType::Symlink, target),
                [name, "=", target] => (name, EntryType::Link, target),
                _ if line.ends_with('/') => (*line, EntryType::Directory, ""),
                _ => (*line, EntryType::Regular, ""),
            };
            let mut header = tar::Header::new_gnu();
            // The library's setters refuse the paths that are tested here.
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(kind);
            header.set_mode(0o755);
            header.set_uid(0);
            header.set_gid(0);
            header.set_size(0);
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    /// The paths that are left after all layers.
    fn merge(layers: &[&[&str]]) -> Result<String, String> {
        let work = tempfile::tempdir().unwrap();
        let mut tree = Tree::new(work.path());
        for bytes in layers.iter().map(|lines| layer(lines)) {
            let digest = format!("sha256:{}", sha256(&bytes[..]).unwrap());
            apply(&bytes[..], &digest, &mut tree).map_err(|error| error.to_string())?;
        }
        let paths = tree.entries().skip(1).map(|(path, _)| path.display().to_string());
        Ok(paths.collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn whiteouts_hide_only_lower_layers_and_follow_no_link() {
        let lower =
            &["./", "a/old", "a/sub/old", "a.b", "gone/deep/file", "kept/file", "l -> kept"];
        let upper = &["a/new", "a/.wh..wh..opq", ".wh.gone", "l/", "l/.wh..wh..opq", "kept/"];
        assert_eq!(merge(&[lower, upper]).unwrap(), "a a/new a.b kept kept/file l");
        assert_eq!(merge(&[&["a/file"], &["a"]]).unwrap(), "a");
    }

    #[test]
    fn links_lead_into_the_image_and_not_to_the_host() {
        let lower = &["usr/lib/", "lib -> usr/lib", "usr/out -> /tmp", "usr/up -> ../lib"];
        let upper = &["/lib/a", "usr/out/b", "usr/up/c = lib/a"];
        let paths = "lib tmp tmp/b usr usr/lib usr/lib/a usr/lib/c usr/out usr/up";
        assert_eq!(merge(&[lower, upper]).unwrap(), paths);
    }

    #[test]
    fn a_layer_that_leaves_its_root_or_makes_no_sense_is_refused() {
        for (lines, reason) in [
            (&["a/../../file"][..], "outside"),
            (&["file = ../file"], "outside"),
            (&["up -> ..", "up/file"], "outside"),
            (&["a/.wh..."], "names no file"),
            (&["loop -> loop", "loop/file"], "too many links"),
            (&["file", "file/below"], "not a folder"),
            (&[". -> /tmp"], "not a folder"),
            (&["a/", "b = a"], "no file"),
        ] {
            let error = merge(&[lines]).unwrap_err();
            assert!(error.contains(reason), "{lines:?}: {error}");
        }
        let work = tempfile::tempdir().unwrap();
        let error =
            apply(&layer(&["a/"])[..], "sha256:0", &mut Tree::new(work.path())).unwrap_err();
        assert!(error.to_string().contains("does not match its digest"), "{error}");
    }
}
