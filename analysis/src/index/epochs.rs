//! Cuts a replay into epochs, and says what the index stores of each.
//!
//! An epoch ends between two instructions of a thread, so no event is on its edge. A checkpoint is an
//! event, so a segment's epochs start and end at the first such instants after its checkpoints.

use std::fs::File;
use std::io::{Read, Seek};

use relog_cpu::Unobserved;
use relog_introspect::{Change, Mapping, Process, SpaceId};
use relog_recording::Reader;
use relog_replay::{Replay, Stop, segment};
use relog_slicers::internal::{Options, Relogger};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::Result;
use super::footprint::{self, Footprint, Pages};

/// The fewest instructions in an epoch: a few milliseconds of replay.
const SHORTEST_EPOCH: u64 = 4_000_000;
/// An epoch that uses many pages goes on until they are paid for, which bounds the index's size.
const INSTRUCTIONS_PER_PAGE: u64 = 20_000;

/// The rows of one epoch, with the columns of `schema.sql` but for the epoch's number.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Epoch {
    /// Its start, end and time.
    pub extent: (i64, i64, i64),
    pub slice: Vec<u8>,
    pub written: Vec<PageRow>,
    pub executed: Vec<PageRow>,
    pub outside_writes: Vec<(i64, i64, i64, Vec<u8>)>,
    pub modules: Vec<ModuleRow>,
}

pub(super) type PageRow = (i64, i64, Vec<u8>);
type ModuleRow = (i64, i64, i64, Vec<u8>, Vec<u8>, bool, i64);

pub(crate) struct Cutter {
    replay: Replay,
    /// The segment whose epochs come next.
    segment: usize,
    /// Holds the slice of the epoch in progress.
    scratch: File,
    /// The count of the last return to user mode.
    returned: u64,
    has_ended: bool,
    /// The address space whose modules have all been noted.
    modules_noted: Option<SpaceId>,
    /// Those of the epoch in progress.
    modules_listed: FxHashSet<ModuleRow>,
}

impl Cutter {
    /// Starts at a segment. Returns its number too, which is another if that checkpoint is damaged.
    pub fn open(recording: &Reader, wanted: usize) -> Result<(Self, usize)> {
        let (mut replay, segment) = Replay::open_segment(recording, wanted)?;
        replay.ignore_checkpoints();
        replay.cpu_mut().start_coverage().map_err(relog_replay::Error::from)?;
        let (returned, scratch) = (replay.count(), tempfile::tempfile()?);
        let (has_ended, modules_noted, modules_listed) = Default::default();
        let mut cutter =
            Self { replay, segment, scratch, returned, has_ended, modules_noted, modules_listed };
        cutter.run_to_first_epoch()?;
        Ok((cutter, segment))
    }

    fn run_to_first_epoch(&mut self) -> Result {
        let mut is_there = self.segment == 0 && self.replay.running().is_some();
        while !is_there && !self.has_ended {
            let stop = self.replay.run(self.replay.count() + 1, &mut Unobserved)?;
            self.note(&stop);
            is_there = match self.segment {
                0 => self.replay.running().is_some(),
                _ => stop == Stop::Limit && self.is_at_edge(),
            };
        }
        Ok(())
    }

    /// Gives `take` each epoch of a segment, and its time at the end. Returns the next segment.
    pub fn cut_segment(
        &mut self,
        take: &mut dyn FnMut(Epoch, u64) -> Result,
    ) -> Result<Option<usize>> {
        let recording = self.replay.recording();
        let mut later = self.segment + 1..segment::count(recording);
        let next = later.find_map(|it| Some((it, segment::start_count(recording, it)?)));
        let checkpoint = next.map_or(u64::MAX, |(_, count)| count);
        self.modules_noted = None;
        while !self.has_ended && self.replay.count() <= checkpoint {
            take(self.cut_epoch(checkpoint)?, self.replay.time())?;
        }
        self.segment = next.map_or(self.segment, |(segment, _)| segment);
        Ok(next.map(|(segment, _)| segment).filter(|_| !self.has_ended))
    }

    fn note(&mut self, stop: &Stop) {
        match stop {
            Stop::End => self.has_ended = true,
            Stop::Returned => self.returned = self.replay.count(),
            Stop::Process(event) if matches!(event.change, Change::Mappings { .. }) => {
                self.modules_noted = None
            }
            _ => {}
        }
    }

    fn is_at_edge(&self) -> bool {
        self.replay.running().is_some() && self.replay.count() > self.returned
    }

    fn cut_epoch(&mut self, checkpoint: u64) -> Result<Epoch> {
        let (start, time, mut epoch) = (self.replay.count(), self.replay.time(), Epoch::default());
        self.scratch.set_len(0)?;
        self.scratch.rewind()?;
        let options = Options::like(&self.replay, "index");
        let mut relogger = Relogger::new(&self.replay, self.scratch.try_clone()?, options)?;
        let mut footprint = Footprint::new(self.replay.running().map_or(SpaceId(0), |it| it.space));
        relogger.keep();
        self.modules_listed.clear();
        self.note_modules(&mut epoch);
        let mut end = start + SHORTEST_EPOCH;
        while !self.has_ended {
            let limit = end.min(checkpoint).max(self.replay.count() + 1);
            let stop = relogger.run(&mut self.replay, limit, &mut footprint)?;
            self.note(&stop);
            if stop == Stop::Returned {
                footprint.space = self.replay.running().map_or(footprint.space, |it| it.space);
                self.note_modules(&mut epoch);
                self.note_outside_writes(&mut footprint, &mut epoch);
            } else if stop == Stop::Limit {
                end = end.max(start + INSTRUCTIONS_PER_PAGE * footprint.pages_used() as u64);
                let count = self.replay.count();
                if self.is_at_edge() && (count >= end || count > checkpoint) {
                    break;
                }
            }
        }
        relogger.finish(&mut self.replay, &mut footprint)?;

        self.scratch.rewind()?;
        self.scratch.read_to_end(&mut epoch.slice)?;
        epoch.extent = (start as i64, self.replay.count() as i64, time as i64);
        let (written, executed) = footprint.finish(self.replay.cpu_mut());
        Ok(Epoch { written: rows(written), executed: rows(executed), ..epoch })
    }

    /// Notes what the kernel or another process wrote on the way back to user mode. The epoch's
    /// slice cannot tell that from a page that it sees for the first time.
    fn note_outside_writes(&self, footprint: &mut Footprint, epoch: &mut Epoch) {
        let position = self.replay.count().saturating_sub(1) as i64;
        for injected in self.replay.injected().iter().filter(|injected| injected.changed) {
            let Some(virt) = injected.virt else { continue };
            for (at, part) in virt.pieces(injected.length) {
                let mut value = vec![0; part.len()];
                self.replay.cpu().ram().read(injected.phys + part.start as u64, &mut value);
                footprint.write(at, value.len());
                epoch.outside_writes.push((position, footprint.space.0 as i64, at.0 as i64, value));
            }
        }
    }

    fn note_modules(&mut self, epoch: &mut Epoch) {
        let Some(running) = self.replay.running() else { return };
        let is_new = self.modules_noted.replace(running.space) != Some(running.space);
        let process = self.replay.processes().get(running.process).filter(|_| is_new);
        let Some(Process { mappings, program, .. }) = process else { return };
        for mapping in mappings.values().filter(|it| it.is_file() && it.rights.execute) {
            let Mapping { range, offset, path, build_id, .. } = mapping;
            let row = (
                running.space.0 as i64,
                range.start as i64,
                *offset as i64,
                path.0.clone(),
                build_id.clone(),
                *path == program.path,
                range.end.wrapping_sub(range.start) as i64,
            );
            if self.modules_listed.insert(row.clone()) {
                epoch.modules.push(row);
            }
        }
    }
}

fn rows(pages: Pages) -> Vec<PageRow> {
    let row = |((space, page), bytes): (&(SpaceId, relog_cpu::VirtAddr), _)| {
        (space.0 as i64, page.0 as i64, footprint::encode(bytes))
    };
    pages.iter().map(row).collect()
}
