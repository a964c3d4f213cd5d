//! The changes of [`Phase`]: the start of a gap, and the snapshot or stitch that ends one.

use relog_cpu::Frame;
use relog_replay::Replay;
use relog_replay::excerpt::Record;

use super::cursor::Attempt;
use super::memory::Extent;
use super::{Gap, Input, Phase, Relogger, Writer};
use crate::excerpt_writer::When;

impl Relogger {
    /// Begins a gap, or makes a skip into a cut.
    pub(super) fn begin_gap(&mut self, input: Input, gap: Gap) {
        let next = self.phase.after(gap);
        if next == self.phase {
            return;
        }
        self.writer.write_resumption(&mut self.output);
        if gap == Gap::Cut {
            let end = self.writer.end_of_interval(&self.output, input);
            self.output.end_interval(end);
        }
        if gap == Gap::Cut || self.is_check_due(input) {
            self.write_check(input);
        }
        self.output.memory.make_exact(input.memory());
        if self.is_executing() {
            self.writer.suspend(&mut self.output, input);
        }
        match (gap, &mut self.writer) {
            (Gap::Skip, _) => self.write_gap(0),
            // The record of a cut says how long it is, so it waits for the stitch.
            (Gap::Cut, Writer::Machine(_)) => {}
            (Gap::Cut, Writer::Process(writer)) => writer.forget_calls(),
        }
        self.phase = next;
    }

    /// After a cut, goes over from one replay of an original to another that was opened further on.
    pub(crate) fn jump(&mut self, from: &Replay, to: &Replay) {
        debug_assert!(!self.phase.is_in_interval(), "a jump within a kept interval");
        let (old, new) = (from.cpu().ram(), to.cpu().ram());
        let frames = (0..old.frame_limit() as u32).map(Frame);
        for frame in frames.filter(|&frame| old.page(frame) != new.page(frame)) {
            self.output.memory.note_foreign_write(old, frame, Extent::Part);
        }
        self.cursor.count = to.count();
        self.cursor.entering = None;
    }

    fn write_gap(&mut self, nanos: u64) {
        self.totals.gaps += 1;
        self.output.push(&Record::Gap { nanos });
        if nanos > 0 {
            self.output.threads.cross_gap();
        }
    }

    /// Ends a gap, or begins the output.
    pub(super) fn stitch(&mut self, input: Input) {
        self.output.memory.end_gap();
        match self.phase {
            Phase::Keeping => return,
            Phase::Skipping => self.output.memory.hide_stale(When::Now),
            Phase::Unopened => {
                self.output.start(input.replay);
                self.begin_interval(input);
            }
            Phase::Cutting => {
                self.write_gap(input.replay.time().saturating_sub(self.output.written_time()));
                self.begin_interval(input);
            }
        }
        // A thread of a process slice gets its registers when it resumes.
        if let Writer::Machine(writer) = &self.writer {
            writer.write_processor(&mut self.output, input);
        }
        self.output.push(&Record::Stitched { in_thread: input.replay.running().is_some() });
        self.phase = Phase::Keeping;
        self.cursor.attempt = Attempt::Unrepeatable;
    }

    /// Opens a snapshot or a stitch, and restates the processes that exist.
    fn begin_interval(&mut self, input: Input) {
        let output = &mut self.output;
        output.begin_interval();
        output.memory.open();
        let events = input.replay.processes().catch_up(output.threads.table());
        match &mut self.writer {
            Writer::Machine(writer) => writer.begin_interval(output, input, events),
            Writer::Process(writer) => writer.begin_interval(output, input, events),
        }
        if self.context {
            output.write_sleeping_threads(input.replay);
        }
    }
}
