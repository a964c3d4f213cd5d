//! Writes the stops of a replay.
//!
//! Memory that kept instructions turn out to need is stored at the last stop before them. So the
//! record that sets them going, a kernel entry or a thread's resumption, is held back until they
//! have run, and follows that memory in the file.

use iced_x86::{InstructionInfoFactory, OpAccess};
use relog_cpu::bits::{page_fault, vector};
use relog_cpu::{Cpu, Exception, PhysAddr, RegisterSet, Source, Trap};
use relog_introspect::{Change, ProcessEvent};
use relog_recording::Level;
use relog_replay::excerpt::{Check, OUTPUT_RANGES, Record, RegisterCheck};
use relog_replay::registers::scrubbed;
use relog_replay::thread_table::Parked;
use relog_replay::{Output, Replay, Stop, Stream};

use super::ledger::{Hint, Need};
use super::{Filter, Phase, Relogger, hidden_registers, input};

/// A check comes at the first stop after this many instructions or records.
const CHECK_INSTRUCTIONS: u64 = 1 << 27;
const CHECK_RECORDS: u64 = 1 << 13;
/// The bytes of a vector register.
const WIDEST_STORE: usize = 32;

/// A kernel entry.
pub(super) struct Entering {
    trap: Trap,
    /// The arithmetic flags, less any secret.
    flags: u8,
}

impl Entering {
    pub fn new(trap: Trap) -> Self {
        Self { trap, flags: 0 }
    }
}

impl Relogger {
    /// Does what is due at the present stop, before the replay goes on.
    pub(super) fn prepare(&mut self, replay: &mut Replay, filter: &dyn Filter) {
        self.write_stop(replay, filter);
        match &self.input_gap {
            Some(gap) if gap.is_empty() => self.leave(replay, filter, Phase::Skipping),
            Some(_) => self.leave(replay, filter, Phase::Cutting),
            None if !self.wanted || self.phase == Phase::Keeping => {}
            // Delivering it would decode an instruction whose fetch went by unseen.
            None if replay.next_trap() == Some(Trap::Descriptor) => {}
            None => self.stitch(replay, filter),
        }
        if self.phase == Phase::Keeping {
            match self.level {
                Level::Machine => self.sync_devices(replay, filter),
                Level::Process => self.switch_thread(replay, filter),
            }
            if self.is_executing() {
                self.prepare_to_execute(replay, filter);
            }
        }
        self.evict(replay);
    }

    /// Whether the player's processor is where the replay's is.
    pub(super) fn is_executing(&self) -> bool {
        self.phase == Phase::Keeping && (self.level == Level::Machine || self.thread.is_some())
    }

    fn sync_devices(&mut self, replay: &Replay, filter: &dyn Filter) {
        for frame in self.ledger.take_stale() {
            self.ledger.sync(input(replay, filter), frame, None);
        }
    }

    fn prepare_to_execute(&mut self, replay: &mut Replay, filter: &dyn Filter) {
        if self.ledger.out.now.time != self.ledger.out.written().time {
            self.ledger.out.catch_up();
        }
        if self.is_check_due() && self.resuming.is_none() {
            self.check(replay, filter);
        }
        let Some(entering) = &mut self.entering else { return };
        let secret = hidden_registers(replay, filter).intersects(RegisterSet::FLAGS);
        entering.flags = if secret { 0 } else { replay.cpu().arithmetic_flags() };
        let trap = entering.trap;
        if self.unrepeatable {
            self.ledger.pause(input(replay, filter));
        }
        if self.level == Level::Process {
            self.park_thread(replay, filter);
            self.note_call(replay, trap);
        }
    }

    /// Accounts for the instructions that led to a stop.
    pub(super) fn arrive(&mut self, replay: &Replay, stop: &Stop) {
        let ran = replay.count() - std::mem::replace(&mut self.count, replay.count());
        let mut kept = if self.is_executing() { ran } else { 0 };
        self.write_resumption();
        let mut plain = kept;
        if let Some(Entering { trap, flags }) = self.entering.take_if(|_| ran > 0)
            && kept > 0
        {
            let raised = is_raised(trap, self.level) && !self.unrepeatable;
            self.push(&Record::Enter { trap, flags, raised });
            if self.thread.take().is_some() {
                kept = 1;
            }
            plain = kept - 1;
        }
        // A supplied instruction is counted by its own record.
        let supplied = matches!(stop, Stop::Supplied(..)) && plain > 0;
        self.ledger.out.now.count += plain - u64::from(supplied);
        self.unrepeatable &= ran == 0;
        self.totals.kept += kept;
        self.totals.cut += ran - kept;
        for &frame in replay.hidden_frames() {
            self.ledger.make_stale(replay.cpu().ram(), frame);
        }
        match stop {
            Stop::Entering(trap) => {
                self.entering = Some(Entering::new(*trap));
                self.unrepeatable |= replay.was_entry_imposed() && is_raised(*trap, self.level);
            }
            Stop::Gap(gap) => self.input_gap = Some(gap.clone()),
            Stop::Stitched => self.input_gap = None,
            _ => {}
        }
        let unkept_value = matches!(stop, Stop::Supplied(..)) && !supplied;
        self.stop = (!unkept_value).then(|| stop.clone());
    }

    pub(super) fn write_resumption(&mut self) {
        if let Some(delta) = self.resuming.take() {
            self.push(&Record::Resume(delta));
        }
    }

    pub(super) fn write_stop(&mut self, replay: &Replay, filter: &dyn Filter) {
        let Some(stop) = self.stop.take() else { return };
        if matches!(self.phase, Phase::Unopened | Phase::Cutting) {
            return;
        }
        if let Stop::Supplied(source, value) = stop {
            let base = if source == Source::Clock { self.ledger.out.now.time } else { 0 };
            let stored = filter.scrub_value(source, value).wrapping_sub(base);
            self.push(&Record::Supply(stored as i64));
        }
        self.ledger.out.now.time = replay.time();
        if stop == Stop::Returned && self.level == Level::Machine && self.phase == Phase::Keeping {
            self.push(&Record::Returned);
        }
        let attempt = match stop {
            Stop::Entering(Trap::Exception(exception)) => {
                may_have_begun_store(replay.cpu(), exception)
            }
            _ => matches!(stop, Stop::Stopped | Stop::Time),
        };
        self.unrepeatable |= self.ledger.settle(!attempt);
        match stop {
            Stop::Process(event) => self.write_event(event, filter),
            Stop::Output(output) => self.write_output(replay, filter, &output),
            _ => {}
        }
    }

    pub(super) fn write_event(&mut self, mut event: ProcessEvent, filter: &dyn Filter) {
        if self.level == Level::Process {
            match &event.change {
                _ if !self.is_selected(event.process) => return,
                // A slice says which thread runs when one resumes.
                Change::Running { .. } => return,
                Change::Mappings { range, mappings } if self.phase != Phase::Cutting => {
                    self.spaces.note_mappings(event.process, range, mappings);
                }
                Change::Exited(_) => self.spaces.note_exit(event.process),
                Change::ThreadExited(thread) => drop(self.calls.remove(thread)),
                _ => {}
            }
        }
        filter.scrub_event(&mut event);
        self.annotate(event);
    }

    pub(super) fn annotate(&mut self, event: ProcessEvent) {
        self.threads.apply(self.ledger.out.now.time, &event);
        self.push(&Record::Process(event));
    }

    /// A process slice finds its output in its system calls instead.
    fn write_output(&mut self, replay: &Replay, filter: &dyn Filter, output: &Output) {
        if self.level == Level::Process {
            return;
        }
        let pieces = output.ranges.iter().flat_map(|&(at, length)| at.pieces(length));
        let ranges: Vec<_> = pieces.map(|(at, part)| (at, part.len() as u16)).collect();
        for &(at, length) in &ranges {
            let need = Need::Read(at.offset()..at.offset() + usize::from(length));
            self.ledger.provide(input(replay, filter), at.frame(), need, Hint::default());
        }
        self.print(output.stream, &ranges);
    }

    /// Has the player print what it holds at some of the input's addresses.
    pub(super) fn print(&mut self, stream: Stream, ranges: &[(PhysAddr, u16)]) {
        for ranges in ranges.chunks(OUTPUT_RANGES) {
            let in_output = |&(at, length): &(PhysAddr, u16)| {
                Some((self.ledger.get(at.frame())?.slot.address() + at.offset() as u64, length))
            };
            let ranges = ranges.iter().filter_map(in_output).collect();
            self.push(&Record::Output { stream, ranges });
        }
    }

    pub(super) fn is_check_due(&self) -> bool {
        self.ledger.out.now.count - self.checked.0 >= CHECK_INSTRUCTIONS
            || self.ledger.out.records() - self.checked.1 >= CHECK_RECORDS
    }

    pub(super) fn check(&mut self, replay: &Replay, filter: &dyn Filter) {
        let memory = self.ledger.fingerprint(input(replay, filter));
        let hidden = hidden_registers(replay, filter);
        let registers =
            self.is_executing().then(|| RegisterCheck::new(replay.cpu().registers(), hidden));
        self.push(&Record::Check(Box::new(Check { memory, registers })));
        self.checked = (self.ledger.out.now.count, self.ledger.out.records());
    }
}

/// The processor's registers as the player has them.
pub(super) fn as_played(replay: &Replay, filter: &dyn Filter) -> Parked {
    let hidden = hidden_registers(replay, filter);
    Parked { registers: scrubbed(replay.cpu().registers(), hidden), hidden }
}

/// Whether the player's processor comes to a trap by itself, rather than being stopped for it.
/// A process slice maps its pages with all rights, so it takes page faults like interrupts.
fn is_raised(trap: Trap, level: Level) -> bool {
    match trap {
        Trap::Interrupt(_) => false,
        Trap::Exception(exception) if exception.vector == vector::PAGE_FAULT => {
            level == Level::Machine
        }
        _ => true,
    }
}

/// Whether the instruction that raised `exception` may have reported a store that it did not make.
/// If not, the latest stores stand, and a debugger finds them on the stack of a crash.
fn may_have_begun_store(cpu: &Cpu, exception: Exception) -> bool {
    let Some(instruction) = cpu.next_instruction() else { return true };
    let mut factory = InstructionInfoFactory::new();
    let mut stores = factory.info(&instruction).used_memory().iter().filter(|operand| {
        !matches!(operand.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
    });
    match (stores.next(), stores.next()) {
        (None, _) => false,
        // One small store that faults was never reported, unless it began on the page before.
        (Some(store), None) if (1..=WIDEST_STORE).contains(&store.memory_size().size()) => {
            exception.vector != vector::PAGE_FAULT
                || exception.error & page_fault::WRITE == 0
                || exception.address.offset() == 0 && exception.address.0 != 0
        }
        _ => true,
    }
}
