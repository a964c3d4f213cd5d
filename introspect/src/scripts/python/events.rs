//! When `sys.settrace` would report a line, from a frame's last instruction and its next.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::line_table::LineTable;
use super::objects::{BYTES_DATA, Objects};
use crate::scripts::{Event, EventKind};

/// `PyTracebackObject.tb_next` and `tb_lasti`.
const TRACEBACK: [u64; 2] = [16, 32];
/// `PyBaseExceptionObject.traceback`, from 3.11 on.
const EXCEPTION_TRACEBACK: u64 = 40;
/// Up to 3.11, a thread has the class of its exception this far before the traceback.
const CLASS_BEFORE_TRACEBACK: u64 = 16;
/// The opcodes of 3.9 that say where it may go next, and the most words of one instruction.
const EXTENDED_ARG: u8 = 144;
const RELATIVE_JUMPS: [u8; 2] = [93, 110];
const ABSOLUTE_JUMPS: [u8; 6] = [111, 112, 113, 114, 115, 121];
const LONGEST_INSTRUCTION: usize = 4;
/// How many decoded tables are remembered.
const CACHED_TABLES: usize = 4096;

/// Remembers decoded line tables, and nothing of what has run.
#[derive(Default)]
pub struct Tracer {
    /// By the address of the code, which is reused, and so with what they were decoded from.
    tables: FxHashMap<u64, ((i64, Vec<u8>), LineTable)>,
    /// The code whose table has been compared with memory since the frame last changed.
    checked: Option<u64>,
    /// The words of the later instructions of the present line.
    pub quiet: Range<u64>,
}

impl Tracer {
    pub fn leave_frame(&mut self) {
        (self.checked, self.quiet) = (None, 0..0);
    }

    fn table(&mut self, objects: Objects, code: u64) -> Option<&LineTable> {
        if self.checked != Some(code) {
            let stored = objects.line_table(code)?;
            if self.tables.len() == CACHED_TABLES {
                self.tables.clear();
            }
            if self.tables.get(&code).is_none_or(|(known, _)| *known != stored) {
                let table = LineTable::decode(objects.layout.minor, stored.0, &stored.1);
                self.tables.insert(code, (stored, table));
            }
            self.checked = Some(code);
        }
        self.tables.get(&code).map(|(_, table)| table)
    }

    /// Adds the lines that begin as the current frame moves on from the instruction `old`.
    pub fn advance(&mut self, objects: Objects, old: u64, events: &mut Vec<Event>) -> Option<()> {
        self.quiet = 0..0;
        let frame = objects.current_frame()?;
        let code = objects.code_of(frame)?;
        let (from, to) = (objects.index(code, old), objects.current_index(frame, code)?);
        let first = objects.first_traceable(code)?;
        let table = self.table(objects, code)?;
        let (opcodes, rules) = (objects.layout.opcodes, Rules { objects, code, first, table });
        let mut step = |from, to| {
            if let Some(line) = rules.line_begun(from, to) {
                let kind =
                    if rules.is_first(from) { EventKind::FirstLine } else { EventKind::Line };
                events.push(Event { kind, place: objects.place(code, Some(line)) });
            }
        };
        match rules.instruction(from) {
            Some([opcode, 1..=u8::MAX]) if opcodes.reraise.contains(&opcode) => {}
            Some([opcode, _]) if opcodes.yield_from.contains(&opcode) && to == from - 1 => {}
            _ if rules.leaves_loop(from, to) => {}
            Some([opcode, _]) if opcodes.pairs.contains(&opcode) && to == from + 2 => {
                step(from, from + 1);
                step(from + 1, to);
            }
            _ => step(from, to),
        }
        let end = table.end_of_line(to).filter(|_| to > first && to >= 0)?;
        self.quiet = objects.word(code, to as u64 + 1)..objects.word(code, end as u64);
        Some(())
    }
}

struct Rules<'a> {
    objects: Objects<'a>,
    code: u64,
    /// The last instruction that only sets the call up.
    first: i64,
    table: &'a LineTable,
}

impl Rules<'_> {
    /// The opcode and the argument at an index.
    fn instruction(&self, index: i64) -> Option<[u8; 2]> {
        let Objects { memory, layout, .. } = self.objects;
        let start = match layout.minor {
            ..=10 => memory.pointer(self.code, layout.code.instructions)? + BYTES_DATA,
            _ => self.code + layout.code.instructions,
        };
        memory.u16(start, 2 * u64::try_from(index).ok()?).map(u16::to_le_bytes)
    }

    fn is_among(&self, index: i64, opcodes: &[u8]) -> bool {
        self.instruction(index).is_some_and(|[opcode, _]| opcodes.contains(&opcode))
    }

    /// Whether no line of the call can have begun up to this instruction.
    fn is_first(&self, index: i64) -> bool {
        // In 3.10 a generator begins with an instruction that has no line.
        index <= self.first || index == 0 && self.table.line(0).is_none()
    }

    /// Whether a generator has ended a `for` loop, which 3.12 does by moving the frame from the word
    /// after the loop's head to its last instruction. That does not run.
    fn leaves_loop(&self, from: i64, to: i64) -> bool {
        let heads = self.objects.layout.opcodes.loop_heads;
        let is_head =
            |[opcode, length]: [u8; 2]| heads.contains(&opcode) && length == (to - from) as u8;
        !heads.is_empty() && to > from + 1 && self.instruction(from - 1).is_some_and(is_head)
    }

    /// Whether only an exception leads forwards from one instruction of 3.9 to the other. Its handler
    /// begins a line, even in the middle of one.
    fn unwinds(&self, from: i64, to: i64) -> Option<bool> {
        let mut argument = 0;
        for next in (from + 1..to).take(LONGEST_INSTRUCTION) {
            let [opcode, low] = self.instruction(next - 1)?;
            argument = argument << 8 | i64::from(low);
            match opcode {
                EXTENDED_ARG => {}
                _ if RELATIVE_JUMPS.contains(&opcode) => return Some(to != next + argument / 2),
                _ if ABSOLUTE_JUMPS.contains(&opcode) => return Some(to != argument / 2),
                _ => return Some(true),
            }
        }
        Some(false)
    }

    fn line_begun(&self, from: i64, to: i64) -> Option<u32> {
        let opcodes = self.objects.layout.opcodes;
        let line = self.table.line(to).filter(|_| to > self.first)?;
        let is_new = match self.objects.layout.minor {
            9 => to != from && self.table.starts_at(to) || self.unwinds(from, to) == Some(true),
            _ => from <= self.first || self.table.line(from) != Some(line),
        };
        let loops = to < from && !self.is_among(from, opcodes.quiet_jumps);
        ((is_new || loops) && !self.is_among(to, opcodes.silent)).then_some(line)
    }
}

/// The words of a thread that hold its exception. A compiler may store them in either order.
pub fn exception_words(objects: Objects) -> impl Iterator<Item = u64> {
    let last = objects.state + objects.layout.thread.exception;
    (objects.layout.minor <= 11).then(|| last - CLASS_BEFORE_TRACEBACK).into_iter().chain([last])
}

/// The event of an exception that has just been given its first frame. One that native code raises
/// and clears never is.
pub fn raised(objects: Objects, old: u64) -> Option<Event> {
    let Objects { memory, layout, state } = objects;
    let field = memory.pointer(state, layout.thread.exception).filter(|_| old == 0)?;
    let (traceback, description) = match layout.minor {
        ..=11 => (field, None),
        _ => (memory.pointer(field, EXCEPTION_TRACEBACK)?, Some(field)),
    };
    let frame = objects.current_frame()?;
    let index = objects.current_index(frame, objects.code_of(frame)?)?;
    let [next, offset] = TRACEBACK;
    if memory.u64(traceback, next)? != 0 || i64::from(memory.i32(traceback, offset)?) != 2 * index {
        return None;
    }
    // The instance may not have been made yet.
    let class = match description {
        Some(exception) => objects.type_of(exception),
        None => Some(memory.pointer(state, layout.thread.exception - CLASS_BEFORE_TRACEBACK)?),
    };
    let name = class.and_then(|class| objects.type_name(class));
    let kind = EventKind::Exception(name.unwrap_or_else(|| "an exception".into()));
    Some(Event { kind, place: objects.frame_place(frame)? })
}
