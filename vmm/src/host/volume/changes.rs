//! The requests that change the folder.
//!
//! The guest must leave nothing there that gives it rights on the host: no device node, and no
//! program that runs as its owner or group.

use std::io::IoSlice;
use std::os::fd::OwnedFd;

use rustix::fs::{
    AtFlags, CWD, FallocateFlags, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps,
    UTIME_NOW, UTIME_OMIT,
};
use rustix::io::{Errno, ReadWriteFlags, Result, retry_on_intr};

use super::owners::Owner;
use super::protocol::{
    Arguments, CreateIn, EntryOut, FallocateIn, InHeader, MkdirIn, MknodIn, Name, RenameIn, Reply,
    SetattrIn, TransferIn, WRITE_FROM_CACHE, WriteOut, opcode, set,
};
use super::server::Server;
use super::tree::{Found, node_of};

const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

impl Server {
    pub fn change(&mut self, header: &InHeader, arguments: &mut Arguments) -> Result<Reply> {
        let node = header.node;
        match header.opcode {
            opcode::CREATE => self.create(header, &arguments.take()?, arguments.name()?),
            opcode::MKNOD => {
                let (MknodIn { mode, .. }, name) = (arguments.take()?, arguments.name()?);
                let kind = FileType::from_raw_mode(mode);
                if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
                    return Err(Errno::PERM);
                }
                self.make(header, name, mode, |folder| {
                    rustix::fs::mknodat(folder, name.text(), kind, permissions(mode), 0)
                })
            }
            opcode::MKDIR => {
                let (MkdirIn { mode, .. }, name) = (arguments.take()?, arguments.name()?);
                self.make(header, name, mode, |folder| {
                    rustix::fs::mkdirat(folder, name.text(), permissions(mode))
                })
            }
            opcode::SYMLINK => {
                let (name, target) = (arguments.name()?, arguments.text()?);
                self.make(header, name, 0, |folder| {
                    rustix::fs::symlinkat(target, folder, name.text())
                })
            }
            opcode::LINK => self.link(arguments.take()?, node, arguments.name()?),
            opcode::UNLINK => self.remove(node, arguments.name()?, AtFlags::empty()),
            opcode::RMDIR => self.remove(node, arguments.name()?, AtFlags::REMOVEDIR),
            opcode::RENAME => {
                let wanted = RenameIn { new_parent: arguments.take()?, ..RenameIn::default() };
                self.rename(node, &wanted, arguments)
            }
            opcode::RENAME2 => self.rename(node, &arguments.take()?, arguments),
            opcode::WRITE => self.write(node, &arguments.take()?, arguments.0),
            opcode::FALLOCATE => {
                let FallocateIn { handle, offset, length, mode, .. } = arguments.take()?;
                let mode = FallocateFlags::from_bits_retain(mode);
                rustix::fs::fallocate(self.tree.opened(node, handle)?, mode, offset, length)?;
                Ok(Reply::default())
            }
            _ => Err(Errno::NOSYS),
        }
    }

    pub fn change_attributes(&self, node: u64, file: &Found, wanted: &SetattrIn) -> Result<()> {
        let has = |bits| wanted.valid & bits != 0;
        if has(set::SIZE) && has(set::HANDLE) {
            rustix::fs::ftruncate(self.tree.opened(node, wanted.handle)?, wanted.size)?;
        } else if has(set::SIZE) {
            rustix::fs::ftruncate(open_to_write(file, OFlags::WRONLY)?, wanted.size)?;
        }
        if has(set::MODE) {
            let mode = match file.kind() {
                FileType::Symlink => return Err(Errno::OPNOTSUPP),
                FileType::Directory => Mode::from_raw_mode(wanted.mode),
                _ => permissions(wanted.mode),
            };
            rustix::fs::chmod(file.path(), mode)?;
        }
        if has(set::ATIME | set::MTIME) {
            let time = |index: usize, given, now| Timespec {
                tv_sec: wanted.seconds[index],
                tv_nsec: match (has(given), has(now)) {
                    (false, _) => UTIME_OMIT,
                    (true, true) => UTIME_NOW,
                    (true, false) => wanted.nanoseconds[index].into(),
                },
            };
            let times = Timestamps {
                last_access: time(0, set::ATIME, set::ATIME_NOW),
                last_modification: time(1, set::MTIME, set::MTIME_NOW),
            };
            rustix::fs::utimensat(CWD, file.path(), &times, AtFlags::empty())?;
        }
        Ok(())
    }

    fn create(&mut self, header: &InHeader, wanted: &CreateIn, name: Name) -> Result<Reply> {
        self.require_room()?;
        let folder = self.tree.find(header.node)?.descriptor;
        let asked = OFlags::from_bits_retain(wanted.flags);
        // With `EXCL`, a link under that name is not followed.
        let flags = asked & OFlags::RWMODE | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = match rustix::fs::openat(folder, name.text(), flags, permissions(wanted.mode)) {
            // The host was quicker, and the guest should look again.
            Err(Errno::EXIST) if !asked.contains(OFlags::EXCL) => return Err(Errno::STALE),
            other => Found::new(other?.into())?,
        };
        let opened = file.descriptor.clone();
        let entry = self.adopt(header, name, file, wanted.mode)?;
        Ok(Reply::of(entry).and(self.handle(entry.node, opened)))
    }

    /// Lets `maker` make the entry `name` in the folder of the request.
    fn make(
        &mut self,
        header: &InHeader,
        name: Name,
        mode: u32,
        maker: impl FnOnce(&OwnedFd) -> Result<()>,
    ) -> Result<Reply> {
        let folder = self.tree.find(header.node)?;
        maker(&folder.descriptor)?;
        self.adopt(header, name, folder.child(name)?, mode).map(Reply::of)
    }

    /// Gives a new file its maker as owner, and the permissions that the host's umask withheld.
    fn adopt(&mut self, header: &InHeader, name: Name, file: Found, mode: u32) -> Result<EntryOut> {
        let given = Mode::from_raw_mode(file.status.st_mode);
        if !given.contains(permissions(mode)) {
            // Some file systems have no permissions to set.
            let _ = rustix::fs::chmod(file.path(), given | permissions(mode));
        }
        let node = node_of(file.status.st_dev, file.status.st_ino);
        self.tree.renew(node);
        self.owners.set(node, Owner { uid: header.uid, gid: header.gid });
        Ok(self.entry(header.node, name, &Found::new(file.descriptor)?))
    }

    fn link(&mut self, node: u64, parent: u64, name: Name) -> Result<Reply> {
        let (file, folder) = (self.tree.find(node)?, self.tree.find(parent)?);
        // What this follows is the path in /proc, and never a link of the guest.
        let follow = AtFlags::SYMLINK_FOLLOW;
        rustix::fs::linkat(CWD, file.path(), &folder.descriptor, name.text(), follow)?;
        Ok(Reply::of(self.entry(parent, name, &folder.child(name)?)))
    }

    fn remove(&mut self, parent: u64, name: Name, flags: AtFlags) -> Result<Reply> {
        let folder = self.tree.find(parent)?;
        let file = folder.child(name)?;
        rustix::fs::unlinkat(&folder.descriptor, name.text(), flags)?;
        self.disown_if_gone(file);
        Ok(Reply::default())
    }

    fn rename(&mut self, parent: u64, wanted: &RenameIn, names: &mut Arguments) -> Result<Reply> {
        let flags = RenameFlags::from_bits_retain(wanted.flags);
        // The remaining flag would leave a device node behind.
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let (from, old) = (self.tree.find(parent)?, names.name()?);
        let (to, new) = (self.tree.find(wanted.new_parent)?, names.name()?);
        let replaced = to.child(new);
        rustix::fs::renameat_with(&from.descriptor, old.text(), &to.descriptor, new.text(), flags)?;
        self.tree.note_move(parent, &from, old);
        self.tree.note_move(wanted.new_parent, &to, new);
        if let Ok(file) = replaced {
            self.disown_if_gone(file);
        }
        Ok(Reply::default())
    }

    fn disown_if_gone(&mut self, file: Found) {
        if let Ok(status) = rustix::fs::fstat(file.descriptor)
            && status.st_nlink == 0
        {
            self.owners.forget(node_of(status.st_dev, status.st_ino));
        }
    }

    fn write(&self, node: u64, wanted: &TransferIn, data: &[u8]) -> Result<Reply> {
        let file = self.tree.opened(node, wanted.handle)?;
        let data = [IoSlice::new(data.get(..wanted.size as usize).ok_or(Errno::INVAL)?)];
        // The guest may not know yet what the host has appended.
        let is_append = OFlags::from_bits_retain(wanted.open_flags).contains(OFlags::APPEND)
            && wanted.write_flags & WRITE_FROM_CACHE == 0;
        let flags = if is_append { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        let size = retry_on_intr(|| rustix::io::pwritev2(file, &data, wanted.offset, flags))?;
        Ok(Reply::of(WriteOut { size: size as u32, padding: 0 }))
    }
}

/// Opens `file` for the guest to change. The host's kernel would let it keep its set-id bits if
/// relog runs as root.
pub(super) fn open_to_write(file: &Found, flags: OFlags) -> Result<OwnedFd> {
    let opened = file.open(flags)?;
    if Mode::from_raw_mode(file.status.st_mode).intersects(SET_ID) {
        rustix::fs::fchmod(&opened, permissions(file.status.st_mode))?;
    }
    Ok(opened)
}

/// The part of a mode that the guest may give a file.
fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode(mode).difference(SET_ID)
}
