//! Requests that Linux would never send, and changes by the host at awkward moments.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use bytemuck::{Pod, bytes_of};
use rustix::io::{Errno, Result};

use super::protocol::opcode::*;
use super::protocol::{
    Arguments, CreateIn, EntryOut, InHeader, MkdirIn, MknodIn, OutHeader, ROOT, SetattrIn, set,
};
use super::server::Server;
use crate::host::Volume;

const READ_WRITE: [u8; 4] = libc::O_RDWR.to_le_bytes();

/// A server for the folder `shared`, which has `file` and `sub`. Beside it lies `outside/secret`.
struct Rig {
    server: Server,
    home: tempfile::TempDir,
}

impl Rig {
    fn new(read_only: bool) -> Self {
        let home = tempfile::tempdir().unwrap();
        for folder in ["shared/sub", "outside"] {
            fs::create_dir_all(home.path().join(folder)).unwrap();
        }
        for file in ["shared/file", "outside/secret"] {
            fs::write(home.path().join(file), "text").unwrap();
        }
        let volume = Volume { folder: home.path().join("shared"), read_only };
        Self { server: Server::new(&volume, 2).unwrap(), home }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.home.path().join(path)
    }

    /// Sends a request, and returns the start of its answer.
    fn ask<T: Pod>(&mut self, opcode: u32, node: u64, parts: &[&[u8]]) -> Result<T> {
        let header = InHeader { opcode, node, ..InHeader::default() };
        let (head, _) = self.server.answer(&[bytes_of(&header), &parts.concat()].concat());
        let mut answer = Arguments(&head);
        match answer.take::<OutHeader>()?.error {
            0 => answer.take(),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    fn refusal(&mut self, opcode: u32, node: u64, parts: &[&[u8]]) -> Errno {
        self.ask::<()>(opcode, node, parts).expect_err("it is refused")
    }

    fn look_up(&mut self, parent: u64, name: &str) -> Result<u64> {
        self.ask(LOOKUP, parent, &[name.as_bytes(), b"\0"]).map(|entry: EntryOut| entry.node)
    }

    /// All that can change about the files in `folder`, and the folder itself.
    fn state(&self, folder: &str) -> Vec<(u64, u64, u32, i64, i64)> {
        let entries = fs::read_dir(self.path(folder)).unwrap().map(|entry| entry.unwrap().path());
        let all = entries.chain([self.path(folder)]).map(|path| path.symlink_metadata().unwrap());
        all.map(|it| (it.len(), it.nlink(), it.mode(), it.mtime(), it.mtime_nsec())).collect()
    }
}

fn setting(valid: u32, mode: u32) -> SetattrIn {
    SetattrIn { valid, mode, ..SetattrIn::default() }
}

#[test]
fn no_name_and_no_link_leads_outside() {
    let mut rig = Rig::new(false);
    let before = rig.state("outside");
    let create = CreateIn { flags: libc::O_RDWR as u32, mode: 0o644, ..CreateIn::default() };
    let absolute = format!("{}\0", rig.path("outside/secret").display());
    for name in ["..\0", ".\0", "\0", "../outside/secret\0", "sub/../../outside/new\0", &absolute] {
        let name = name.as_bytes();
        assert_eq!(rig.refusal(LOOKUP, ROOT, &[name]), Errno::INVAL);
        assert_eq!(rig.refusal(UNLINK, ROOT, &[name]), Errno::INVAL);
        assert_eq!(rig.refusal(CREATE, ROOT, &[bytes_of(&create), name]), Errno::INVAL);
        assert_eq!(rig.refusal(RENAME, ROOT, &[bytes_of(&ROOT), b"file\0", name]), Errno::INVAL);
        assert_eq!(rig.refusal(RENAME, ROOT, &[bytes_of(&ROOT), name, b"got\0"]), Errno::INVAL);
    }

    let to_folder: u64 = rig.ask(SYMLINK, ROOT, &[b"folder\0../outside\0"]).unwrap();
    assert_eq!(rig.look_up(to_folder, "secret"), Err(Errno::NOTDIR));
    assert_eq!(rig.refusal(CREATE, to_folder, &[bytes_of(&create), b"new\0"]), Errno::NOTDIR);
    assert_eq!(rig.refusal(OPENDIR, to_folder, &[&[0; 4]]), Errno::PERM);

    let to_file: u64 = rig.ask(SYMLINK, ROOT, &[b"link\0../outside/secret\0"]).unwrap();
    assert_eq!(rig.refusal(OPEN, to_file, &[&READ_WRITE]), Errno::PERM);
    assert_eq!(rig.refusal(CREATE, ROOT, &[bytes_of(&create), b"link\0"]), Errno::STALE);
    assert_eq!(rig.refusal(SETATTR, to_file, &[bytes_of(&setting(set::SIZE, 0))]), Errno::PERM);
    rig.refusal(SETATTR, to_file, &[bytes_of(&setting(set::MODE, 0o777))]);
    rig.ask::<()>(SETATTR, to_file, &[bytes_of(&setting(set::MTIME, 0))]).unwrap();
    assert_eq!(rig.ask(LINK, ROOT, &[bytes_of(&to_file), b"again\0"]), Ok(to_file));
    assert_eq!(rig.state("outside"), before);
}

#[test]
fn a_folder_that_is_moved_out_or_swapped_for_a_link_is_lost_to_the_guest() {
    let mut rig = Rig::new(false);
    let sub = rig.look_up(ROOT, "sub").unwrap();
    let mkdir = MkdirIn { mode: 0o755, umask: 0 };
    let inner: u64 = rig.ask(MKDIR, sub, &[bytes_of(&mkdir), b"inner\0"]).unwrap();
    rig.ask::<()>(RENAME, ROOT, &[bytes_of(&ROOT), b"sub\0moved\0"]).unwrap();
    rig.ask::<()>(OPENDIR, inner, &[&[0; 4]]).unwrap();

    fs::rename(rig.path("shared/moved"), rig.path("outside/moved")).unwrap();
    assert_eq!(rig.look_up(sub, "inner"), Err(Errno::STALE));
    symlink("../outside/moved", rig.path("shared/moved")).unwrap();
    assert_eq!(rig.look_up(sub, "inner"), Err(Errno::STALE));
    assert_eq!(rig.refusal(MKDIR, inner, &[bytes_of(&mkdir), b"new\0"]), Errno::STALE);
}

#[test]
fn the_guest_leaves_no_device_and_no_set_id_program() {
    let mut rig = Rig::new(false);
    let device = MknodIn { mode: libc::S_IFCHR | 0o666, ..MknodIn::default() };
    assert_eq!(rig.refusal(MKNOD, ROOT, &[bytes_of(&device), b"new\0"]), Errno::PERM);
    let pipe = MknodIn { mode: libc::S_IFIFO | 0o666, ..MknodIn::default() };
    let pipe: u64 = rig.ask(MKNOD, ROOT, &[bytes_of(&pipe), b"pipe\0"]).unwrap();
    assert_eq!(rig.refusal(OPEN, pipe, &[&[0; 4]]), Errno::PERM);

    let (file, path) = (rig.look_up(ROOT, "file").unwrap(), rig.path("shared/file"));
    rig.ask::<()>(SETATTR, file, &[bytes_of(&setting(set::MODE, 0o6755))]).unwrap();
    assert_eq!(path.metadata().unwrap().mode() & 0o7777, 0o755);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o4755)).unwrap();
    rig.ask::<()>(OPEN, file, &[&READ_WRITE]).unwrap();
    assert_eq!(path.metadata().unwrap().mode() & 0o7777, 0o755);
}

#[test]
fn open_files_are_limited() {
    let mut rig = Rig::new(false);
    let file = rig.look_up(ROOT, "file").unwrap();
    let handles = [(); 2].map(|()| rig.ask::<u64>(OPEN, file, &[&[0; 4]]).unwrap());
    assert_eq!(rig.refusal(OPEN, file, &[&[0; 4]]), Errno::NFILE);
    rig.ask::<()>(RELEASE, file, &[bytes_of(&handles[0])]).unwrap();
    rig.ask::<()>(OPEN, file, &[&[0; 4]]).unwrap();
}

#[test]
fn no_request_changes_a_read_only_folder_or_causes_a_panic() {
    let mut rig = Rig::new(true);
    let before = rig.state("shared");
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let file = rig.look_up(ROOT, "file").unwrap();
        let words =
            [0, 1, 2, 3, 0o102, 0o1000, file, u64::MAX, u64::from_le_bytes(*b"file\0a\0\0")];
        let words: Vec<_> = (0..random.usize(..14)).flat_map(|_| random.choice(words)).collect();
        let node = if random.bool() { ROOT } else { file };
        let _ = rig.ask::<()>(random.u32(..54), node, &[bytemuck::cast_slice(&words)]);
    }
    assert_eq!(rig.state("shared"), before);
    let file = rig.look_up(ROOT, "file").unwrap();
    rig.ask::<()>(DESTROY, ROOT, &[]).unwrap();
    assert_eq!(rig.look_up(ROOT, "file"), Ok(file));
    assert_eq!(rig.refusal(OPEN, file, &[&READ_WRITE]), Errno::ROFS);
}
