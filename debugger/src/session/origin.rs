//! Going back to where a byte was produced, through its copies.
//!
//! Each round finds the last write to the byte's present place, and asks the taint engine's rules
//! what that instruction made it from. A write to memory is found at full speed, by an observer. A
//! write to a register takes stepping, but is seldom far back.

use std::ops::Range;

use relog_cpu::{
    Access, AccessKind, Accessor, Interest, Observer, PhysAddr, Ram, Unobserved, Verdict, VirtAddr,
    gpr,
};
use relog_introspect::Tid;
use relog_recording::Level;
use relog_replay::{Mark, Position, Stop};
use relog_taint_engine::{Cell, CellSpan, Effect, Link, NextStep, Stepper, register_bytes};

use super::{Session, is_long};
use crate::Result;

/// How many instructions are first stepped through in search of a write to a register.
const FIRST_WINDOW: u64 = 256;
/// The search gives up after about twice this many, and after this many copies.
const LONGEST_WINDOW: u64 = 1 << 24;
const MOST_COPIES: usize = 1000;

/// Where the first byte of a value is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Held {
    Memory(VirtAddr),
    /// In a thread's register, at this offset among the [`register_bytes`].
    Register(Tid, usize),
}

/// What produced a byte.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Producer {
    /// The next instruction computes it, or has it as a constant.
    Instruction,
    /// The next instruction reads it from outside, as from a clock.
    Reading,
    /// The next instruction is the system call that gives it.
    SystemCall,
    /// A device, or the kernel or another process outside a slice, has just written it.
    Outside,
    /// Something in a gap, which lacks these times.
    Gap(Range<u64>),
    /// It was there at the start.
    Before,
    /// It is older than the search goes.
    TooFar,
}

/// The past of a byte.
pub(crate) struct Past {
    /// The instructions that copied it, the last first.
    pub copies: Vec<(Position, VirtAddr)>,
    pub producer: Producer,
}

/// A byte of the machine. In a process slice, each thread has registers of its own.
#[derive(Clone, Copy)]
struct Byte {
    cell: Cell,
    thread: Option<Tid>,
}

/// The last change to a byte.
enum Write {
    /// By the instruction with this count.
    Instruction(u64),
    /// A process slice's copy-on-write, from this byte and after this stop.
    Copy(Cell, Mark),
    /// Just before this count.
    Outside(u64),
    Gap(Mark, Range<u64>),
    None(Producer),
}

impl Session {
    /// Goes back to what produced a byte, or else to its oldest copy. It does not move if the recording lacks the byte.
    pub(crate) fn go_to_origin(&mut self, held: Held) -> Result<Option<Past>> {
        let Some(mut byte) = self.byte(held) else { return Ok(None) };
        let mut copies = Vec::new();
        let producer = loop {
            let oldest = self.timeline.mark();
            let write = match byte.cell.address() {
                _ if copies.len() == MOST_COPIES => break Producer::TooFar,
                Some(at) => self.last_store(at)?,
                None => self.last_assignment(byte)?,
            };
            match write {
                Write::Instruction(count) => match self.source(count, byte.cell)? {
                    Ok(source) => {
                        let replay = self.replay();
                        copies.push((replay.position(), VirtAddr(replay.cpu().registers().rip)));
                        byte = Byte { cell: source, thread: self.slice_thread() };
                    }
                    Err(producer) => break producer,
                },
                Write::Copy(source, before) => {
                    self.timeline.go_to(before)?;
                    byte.cell = source;
                }
                Write::Outside(count) => break self.go_to_input(count)?,
                Write::Gap(at, times) => {
                    self.timeline.go_to(at)?;
                    break Producer::Gap(times);
                }
                Write::None(producer) => {
                    self.timeline.go_to(oldest)?;
                    break producer;
                }
            }
        };
        self.stay_in_process()?;
        Ok(Some(Past { copies, producer }))
    }

    fn byte(&self, held: Held) -> Option<Byte> {
        match held {
            Held::Memory(at) => {
                let phys = self.replay().cpu().ram().translate(self.page_tables()?, at)?.phys;
                (self.read(at, &mut [0]) == 1)
                    .then_some(Byte { cell: Cell::memory(phys), thread: None })
            }
            Held::Register(thread, offset) => {
                Some(Byte { cell: Cell::register(offset), thread: self.focus.map(|_| thread) })
            }
        }
    }

    /// The thread that runs in a process slice, be it debugged or not.
    fn slice_thread(&self) -> Option<Tid> {
        self.focus.and(self.replay().running()).map(|running| running.thread)
    }

    /// The last write to a byte of memory. This moves the replay.
    fn last_store(&mut self, at: PhysAddr) -> Result<Write> {
        let mut watch = StoreWatch { at, is_stepping: false, interest: Interest::fresh() };
        let mut end = self.timeline.mark();
        // A byte that only becomes known after a gap may have been written in it.
        let mut is_revealed = false;
        while end > self.begin
            && let Some(start) = self.timeline.checkpoint_before(end)
        {
            self.timeline.go_to(start)?;
            // The last write, and the last gap since.
            let (mut last, mut gap, was_revealed) = (None, None, is_revealed);
            while self.timeline.mark() < end {
                let before = self.timeline.mark();
                let is_in_gap = self.is_at_gap() || self.replay().gap().is_some();
                let limit =
                    if watch.is_stepping { before.count + 1 } else { end.limit_from(before) };
                let stop = self.timeline.advance(limit, &mut watch)?;
                let now = self.timeline.mark();
                if watch.is_stepping && now.count > before.count {
                    (last, gap) = (Some(Write::Instruction(before.count)), None);
                }
                watch.is_stepping = stop == Stop::Stopped;
                for injected in
                    self.replay().injected().iter().filter(|it| Cell::memory(at).is_in(it))
                {
                    is_revealed |= !injected.changed;
                    last = match injected.copied_from {
                        Some(from) => {
                            let source = Cell::memory(from + (at.0 - injected.phys.0));
                            Some(Write::Copy(
                                source,
                                before.max(Mark::before(now.count.saturating_sub(1))),
                            ))
                        }
                        None if is_in_gap || !injected.changed => gap.take().or(last),
                        None => Some(Write::Outside(now.count)),
                    };
                }
                match stop {
                    Stop::Gap(times) => gap = Some(Write::Gap(now, times)),
                    Stop::End => break,
                    _ => {}
                }
            }
            if let Some(last) = gap.filter(|_| was_revealed).or(last) {
                return Ok(last);
            }
            end = start;
        }
        Ok(Write::None(Producer::Before))
    }

    /// The last write to a byte of a register. This moves the replay.
    fn last_assignment(&mut self, byte: Byte) -> Result<Write> {
        let (mut end, mut window) = (self.timeline.mark().count, FIRST_WINDOW);
        loop {
            let start = end.saturating_sub(window).max(self.begin.count);
            self.timeline.go_to(Mark::before(start))?;
            if let Some(write) = self.assignment_before(end, byte)? {
                return Ok(write);
            }
            if start == self.begin.count || window == LONGEST_WINDOW {
                let is_start = start == self.begin.count;
                return Ok(Write::None(if is_start { Producer::Before } else { Producer::TooFar }));
            }
            (end, window) = (start, 2 * window);
        }
    }

    /// Steps up to the count `end`, and returns the last write to a byte of a register on the way.
    fn assignment_before(&mut self, end: u64, byte: Byte) -> Result<Option<Write>> {
        let (mut stepper, mut next, mut last) = (Stepper::default(), NextStep::Instruction, None);
        while self.timeline.mark() < Mark::before(end) {
            let count = self.timeline.mark().count;
            let is_own = next != NextStep::Absence && self.slice_thread() == byte.thread;
            stepper.begin(self.replay().cpu(), next);
            let stop = self.timeline.advance(end.min(count + 1), &mut Unobserved)?;
            let (replay, now) = (self.replay(), self.timeline.mark());
            next = next.after(replay, &stop, now.count > count);
            let effect = stepper.end(replay.cpu(), None).filter(|_| is_own);
            if effect.is_some_and(|it| {
                it.assignments().any(|(to, _)| to.cells().any(|it| it == byte.cell))
            }) {
                last = Some(Write::Instruction(count));
            }
            match stop {
                Stop::Gap(times) if is_long(&times) || is_own => {
                    last = Some(Write::Gap(now, times))
                }
                Stop::Returned if self.has_kernel_set(byte) => {
                    last = Some(Write::Outside(now.count))
                }
                Stop::End => break,
                _ => {}
            }
        }
        Ok(last)
    }

    /// Whether the kernel under a process slice has set a register of the thread that has just returned.
    fn has_kernel_set(&self, Byte { cell, thread }: Byte) -> bool {
        let replay = self.replay();
        let Some(thread) = thread.filter(|_| self.slice_thread() == thread) else { return false };
        let Some(departure) = self.visits().departures.get(&thread) else { return true };
        let is_result =
            departure.call.is_some() && CellSpan::gpr(gpr::RAX).cells().any(|it| it == cell);
        let value_then = replay.parked(thread).and_then(|parked| {
            let bytes = register_bytes(&parked.registers);
            (0..bytes.len())
                .find(|&offset| Cell::register(offset) == cell)
                .map(|offset| bytes[offset])
        });
        is_result || value_then != Some(cell.value(replay.cpu()))
    }

    /// Goes to the instruction with this count, and finds the byte that it copies to `cell`.
    fn source(&mut self, count: u64, cell: Cell) -> Result<std::result::Result<Cell, Producer>> {
        self.timeline.go_to(Mark::before(count))?;
        let (mut stepper, mut next) = (Stepper::default(), NextStep::Instruction);
        let (effect, stop) = loop {
            stepper.begin(self.replay().cpu(), next);
            let stop = self.timeline.advance(count + 1, &mut Unobserved)?;
            next = next.after(self.replay(), &stop, false);
            match stepper.end(self.replay().cpu(), None) {
                Some(effect) => break (effect.clone(), stop),
                None if stop == Stop::End => break (Effect::default(), stop),
                None => {}
            }
        };
        let value = cell.value(self.replay().cpu());
        self.timeline.go_to(Mark::before(count))?;
        if matches!(stop, Stop::Supplied(..)) {
            return Ok(Err(Producer::Reading));
        }
        let source =
            copied_to(&effect, cell).into_iter().find(|it| it.value(self.replay().cpu()) == value);
        Ok(source.ok_or(Producer::Instruction))
    }

    /// Goes to what wrote from outside just before this count.
    fn go_to_input(&mut self, count: u64) -> Result<Producer> {
        self.timeline.go_to(Mark::before(count))?;
        let departure =
            self.slice_thread().and_then(|it| self.visits().departures.get(&it).copied());
        let has_returned =
            self.replay().level() == Level::Process && self.visits().returned == count;
        match departure.filter(|it| it.call.is_some() && has_returned) {
            Some(call) => self
                .timeline
                .go_to(Mark::before(call.at.count))
                .map(|()| Ok(Producer::SystemCall))?,
            None => Ok(Producer::Outside),
        }
    }
}

/// The bytes of which an effect may have copied one to `cell`. There are none if it computed that.
fn copied_to(effect: &Effect, cell: Cell) -> Vec<Cell> {
    let mut assignments = effect.assignments().rev();
    let found = assignments
        .find_map(|(to, sources)| Some((to.cells().position(|it| it == cell)?, sources)));
    let Some((index, sources)) = found else { return Vec::new() };
    let mut cells = Vec::new();
    for source in sources {
        match source.link {
            Link::Copy => cells.extend(source.from.part(index, 1).cells()),
            Link::Shuffle => cells.extend(source.from.cells()),
            // An address or a condition chooses what is copied.
            Link::Lookup { .. } => {}
            _ if source.from == CellSpan::FLAGS => {}
            _ => return Vec::new(),
        }
    }
    cells
}

/// Stops the instructions that write one byte.
struct StoreWatch {
    at: PhysAddr,
    is_stepping: bool,
    interest: Interest,
}

impl Observer for StoreWatch {
    fn access(&mut self, _: &Ram, access: &Access) -> Verdict {
        if access.kind != AccessKind::Write || access.phys.frame() != self.at.frame() {
            return Verdict::Cache;
        }
        let is_instruction = matches!(access.accessor, Accessor::User | Accessor::Kernel);
        let is_hit = self.at.0.wrapping_sub(access.phys.0) < access.length as u64;
        let offset = self.at.offset();
        match is_hit && is_instruction && !self.is_stepping {
            true => Verdict::Stop,
            false => Verdict::except(std::iter::once(offset..offset + 1)),
        }
    }

    fn interest(&self) -> Interest {
        self.interest
    }
}
