//! Perl, as distributions build it: with threads, so that all its state is in one structure.
//!
//! `layout` has each version's offsets, `ops` walks the tree of operations, and `data` reads values.

mod data;
mod layout;
mod ops;

use std::iter;

use super::{
    Event, EventKind, Frame, Interpreter, Language, MAX_FRAMES, Memory, Place, Role, Runtime,
    Shape, Thread, Unsupported, Value, Variable,
};
use crate::Text;
use data::{ABSENT, CONTENTS, Data};
use layout::{LAYOUTS, Layout};

/// The fields that every version's `struct interpreter` starts with, and a bound on its size.
const STACK_TOP: u64 = 0;
const OP: u64 = 8;
const STACK_BASE: u64 = 24;
const SAVED: u64 = 40;
const SAVED_COUNT: u64 = 48;
const INTERPRETER_SIZE: u64 = 8192;

/// The fields of a statement, a `COP`.
const LINE: u64 = 36;
const PACKAGE: u64 = 40;
const FILE: u64 = 48;
const SEQUENCE: u64 = 60;

/// The fields of a context, a `PERL_CONTEXT`, and the types that are calls.
const CONTEXT_SIZE: u64 = 104;
const CALLER_STATEMENT: u64 = 16;
const RETURN_OP: u64 = 48;
const SUB_CODE: u64 = 72;
const SUB_DEPTH: u64 = 80;
const EVAL_CODE: u64 = 88;
const SUB: u8 = 9;
const EVAL: u8 = 11;
/// The second context of a code block in a pattern.
const IS_FAKE: u8 = 0x80;

/// A bound on the size of the function that runs operations.
const RUN_LOOP_SIZE: u64 = 128;
/// The most variables of a subroutine, and arguments of a `die`, that are read.
const MAX_VALUES: u64 = 1 << 16;

/// Whether a file of this name, less any `lib`, is the interpreter.
pub(super) fn is_interpreter(name: &str) -> bool {
    name == "perl" || name.starts_with("perl5") || name.starts_with("perl.so")
}

/// Finds the thread's interpreter, and takes its version from `$^V`.
pub(super) fn find(
    _: &Runtime,
    thread: Thread,
) -> Result<Option<Box<dyn Interpreter>>, Unsupported> {
    let memory = thread.memory;
    // Every stack of values starts with the interpreter's own `undef`.
    let is_interpreter = |&state: &u64| {
        let first = memory.pointer(state, STACK_BASE).and_then(|base| memory.pointer(base, 0));
        first.is_some_and(|first| (state..state + INTERPRETER_SIZE).contains(&first))
    };
    let Some(state) = thread.values().find(is_interpreter) else { return Ok(None) };
    let version =
        |at| minor_version(Data { memory, layout: &LAYOUTS[0] }, memory.pointer(state, at)?);
    if let Some(layout) = LAYOUTS.iter().find(|it| version(it.version) == Some(it.minor)) {
        return Ok(Some(Box::new(Perl { layout, state })));
    }
    let other = (0..INTERPRETER_SIZE / 2).step_by(8).find_map(version);
    other.map_or(Ok(None), |minor| Err(Unsupported(format!("this build of perl 5.{minor}"))))
}

/// The 36 of a value that is `5.36.0`, or that version as an object.
fn minor_version(data: Data, value: u64) -> Option<u32> {
    let text = match data.referent(value) {
        Some(object) => {
            let is_text = |(key, _): &(Option<Text>, _)| *key == Some("original".into());
            data.string(data.entries(object)?.take(8).find(is_text)?.1.0)?
        }
        None => data.string(value)?,
    };
    let text = str::from_utf8(&text).ok()?.trim_start_matches('v');
    text.strip_prefix("5.")?.split_once('.')?.0.parse().ok()
}

struct Perl {
    layout: &'static Layout,
    /// The address of the `struct interpreter`.
    state: u64,
}

/// A context that is a call of a subroutine, or of code in a string or a file.
struct Call {
    code: u64,
    is_eval: bool,
    /// Which of the code's pads it has.
    depth: u64,
    caller_statement: Option<u64>,
    /// None if native code made the call.
    return_op: Option<u64>,
}

impl Perl {
    fn data<'a>(&self, memory: Memory<'a>) -> Data<'a> {
        Data { memory, layout: self.layout }
    }

    /// The calls in progress, innermost first. An `eval` block is none.
    fn calls(&self, memory: Memory) -> impl Iterator<Item = Call> {
        let first = memory.pointer(self.state, self.layout.stack_info);
        let stacks = iter::successors(first, move |&it| memory.pointer(it, 16)).take(MAX_FRAMES);
        let contexts = stacks.flat_map(move |stack| {
            let count =
                memory.i32(stack, 32).and_then(|last| u64::try_from(last).ok()).map(|it| it + 1);
            let (start, count) = memory.pointer(stack, 8).zip(count).unwrap_or_default();
            (0..count).rev().map(move |index| start + index * CONTEXT_SIZE)
        });
        contexts.take(4 * MAX_FRAMES).filter_map(move |context| {
            let bits = memory.u8(context, 0)?;
            let (code, is_eval, depth) = match bits & 15 {
                SUB if bits & IS_FAKE == 0 => (SUB_CODE, false, memory.u32(context, SUB_DEPTH)?),
                EVAL => (EVAL_CODE, true, 0),
                _ => return None,
            };
            Some(Call {
                code: memory.pointer(context, code)?,
                is_eval,
                depth: u64::from(depth) + 1,
                caller_statement: memory.pointer(context, CALLER_STATEMENT),
                return_op: memory.pointer(context, RETURN_OP),
            })
        })
    }

    /// A place in `call`, or else in the main program. `closest` may be bare, and lies in `statement`.
    fn place(&self, memory: Memory, call: Option<&Call>, statement: u64, closest: u64) -> Place {
        let function = match call {
            None => Some("(main)".into()),
            Some(Call { is_eval: true, .. }) => Some("(eval)".into()),
            Some(call) => self.data(memory).code_name(call.code),
        };
        let file = memory.pointer(statement, FILE).and_then(|name| memory.c_string(name));
        Place { function, file, line: memory.u32(closest, LINE) }
    }

    /// The current statement, and the closest one to the current operation.
    fn statements(&self, memory: Memory) -> Option<(u64, u64)> {
        let (data, op) = (self.data(memory), memory.pointer(self.state, OP));
        let statement = memory.pointer(self.state, self.layout.statement)?;
        Some((statement, data.closest(statement, |it| Some(it) == op)))
    }

    /// Whether the optimizer is walking new code, which it does by making each part current. It
    /// begins by saving the current statement, as an old value, an address and a tag.
    fn is_optimizing(&self, memory: Memory) -> bool {
        let saved_address = || {
            let index = memory.u32(self.state, SAVED_COUNT)?.checked_sub(2)?;
            memory.u64(memory.pointer(self.state, SAVED)?, 8 * u64::from(index))
        };
        saved_address() == Some(self.state + self.layout.statement)
    }

    fn line(&self, memory: Memory, statement: u64, closest: u64) -> Event {
        let call = self.calls(memory).next();
        let start = |call: &Call| memory.pointer(memory.pointer(call.code, 0)?, 40);
        let is_first = call.as_ref().and_then(start) == Some(closest);
        let kind = if is_first { EventKind::FirstLine } else { EventKind::Line };
        Event { kind, place: self.place(memory, call.as_ref(), statement, closest) }
    }

    /// The event of the `die` that is about to run.
    fn exception(&self, memory: Memory) -> Option<Event> {
        let mark = memory.u32(memory.pointer(self.state, self.layout.marks)?, 0)?;
        let first = memory.pointer(self.state, STACK_BASE)? + 8 * (u64::from(mark) + 1);
        let slots = (first..=memory.pointer(self.state, STACK_TOP)?).step_by(8);
        let arguments = slots.take(MAX_VALUES as usize).filter_map(|at| memory.pointer(at, 0));
        let shown: Vec<_> = arguments.map(|it| super::show(self, memory, Value(it))).collect();
        let (statement, closest) = self.statements(memory)?;
        let place = self.place(memory, self.calls(memory).next().as_ref(), statement, closest);
        Some(Event { kind: EventKind::Exception(format!("die {}", shown.join(", "))), place })
    }

    /// The `my` variables that are in scope in a frame, and its arguments.
    fn lexicals(
        &self,
        memory: Memory,
        [code, depth, statement]: [u64; 3],
    ) -> Option<Vec<Variable>> {
        let pads = memory.pointer(memory.pointer(memory.pointer(code, 0)?, 72)?, 8)?;
        let values = memory.pointer(memory.pointer(pads, 8 * depth)?, CONTENTS)?;
        let list = memory.pointer(pads, 0)?;
        let (last, names) = (memory.u64(list, 0)?, memory.pointer(list, 8)?);
        let now = memory.u32(statement, SEQUENCE)?;
        let name = |index: u64| {
            let name = memory.pointer(names, 8 * index)?;
            let text = memory.c_string(memory.pointer(name, 0)?)?;
            let is_captured = memory.u8(name, self.layout.name_flags)? & 1 != 0;
            let [from, to] = [0, 4].map(|at| memory.u32(name, self.layout.name_range + at));
            let is_in_scope = is_captured || from? < now && now <= to?;
            let is_our = memory.u64(name, 8)? != 0;
            (is_in_scope && !is_our && text.0.len() > 1).then(|| text.to_string())
        };
        let is_sub = self.data(memory).code_name(code).is_some();
        let arguments = is_sub.then(|| (0, "@_".to_owned()));
        let named = (1..=last.min(MAX_VALUES)).filter_map(|index| Some((index, name(index)?)));
        let variable = |(index, name): (u64, String)| Variable {
            name,
            value: memory.pointer(values, 8 * index).map_or(Value::MISSING, Value),
        };
        Some(arguments.into_iter().chain(named).map(variable).collect())
    }
}

impl Interpreter for Perl {
    fn language(&self) -> Language {
        Language::Perl
    }

    fn frames(&self, memory: Memory, stack_pointer: Option<u64>) -> Vec<Frame> {
        // Each call by native code has a run loop of its own, whose return address marks its place.
        let run_loop = memory.pointer(self.state, self.layout.run_loop).unwrap_or(0);
        let find_loop =
            |from| memory.search_stack(from, |it| it.wrapping_sub(run_loop) < RUN_LOOP_SIZE);
        let mut anchor = stack_pointer.and_then(find_loop);
        let (data, mut frames) = (self.data(memory), Vec::new());
        let mut statements = self.statements(memory);
        for call in self.calls(memory).take(MAX_FRAMES).map(Some).chain([None]) {
            let Some((statement, closest)) = statements else { break };
            let main = || (memory.pointer(self.state, self.layout.main_code).unwrap_or(0), 1);
            let (code, depth) = call.as_ref().map_or_else(main, |call| (call.code, call.depth));
            let place = self.place(memory, call.as_ref(), statement, closest);
            frames.push(Frame {
                place,
                anchor: anchor.map(|at| at + 8),
                scope: [code, depth, closest],
            });
            let Some(Call { caller_statement, return_op, .. }) = call else { break };
            let closest = |it| return_op.map_or(it, |op| data.closest_to_call(it, op));
            statements = caller_statement.map(|it| (it, closest(it)));
            if return_op.is_none() {
                anchor = anchor.and_then(|at| find_loop(at + 8)).or(anchor);
            }
        }
        // Before the program and after it, the interpreter is at line 0.
        frames.retain(|frame| frame.place.line != Some(0));
        frames
    }

    fn watched(&self, _: Memory) -> Vec<(Role, u64)> {
        vec![(Role::Instruction, self.state + OP), (Role::Statement, self.pulse())]
    }

    fn written(&mut self, memory: Memory, role: Role, old: u64, events: &mut Vec<Event>) {
        let (data, op) = (self.data(memory), memory.pointer(self.state, OP));
        let Some((op, statement)) = op.zip(self.current_code(memory)) else { return };
        if self.is_optimizing(memory) {
            return;
        }
        match role {
            // A return also makes a statement current, but is not that statement.
            Role::Statement if op == statement => events.push(self.line(memory, op, op)),
            Role::Instruction
                if old != 0 && old != op && !data.follows(old, op) && !data.is_statement(op) =>
            {
                let begun = data.bare_statements_begun(op).into_iter();
                events.extend(begun.map(|bare| self.line(memory, statement, bare)));
                if data.op_type(op) == Some(self.layout.op_die) {
                    events.extend(self.exception(memory));
                }
            }
            _ => {}
        }
    }

    fn locals(&self, memory: Memory, frame: &Frame) -> Vec<Variable> {
        self.lexicals(memory, frame.scope).unwrap_or_default()
    }

    fn globals(&self, memory: Memory, frame: &Frame) -> Vec<Variable> {
        let package = || {
            let packages = memory.pointer(self.state, self.layout.packages)?;
            memory.pointer(packages, 8 * u64::from(memory.u32(frame.scope[2], PACKAGE)?))
        };
        package().map(|package| self.data(memory).package_variables(package)).unwrap_or_default()
    }

    fn shape(&self, memory: Memory, value: Value, limit: usize) -> Option<Shape> {
        match value {
            ABSENT => Some(Shape::plain("undef")),
            Value(value) => self.data(memory).shape(value, limit),
        }
    }

    fn pulse(&self) -> u64 {
        self.state + self.layout.statement
    }

    fn current_code(&self, memory: Memory) -> Option<u64> {
        memory.pointer(self.state, self.layout.statement)
    }

    fn read_current_code(&self, memory: Memory) -> Option<Text> {
        let statement = self.current_code(memory)?;
        // This looks at every operation of the statement, and so at the lines of its bare ones.
        self.data(memory).closest(statement, |op| {
            memory.u32(op, LINE);
            false
        });
        if let Some(call) = self.calls(memory).next() {
            self.lexicals(memory, [call.code, call.depth, statement]);
        }
        self.line(memory, statement, statement).place.file
    }
}
