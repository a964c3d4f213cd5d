//! Getting back one version of one file, in a single replay.
//!
//! Any file may yet be renamed to the path in question, so what leaves the page cache is saved for
//! all. At the instant in question the file's contents are *frozen*. Bytes that are missing then can
//! still be learnt from a later read, as long as nothing has changed them.

use std::io;
use std::ops::Range;

use rangemap::RangeSet;
use relog_cpu::PAGE_SIZE;
use relog_introspect::Text;
use relog_introspect::io::{Hook, Piece};
use relog_recording::Reader;
use relog_replay::{Moment, Position, Replay, Seconds, Stop, Timestamp, check_position, kept_time};
use rustc_hash::FxHashMap;

use super::table::{FileId, FileTable};
use super::watcher::{Naming, NewBytes, Unnaming};
use super::{Contents, FileWatcher, Note};
use crate::io::{IoError, Progress, Seen, Watch};

const PAGE: u64 = PAGE_SIZE as u64;
/// A message suggests at most this many paths.
const SUGGESTIONS: usize = 10;

/// Why a file did not come back. The messages read well after the recording's name.
#[derive(Debug, thiserror::Error)]
pub enum RecallError {
    /// The replay failed, or shows no files.
    #[error(transparent)]
    Io(#[from] IoError),
    /// The guest never used the path.
    #[error(
        "its guest used no file {path}; paths are absolute and have no symbolic links, as in: {others}"
    )]
    Unknown {
        /// The path.
        path: Text,
        /// Some that it did use.
        others: String,
    },
    /// The file got its name after the instant in question.
    #[error("{path} was not there yet; it is from {} on, at {}", .at.position, Seconds(.at.time))]
    NotYet {
        /// The path.
        path: Text,
        /// When it got its name.
        at: Timestamp,
    },
    /// The file lost its name before the instant in question, or was last seen before a gap.
    #[error("{path} was last there at {}, at {}; leave out --at for that version", .at.position, Seconds(.at.time))]
    Gone {
        /// The path.
        path: Text,
        /// When it was last there.
        at: Timestamp,
    },
    /// The temporary file failed.
    #[error("keeping its bytes in a temporary file: {0}; TMPDIR chooses the folder")]
    Spill(#[from] io::Error),
}

impl From<relog_replay::Error> for RecallError {
    fn from(error: relog_replay::Error) -> Self {
        Self::Io(error.into())
    }
}

/// What the file at `path` held once everything at `at` had happened, or else its last version.
pub fn recall(
    recording: &Reader,
    path: &Text,
    at: Option<Moment>,
    progress: Progress,
) -> Result<Contents, RecallError> {
    let mut watch = Watch::new(Replay::open(recording, 0)?, Hook::is_for_files)?;
    let mut files = FileWatcher::new(&watch);
    let mut recall = Recall::new(&mut watch.replay, path, at)?;
    while !recall.is_done() {
        let seen = files.next(&mut watch)?;
        let notes = files.take_notes();
        recall.see(&watch, &files.table, &notes, &seen)?;
        progress(watch.replay.time());
    }
    Ok(recall.finish(&files.table)?.contents)
}

/// A file as it was at one instant.
pub(crate) struct Version {
    pub file: FileId,
    pub at: Position,
    pub contents: Contents,
    /// The missing bytes that nothing has changed since.
    learnable: RangeSet<u64>,
}

/// What has become of the last file to have the path.
enum Holder {
    None,
    Named(FileId),
    /// It was deleted, and last changed at this time. It can be written as long as it is open.
    Deleted(FileId, Timestamp),
    /// It was renamed at this time, or a gap began.
    Left(Timestamp),
}

pub(crate) struct Recall {
    path: Text,
    at: Option<Moment>,
    /// Where `at` has come.
    reached: Option<Position>,
    has_ended: bool,
    holder: Holder,
    /// What is known of each file besides its page cache.
    saved: FxHashMap<FileId, Contents>,
    /// Has the storage that all contents share.
    storage: Contents,
    frozen: Option<Version>,
}

impl Recall {
    /// Sets the replay's alarm, which must be left to this.
    pub fn new(replay: &mut Replay, path: &Text, at: Option<Moment>) -> relog_replay::Result<Self> {
        replay.stop_at(Self::alarm(replay.recording(), at)?);
        Ok(Self {
            path: path.clone(),
            at,
            reached: None,
            has_ended: false,
            holder: Holder::None,
            saved: FxHashMap::default(),
            storage: Contents::default(),
            frozen: None,
        })
    }

    /// The alarm that rings once everything at `at` has happened.
    pub fn alarm(recording: &Reader, at: Option<Moment>) -> relog_replay::Result<Option<Moment>> {
        let alarm = at.map(|at| match at {
            Moment::Time(time) => kept_time(time, &recording.summary().intervals)
                .map(|time| Moment::Time(time.saturating_add(1))),
            Moment::Position(position) => check_position(recording, position).map(|()| at),
        });
        alarm.transpose()
    }

    /// Whether the rest of the recording can add nothing.
    pub fn is_done(&self) -> bool {
        let is_whole = self.frozen.as_ref().is_some_and(|version| version.learnable.is_empty());
        self.has_ended || self.reached.is_some() && is_whole
    }

    pub fn finish(self, table: &FileTable) -> Result<Version, RecallError> {
        let path = self.path;
        self.frozen.ok_or_else(|| RecallError::Unknown { others: suggestions(table, &path), path })
    }

    /// Takes in a stop and its notes.
    pub fn see(
        &mut self,
        watch: &Watch,
        table: &FileTable,
        notes: &[Note],
        seen: &Seen,
    ) -> Result<(), RecallError> {
        if self.is_done() {
            return Ok(());
        }
        for note in notes {
            self.update_frozen(watch, table, note)?;
            match self.reached {
                None => self.follow(watch, table, note)?,
                Some(reached) if self.frozen.is_none() => {
                    self.find_late(watch, table, note, reached)?
                }
                Some(_) => {}
            }
        }
        match seen {
            Seen::Stop(Stop::Time) => self.reach(watch, table),
            Seen::Stop(Stop::Gap(_)) => self.cross_gap(watch, table),
            Seen::Stop(Stop::End) => self.end(watch, table),
            _ => Ok(()),
        }
    }

    /// Keeps up with the files before the instant in question.
    fn follow(&mut self, watch: &Watch, table: &FileTable, note: &Note) -> io::Result<()> {
        let now = watch.replay.now();
        match *note {
            Note::Named(file, ref path, _) if *path == self.path => {
                (self.holder, self.frozen) = (Holder::Named(file), None);
            }
            Note::Unnamed(file, ref path, Unnaming::Deleted) if *path == self.path => {
                self.holder = Holder::Deleted(file, now);
            }
            Note::Unnamed(file, ref path, Unnaming::Renamed) if *path == self.path => {
                self.freeze(watch, table, file)?;
                self.holder = Holder::Left(now);
            }
            Note::Changed(file, ref bytes, ref new) => {
                if matches!(self.holder, Holder::Deleted(deleted, _) if deleted == file) {
                    self.holder = Holder::Deleted(file, now);
                }
                let saved = self.saved(file);
                saved.forget(bytes.clone());
                match new {
                    NewBytes::Zeros => saved.zero(bytes.clone()),
                    NewBytes::Direct(pieces) => saved.learn(&watch.replay, bytes.start, pieces)?,
                    NewBytes::Cached(pieces) if !is_cached_whole(watch, table, file, bytes) => {
                        saved.learn(&watch.replay, bytes.start, pieces)?;
                    }
                    NewBytes::Cached(_) | NewBytes::Mapped(..) | NewBytes::Unknown => {}
                }
            }
            Note::Evicting(file, ref bytes) if self.may_be_wanted(watch, table, file) => {
                let saved = self.saved(file);
                for bytes in saved.missing(bytes) {
                    learn_cached(watch, table, file, bytes, saved)?;
                }
            }
            Note::ReadDirectly(file, offset, ref pieces) => {
                let saved = self.saved(file);
                if !saved.missing(&(offset..offset + length(pieces))).is_empty() {
                    saved.learn(&watch.replay, offset, pieces)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn saved(&mut self, file: FileId) -> &mut Contents {
        self.saved.entry(file).or_insert_with(|| self.storage.sibling())
    }

    fn holder_file(&self) -> Option<FileId> {
        match self.holder {
            Holder::Named(file) | Holder::Deleted(file, _) => Some(file),
            Holder::None | Holder::Left(_) => None,
        }
    }

    /// Learns what it can of the frozen version, before that becomes impossible.
    fn update_frozen(&mut self, watch: &Watch, table: &FileTable, note: &Note) -> io::Result<()> {
        let Some(version) = &mut self.frozen else { return Ok(()) };
        match *note {
            Note::WillChange(file, ref bytes) | Note::Evicting(file, ref bytes)
                if file == version.file =>
            {
                version.learn_cached(watch, table, bytes)?;
            }
            Note::Changed(file, ref bytes, _) if file == version.file => {
                version.learnable.remove(bytes.clone())
            }
            Note::ReadDirectly(file, mut offset, ref pieces) if file == version.file => {
                for piece in pieces {
                    let bytes = offset..offset + piece.length as u64;
                    for part in version.learnable_within(&bytes) {
                        let (at, length) =
                            (piece.at + (part.start - offset), (part.end - part.start) as usize);
                        version.contents.learn(
                            &watch.replay,
                            part.start,
                            &[Piece { at, length }],
                        )?;
                        version.learnable.remove(part);
                    }
                    offset = bytes.end;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// A file that is first used after the instant in question was there then too.
    fn find_late(
        &mut self,
        watch: &Watch,
        table: &FileTable,
        note: &Note,
        at: Position,
    ) -> Result<(), RecallError> {
        match *note {
            Note::Named(file, ref path, Naming::Found) if *path == self.path => {
                self.freeze(watch, table, file)?;
                self.frozen.iter_mut().for_each(|version| version.at = at);
                Ok(())
            }
            Note::Named(_, ref path, _) if *path == self.path => {
                Err(RecallError::NotYet { path: path.clone(), at: watch.replay.now() })
            }
            _ => Ok(()),
        }
    }

    fn freeze(&mut self, watch: &Watch, table: &FileTable, file: FileId) -> io::Result<()> {
        let mut contents = self.saved(file).clone();
        contents.size = table.get(file).inode.size;
        let whole = 0..contents.size;
        learn_cached(watch, table, file, whole.clone(), &mut contents)?;
        let learnable = contents.missing(&whole).into_iter().collect();
        self.frozen = Some(Version { file, at: watch.replay.position(), contents, learnable });
        Ok(())
    }

    fn reach(&mut self, watch: &Watch, table: &FileTable) -> Result<(), RecallError> {
        self.reached = Some(watch.replay.position());
        let is_now = |then: Timestamp| self.at.is_some_and(|at| then.has_reached(at));
        match self.holder {
            Holder::Deleted(_, at) | Holder::Left(at) if !is_now(at) => {
                Err(RecallError::Gone { path: self.path.clone(), at })
            }
            Holder::Named(file) | Holder::Deleted(file, _) => Ok(self.freeze(watch, table, file)?),
            Holder::None | Holder::Left(_) => Ok(()),
        }
    }

    fn cross_gap(&mut self, watch: &Watch, table: &FileTable) -> Result<(), RecallError> {
        self.has_ended |= self.reached.is_some();
        if let Some(file) = self.holder_file().filter(|_| !self.has_ended) {
            self.freeze(watch, table, file)?;
            self.holder = Holder::Left(watch.replay.now());
        }
        if let Some(version) = &mut self.frozen {
            version.learn_cached(watch, table, &(0..u64::MAX))?;
            version.learnable.clear();
        }
        self.saved.clear();
        Ok(())
    }

    fn end(&mut self, watch: &Watch, table: &FileTable) -> Result<(), RecallError> {
        match (self.at, self.reached) {
            (Some(Moment::Position(position)), None) => {
                return Err(relog_replay::Error::AfterEnd {
                    position,
                    end: watch.replay.position(),
                }
                .into());
            }
            (Some(Moment::Time(_)), None) => self.reach(watch, table)?,
            _ => {}
        }
        self.cross_gap(watch, table)?;
        self.has_ended = true;
        Ok(())
    }

    /// Whether a file has the path, or still has a name that could be changed to it.
    fn may_be_wanted(&self, watch: &Watch, table: &FileTable, file: FileId) -> bool {
        let inode = watch.view().inode_of(table.get(file).inode.cache);
        self.holder_file() == Some(file) || inode.is_some_and(|inode| !inode.is_deleted)
    }
}

impl Version {
    fn learnable_within(&self, bytes: &Range<u64>) -> Vec<Range<u64>> {
        let clip = |run: &Range<u64>| run.start.max(bytes.start)..run.end.min(bytes.end);
        self.learnable.overlapping(bytes).map(clip).filter(|part| !part.is_empty()).collect()
    }

    fn learn_cached(
        &mut self,
        watch: &Watch,
        table: &FileTable,
        bytes: &Range<u64>,
    ) -> io::Result<()> {
        for part in self.learnable_within(bytes) {
            learn_cached(watch, table, self.file, part.clone(), &mut self.contents)?;
            self.learnable.remove(part.clone());
            self.learnable.extend(self.contents.missing(&part));
        }
        Ok(())
    }
}

fn length(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.length as u64).sum()
}

/// Whether the pages with these bytes hold the rest of theirs too, and so can be saved later.
fn is_cached_whole(watch: &Watch, table: &FileTable, file: FileId, bytes: &Range<u64>) -> bool {
    let (view, cache) = (watch.view(), table.get(file).inode.cache);
    let mut pages = bytes.start / PAGE..bytes.end.div_ceil(PAGE);
    pages.all(|index| view.cached_page(cache, index).is_some_and(|page| page.is_complete))
}

/// Copies those of a file's `bytes` that are in the page cache.
fn learn_cached(
    watch: &Watch,
    table: &FileTable,
    file: FileId,
    bytes: Range<u64>,
    contents: &mut Contents,
) -> io::Result<()> {
    /// For more pages than this, it is quicker to ask which are there.
    const FEW: u64 = 512;
    let Some(cache) = table.cache(&watch.view(), file) else { return Ok(()) };
    let wanted = bytes.start / PAGE..bytes.end.div_ceil(PAGE);
    let runs = match wanted.end - wanted.start {
        ..=FEW => vec![wanted.clone()],
        _ => watch.view().cached_indexes(cache),
    };
    for index in runs.into_iter().flatten().filter(|index| wanted.contains(index)) {
        let Some(page) = watch.view().cached_page(cache, index).filter(|page| page.is_complete)
        else {
            continue;
        };
        let part = bytes.start.max(index * PAGE)..bytes.end.min((index + 1) * PAGE);
        let piece = Piece {
            at: page.frame.address() + part.start % PAGE,
            length: (part.end - part.start) as usize,
        };
        contents.learn(&watch.replay, part.start, &[piece])?;
    }
    Ok(())
}

/// The paths that end in the same name as `path`, or else those of the newest files.
fn suggestions(table: &FileTable, path: &Text) -> String {
    let name = |path: &Text| path.0.rsplit(|&byte| byte == b'/').next().map(<[u8]>::to_vec);
    let alike = table.paths().filter(|other| name(other) == name(path));
    let mut chosen: Vec<String> = Vec::new();
    for other in alike.chain(table.paths()).map(Text::to_string) {
        if chosen.len() < SUGGESTIONS && !chosen.contains(&other) {
            chosen.push(other);
        }
    }
    chosen.join(", ")
}
