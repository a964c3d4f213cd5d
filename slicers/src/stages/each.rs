//! `slice --each`: a slice for each process, all written in one replay.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;

use relog_introspect::{Change, Process, ProcessId};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};

use super::survey::{Plan, Survey};
use super::window::Window;
use super::{ProgressSink, Selection, Task, TimeSelection, duplicate, verify_output};
use crate::error::{Error, Result};
use crate::relogger::{Filter, Options, Relogger, Scope};

/// Provides the files of [`slice_each`].
pub trait Outputs {
    /// An empty file for the slice of a process, whose name may yet change.
    fn create(&mut self, process: &Process) -> io::Result<File>;

    /// The slice of a process is complete and verified.
    fn finish(&mut self, process: &Process) -> io::Result<()>;
}

/// Writes a slice of each selected process that ran. A selection that names none means all.
pub fn slice_each(
    input: &Reader,
    selection: &Selection,
    outputs: &mut dyn Outputs,
    progress: &mut dyn ProgressSink,
) -> Result<()> {
    let mut survey = Survey { input, selection, progress };
    let mut plan = survey.plan(false)?;
    if plan.certain.is_none() {
        plan.commands = survey.commands(&plan)?;
    }
    let mut replay = Replay::open(input, plan.from)?;
    replay.require_processes()?;
    let mut window = Window::new(&plan.ranges, &mut replay);
    let filter = &mut selection.filter();
    let mut slices = Slices { outputs, files: Vec::new(), reloggers: Vec::new() };
    let mut ran = BTreeSet::new();
    progress.begin(Task::Writing, plan.times(&replay));
    while !window.is_over() {
        match Relogger::run_all(&mut slices.reloggers, &mut replay, u64::MAX, filter)? {
            Stop::Time => {
                window.cross(&mut replay);
                for relogger in &mut slices.reloggers {
                    match window.is_inside() {
                        true => relogger.keep(),
                        false => relogger.cut(&mut replay, filter)?,
                    }
                }
            }
            Stop::Process(event) if matches!(event.change, Change::Exited(_)) => {
                slices.finish(event.process, &mut replay, filter)?;
            }
            Stop::End => break,
            _ => progress.advance(replay.time()),
        }
        // A slice begins when its process first runs, so one that only sleeps gets none.
        if let Some(running) = replay.running().filter(|_| window.is_inside())
            && (plan.certain.is_none() || plan.processes.contains(&running.process))
            && !ran.contains(&running.process)
        {
            ran.insert(running.process);
            slices.begin(running.process, selection, &plan, &replay)?;
        }
    }
    while let Some(&(process, _)) = slices.files.last() {
        slices.finish(process, &mut replay, filter)?;
    }
    match &plan.certain {
        Some(table) => selection.check_ran(table, &ran, &plan.ranges),
        None if ran.is_empty() => Err(Error::NothingKept),
        None => Ok(()),
    }
}

/// The slices that are being written. The two lists are in the same order.
struct Slices<'a> {
    outputs: &'a mut dyn Outputs,
    files: Vec<(ProcessId, File)>,
    reloggers: Vec<Relogger>,
}

impl Slices<'_> {
    fn begin(
        &mut self,
        id: ProcessId,
        selection: &Selection,
        plan: &Plan,
        replay: &Replay,
    ) -> Result<()> {
        let Some(process) = replay.processes().get(id) else { return Ok(()) };
        let file = self.outputs.create(process).map_err(Error::output)?;
        let options = Options {
            scope: Scope::Processes([id].into()),
            context: selection.span != TimeSelection::All,
            scripts: true,
            commands: plan.commands.get(&id).copied().into_iter().collect(),
            ..Options::like(replay, format!("{selection} --each"))
        };
        let mut relogger = Relogger::new(replay, duplicate(&file)?, options)?;
        relogger.keep();
        self.files.push((id, file));
        self.reloggers.push(relogger);
        Ok(())
    }

    fn finish(
        &mut self,
        id: ProcessId,
        replay: &mut Replay,
        filter: &mut dyn Filter,
    ) -> Result<()> {
        let Some(index) = self.files.iter().position(|&(other, _)| other == id) else {
            return Ok(());
        };
        self.reloggers.swap_remove(index).finish(replay, filter)?;
        verify_output(&self.files.swap_remove(index).1, &mut ())?;
        let process = replay.processes().get(id);
        process.map_or(Ok(()), |process| self.outputs.finish(process)).map_err(Error::output)
    }
}
