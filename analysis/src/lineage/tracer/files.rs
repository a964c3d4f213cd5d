//! Bytes in files.
//!
//! Each file has a [`Numbering`], which is stamped on its pages as they enter the page cache. So it
//! does not matter how they are then read, or where they were while they were evicted.

use std::ops::Range;

use relog_cpu::PAGE_SIZE;
use relog_introspect::io::{KernelCall, Piece};
use rustc_hash::FxHashMap;

use super::{ALL, Tracer};
use crate::files::{FileId, NewBytes, Note};
use crate::io::Seen;
use crate::lineage::error::Result;
use crate::lineage::graph::{Parents, Run, overlap};
use crate::lineage::numbering::Numbering;
use crate::lineage::place::Site;
use crate::lineage::survey::Subject;
use crate::lineage::traffic::News;

const PAGE: u64 = PAGE_SIZE as u64;

#[derive(Default)]
pub(super) struct Files {
    /// Of every file that has been used.
    numberings: FxHashMap<FileId, Numbering>,
    /// Of the version in question, once the file has changed again.
    version: Option<Numbering>,
}

impl Tracer<'_> {
    pub(super) fn see_files(&mut self, news: &News) -> Result {
        let Some(kernel) = self.traffic.kernel().filter(|it| !it.files.is_booting) else {
            return Ok(());
        };
        match news.seen {
            Seen::Call(KernelCall::Uses(open)) => {
                let file =
                    kernel.watch.view().inode(open).and_then(|it| kernel.files.table.find(&it));
                file.map_or(Ok(()), |file| self.meet(file))?;
            }
            Seen::Stop(_) => self.stamp_arrivals(),
            _ => {}
        }
        for note in &news.notes {
            match *note {
                Note::Named(file, ..) | Note::WillChange(file, _) => self.meet(file)?,
                Note::Changed(file, ref bytes, ref new) => self.change(file, bytes, new)?,
                Note::ReadDirectly(file, offset, ref pieces) => {
                    self.stamp_file(file, offset, pieces)
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn finish_files(&mut self) {
        if let Subject::Version(file, ..) = self.survey.subject {
            let version = self.files.version.take().or_else(|| self.files.numberings.remove(&file));
            self.ask_about(&version.unwrap_or_default());
        }
    }

    /// Numbers what a file holds when it is first used.
    fn meet(&mut self, file: FileId) -> Result {
        let Some(kernel) =
            self.traffic.kernel().filter(|_| !self.files.numberings.contains_key(&file))
        else {
            return Ok(());
        };
        let (site, known, view) =
            (Site::File(file), kernel.files.table.get(file), kernel.watch.view());
        let is_asked = matches!(self.survey.subject, Subject::Version(asked, ..) if asked == file);
        let is_installed =
            self.survey.reach.as_ref().is_some_and(|it| it.is_installed(&known.path));
        let bytes = overlap(&self.sources_in(&site), &(0..known.inode.size));
        let bytes = bytes.filter(|_| is_asked || !is_installed);
        let pages = bytes.iter().flat_map(|bytes| {
            let wanted = bytes.start / PAGE..bytes.end.div_ceil(PAGE);
            view.cached_indexes(known.inode.cache)
                .into_iter()
                .flatten()
                .filter(move |it| wanted.contains(it))
        });
        let cached: Vec<_> = pages
            .filter_map(|index| {
                Some((index * PAGE, view.cached_page(known.inode.cache, index)?.frame))
            })
            .collect();
        if !cached.is_empty() {
            self.require_room(cached.len())?;
        }

        let runs = bytes.map(|bytes| Run { bytes, parents: Parents::None });
        let numbering = self.put(site, None, Vec::from_iter(runs), 0, &[])?;
        self.files.numberings.insert(file, numbering);
        for (offset, frame) in cached {
            self.stamp_file(file, offset, &[Piece { at: frame.address(), length: PAGE_SIZE }]);
        }
        Ok(())
    }

    fn stamp_file(&mut self, file: FileId, offset: u64, pieces: &[Piece]) {
        if let Some((numbering, shadow)) =
            self.files.numberings.get(&file).zip(self.traffic.driver().shadow())
        {
            numbering.stamp(shadow, offset, pieces);
        }
    }

    /// Labels the pages of files that a device has just filled.
    fn stamp_arrivals(&mut self) {
        let Some(kernel) = self.traffic.kernel() else { return };
        // Frames that are no file's are not worth a warning that the recording lacks their details.
        let (replay, table) = (&kernel.watch.replay, &kernel.files.table);
        let view = kernel.watch.profile.view(replay.cpu().ram(), Some(replay.known()));
        let arrivals = replay.injected().iter().filter_map(|injected| {
            let (inode, page) = view.file_in(injected.phys.frame())?;
            let piece = Piece { at: injected.phys, length: injected.length };
            Some((table.find(&inode)?, page + injected.phys.offset() as u64, piece))
        });
        for (file, offset, piece) in arrivals.collect::<Vec<_>>() {
            self.stamp_file(file, offset, &[piece]);
        }
    }

    fn change(&mut self, file: FileId, bytes: &Range<u64>, new: &NewBytes) -> Result {
        let old = self.files.numberings.remove(&file).unwrap_or_default();
        if matches!(self.survey.subject, Subject::Version(asked, _, at) if asked == file && at < self.position())
        {
            self.files.version.get_or_insert_with(|| old.clone());
        }
        let (site, mut numbering) = (Site::File(file), old);
        let pieces = match new {
            NewBytes::Cached(pieces) | NewBytes::Mapped(pieces) | NewBytes::Direct(pieces) => {
                &pieces[..]
            }
            NewBytes::Zeros | NewBytes::Unknown => &[],
        };
        let mut runs = self.runs_for(&site, bytes.start, pieces);
        // A store to a mapping is known only by its page, most of which may be as it was.
        let is_mapped = matches!(new, NewBytes::Mapped(_));
        let unchanged: Vec<_> =
            runs.extract_if(.., |run| is_mapped && numbering.is_unchanged(run)).collect();
        let mut current = Numbering::default();
        unchanged.iter().for_each(|run| current.adopt(&numbering, &run.bytes));

        let action = self.action_on(&runs);
        let written = self.put(site, action, runs, bytes.start, pieces)?;
        if !matches!(new, NewBytes::Direct(_)) {
            written.stamp(self.shadow(), bytes.start, pieces);
        }
        numbering.forget(bytes.clone());
        numbering.adopt(&current, &ALL);
        numbering.adopt(&written, &ALL);
        self.files.numberings.insert(file, numbering);
        Ok(())
    }
}
