//! The ends of kept intervals, and the snapshot and stitches that begin them.

use relog_cpu::{Frame, RegisterSet, Registers};
use relog_recording::Level;
use relog_replay::Replay;
use relog_replay::excerpt::{Record, Start};
use relog_replay::registers::Delta;

use super::events::as_played;
use super::ledger::{Hint, Need};
use super::{Filter, Phase, Relogger, hidden_registers, input};
use crate::excerpt_writer::When;

impl Relogger {
    /// Begins a gap, or makes a skip into a cut.
    pub(super) fn leave(&mut self, replay: &Replay, filter: &dyn Filter, gap: Phase) {
        match (self.phase, gap) {
            (Phase::Keeping, _) | (Phase::Skipping, Phase::Cutting) => {}
            _ => return,
        }
        self.write_resumption();
        if gap == Phase::Cutting {
            self.end_interval(replay);
        }
        if gap == Phase::Cutting || self.is_check_due() {
            self.check(replay, filter);
        }
        self.ledger.pause(input(replay, filter));
        if self.is_executing() {
            self.left = as_played(replay, filter);
            self.park_thread(replay, filter);
        }
        if gap == Phase::Skipping {
            self.write_gap(0);
        } else {
            self.calls.clear();
        }
        (self.phase, self.thread) = (gap, None);
    }

    /// An interval of a process slice ends with its last process.
    fn end_interval(&mut self, replay: &Replay) {
        let (out, processes) = (&mut self.ledger.out, self.threads.table().processes());
        let over = self.level == Level::Process && processes.iter().all(|one| one.end.is_some());
        out.now.time = if over { out.written().time } else { replay.time() };
        out.catch_up();
        if let Some(interval) = self.intervals.last_mut() {
            interval.end = out.now.time;
        }
    }

    /// After a cut, goes over from one replay of an original to another that was opened further on.
    pub(crate) fn jump(&mut self, from: &Replay, to: &Replay) {
        let (old, new) = (from.cpu().ram(), to.cpu().ram());
        let frames = (0..old.frame_limit() as u32).map(Frame);
        for frame in frames.filter(|&frame| old.page(frame) != new.page(frame)) {
            self.ledger.note_foreign_write(old, frame, false);
        }
        (self.count, self.entering) = (to.count(), None);
    }

    fn write_gap(&mut self, nanos: u64) {
        self.totals.gaps += 1;
        self.push(&Record::Gap { nanos });
        if nanos > 0 {
            self.threads.cross_gap();
        }
    }

    /// Ends a gap, or begins the output.
    pub(super) fn stitch(&mut self, replay: &mut Replay, filter: &dyn Filter) {
        self.ledger.in_gap = false;
        self.ledger.evictions.append(&mut self.cached_in_gap);
        if self.phase == Phase::Skipping {
            self.ledger.hide_stale(When::Now);
        } else {
            self.begin_interval(replay, filter);
            replay.cpu_mut().memory_mut().flush_tlb();
        }
        if self.level == Level::Machine {
            let (cpu, hidden) = (replay.cpu(), hidden_registers(replay, filter));
            let delta = Delta::new(&self.left.registers, self.left.hidden, cpu.registers(), hidden);
            self.push(&Record::Registers(delta));
            self.push(&Record::System(Box::new(cpu.system().clone())));
        }
        self.push(&Record::Stitched { in_thread: replay.running().is_some() });
        (self.phase, self.unrepeatable) = (Phase::Keeping, true);
    }

    fn begin_interval(&mut self, replay: &Replay, filter: &dyn Filter) {
        let (first, time) = (self.phase == Phase::Unopened, replay.time());
        if first {
            let (profile, ram_size) = (replay.cpu().profile(), self.ram_size);
            self.ledger.out.start(Start { profile, ram_size, time });
        } else {
            self.write_gap(time.saturating_sub(self.ledger.out.written().time));
        }
        let time = self.ledger.out.now.time;
        if self.intervals.last().is_none_or(|last| last.end < time) {
            self.intervals.push(time..time);
        }
        self.phase = Phase::Cutting;
        self.ran_lately.clear();
        self.ledger.open();
        self.ledger.hide_stale(When::Opening);
        self.spaces.open();
        if first && self.level == Level::Machine && self.options.whole_snapshot {
            self.store_all_memory(replay, filter);
        }
        for event in replay.processes().catch_up(self.threads.table()) {
            self.write_event(event, filter);
        }
        if self.options.context {
            self.store_sleeping_threads(replay);
        }
    }

    fn store_all_memory(&mut self, replay: &Replay, filter: &dyn Filter) {
        let (input, ram) = (input(replay, filter), replay.cpu().ram());
        for frame in (0..ram.frame_limit() as u32).map(Frame) {
            if ram.contains(frame) && !input.known.bytes(frame).is_empty() {
                self.ledger.provide(input, frame, Need::Page, Hint::default());
            }
        }
    }

    fn store_sleeping_threads(&mut self, replay: &Replay) {
        let running = replay.running().map(|running| running.thread);
        let processes = self.threads.table().processes().iter();
        let threads: Vec<_> = processes.flat_map(|process| &process.threads).copied().collect();
        for thread in threads.into_iter().filter(|&thread| Some(thread) != running) {
            if let Some(parked) = replay.parked(thread) {
                let (reset, sure) = (Registers::default(), RegisterSet::EMPTY);
                let delta = Delta::new(&reset, sure, &parked.registers, parked.hidden);
                self.push(&Record::Parked(thread, delta));
                self.threads.park(thread, parked.clone());
            }
        }
    }
}
