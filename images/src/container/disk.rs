//! Writes a tree as an ext4 image with the right owners, without root.
//!
//! mke2fs copies a folder, and an ordinary user cannot give its files away or make them unreadable.
//! So the folder holds plain files of that user, each with the number of its node for a modification
//! time. That number finds its inode in the image, which then gets the real attributes. The image
//! has no checksums on inodes. Its layout is in the kernel's Documentation/filesystems/ext4.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, symlink},
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps, mkfifoat, utimensat};

use super::tree::{Attributes, Kind, NodeId, Tree};
use crate::{
    error::{At, Result},
    rootfs::{self, BLOCK_SIZE},
};

/// Where the superblock is, and its fields.
mod superblock {
    pub const START: u64 = 1024;
    pub const INODES: usize = 0;
    pub const INODES_PER_GROUP: usize = 0x28;
    pub const INODE_SIZE: usize = 0x58;
    pub const DESCRIPTOR_SIZE: usize = 0xfe;
    pub const SMALLEST_DESCRIPTOR: u16 = 32;
}

/// Where a group's descriptor has the first block of its inodes.
const INODE_TABLE: u64 = 8;

/// The fields of an inode.
mod inode {
    pub const MODE: usize = 0;
    pub const UID_HALVES: [usize; 2] = [2, 0x78];
    pub const GID_HALVES: [usize; 2] = [0x18, 0x7a];
    pub const MODIFIED: usize = 0x10;
    pub const KIND_BITS: u16 = 0o170_000;
    /// The root is inode 2, and they count from 1.
    pub const ROOT_INDEX: usize = 1;
}

/// Makes `image`, by way of the new folder `staging`. This uses up the tree's contents.
pub fn write(tree: &Tree, staging: &Path, image: &Path) -> Result<()> {
    let mut first_names = HashMap::new();
    for (path, node) in tree.entries() {
        let path = staging.join(path);
        stage(tree, node, &path, &mut first_names).at("create", &path)?;
    }
    // Only now, since making a file changes its folder's time.
    for (&node, path) in &first_names {
        mark(path, node).at("write to", path)?;
    }
    rootfs::make_plain(staging, image)?;
    set_attributes(tree, image).at("set the owners in", image)
}

fn stage(
    tree: &Tree,
    node: NodeId,
    path: &Path,
    first_names: &mut HashMap<NodeId, PathBuf>,
) -> io::Result<()> {
    if let Some(first) = first_names.get(&node) {
        return fs::hard_link(first, path);
    }
    first_names.insert(node, path.into());
    match &tree.node(node).kind {
        Kind::Folder => fs::create_dir(path),
        Kind::File => fs::rename(tree.content(node), path),
        Kind::Link(target) => symlink(target, path),
        Kind::Pipe => Ok(mkfifoat(CWD, path, Mode::RUSR)?),
    }
}

/// The time that stands for a node. An inode that is not in use has 0.
fn mark_of(node: NodeId) -> u32 {
    node.0 as u32 + 1
}

fn mark(path: &Path, node: NodeId) -> io::Result<()> {
    let time = Timespec { tv_sec: mark_of(node).into(), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn set_attributes(tree: &Tree, image: &Path) -> io::Result<()> {
    let image = File::options().read(true).write(true).open(image)?;
    let read = |at: u64, length: usize| {
        let mut bytes = vec![0; length];
        image.read_exact_at(&mut bytes, at).map(|()| bytes)
    };
    let header = read(superblock::START, 1024)?;
    let per_group = u32_at(&header, superblock::INODES_PER_GROUP);
    let inode_size = usize::from(u16_at(&header, superblock::INODE_SIZE));
    let descriptor_size =
        u16_at(&header, superblock::DESCRIPTOR_SIZE).max(superblock::SMALLEST_DESCRIPTOR);

    let nodes: HashMap<_, _> = tree.entries().map(|(_, node)| (mark_of(node), node)).collect();
    let root = tree.entries().next().map(|(_, node)| node);
    let mut missing: HashSet<_> = nodes.values().collect();
    for group in 0..u64::from(u32_at(&header, superblock::INODES) / per_group) {
        let descriptor = BLOCK_SIZE + group * u64::from(descriptor_size);
        let start = u64::from(u32_at(&read(descriptor + INODE_TABLE, 4)?, 0)) * BLOCK_SIZE;
        let mut table = read(start, per_group as usize * inode_size)?;
        // mke2fs fills the groups in order.
        if table.iter().all(|&byte| byte == 0) {
            break;
        }
        for (index, inode) in table.chunks_exact_mut(inode_size).enumerate() {
            let marked = nodes.get(&u32_at(inode, inode::MODIFIED)).copied();
            // mke2fs makes the root itself.
            let node = if (group, index) == (0, inode::ROOT_INDEX) { root } else { marked };
            if let Some(node) = node {
                patch(inode, tree.node(node).attributes);
                missing.remove(&node);
            }
        }
        image.write_all_at(&table, start)?;
    }
    match missing.len() {
        0 => Ok(()),
        count => Err(io::Error::other(format!("mke2fs did not keep the times of {count} files"))),
    }
}

fn patch(inode: &mut [u8], Attributes { permissions, uid, gid, modified }: Attributes) {
    let mode = u16_at(inode, inode::MODE) & inode::KIND_BITS | permissions;
    let mut put = |at: usize, bytes: &[u8]| inode[at..][..bytes.len()].copy_from_slice(bytes);
    put(inode::MODE, &mode.to_le_bytes());
    put(inode::MODIFIED, &modified.to_le_bytes());
    for ([low, high], id) in [(inode::UID_HALVES, uid), (inode::GID_HALVES, gid)] {
        put(low, &id.to_le_bytes()[..2]);
        put(high, &id.to_le_bytes()[2..]);
    }
}

fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from(u16_at(bytes, at)) | u32::from(u16_at(bytes, at + 2)) << 16
}
