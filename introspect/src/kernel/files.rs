//! `struct file`: its path, and the build id in its first page.

use object::LittleEndian;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::{FileHeader, ProgramHeader};
use relog_cpu::{Frame, Page};

use super::{Kernel, Task, field};
use crate::Text;

const PATH_MAX: usize = 4096;
const NAME_MAX: u32 = 255;
const LONGEST_BUILD_ID: usize = 64;
/// Where the `struct page`s are if the kernel cannot move them.
const DEFAULT_VMEMMAP: u64 = 0xffff_ea00_0000_0000;
/// The low bits of an xarray entry that is a node of the tree, not a page.
pub(super) const XARRAY_NODE: u64 = 2;

impl Kernel<'_> {
    /// A `struct path`, as its `vfsmount` and its `dentry`.
    pub(super) fn location(&self, path: u64) -> Option<(u64, u64)> {
        Some((self.pointer(path, self.at.path_mount)?, self.pointer(path, self.at.path_dentry)?))
    }

    /// The file's absolute path, from the root directory that `task` has.
    pub(super) fn path(&self, file: u64, task: Task) -> Option<Text> {
        let (vfsmount, dentry) = self.location(field(file, self.at.file_path))?;
        self.path_at(vfsmount, dentry, task)
    }

    /// The same for a name within a mount.
    pub(super) fn path_at(&self, mut vfsmount: u64, mut dentry: u64, task: Task) -> Option<Text> {
        let at = self.at;
        let root =
            self.pointer(task.0, at.task_fs).and_then(|fs| self.location(field(fs, at.fs_root)));
        let mut path = Vec::new();
        for _ in 0..PATH_MAX {
            if root == Some((vfsmount, dentry)) || path.len() > PATH_MAX {
                break;
            }
            let (next_vfsmount, next_dentry) = if dentry == self.u64(vfsmount, at.vfsmount_root)? {
                let mount = vfsmount.wrapping_sub(at.mount_vfsmount.into());
                let parent = self.u64(mount, at.mount_parent)?;
                (field(parent, at.mount_vfsmount), self.u64(mount, at.mount_point)?)
            } else {
                let mut part =
                    vec![b'/'; 1 + self.u32(dentry, at.dentry_name_length)?.min(NAME_MAX) as usize];
                self.read(self.u64(dentry, at.dentry_name)?, &mut part[1..])?;
                path.splice(..0, part);
                (vfsmount, self.u64(dentry, at.dentry_parent)?)
            };
            // The topmost mount is its own parent, and so is a file without a folder, like a memfd.
            if (next_vfsmount, next_dentry) == (vfsmount, dentry) {
                break;
            }
            (vfsmount, dentry) = (next_vfsmount, next_dentry);
        }
        Some(Text(path))
    }

    /// Looks in the page cache, because a new mapping has no pages yet. Whoever maps an ELF file
    /// has just read its header, and linkers put the note right behind that.
    pub(super) fn build_id(&self, file: u64) -> Option<Vec<u8>> {
        let page = &self.first_page(file)?[..];
        let header = FileHeader64::<LittleEndian>::parse(page).ok()?;
        header.program_headers(LittleEndian, page).ok()?.iter().find_map(|segment| {
            let notes = segment.notes(LittleEndian, page).ok()??;
            let note = notes.map_while(Result::ok).find(|note| {
                note.name() == ELF_NOTE_GNU && note.n_type(LittleEndian) == NT_GNU_BUILD_ID
            })?;
            (note.desc().len() <= LONGEST_BUILD_ID).then(|| note.desc().to_vec())
        })
    }

    fn first_page(&self, file: u64) -> Option<&Page> {
        let mut entry =
            self.pointer(self.pointer(file, self.at.file_mapping)?, self.at.cache_pages)?;
        while entry & 3 == XARRAY_NODE {
            entry = self.pointer(entry - XARRAY_NODE, self.at.xarray_slots)?;
        }
        self.ram.page(self.frame_of(entry)?)
    }

    fn vmemmap(&self) -> Option<u64> {
        self.profile.variables.vmemmap_base.map_or(Some(DEFAULT_VMEMMAP), |at| self.u64(at, 0))
    }

    /// The frame that a `struct page` describes.
    pub(super) fn frame_of(&self, page: u64) -> Option<Frame> {
        let distance = page.checked_sub(self.vmemmap()?)?;
        distance.checked_div(self.profile.page_struct_size.into())?.try_into().ok().map(Frame)
    }

    /// The `struct page` of a frame.
    pub(super) fn page_of(&self, frame: Frame) -> Option<u64> {
        self.vmemmap()?.checked_add(u64::from(frame.0) * u64::from(self.profile.page_struct_size))
    }
}
