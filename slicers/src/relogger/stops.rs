//! The two ends of a turn: leaving a stop of the input, and coming to the next.
//!
//! Memory that kept instructions turn out to need is stored at the last stop before them. So the
//! record that sets them going, a kernel entry or a thread's resumption, is held back until they
//! have run, and follows that memory in the file.

use relog_cpu::bits::vector;
use relog_cpu::{RegisterSet, Source, Trap};
use relog_replay::excerpt::{Record, RegisterCheck};
use relog_replay::{Replay, Stop};

use super::cursor::{Attempt, Entering};
use super::traps::{is_raised, may_have_begun_store};
use super::{Input, Phase, Relogger, Writer};

impl Relogger {
    /// Does what is due at the present stop, before the replay goes on.
    pub(super) fn depart(&mut self, input: Input) {
        self.write_stop(input);
        match self.cursor.gap {
            Some(gap) => self.begin_gap(input, gap),
            None if !self.wanted || self.phase == Phase::Keeping => {}
            // Delivering it would decode an instruction whose fetch went by unseen.
            None if input.replay.next_trap() == Some(Trap::Descriptor) => {}
            None => self.stitch(input),
        }
        if self.phase == Phase::Keeping {
            self.writer.catch_up(&mut self.output, input);
        }
        self.keep_top_table(input);
        if self.is_executing() {
            self.output.write_time();
            if self.is_check_due(input) && !self.writer.is_resuming() {
                self.write_check(input);
            }
            self.prepare_entry(input);
        }
    }

    /// Sees to it that a machine's player has the page tables that the input is on.
    pub(super) fn keep_top_table(&mut self, input: Input) {
        if let (Phase::Keeping, Writer::Machine(writer)) = (self.phase, &self.writer) {
            writer.keep_top_table(&mut self.output, input);
        }
    }

    /// Notes the state from which the player enters the kernel, if that comes next.
    fn prepare_entry(&mut self, input: Input) {
        let Some(entering) = &mut self.cursor.entering else { return };
        let secret = input.hidden_registers().intersects(RegisterSet::FLAGS);
        entering.flags = if secret { 0 } else { input.replay.cpu().arithmetic_flags() };
        if self.cursor.attempt == Attempt::Unrepeatable {
            self.output.memory.make_exact(input.memory());
        }
        if let Writer::Process(writer) = &mut self.writer {
            writer.prepare_entry(&mut self.output, input, entering.trap);
        }
    }

    /// Accounts for the instructions that led to a stop.
    pub(super) fn arrive(&mut self, replay: &Replay, stop: &Stop) {
        let ran = replay.count() - self.cursor.count;
        self.cursor.count = replay.count();
        self.output.shown.clear();
        self.writer.write_resumption(&mut self.output);
        let entered = self.cursor.entering.take_if(|_| ran > 0);
        // A kernel entry and a supplied value are counted by their own records. The rest is plain.
        let (kept, plain) = match entered {
            _ if !self.is_executing() => (0, 0),
            None => (ran, ran),
            Some(entering) => {
                let kept = self.write_entry(entering, ran);
                (kept, kept - 1)
            }
        };
        let is_value = matches!(stop, Stop::Supplied(..));
        let is_kept_value = is_value && plain > 0;
        self.output.add_instructions(plain - u64::from(is_kept_value));
        self.totals.kept += kept;
        self.totals.cut += ran - kept;

        for &frame in replay.hidden_frames() {
            self.output.memory.make_stale(replay.cpu().ram(), frame);
        }
        if let (Phase::Keeping, Writer::Process(writer)) = (self.phase, &self.writer) {
            writer.pass_on_messages(&mut self.output, replay);
        }
        if ran > 0 {
            self.cursor.attempt = Attempt::Repeatable;
        }
        if let Stop::Entering(trap) = *stop
            && replay.was_entry_imposed()
            && is_raised(trap, self.writer.level())
        {
            self.cursor.attempt = Attempt::Unrepeatable;
        }
        self.cursor.note(stop);
        self.cursor.unwritten = (is_kept_value || !is_value).then(|| stop.clone());
    }

    /// Writes the kernel entry that was the first of `ran` instructions. Returns how many are kept.
    fn write_entry(&mut self, Entering { trap, flags }: Entering, ran: u64) -> u64 {
        let repeatable = self.cursor.attempt == Attempt::Repeatable;
        let raised = repeatable && is_raised(trap, self.writer.level());
        self.output.push(&Record::Enter { trap, flags, raised });
        match &mut self.writer {
            Writer::Machine(_) => ran,
            Writer::Process(writer) => {
                writer.enter_kernel();
                1
            }
        }
    }

    pub(super) fn write_stop(&mut self, input: Input) {
        let Some(stop) = self.cursor.unwritten.take() else { return };
        if !self.phase.is_in_interval() {
            return;
        }
        if let Stop::Supplied(source, value) = stop {
            let base = if source == Source::Clock { self.output.time() } else { 0 };
            let stored = input.filter.scrub_value(source, value).wrapping_sub(base);
            self.output.push(&Record::Supply(stored as i64));
        }
        self.output.set_time(input.replay.time());
        if let Writer::Machine(writer) = &self.writer {
            writer.write_shown(&mut self.output, input);
        }
        if let (Stop::Returned, Phase::Keeping, Writer::Machine(_)) =
            (&stop, self.phase, &self.writer)
        {
            self.output.push(&Record::Returned);
        }
        self.write_stores(input.replay, &stop);
        match (stop, &mut self.writer) {
            (Stop::Process(event), Writer::Machine(_)) => self.output.write_event(input, event),
            (Stop::Process(event), Writer::Process(writer)) => {
                writer.write_event(&mut self.output, input, event);
            }
            // A process slice finds what it prints in its system calls instead.
            (Stop::Output(printed), Writer::Machine(writer)) => {
                writer.write_console(&mut self.output, input, &printed);
            }
            _ => {}
        }
    }

    /// Tells the player which unknown bytes its instructions wrote on the way to `stop`.
    fn write_stores(&mut self, replay: &Replay, stop: &Stop) {
        let may_be_incomplete = match *stop {
            Stop::Entering(Trap::Exception(exception)) => {
                may_have_begun_store(replay.cpu(), exception)
            }
            _ => matches!(stop, Stop::Stopped | Stop::Time),
        };
        if may_be_incomplete && self.output.memory.has_recent_stores() {
            self.output.memory.forget_recent_stores();
            self.cursor.attempt = Attempt::Unrepeatable;
        }
        self.output.memory.report_stores();
    }

    /// An instruction that raises a SIMD exception has set a flag in `mxcsr` by then. The player
    /// would make a check here before it tries the instruction, so the check waits for the next stop.
    pub(super) fn is_check_due(&self, input: Input) -> bool {
        let has_set_flag = matches!(input.replay.next_trap(), Some(Trap::Exception(raised)) if raised.vector == vector::SIMD);
        self.output.is_check_due() && !has_set_flag
    }

    pub(super) fn write_check(&mut self, input: Input) {
        let (registers, hidden) = (input.replay.cpu().registers(), input.hidden_registers());
        let registers = self.is_executing().then(|| RegisterCheck::new(registers, hidden));
        self.output.write_check(input, registers);
    }
}
