//! Building an index from its epochs.

use std::io;
use std::path::Path;

use relog_recording::{Level, Reader};
use relog_replay::segment;
use rusqlite::Connection;

use super::epochs::{Cutter, Epoch, PageRow};
use super::{IndexError, Result, database};
use crate::segments::{Analysis, Question, Workers};

/// Indexes the process slice `recording`, which is at `path`, into the empty file `output`.
pub fn build_index(recording: &Reader, path: &Path, output: &Path, workers: Workers) -> Result {
    if recording.header().level != Level::Process {
        return Err(IndexError::NotProcesses);
    }
    let mut builder = Builder { database: database::create(output, path)?, epochs: 0 };
    if segment::count(recording) == 1 {
        // Its epochs need not fit in memory.
        let mut told = recording.summary().extent().start;
        Cutter::open(recording, 0)?.0.cut_segment(&mut |epoch, time| {
            (workers.progress)(time.saturating_sub(std::mem::replace(&mut told, time)));
            builder.add(epoch)
        })?;
    } else {
        let mut status = Ok(());
        workers.replay(recording, &Indexing, |epochs| {
            if status.is_ok() {
                status = epochs.into_iter().try_for_each(|epoch| builder.add(epoch));
            }
        })?;
        status?;
    }
    database::commit(builder.database)
}

pub(crate) struct Indexing;

impl Analysis for Indexing {
    type Part = Vec<Epoch>;
    type Player = Cutter;
    /// Each epoch is translated afresh, so a job gains nothing by going on.
    const AHEAD: usize = 2;

    fn question(&self) -> Option<Question> {
        Some(Question::Index)
    }

    fn open(&self, recording: &Reader, segment: usize) -> relog_replay::Result<(Cutter, usize)> {
        Cutter::open(recording, segment).map_err(as_replays)
    }

    fn play(
        &self,
        cutter: &mut Cutter,
        progress: &mut dyn FnMut(u64),
    ) -> relog_replay::Result<(Vec<Epoch>, Option<usize>)> {
        let mut epochs = Vec::new();
        let next = cutter.cut_segment(&mut |epoch, time| {
            epochs.push(epoch);
            progress(time);
            Ok(())
        });
        Ok((epochs, next.map_err(as_replays)?))
    }
}

fn as_replays(error: IndexError) -> relog_replay::Error {
    match error {
        IndexError::Replay(error)
        | IndexError::Stage(relog_slicers::internal::Error::Replay(error)) => error,
        other => relog_recording::Error::Io(io::Error::other(other.to_string())).into(),
    }
}

struct Builder {
    database: Connection,
    epochs: i64,
}

impl Builder {
    fn add(&mut self, epoch: Epoch) -> Result {
        self.epochs += 1;
        let (number, (start, end, time)) = (self.epochs, epoch.extent);
        let with_number = |(space, page, runs): PageRow| (space, page, number, runs);
        self.insert("INSERT INTO epochs VALUES (?, ?, ?, ?)", [(number, start, end, time)])?;
        self.insert("INSERT INTO slices VALUES (?, ?)", [(number, epoch.slice)])?;
        let [executed, written] =
            [epoch.executed, epoch.written].map(|rows| rows.into_iter().map(with_number));
        self.insert("INSERT INTO executed VALUES (?, ?, ?, ?)", executed)?;
        self.insert("INSERT INTO written VALUES (?, ?, ?, ?)", written)?;
        self.insert("INSERT INTO outside_writes VALUES (?, ?, ?, ?)", epoch.outside_writes)?;
        self.insert("INSERT OR IGNORE INTO modules VALUES (?, ?, ?, ?, ?, ?, ?)", epoch.modules)
    }

    fn insert(&self, statement: &str, rows: impl IntoIterator<Item: rusqlite::Params>) -> Result {
        let mut insert = self.database.prepare_cached(statement)?;
        Ok(rows.into_iter().try_for_each(|row| insert.execute(row).map(drop))?)
    }
}
