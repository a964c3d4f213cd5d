//! Finds the last write to each wanted byte.

use relog_cpu::{Access, AccessKind, Accessor, Frame, Observer, PhysAddr, Ram, Verdict};

use relog_replay::{ByteSet, Replay, Stop};
use relog_taint_engine::{Cell, NextStep};
use rustc_hash::FxHashMap;

use super::Wanted;
use super::history::History;
use crate::error::Error;
use crate::redact::find::Spot;
use crate::stages::ProgressSink;

/// Who wrote a byte last, and the count after it.
#[derive(Clone, Copy)]
pub(super) enum Writer {
    Outside(u64),
    /// A process slice's copy-on-write, from this byte.
    Copy(u64, Cell),
    Instruction(u64),
}

#[derive(Default)]
struct Watch {
    bytes: FxHashMap<Frame, ByteSet>,
    stepping: bool,
    /// The watched bytes that are about to be written, and whether from outside.
    written: Vec<(Cell, bool)>,
}

impl Observer for Watch {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        let watched = self.bytes.get(&access.phys.frame());
        let Some(watched) = watched.filter(|_| access.kind == AccessKind::Write) else {
            return Verdict::Cache;
        };
        let bytes = (0..access.length as u64).map(|offset| access.phys + offset);
        let mut bytes = bytes.filter(|at| watched.contains(at.offset())).peekable();
        match access.accessor {
            Accessor::Walker => {}
            Accessor::User | Accessor::Kernel if !self.stepping && bytes.peek().is_some() => {
                return Verdict::Stop;
            }
            accessor => self
                .written
                .extend(bytes.map(|at| (Cell::memory(at), accessor == Accessor::Device))),
        }
        Verdict::Once
    }
}

/// The last writer of each wanted byte. They must be in order of count.
pub(super) fn find(
    history: &mut History,
    wanted: &[Wanted],
    progress: &mut dyn ProgressSink,
) -> Result<Vec<Writer>, Error> {
    let mut writers = vec![None; wanted.len()];
    for index in (0..history.stretches.len()).rev() {
        let stretch = &history.stretches[index];
        let may_be_here = |&number: &usize| {
            let byte = wanted[number].byte;
            let is_written =
                byte.cell.address().is_some_and(|at| stretch.written.contains(&at.frame()));
            is_written && writers[number].is_none() && history.stretch_of(byte.count) >= index
        };
        let numbers: Vec<_> = (0..wanted.len()).filter(may_be_here).collect();
        let bytes = numbers.iter().map(|&number| wanted[number].byte);
        let spots: Vec<_> = bytes
            .map(|byte| Spot { cell: byte.cell, count: byte.count.min(stretch.end) })
            .collect();
        if !spots.is_empty() {
            history.rewind(index);
            let found = find_from_here(&mut history.replay, &spots, progress)?;
            numbers.into_iter().zip(found).for_each(|(number, writer)| writers[number] = writer);
        }
    }
    Ok(writers
        .into_iter()
        .map(|writer| writer.unwrap_or(Writer::Outside(history.start())))
        .collect())
}

/// The last writer of each spot, unless that was before the replay's present stop.
fn find_from_here(
    replay: &mut Replay,
    spots: &[Spot],
    progress: &mut dyn ProgressSink,
) -> Result<Vec<Option<Writer>>, Error> {
    let mut watch = Watch::default();
    for at in spots.iter().filter_map(|spot| spot.cell.address()) {
        watch
            .bytes
            .entry(at.frame())
            .or_insert(ByteSet::EMPTY)
            .insert(at.offset()..at.offset() + 1);
    }
    let mut last = FxHashMap::default();
    let (mut next, mut stop) = (NextStep::Instruction, Stop::Input);
    let mut writers = Vec::new();
    for each in spots {
        // Until all that happens at its count has happened.
        while !(stop == Stop::End || stop == Stop::Limit && replay.count() >= each.count) {
            let start = replay.count();
            watch.stepping =
                start < each.count && (stop == Stop::Stopped || next != NextStep::Instruction);
            stop = match watch.stepping {
                true => replay.step(&mut watch)?,
                false => replay.run(each.count, &mut watch)?,
            };
            let count = replay.count();
            next = next.after(replay, &stop, count != start);
            for (cell, outside) in watch.written.drain(..) {
                if outside {
                    last.insert(
                        cell,
                        source(replay, cell)
                            .map_or(Writer::Outside(count), |from| Writer::Copy(count, from)),
                    );
                } else if count != start {
                    last.insert(cell, Writer::Instruction(count));
                }
            }
            progress.advance(replay.time());
        }
        writers.push(last.get(&each.cell).copied());
    }
    Ok(writers)
}

/// The byte that the last stop's injections copied to this one.
fn source(replay: &Replay, cell: Cell) -> Option<Cell> {
    let injected = replay.injected().iter().find(|each| cell.is_in(each))?;
    let from: PhysAddr = injected.copied_from?;
    Some(Cell::memory(from + (cell.address()?.0 - injected.phys.0)))
}
