//! `slice`: keeps some times, some processes, or both.

use std::collections::BTreeSet;
use std::fs::File;

use relog_cpu::Unobserved;
use relog_introspect::{Change, ProcessEvent, ProcessId, ProcessTable};
use relog_recording::Reader;
use relog_replay::{Replay, Stop};

use super::survey::{Plan, Survey};
use super::window::Window;
use super::{ProgressSink, Selection, Task, start_over, verify_output};
use crate::error::Result;
use crate::relogger::{Options, Relogger, Scope};

/// Writes a slice of `input` to the empty file `output`, and verifies it.
pub fn slice(
    input: &Reader,
    selection: &Selection,
    output: &File,
    progress: &mut dyn ProgressSink,
) -> Result<()> {
    let mut plan = Survey { input, selection, progress }.plan(true)?;
    while let Outcome::WrongGuess(table) =
        Pass::new(input, selection, &plan)?.write(output, progress)?
    {
        match selection.choose(&table) {
            Ok(processes) => plan = Plan::new(plan.ranges, processes, table, true),
            Err(_) => plan = Survey { input, selection, progress }.plan(false)?,
        }
    }
    verify_output(output, progress)
}

/// How a pass ended.
enum Outcome {
    Written,
    /// The plan was a wrong guess. This is the table to choose from instead.
    WrongGuess(ProcessTable),
}

/// What an event says about a guess at the processes.
#[derive(PartialEq)]
enum Guess {
    MayHold,
    /// A process has gained or lost a name that was asked for.
    Unlikely,
}

struct Pass<'a> {
    selection: &'a Selection,
    plan: &'a Plan,
    replay: Replay,
    window: Window<'a>,
    /// The plan's processes, and those that have joined its guess.
    processes: BTreeSet<ProcessId>,
    /// Those of them that have not ended.
    remaining: BTreeSet<ProcessId>,
}

impl<'a> Pass<'a> {
    fn new(input: &Reader, selection: &'a Selection, plan: &'a Plan) -> Result<Self> {
        let mut replay = Replay::open(input, plan.from)?;
        let window = Window::new(&plan.ranges, &mut replay);
        let (processes, remaining) = (plan.processes.clone(), plan.processes.clone());
        Ok(Self { selection, plan, replay, window, processes, remaining })
    }

    fn is_guess(&self) -> bool {
        !self.processes.is_empty() && self.plan.certain.is_none()
    }

    fn write(mut self, output: &File, progress: &mut dyn ProgressSink) -> Result<Outcome> {
        let mut options = Options::like(&self.replay, self.selection.to_string());
        (options.whole_snapshot, options.context, options.scripts) = (true, true, true);
        options.messages = true;
        options.commands.clone_from(&self.plan.commands);
        if !self.processes.is_empty() {
            options.scope = Scope::Processes(self.processes.clone());
        }
        let mut relogger = Relogger::new(&self.replay, start_over(output)?, options)?;
        let filter = &mut self.selection.filter();
        progress.begin(Task::Writing, self.plan.times(&self.replay));
        while !self.window.is_over() {
            match relogger.run(&mut self.replay, u64::MAX, filter)? {
                Stop::Time => {
                    self.window.cross(&mut self.replay);
                    if !self.window.is_inside() {
                        relogger.cut(&mut self.replay, filter)?;
                        self.leap(&mut relogger)?;
                    }
                    self.keep_if_wanted(&mut relogger);
                }
                Stop::Process(event) if !self.processes.is_empty() => {
                    let guess = self.follow_guess(&event, &mut relogger);
                    if guess == Guess::Unlikely {
                        return self.run_out(progress).map(Outcome::WrongGuess);
                    }
                    if let Change::Started { .. } = event.change {
                        self.keep_if_wanted(&mut relogger);
                    } else if let Change::Exited(_) = event.change {
                        self.remaining.remove(&event.process);
                        if self.remaining.is_empty() && !self.is_guess() {
                            break;
                        }
                    }
                }
                Stop::End => break,
                _ => progress.advance(self.replay.time()),
            }
        }

        let table = self.plan.certain.as_ref().unwrap_or(self.replay.processes());
        if self.is_guess() && self.selection.choose(table).ok().as_ref() != Some(&self.processes) {
            return Ok(Outcome::WrongGuess(table.clone()));
        }
        self.selection.check_ran(table, &relogger.processes_that_ran(), &self.plan.ranges)?;
        relogger.finish(&mut self.replay, filter).map(|_| Outcome::Written)
    }

    /// Skips most of a long gap, unless a guess has to be checked against what happens in it.
    fn leap(&mut self, relogger: &mut Relogger) -> Result<()> {
        if !self.is_guess()
            && let Some(later) = self.window.leap(&self.replay)?
        {
            relogger.jump(&self.replay, &later);
            self.replay = later;
        }
        Ok(())
    }

    /// A slice of processes begins when the first of them exists.
    fn keep_if_wanted(&self, relogger: &mut Relogger) {
        let table = self.replay.processes();
        let exists = self.remaining.iter().any(|&id| table.get(id).is_some());
        if self.window.is_inside() && (exists || self.processes.is_empty()) {
            relogger.keep();
        }
    }

    /// If the plan is a guess, takes in a new process that fits.
    fn follow_guess(&mut self, event: &ProcessEvent, relogger: &mut Relogger) -> Guess {
        let process = self.replay.processes().get(event.process).filter(|_| self.is_guess());
        let Some(process) = process else { return Guess::MayHold };
        let inherits = process.parent.is_some_and(|parent| self.processes.contains(&parent));
        let wanted = self.selection.children && inherits
            || self.selection.processes.iter().any(|selector| selector.fits(process));
        match event.change {
            Change::Started { .. } if wanted => {
                self.processes.insert(process.id);
                self.remaining.insert(process.id);
                relogger.add_process(process.id);
                Guess::MayHold
            }
            Change::Exec { .. } | Change::Renamed(_)
                if wanted != self.processes.contains(&process.id) =>
            {
                Guess::Unlikely
            }
            _ => Guess::MayHold,
        }
    }

    /// Replays to the end of the last range without writing.
    fn run_out(mut self, progress: &mut dyn ProgressSink) -> Result<ProcessTable> {
        progress.begin(Task::Surveying, self.plan.times(&self.replay));
        while !self.window.is_over() {
            match self.replay.run(u64::MAX, &mut Unobserved)? {
                Stop::Time => self.window.cross(&mut self.replay),
                Stop::End => break,
                _ => progress.advance(self.replay.time()),
            }
        }
        Ok(self.replay.processes().clone())
    }
}
