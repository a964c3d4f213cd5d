//! CPython.
//!
//! `layout` has each version's offsets, `line_table` decodes lines, `events` repeats the rules of
//! the interpreter's own tracer, and `objects` and `values` read its data.

mod events;
mod layout;
mod line_table;
mod objects;
mod values;

use std::iter;
use std::ops::Range;

use super::{
    Event, Frame, Interpreter, Language, MAX_FRAMES, Memory, Place, Role, Runtime, Shape, Thread,
    Unsupported, Value, Variable,
};
use crate::Text;
use events::Tracer;
use layout::{CurrentFrame, Layout};
use objects::Objects;

/// The `owner` of a generator's frame.
const OWNED_BY_GENERATOR: u8 = 1;
/// From this `owner` on, a frame is a stand-in for native code, and lies on the native stack.
const OWNED_BY_NATIVE_CODE: u8 = 3;
/// In 3.10, `PyThreadState.cframe` and `CFrame.previous`.
const CFRAMES_3_10: [u64; 2] = [48, 8];
/// In 3.11, the same.
const CFRAMES_3_11: [u64; 2] = [56, 16];
/// In 3.11, the field of a frame that says that native code called it.
const IS_ENTRY: u64 = 68;

/// Whether a file of this name, less any `lib`, is the interpreter.
pub(super) fn is_interpreter(name: &str) -> bool {
    // `libpython3.so` only leads to the real library.
    let is_version = |rest: &str| rest.is_empty() || rest.starts_with(char::is_numeric);
    name != "python3.so" && name.strip_prefix("python").is_some_and(is_version)
}

/// Finds the `PyThreadState` that names this thread as its own.
pub(super) fn find(
    runtime: &Runtime,
    thread: Thread,
) -> Result<Option<Box<dyn Interpreter>>, Unsupported> {
    let name = runtime.name().split(".so").next().unwrap_or_default();
    let layout = name.strip_prefix("python").and_then(Layout::of);
    let layout = layout.ok_or_else(|| Unsupported(name.escape_debug().to_string()))?;
    let is_own = |&state: &u64| {
        thread.memory.u64(state, layout.thread.thread_id) == Some(thread.control_block)
    };
    let python = |state| Box::new(Python { layout, state, tracer: Tracer::default() }) as _;
    Ok(thread.values().find(is_own).map(python))
}

struct Python {
    layout: &'static Layout,
    /// The address of the `PyThreadState`.
    state: u64,
    tracer: Tracer,
}

impl Python {
    fn objects<'a>(&self, memory: Memory<'a>) -> Objects<'a> {
        Objects { memory, layout: self.layout, state: self.state }
    }

    /// For each of the frames, an address in the native frame that runs it.
    fn anchors(&self, objects: Objects, frames: &[u64], stack_pointer: u64) -> Vec<Option<u64>> {
        let memory = objects.memory;
        let along_cframes = |[first, previous]: [u64; 2], is_entry: &dyn Fn(u64) -> bool| {
            let mut cframe = memory.pointer(self.state, first);
            let anchor = |&frame| {
                let own = cframe;
                if is_entry(frame) {
                    cframe = cframe.and_then(|cframe| memory.pointer(cframe, previous));
                }
                own
            };
            frames.iter().map(anchor).collect()
        };
        match self.layout.minor {
            // Nothing points at the native stack, but that holds the address of each frame.
            9 => {
                let mut from = Some(stack_pointer);
                let anchor = |&frame| {
                    from = memory.search_stack(from?, |word| word == frame);
                    from
                };
                frames.iter().map(anchor).collect()
            }
            10 => along_cframes(CFRAMES_3_10, &|_| true),
            11 => along_cframes(CFRAMES_3_11, &|frame| memory.u8(frame, IS_ENTRY) == Some(1)),
            _ => {
                let mut stand_in = None;
                let anchor = |&frame| {
                    stand_in = Some(frame).filter(|&it| objects.is_stand_in(it)).or(stand_in);
                    stand_in
                };
                let mut anchors: Vec<_> = frames.iter().rev().map(anchor).collect();
                anchors.reverse();
                anchors
            }
        }
    }
}

impl Objects<'_> {
    /// The address of the pointer to the innermost frame.
    fn frame_link(self) -> Option<u64> {
        match self.layout.thread.current_frame {
            CurrentFrame::At(offset) => Some(self.state + offset),
            CurrentFrame::Through { cframe, frame } => {
                Some(self.memory.pointer(self.state, cframe)? + frame)
            }
        }
    }

    fn current_frame(self) -> Option<u64> {
        self.memory.pointer(self.frame_link()?, 0)
    }

    fn owner(self, frame: u64) -> Option<u8> {
        self.memory.u8(frame, self.layout.frame.owner?)
    }

    fn is_stand_in(self, frame: u64) -> bool {
        self.owner(frame) >= Some(OWNED_BY_NATIVE_CODE)
    }

    fn code_of(self, frame: u64) -> Option<u64> {
        self.reference(frame, self.layout.frame.code).filter(|_| !self.is_stand_in(frame))
    }

    /// The index of the instruction that a frame's `word` stands for. Before the first it is -1.
    fn index(self, code: u64, word: u64) -> i64 {
        match self.layout.minor {
            9 => i64::from(word as i32) >> 1,
            10 => i64::from(word as i32),
            _ => word.wrapping_sub(code + self.layout.code.instructions) as i64 >> 1,
        }
    }

    /// The reverse of that, for an instruction.
    fn word(self, code: u64, index: u64) -> u64 {
        match self.layout.minor {
            9 => 2 * index,
            10 => index,
            _ => code + self.layout.code.instructions + 2 * index,
        }
    }

    fn current_index(self, frame: u64, code: u64) -> Option<i64> {
        let at = self.layout.frame.instruction;
        let word = match self.layout.minor {
            ..=10 => self.memory.u32(frame, at)?.into(),
            _ => self.memory.u64(frame, at)?,
        };
        Some(self.index(code, word))
    }

    /// The instruction at which a call has been set up, or -1 in the versions that need none.
    fn first_traceable(self, code: u64) -> Option<i64> {
        let field = self.layout.code.first_traceable;
        field.map_or(Some(-1), |at| self.memory.i32(code, at).map(i64::from))
    }

    fn place(self, code: u64, line: Option<u32>) -> Place {
        let text = |at| self.text(self.memory.pointer(code, at)?);
        Place { function: text(self.layout.code.name), file: text(self.layout.code.file), line }
    }

    /// Where a frame is, unless a traceback leaves it out.
    fn frame_place(self, frame: u64) -> Option<Place> {
        let code = self.code_of(frame)?;
        let index = self.current_index(frame, code);
        let is_early = index.zip(self.first_traceable(code)).is_some_and(|(at, first)| at < first);
        if is_early && self.owner(frame) != Some(OWNED_BY_GENERATOR) {
            return None;
        }
        let line = index.and_then(|index| {
            let (first_line, bytes) = self.line_table(code)?;
            let table = line_table::LineTable::decode(self.layout.minor, first_line, &bytes);
            if index < 0 { first_line.try_into().ok() } else { table.line(index) }
        });
        Some(self.place(code, line))
    }

    /// A code object's first line, and its table before decoding.
    fn line_table(self, code: u64) -> Option<(i64, Vec<u8>)> {
        let table = self.memory.pointer(code, self.layout.code.line_table)?;
        Some((self.memory.i32(code, self.layout.code.first_line)?.into(), self.bytes(table)?))
    }
}

impl Interpreter for Python {
    fn language(&self) -> Language {
        Language::Python
    }

    fn frames(&self, memory: Memory, stack_pointer: Option<u64>) -> Vec<Frame> {
        let objects = self.objects(memory);
        let previous = |&frame: &u64| memory.pointer(frame, self.layout.frame.previous);
        let frames: Vec<_> =
            iter::successors(objects.current_frame(), previous).take(MAX_FRAMES).collect();
        let anchors = stack_pointer.map(|pointer| self.anchors(objects, &frames, pointer));
        let anchors = anchors.into_iter().flatten().chain(iter::repeat(None));
        let describe = |(frame, anchor)| {
            Some(Frame { place: objects.frame_place(frame)?, anchor, scope: [frame, 0, 0] })
        };
        frames.into_iter().zip(anchors).filter_map(describe).collect()
    }

    fn watched(&self, memory: Memory) -> Vec<(Role, u64)> {
        let objects = self.objects(memory);
        let mut words: Vec<_> =
            events::exception_words(objects).map(|at| (Role::Exception, at)).collect();
        if let CurrentFrame::Through { cframe, .. } = self.layout.thread.current_frame {
            words.push((Role::Link, self.state + cframe));
        }
        words.extend(objects.frame_link().map(|link| (Role::Link, link)));
        let instruction = |frame| (Role::Instruction, frame + self.layout.frame.instruction);
        words.extend(objects.current_frame().map(instruction));
        words
    }

    fn written(&mut self, memory: Memory, role: Role, old: u64, events: &mut Vec<Event>) {
        let objects = self.objects(memory);
        match role {
            Role::Instruction => _ = self.tracer.advance(objects, old, events),
            Role::Exception => events.extend(events::raised(objects, old)),
            Role::Link | Role::Statement => self.tracer.leave_frame(),
        }
    }

    fn quiet(&self) -> Range<u64> {
        self.tracer.quiet.clone()
    }

    fn locals(&self, memory: Memory, frame: &Frame) -> Vec<Variable> {
        self.objects(memory).locals(frame.scope[0]).unwrap_or_default()
    }

    fn globals(&self, memory: Memory, frame: &Frame) -> Vec<Variable> {
        self.objects(memory).namespace(frame.scope[0], self.layout.frame.globals)
    }

    fn shape(&self, memory: Memory, value: Value, limit: usize) -> Option<Shape> {
        self.objects(memory).shape(value.0, limit)
    }

    fn pulse(&self) -> u64 {
        self.state + self.layout.thread.pulse
    }

    fn current_code(&self, memory: Memory) -> Option<u64> {
        let objects = self.objects(memory);
        objects.code_of(objects.current_frame()?)
    }

    fn read_builtins(&self, memory: Memory) {
        // No class is at this address, so all are looked at.
        self.objects(memory).builtin_name(0);
    }

    fn read_current_code(&self, memory: Memory) -> Option<Text> {
        let (objects, code) = (self.objects(memory), self.current_code(memory)?);
        objects.line_table(code);
        objects.first_traceable(code);
        objects.slot_names(code);
        memory.u32(code, self.layout.code.flags);
        objects.place(code, None).file
    }
}
