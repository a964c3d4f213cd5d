//! One replay that finds secrets, follows their taint and relogs what does not touch it.

use std::fs::File;

use relog_cpu::{Cpu, PAGE_SIZE, Trap, VirtAddr};
use relog_introspect::Text;
use relog_recording::{Level, Reader};
use relog_replay::{Replay, Stop};
use relog_taint_engine::{CellSpan, Grade, Label, NextStep, Origin, Stepped, TaintTracker};

use super::filter::RedactionFilter;
use super::find::{Finder, Haunts, Matcher, Places, SecretLocation, Sighting};
use super::origins::{MOST_WANTED, Origins, Suspect};
use super::report::{Culprit, Cut, Report};
use super::scope::Selected;
use super::{Limit, Options, RedactError, Secrets};
use crate::relogger::Relogger;
use crate::stages::{Plan, ProgressSink, Selection};

/// How far a cut reaches past the last tainted instruction. A loop over a secret then makes one
/// cut, which hides its branches, and costs one stitch.
const CUT_MARGIN: u64 = 500;
/// Cuts of one process that are closer than this many instructions are reported as one.
const REPORT_DISTANCE: u64 = 100_000;
/// After this many cut instructions, a pass that keeps too little gives up.
const GIVE_UP_AFTER: u64 = 100_000_000;

/// How much of each buffer of a system call is stored for `strace`.
const SHOWN_BYTES: usize = PAGE_SIZE;

/// How a pass ended.
pub(super) enum Outcome {
    /// The output is written.
    Done(Report),
    /// These bytes were secret before they were tainted.
    Again(Vec<Suspect>, Haunts),
}

/// What a pass is to do.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub secrets: &'a Secrets,
    pub options: Options,
    pub selection: &'a Selection,
    /// What the selection means.
    pub plan: &'a Plan,
    /// Whether to leave the search of the kernel's own pages to the audit.
    pub is_hasty: bool,
}

pub(super) struct Pass<'a> {
    replay: Replay,
    filter: RedactionFilter<'a>,
    /// Dropped as soon as the pass is known to be in vain.
    relogger: Option<Relogger>,
    job: Job<'a>,
    selected: Selected<'a>,
    /// Those that are still to come.
    origins: Origins,
    suspects: Vec<Suspect>,
    next: NextStep,
    /// The count up to which instructions are cut.
    cut_end: u64,
    /// Whether a process slice is between a system call of its threads and a return to one. Both
    /// are kept even in a cut: they run no instruction, and show what the process read and printed.
    sparing: bool,
    /// Whether a machine has just returned from a system call in a cut. That instant is kept, and so
    /// is the entry, for the same reason.
    has_returned: bool,
    report: Report,
    instructions_cut: u64,
    last_cut: u64,
}

impl<'a> Pass<'a> {
    pub(super) fn new(
        input: &Reader,
        job: Job<'a>,
        matcher: &'a mut Matcher,
        origins: Origins,
        haunts: Option<Haunts>,
    ) -> Result<Self, RedactError> {
        let mut replay = Replay::open(input, 0)?;
        let Job { secrets, options, plan, .. } = job;
        let selected = Selected::new(plan, &mut replay);
        let mut finder =
            Finder::new(&mut replay, matcher, secrets.marked(), options.every_write, Places::All);
        finder.keep_to(haunts);
        if job.is_hasty {
            finder.ignore_kernel();
        }
        let partial = input.header().origin == relog_recording::Origin::Excerpt;
        let filter = RedactionFilter::new(TaintTracker::new(options.policy), finder, partial);
        let mut pass = Self {
            replay,
            filter,
            relogger: None,
            job,
            selected,
            origins,
            suspects: Vec::new(),
            next: NextStep::Instruction,
            cut_end: 0,
            sparing: false,
            has_returned: false,
            report: Report::default(),
            instructions_cut: 0,
            last_cut: 0,
        };
        pass.plant();
        let sightings = std::mem::take(&mut pass.filter.finder.sightings);
        let seen = |number: &usize| sightings.iter().any(|sighting| sighting.secret == *number);
        let names = (0..secrets.list.len()).filter(seen).map(|it| secrets.list[it].name.clone());
        pass.report.in_snapshot = names.collect();
        for sighting in sightings {
            let label = Label::new(Origin(sighting.secret as u64), Grade::Copy);
            sighting.spots.iter().for_each(|spot| pass.filter.tracker.shadow.add(spot.cell, label));
        }
        for mut event in pass.replay.processes().catch_up(&Default::default()) {
            event.change.visit_text(|text| pass.filter.examine(pass.replay.cpu().ram(), text));
        }
        Ok(pass)
    }

    pub(super) fn run(
        mut self,
        output: File,
        give_up_output: &dyn Fn(),
        progress: &mut dyn ProgressSink,
    ) -> Result<Outcome, RedactError> {
        let scrubbed =
            |stage: &String| self.filter.scrubbed(&Text(stage.clone().into())).lossy().into_owned();
        let sliced = (!self.job.selection.is_everything()).then(|| self.job.selection.to_string());
        let stages = self.replay.recording().header().stages.iter().chain(&sliced);
        let stages = stages.map(scrubbed).collect();
        let symbols = &self.replay.recording().header().kernel_symbols;
        let stage = format!("redact --linkage {}", self.job.options.policy.linkage);
        let options = crate::relogger::Options {
            scope: self.selected.scope(),
            earlier_stages: Some(stages),
            commands: self.job.plan.commands.clone(),
            prompt: self.selected.level() == Level::Machine,
            without_symbols: !self.filter.finder.matcher.peek(symbols).is_empty(),
            ..crate::relogger::Options::like(&self.replay, stage)
        };
        self.relogger = Some(Relogger::new(&self.replay, output, options)?);

        let mut step = false;
        loop {
            let time = self.replay.time();
            let (stop, touched) = self.advance(step)?;
            self.observe(&stop)?;
            if !self.suspects.is_empty() && self.relogger.take().is_some() {
                give_up_output();
            }
            self.selected.note(&mut self.replay, &stop);
            if self.replay.time() != time {
                progress.advance(self.replay.time());
            }
            let blocked = self.filter.tracker.is_blocked(self.replay.cpu_mut(), &stop);
            let is_tainted = blocked
                || matches!(self.next, NextStep::Delivery(trap) if self.is_touched_by(trap));
            // What a process slice leaves out anyway needs no cut, whose margin would reach into it.
            if is_tainted && !self.sparing {
                let (count, rip) = (self.replay.count(), self.replay.cpu().registers().rip);
                if count >= self.cut_end {
                    tracing::trace!("a cut starts after {count} instructions, at {rip:#x}");
                }
                self.cut_through(count + 1);
            }
            // Tainted instructions come in runs, and trying to run on would only stop again.
            step = blocked || touched || self.next != NextStep::Instruction;
            if self.selected.level() == Level::Process {
                let calls = stop == Stop::Entering(Trap::Syscall);
                self.sparing |= calls || !self.selected.has_thread(&self.replay);
            } else if stop == Stop::Returned && self.replay.count() < self.cut_end {
                self.has_returned = follows_system_call(self.replay.cpu());
            }
            self.show_transfer();
            if stop == Stop::End {
                return self.finish();
            }
        }
    }

    /// Stores all but the secret bytes of what a system call has moved, for `strace`.
    fn show_transfer(&mut self) {
        let (Some(mut ranges), Some(relogger)) =
            (self.filter.finder.transfer.take(), &mut self.relogger)
        else {
            return;
        };
        ranges.iter_mut().for_each(|(_, length)| *length = SHOWN_BYTES.min(*length));
        relogger.show(ranges);
    }

    fn is_touched_by(&self, trap: Trap) -> bool {
        self.filter.tracker.is_touched_by(trap)
    }

    fn cut_through(&mut self, count: u64) {
        self.cut_end = self.cut_end.max(count.saturating_add(CUT_MARGIN));
    }

    /// Goes to the next stop. Also returns whether a step touched anything tainted.
    fn advance(&mut self, step: bool) -> Result<(Stop, bool), RedactError> {
        let Self { replay, filter, selected, .. } = self;
        // A return is stored only by running on, if for no instruction at all.
        let returns = self.next == NextStep::Instruction
            && (self.has_returned || self.sparing && selected.has_thread(replay));
        let calls = self.next == NextStep::Delivery(Trap::Syscall);
        let (step, counts) = (step && !returns, selected.has_instruction(replay));
        let start = replay.count();
        filter.tracker.shadow.fresh().for_each(|frame| filter.finder.note_tainted(frame));
        let cutting = start < self.cut_end && !(self.sparing || calls || returns);
        let mut limit = filter.finder.limit().min(self.origins.next_count(start));
        if step {
            filter.tracker.begin_step(replay.cpu_mut(), self.next);
            if self.next == NextStep::Instruction {
                filter.finder.mark(replay);
            }
        } else {
            if filter.tracker.take_breakpoint_change() {
                replay.set_breakpoints(filter.tracker.breakpoints());
            }
            limit = limit.min(filter.tracker.prepare(replay.cpu_mut(), filter.finder.guard()));
            if cutting {
                limit = limit.min(self.cut_end);
            } else if returns {
                limit = start;
            }
        }
        match &mut self.relogger {
            Some(relogger) if !selected.is_inside() => relogger.cut(replay, filter)?,
            Some(relogger) if cutting => relogger.skip(replay, filter)?,
            Some(relogger) => relogger.keep(),
            None => {}
        }
        let stop = match (&mut self.relogger, step) {
            (Some(relogger), true) => relogger.step(replay, filter)?,
            (Some(relogger), false) => relogger.run(replay, limit, filter)?,
            (None, true) => replay.step(filter)?,
            (None, false) => replay.run(limit, filter)?,
        };
        let stepped = match step {
            true => filter.tracker.end_step(replay.cpu(), replay.processes().last_running()),
            false => Stepped::Nothing,
        };
        let count = replay.count();
        // A kept delivery may write its frame over tainted bytes, which needs no cut.
        let touched = stepped == Stepped::Tainted && (cutting || self.sparing);
        if touched && cutting {
            self.cut_through(count);
        }
        self.next = self.next.after(&self.replay, &stop, count != start);
        if returns && stop == Stop::Limit {
            self.sparing = false;
        }
        self.has_returned &= stop != Stop::Limit && self.next == NextStep::Instruction;
        if counts {
            self.account(start, cutting)?;
        }
        Ok((stop, touched))
    }

    fn account(&mut self, start: u64, cut: bool) -> Result<(), RedactError> {
        let (instructions, now) = (self.replay.count() - start, self.replay.time());
        self.report.instructions += instructions;
        if !cut || instructions == 0 {
            return Ok(());
        }
        let pid = self.replay.processes().running().map(|running| running.process.pid);
        let near = start - self.last_cut < REPORT_DISTANCE;
        match self.report.cuts.last_mut() {
            Some(last) if near && last.process.as_ref().map(|process| process.pid) == pid => {
                last.time.end = now;
                last.instructions += instructions;
            }
            _ => {
                let process = Culprit::of(&self.replay);
                self.report.cuts.push(Cut { time: now..now, instructions, process });
            }
        }
        self.last_cut = self.replay.count();
        self.instructions_cut += instructions;
        let kept = 1.0 - self.instructions_cut as f64 / self.report.instructions as f64;
        if self.instructions_cut > GIVE_UP_AFTER && kept < self.job.options.min_kept {
            return Err(RedactError::TooMuch { kept });
        }
        Ok(())
    }

    /// Brings the taint up to date with a stop.
    fn observe(&mut self, stop: &Stop) -> Result<(), RedactError> {
        self.filter.relabel_injected(&self.replay);
        let thread = self.replay.running().map(|running| running.thread);
        let is_slice = self.replay.level() == Level::Process;
        let thread = thread.filter(|_| is_slice);
        let resumes = *stop == if is_slice { Stop::Returned } else { Stop::Stitched };
        if let Some((handover, shadow)) = self.filter.handover().filter(|_| resumes) {
            handover.resume(self.replay.cpu(), shadow, thread);
        }
        self.plant();

        let RedactionFilter { finder, tracker, .. } = &mut self.filter;
        finder.search(&mut self.replay, stop, &|cell| tracker.shadow.label(cell));
        for span in std::mem::take(&mut finder.released) {
            self.release(span);
        }
        for sighting in std::mem::take(&mut self.filter.finder.sightings) {
            self.taint(sighting, resumes);
        }
        if let Stop::Process(event) = stop {
            let ram = self.replay.cpu().ram();
            event.clone().change.visit_text(|text| self.filter.examine(ram, text));
            if let Some((handover, _)) = self.filter.handover().filter(|_| is_slice) {
                handover.note_event(event);
            }
        }
        let leaves =
            self.next == NextStep::Absence && matches!(stop, Stop::Entering(_) | Stop::Gap(_));
        if let Some((handover, shadow)) = self.filter.handover().filter(|_| leaves) {
            handover.suspend(self.replay.cpu(), shadow, thread, stop);
        }

        self.filter.finder.check_limits()?;
        if let Some((handover, _)) = self.filter.handover() {
            handover.check_limit()?;
        }
        if self.suspects.len() > MOST_WANTED {
            return Err(Limit::Data.into());
        }
        Ok(())
    }

    /// Plants the taint, and starts the cuts, that earlier passes have shown to be due now.
    fn plant(&mut self) {
        let count = self.replay.count();
        for seed in self.origins.seeds_at(count) {
            self.filter.tracker.shadow.add(seed.cell, seed.label);
        }
        while let Some(end) = self.origins.take_cut(count) {
            self.cut_through(end);
        }
    }

    /// Taints a sighting. Unless its bytes have only just come from outside, that is too late.
    fn taint(&mut self, sighting: Sighting, registers_are_new: bool) {
        let origin = Origin(sighting.secret as u64);
        let (cpu, injected) = (self.replay.cpu(), self.replay.injected());
        tracing::trace!(
            "{} bytes in {} after {} instructions",
            sighting.spots.len(),
            sighting.place,
            cpu.count()
        );
        for spot in sighting.spots {
            let is_now = spot.count == cpu.count();
            if is_now {
                self.filter.tracker.shadow.add(spot.cell, Label::new(origin, Grade::Copy));
            }
            let is_new = match spot.cell.address() {
                Some(_) => {
                    injected.iter().any(|each| each.copied_from.is_none() && spot.cell.is_in(each))
                }
                None => registers_are_new,
            };
            // A marked buffer's unused zeros have no past that matters.
            let is_padding =
                matches!(sighting.place, SecretLocation::Mark(_)) && spot.cell.value(cpu) == 0;
            if !(is_now && (is_new || is_padding)) {
                self.suspects.push(Suspect { spot, origin });
            }
        }
    }

    /// Untaints bytes for the guest. That is not its call for a copy of a secret that the user named.
    fn release(&mut self, span: CellSpan) {
        let (shadow, marked) = (&mut self.filter.tracker.shadow, self.job.secrets.marked());
        for cell in span.cells() {
            let label = shadow.label(cell);
            if label.grade() != Some(Grade::Copy)
                || label.sole_origin() == marked.map(|it| Origin(it as u64))
            {
                shadow.fill(CellSpan::new(cell, 1), Label::CLEAN);
            }
        }
    }

    fn finish(mut self) -> Result<Outcome, RedactError> {
        let (cut, late) = (self.instructions_cut, self.suspects.len());
        tracing::debug!("a pass cut {cut} instructions, and found {late} secret bytes late");
        let Some(relogger) = self.relogger else {
            return Ok(Outcome::Again(self.suspects, self.filter.finder.into_haunts()));
        };
        let Job { selection, plan, .. } = self.job;
        selection.check_ran(
            self.replay.processes(),
            &relogger.processes_that_ran(),
            &plan.ranges,
        )?;
        relogger.finish(&mut self.replay, &mut self.filter)?;
        for process in self.report.cuts.iter_mut().filter_map(|cut| cut.process.as_mut()) {
            process.name = self.filter.scrubbed(&process.name);
        }
        Ok(Outcome::Done(self.report))
    }
}

/// Whether the instruction before the next is `syscall`.
fn follows_system_call(cpu: &Cpu) -> bool {
    const SYSCALL: [u8; 2] = [0x0f, 0x05];
    let (at, mut code) = (cpu.registers().rip.wrapping_sub(SYSCALL.len() as u64), [0; _]);
    cpu.read_virtual(VirtAddr(at), &mut code).is_some() && code == SYSCALL
}
