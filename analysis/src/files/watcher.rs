//! Turns what the kernel does into notes on files.
//!
//! The private methods return `None` when a call is about no stored file, or cannot be read.

use std::collections::BTreeMap;
use std::ops::Range;

use relog_cpu::PAGE_SIZE;
use relog_introspect::Text;
use relog_introspect::io::{Actor, Dentry, File, Inode, KernelCall, Mount, Piece, Request};
use relog_replay::Stop;
use rustc_hash::FxHashMap;

use super::mapped::{MappedStores, StoreObserver};
use super::table::{FileId, FileTable};
use super::{FileChange, FileEvent};
use crate::io::{Seen, Watch};

const PAGE: u64 = PAGE_SIZE as u64;

/// Something that is true of a file at the present stop.
#[derive(Debug)]
pub(crate) enum Note {
    /// It has this name from now on.
    Named(FileId, Text, Naming),
    /// It no longer has this name.
    Unnamed(FileId, Text, Unnaming),
    /// These bytes may be about to change.
    WillChange(FileId, Range<u64>),
    /// They have changed.
    Changed(FileId, Range<u64>, NewBytes),
    /// They are about to leave the page cache.
    Evicting(FileId, Range<u64>),
    /// The bytes from this offset were read into a process's memory, around the page cache.
    ReadDirectly(FileId, u64, Vec<Piece>),
    /// For the listing.
    Event(FileEvent),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Naming {
    /// It had the name before the recording showed that.
    Found,
    Given,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unnaming {
    Deleted,
    Renamed,
}

/// Where the bytes are that a change has put in a file.
#[derive(Debug)]
pub(crate) enum NewBytes {
    /// In the page cache.
    Cached(Vec<Piece>),
    /// In the page cache, where a process has been storing.
    Mapped(Vec<Piece>),
    /// In the memory of the process that wrote them around the page cache.
    Direct(Vec<Piece>),
    /// Nowhere, as they are zeros or lie past the end.
    Zeros,
    /// Only on the disk.
    Unknown,
}

impl Note {
    pub fn into_event(self) -> Option<FileEvent> {
        match self {
            Self::Event(event) => Some(event),
            _ => None,
        }
    }
}

pub(crate) struct FileWatcher {
    pub table: FileTable,
    notes: Vec<Note>,
    /// Until the first program runs, the kernel is unpacking the files that the guest starts with.
    pub is_booting: bool,
    /// The mount that each process last chose to change names in.
    mounts: FxHashMap<u32, Mount>,
    stores: MappedStores,
    /// The offsets of the pages that are being stored to, with who does that.
    stored_to: BTreeMap<(FileId, u64), Actor>,
}

impl FileWatcher {
    pub fn new(watch: &Watch) -> Self {
        Self {
            table: FileTable::default(),
            notes: Vec::new(),
            is_booting: watch.replay.processes().processes().is_empty(),
            mounts: FxHashMap::default(),
            stores: MappedStores::default(),
            stored_to: BTreeMap::new(),
        }
    }

    /// Like [`Watch::next`]. Take the notes before going on.
    pub fn next(&mut self, watch: &mut Watch) -> relog_replay::Result<Seen> {
        let profile = watch.profile.clone();
        let seen =
            watch.next(&mut StoreObserver { profile: &profile, stores: &mut self.stores })?;
        match &seen {
            Seen::Call(call) => drop(self.begin(watch, call)),
            Seen::Return(call, result) => drop(self.finish(watch, call, *result)),
            Seen::Stop(Stop::Stopped) => drop(self.begin_stores(watch)),
            Seen::Stop(Stop::Entering(_) | Stop::Gap(_) | Stop::Time | Stop::End) => {
                self.end_stores(watch)
            }
            Seen::Stop(Stop::Returned) => {
                self.is_booting = false;
                self.end_stores(watch);
            }
            Seen::Stop(Stop::Stitched) => self.table.cross_gap(),
            Seen::Stop(_) => {}
        }
        Ok(seen)
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        std::mem::take(&mut self.notes)
    }

    fn begin(&mut self, watch: &Watch, call: &KernelCall) -> Option<()> {
        let view = watch.view();
        match *call {
            KernelCall::Opens(open) => self.open(watch, open)?,
            KernelCall::Uses(open) => drop(self.opened(watch, open)),
            KernelCall::ChoosesMount(mount) => drop(self.mounts.insert(view.actor()?.pid, mount)),
            KernelCall::Writes(ref request) => {
                let file = self.opened(watch, request.file)?;
                self.notes.push(Note::WillChange(file, request.bytes.clone()));
            }
            KernelCall::Clones(open, start)
            | KernelCall::Allocates(open, _, Range { start, .. }) => {
                let file = self.opened(watch, open)?;
                self.notes.push(Note::WillChange(file, start..u64::MAX));
            }
            KernelCall::Resizes(name, open, size) => {
                let (file, _) = self.resolve(watch, name, open)?;
                self.notes.push(Note::WillChange(file, size..u64::MAX));
            }
            KernelCall::Unlinks(name) => {
                let (file, path) = self.resolve(watch, name, None)?;
                self.unname(file, &path, Unnaming::Deleted);
                self.report(watch, path, FileChange::Delete);
            }
            KernelCall::Moves(from, to) => {
                if let Some((replaced, path)) = self.resolve(watch, to, None) {
                    self.unname(replaced, &path, Unnaming::Deleted);
                }
                self.rename(watch, &[(from, to)]);
            }
            KernelCall::Exchanges(one, other) => self.rename(watch, &[(one, other), (other, one)]),
            KernelCall::Evicts(ref folios) => {
                for (inode, pages) in folios {
                    let bytes = pages.start * PAGE..pages.end * PAGE;
                    self.notes
                        .extend(self.table.find(inode).map(|file| Note::Evicting(file, bytes)));
                }
            }
            _ => {}
        }
        Some(())
    }

    fn finish(&mut self, watch: &Watch, call: &KernelCall, result: i64) -> Option<()> {
        let (view, succeeded) = (watch.view(), result as i32 == 0);
        match *call {
            KernelCall::Writes(ref request) => self.write(watch, request, result)?,
            KernelCall::ReadsDirectly(ref request) if result != Request::QUEUED => {
                let (file, bytes) =
                    (self.table.find(&request.inode)?, view.bytes_moved(request, result)?);
                let pieces = view.pieces(&request.buffers, bytes.end - bytes.start)?;
                self.notes.push(Note::ReadDirectly(file, bytes.start, pieces));
            }
            KernelCall::Clones(open, start) if result > 0 => {
                let bytes = start..start.saturating_add(result as u64).min(view.inode(open)?.size);
                let file = self.opened(watch, open)?;
                self.change(watch, file, view.path(open), bytes, NewBytes::Unknown);
            }
            KernelCall::Resizes(name, open, _) if succeeded => {
                let (file, path) = self.resolve(watch, name, open)?;
                self.resize(watch, file, path, view.inode_named(name)?.size);
            }
            KernelCall::Allocates(open, mode, ref bytes) if succeeded => {
                self.allocate(watch, open, mode, bytes.clone())?;
            }
            KernelCall::Links(old, new) if succeeded => {
                let (inode, path) = (view.inode_named(old)?, self.path_of(watch, new)?);
                let file =
                    self.table.find(&inode).or_else(|| Some(self.resolve(watch, old, None)?.0))?;
                self.name(file, &path, Naming::Given);
                self.report(watch, path, FileChange::Create);
            }
            _ => {}
        }
        Some(())
    }

    fn open(&mut self, watch: &Watch, open: File) -> Option<()> {
        let view = watch.view();
        let (inode, path) = (view.inode(open)?, view.path(open)?);
        if !view.is_new(open) {
            let file = self.meet(inode, &path);
            // A file in a shared folder can have changed without the guest.
            self.table.get_mut(file).inode.size = inode.size;
            return Some(());
        }
        let file = self.table.add(inode);
        self.name(file, &path, if self.is_booting { Naming::Found } else { Naming::Given });
        self.report(watch, path, FileChange::Create);
        Some(())
    }

    /// The file that is open, which may have been so since before the recording.
    fn opened(&mut self, watch: &Watch, open: File) -> Option<FileId> {
        let view = watch.view();
        let inode = view.inode(open)?;
        let unnamed = || format!("(inode {})", inode.key.number).as_str().into();
        Some(
            self.table
                .find(&inode)
                .unwrap_or_else(|| self.meet(inode, &view.path(open).unwrap_or_else(unnamed))),
        )
    }

    /// The file that a name stands for, and its path. Without an `open` file, the name must be in
    /// the mount that the process has chosen.
    fn resolve(
        &mut self,
        watch: &Watch,
        name: Dentry,
        open: Option<File>,
    ) -> Option<(FileId, Text)> {
        let inode = watch.view().inode_named(name)?;
        let path =
            open.map_or_else(|| self.path_of(watch, name), |open| watch.view().path(open))?;
        Some((self.meet(inode, &path), path))
    }

    fn path_of(&self, watch: &Watch, name: Dentry) -> Option<Text> {
        let view = watch.view();
        view.path_within(*self.mounts.get(&view.actor()?.pid)?, name)
    }

    /// The file with this inode, which was reached through `path`.
    fn meet(&mut self, inode: Inode, path: &Text) -> FileId {
        let known = self.table.find(&inode);
        let file = known.unwrap_or_else(|| self.table.add(inode));
        self.table.get_mut(file).inode.cache = inode.cache;
        if known.is_none() || !inode.is_deleted && self.table.named(path) != Some(file) {
            self.name(file, path, Naming::Found);
        }
        file
    }

    fn name(&mut self, file: FileId, path: &Text, naming: Naming) {
        self.table.add_name(file, path);
        self.notes.push(Note::Named(file, path.clone(), naming));
    }

    fn unname(&mut self, file: FileId, path: &Text, unnaming: Unnaming) {
        self.table.remove_name(path);
        self.notes.push(Note::Unnamed(file, path.clone(), unnaming));
    }

    /// Moves files or folders from one name to another, all at once.
    fn rename(&mut self, watch: &Watch, moves: &[(Dentry, Dentry)]) {
        let mut new_names = Vec::new();
        for &(from, to) in moves {
            let Some((old, new)) = self.path_of(watch, from).zip(self.path_of(watch, to)) else {
                continue;
            };
            let moved = match self.resolve(watch, from, None) {
                Some((file, path)) => vec![(path, file)],
                None if watch.view().is_folder(from) => self.table.within(&old),
                None => continue,
            };
            for (path, file) in moved {
                self.unname(file, &path, Unnaming::Renamed);
                new_names.push((file, Text([&new.0[..], &path.0[old.0.len()..]].concat())));
            }
            self.report(watch, new, FileChange::Rename(old));
        }
        new_names.iter().for_each(|(file, path)| self.name(*file, path, Naming::Given));
    }

    fn write(&mut self, watch: &Watch, request: &Request, result: i64) -> Option<()> {
        let view = watch.view();
        let (file, bytes) = (self.table.find(&request.inode)?, view.bytes_moved(request, result)?);
        let cached =
            || view.cached_pieces(request.inode.cache, bytes.clone()).map(NewBytes::Cached);
        let given = || view.pieces(&request.buffers, bytes.end - bytes.start).map(NewBytes::Direct);
        let new = if view.is_direct(request.file) { given() } else { cached().or_else(given) };
        self.change(watch, file, view.path(request.file), bytes, new.unwrap_or(NewBytes::Unknown));
        Some(())
    }

    fn allocate(&mut self, watch: &Watch, open: File, mode: i32, bytes: Range<u64>) -> Option<()> {
        let view = watch.view();
        let (file, path, size) =
            (self.opened(watch, open)?, view.path(open)?, view.inode(open)?.size);
        if size != self.table.get(file).inode.size {
            self.resize(watch, file, path.clone(), size);
        }
        if mode & (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE) != 0 {
            self.change(watch, file, Some(path), bytes.start..bytes.end.min(size), NewBytes::Zeros);
        } else if mode & (libc::FALLOC_FL_COLLAPSE_RANGE | libc::FALLOC_FL_INSERT_RANGE) != 0 {
            self.change(watch, file, Some(path), bytes.start..size, NewBytes::Unknown);
        }
        Some(())
    }

    fn change(
        &mut self,
        watch: &Watch,
        file: FileId,
        path: Option<Text>,
        bytes: Range<u64>,
        new: NewBytes,
    ) {
        if bytes.is_empty() {
            return;
        }
        let known = self.table.get_mut(file);
        if known.inode.size < bytes.start {
            self.notes.push(Note::Changed(file, known.inode.size..bytes.start, NewBytes::Zeros));
        }
        known.inode.size = known.inode.size.max(bytes.end);
        let path = path.unwrap_or_else(|| known.path.clone());
        self.notes.push(Note::Changed(file, bytes.clone(), new));
        self.report(watch, path, FileChange::Write(bytes));
    }

    fn resize(&mut self, watch: &Watch, file: FileId, path: Text, size: u64) {
        let old = std::mem::replace(&mut self.table.get_mut(file).inode.size, size);
        self.notes.push(Note::Changed(file, old.min(size)..u64::MAX, NewBytes::Zeros));
        self.report(watch, path, FileChange::Truncate(size));
    }

    fn report(&mut self, watch: &Watch, path: Text, change: FileChange) {
        let by = watch.view().actor().filter(|_| !self.is_booting);
        self.notes.extend(
            by.map(|by| Note::Event(FileEvent { path, change, at: watch.replay.now(), by })),
        );
    }

    /// Lets a process store to the page that it was stopped at.
    fn begin_stores(&mut self, watch: &Watch) -> Option<()> {
        let (frame, address) = self.stores.stopped.take()?;
        self.stores.allowed.insert(frame);
        let view = watch.view();
        let (inode, offset) = view.file_in(frame)?;
        let file = self.table.find(&inode).or_else(|| {
            let mapping = watch.replay.processes().last_running()?.mapping_at(address.0)?;
            Some(self.meet(inode, &mapping.path))
        })?;
        self.stored_to.insert((file, offset), view.actor()?);
        self.notes.push(Note::WillChange(file, offset..offset + PAGE));
        Some(())
    }

    /// Reports the stores so far, and makes the next ones stop again.
    fn end_stores(&mut self, watch: &mut Watch) {
        self.stores
            .allowed
            .drain()
            .for_each(|frame| watch.replay.cpu_mut().memory_mut().evict(frame));
        for ((file, offset), by) in std::mem::take(&mut self.stored_to) {
            let known = self.table.get(file);
            let bytes = offset..known.inode.size.min(offset + PAGE);
            if bytes.is_empty() {
                continue;
            }
            let pieces = watch.view().cached_pieces(known.inode.cache, bytes.clone());
            let new = pieces.map_or(NewBytes::Unknown, NewBytes::Mapped);
            let (path, at) = (known.path.clone(), watch.replay.now());
            self.notes.push(Note::Changed(file, bytes.clone(), new));
            self.notes.push(Note::Event(FileEvent {
                path,
                change: FileChange::Write(bytes),
                at,
                by,
            }));
        }
    }
}
