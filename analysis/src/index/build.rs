//! Building an index, in one replay.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use relog_cpu::Unobserved;
use relog_introspect::{Change, Mapping, Process, SpaceId};
use relog_recording::{Level, Reader};
use relog_replay::{Replay, Stop};
use relog_slicers::internal::{Options, Relogger};
use rusqlite::Connection;

use super::footprint::{self, Footprint, Pages};
use super::{IndexError, Result, database};

/// The fewest instructions in an epoch: a few milliseconds of replay.
const SHORTEST_EPOCH: u64 = 4_000_000;
/// An epoch that uses many pages goes on until they are paid for, which bounds the index's size.
const INSTRUCTIONS_PER_PAGE: u64 = 20_000;

/// Indexes the process slice `recording`, which is at `path`, into the empty file `output`.
/// `progress` is told guest times.
pub fn build_index(
    recording: &Reader,
    path: &Path,
    output: &Path,
    progress: &mut dyn FnMut(u64),
) -> Result {
    if recording.header().level != Level::Process {
        return Err(IndexError::NotProcesses);
    }
    let (database, mut replay) = (database::create(output, path)?, Replay::open(recording, 0)?);
    replay.cpu_mut().start_coverage().map_err(relog_replay::Error::from)?;
    let scratch = tempfile::tempfile_in(output.parent().unwrap_or(Path::new(".")))?;
    let mut builder = Builder { database, replay, scratch, epoch: 0, modules_noted: None };
    while let Some(space) = builder.run_to_user_mode()? {
        if builder.add_epoch(space)? == Ending::Recording {
            break;
        }
        progress(builder.replay.time());
    }
    database::commit(builder.database)
}

#[derive(PartialEq)]
enum Ending {
    Epoch,
    Recording,
}

struct Builder {
    database: Connection,
    replay: Replay,
    /// Holds the slice of the epoch in progress.
    scratch: File,
    epoch: i64,
    /// The address space whose modules are all in the table.
    modules_noted: Option<SpaceId>,
}

impl Builder {
    fn run_to_user_mode(&mut self) -> Result<Option<SpaceId>> {
        while self.replay.running().is_none() {
            if matches!(self.replay.run(u64::MAX, &mut Unobserved)?, Stop::End) {
                return Ok(None);
            }
        }
        self.note_modules()?;
        Ok(self.replay.running().map(|running| running.space))
    }

    fn add_epoch(&mut self, space: SpaceId) -> Result<Ending> {
        let (start, time) = (self.replay.count(), self.replay.time());
        self.scratch.set_len(0)?;
        self.scratch.rewind()?;
        let options = Options::like(&self.replay, "index");
        let mut relogger = Relogger::new(&self.replay, self.scratch.try_clone()?, options)?;
        let mut footprint = Footprint::new(space);
        relogger.keep();
        let ending = self.run_epoch(&mut relogger, &mut footprint)?;
        relogger.finish(&mut self.replay, &mut footprint)?;

        let mut slice = Vec::new();
        self.scratch.rewind()?;
        self.scratch.read_to_end(&mut slice)?;
        self.epoch += 1;
        let row = (self.epoch, start as i64, self.replay.count() as i64, time as i64);
        self.database.prepare_cached("INSERT INTO epochs VALUES (?, ?, ?, ?)")?.execute(row)?;
        self.database
            .prepare_cached("INSERT INTO slices VALUES (?, ?)")?
            .execute((self.epoch, slice))?;
        let (written, executed) = footprint.finish(self.replay.cpu_mut());
        self.insert_pages("INSERT INTO executed VALUES (?, ?, ?, ?)", executed)?;
        self.insert_pages("INSERT INTO written VALUES (?, ?, ?, ?)", written)?;
        Ok(ending)
    }

    fn run_epoch(&mut self, relogger: &mut Relogger, footprint: &mut Footprint) -> Result<Ending> {
        let start = self.replay.count();
        let (mut limit, mut returned) = (start + SHORTEST_EPOCH, start);
        loop {
            match relogger.run(&mut self.replay, limit, footprint)? {
                Stop::End => return Ok(Ending::Recording),
                Stop::Process(event) if matches!(event.change, Change::Mappings { .. }) => {
                    self.modules_noted = None
                }
                Stop::Returned => {
                    returned = self.replay.count();
                    footprint.space =
                        self.replay.running().map_or(footprint.space, |running| running.space);
                    self.note_modules()?;
                    self.note_outside_writes(footprint)?;
                }
                Stop::Limit => {
                    // An epoch ends between two instructions of a thread, so no event is on its edge.
                    let (count, paid) = (
                        self.replay.count(),
                        INSTRUCTIONS_PER_PAGE * footprint.pages_used() as u64,
                    );
                    if self.replay.running().is_some() && count > returned && count >= start + paid
                    {
                        return Ok(Ending::Epoch);
                    }
                    limit = (start + paid).max(count + 1);
                }
                _ => {}
            }
        }
    }

    /// Stores what the kernel or another process wrote on the way back to user mode. The epoch's
    /// slice cannot tell that from a page that it sees for the first time.
    fn note_outside_writes(&self, footprint: &mut Footprint) -> Result {
        let mut insert =
            self.database.prepare_cached("INSERT INTO outside_writes VALUES (?, ?, ?, ?)")?;
        let position = self.replay.count().saturating_sub(1) as i64;
        for injected in self.replay.injected().iter().filter(|injected| injected.changed) {
            let Some(virt) = injected.virt else { continue };
            for (at, part) in virt.pieces(injected.length) {
                let mut value = vec![0; part.len()];
                self.replay.cpu().ram().read(injected.phys + part.start as u64, &mut value);
                footprint.write(at, value.len());
                insert.execute((position, footprint.space.0 as i64, at.0 as i64, value))?;
            }
        }
        Ok(())
    }

    fn note_modules(&mut self) -> Result {
        let Some(running) =
            self.replay.running().filter(|running| Some(running.space) != self.modules_noted)
        else {
            return Ok(());
        };
        self.modules_noted = Some(running.space);
        let mut insert = self
            .database
            .prepare_cached("INSERT OR IGNORE INTO modules VALUES (?, ?, ?, ?, ?, ?, ?)")?;
        let Some(Process { mappings, program, .. }) = self.replay.processes().get(running.process)
        else {
            return Ok(());
        };
        for mapping in
            mappings.values().filter(|mapping| mapping.is_file() && mapping.rights.execute)
        {
            let Mapping { range, offset, path, build_id, .. } = mapping;
            let (space, is_program) = (running.space.0 as i64, *path == program.path);
            insert.execute((
                space,
                range.start as i64,
                *offset as i64,
                &path.0,
                build_id,
                is_program,
                range.end.wrapping_sub(range.start) as i64,
            ))?;
        }
        Ok(())
    }

    fn insert_pages(&self, statement: &str, pages: Pages) -> Result {
        let mut insert = self.database.prepare_cached(statement)?;
        for ((space, page), bytes) in &pages {
            insert.execute((
                space.0 as i64,
                page.0 as i64,
                self.epoch,
                footprint::encode(bytes),
            ))?;
        }
        Ok(())
    }
}
