//! Writing out the parts of a recording that still replay.
//!
//! An original stays one, with its times and positions. It gets the batches that matched, and a gap
//! for each loss. Its checkpoints are taken anew from the replay, so a damaged one is made whole.
//! An excerpt is copied up to its first failure, without its checkpoints.

use std::io::Write;
use std::ops::Range;

use relog_cpu::DirtySet;
use relog_machine::Vm;
use relog_machine::log::LogWriter;
use relog_recording::{Effort, Kind, Origin, Reader, Summary, Writer};

use crate::examine::{Finding, examine_with};
use crate::excerpt::is_of_checkpoint;
use crate::{Error, Report, Result};

/// Writes what replays of `recording` into the empty `output`, and says what was wrong with it.
/// `progress` is told the guest's time as it passes.
pub fn repair(
    recording: &Reader,
    output: impl Write,
    progress: &mut dyn FnMut(u64),
) -> Result<Report> {
    match recording.header().origin {
        Origin::Original => repair_original(recording, output, progress),
        Origin::Excerpt => repair_excerpt(recording, output, progress),
    }
}

fn repair_original(
    recording: &Reader,
    output: impl Write,
    progress: &mut dyn FnMut(u64),
) -> Result<Report> {
    let mut header = recording.header().clone();
    header.stages.push("repair".into());
    let file = LogWriter::new(output, &header).map_err(Error::Output)?;
    let mut log = NewLog { file, dirty: None, intervals: Vec::new() };
    let report =
        examine_with(recording, progress, &mut |found| log.write(found).map_err(Error::Output))?;
    if let Some(loss) = report.lost.first().filter(|_| log.intervals.iter().all(Range::is_empty)) {
        return Err(Error::NothingReplays(loss.reason.clone()));
    }
    // The counts of the whole run no longer hold if a part of it is gone.
    let counts = if report.lost.is_empty() { recording.summary() } else { &Summary::default() };
    let summary = Summary { intervals: log.intervals, ..counts.clone() };
    log.file.finish(&summary).map_err(Error::Output)?;
    Ok(report)
}

struct NewLog<W> {
    file: LogWriter<W>,
    /// The frames that changed since the last checkpoint, once there is one.
    dirty: Option<DirtySet>,
    intervals: Vec<Range<u64>>,
}

impl<W: Write> NewLog<W> {
    fn write(&mut self, finding: Finding) -> relog_recording::Result<()> {
        match finding {
            Finding::Start(vm) => {
                if !self.intervals.is_empty() {
                    self.file.gap()?;
                }
                self.intervals.push(vm.time()..vm.time());
                self.checkpoint(vm)
            }
            Finding::Checkpoint(vm) => self.checkpoint(vm),
            Finding::Batch(batch) => {
                if let Some(interval) = self.intervals.last_mut() {
                    interval.end = batch.time;
                }
                self.file.batch(batch.clone())
            }
            Finding::Reached(_) | Finding::Fault(_) | Finding::Lost(_) => Ok(()),
        }
    }

    fn checkpoint(&mut self, vm: &mut Vm) -> relog_recording::Result<()> {
        let memory = vm.cpu.memory_mut();
        let dirty = self.dirty.get_or_insert_with(|| memory.new_dirty_set());
        let mut frames = memory.take_dirty(dirty);
        frames.sort_unstable();
        for frame in frames {
            if let Some(page) = memory.ram().page(frame) {
                self.file.page(frame, page)?;
            }
        }
        self.file.checkpoint(&vm.state())
    }
}

fn repair_excerpt(
    recording: &Reader,
    output: impl Write,
    progress: &mut dyn FnMut(u64),
) -> Result<Report> {
    let report = examine_with(recording, progress, &mut |_| Ok(()))?;
    let end = report.lost.first().map_or(u64::MAX, |loss| loss.start);
    let mut file = Writer::like(output, recording, Effort::Small).map_err(Error::Output)?;
    // The report names whatever cannot be read.
    for (number, chunk) in recording.chunks().map_while(std::result::Result::ok).enumerate() {
        if number > 0 && is_of_checkpoint(recording, &chunk) {
            continue;
        }
        let is_lost = chunk.kind == Kind::Events && chunk.time > end;
        let Some(payload) = recording.read(&chunk).ok().filter(|_| !is_lost) else { break };
        file.append(chunk.kind, chunk.time, &payload).map_err(Error::Output)?;
    }
    let mut summary = recording.summary().clone();
    if let Some(loss) = report.lost.first() {
        summary.intervals.retain(|kept| kept.start < file.time());
        let nothing = || Error::NothingReplays(loss.reason.clone());
        let last = summary.intervals.last_mut().ok_or_else(nothing)?;
        last.end = last.end.min(file.time());
    }
    file.finish(&summary).map_err(Error::Output)?;
    Ok(report)
}
