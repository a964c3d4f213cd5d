//! Stock interpreters, read from outside: the script's stack, its lines and its variables.
//!
//! # The idea
//!
//! No symbol is needed, and no file of the guest's. The names of a process's mappings say which
//! [`Runtime`] it has. Each runtime keeps a thread's state under a `pthread` key, so that is among
//! a few words of the thread's control block. From there a layout for each version leads to the rest.
//!
//! An interpreter stores where it is before each of its own instructions. Whoever watches those
//! words, and shows the [`Interpreter`] the old value after each write, learns every [`Event`].
//! That takes no history, so it can begin at any instant.
//!
//! # Invariants
//!
//! - A version without a layout is [`Unsupported`], and is never read with that of another.
//! - Memory may be missing, half built or hostile. Every walk is bounded, and none panics.
//!
//! To add a language, implement [`Interpreter`] in a module and give it a line in `runtime`.

mod memory;
mod perl;
mod python;
mod runtime;
mod stack;
mod value;

use std::fmt;
use std::ops::Range;

use crate::Text;
pub use memory::Memory;
pub use runtime::{Runtime, Runtimes, Thread, Unsupported};
pub use stack::{Caller, StackFrame, Stacks};
pub use value::{Key, Shape, Value, Variable, parts, show};

/// The most frames that are read of one stack.
pub const MAX_FRAMES: usize = 1 << 16;

/// What a frame's code is written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    /// Python.
    Python,
    /// Perl.
    Perl,
    /// Machine code.
    Native,
}

impl fmt::Display for Language {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Python => "python",
            Self::Perl => "perl",
            Self::Native => "native",
        })
    }
}

/// A place in a script. A part is `None` if the recording lacks it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The function, as the language's own traceback names it.
    pub function: Option<Text>,
    /// The file, as the interpreter was given it.
    pub file: Option<Text>,
    /// The line.
    pub line: Option<u32>,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [function, file] = [&self.function, &self.file]
            .map(|text| text.as_ref().map_or("??".into(), Text::to_string));
        write!(f, "{function} at {file}")?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

/// A call of a script's function that has not returned.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    /// Where it is.
    pub place: Place,
    /// An address in the native frame that runs it, if one was found.
    anchor: Option<u64>,
    /// What leads its interpreter to its variables.
    scope: [u64; 3],
}

/// Something that a script is about to do.
#[derive(Clone, Debug)]
pub struct Event {
    /// What.
    pub kind: EventKind,
    /// Where.
    pub place: Place,
}

/// What a script does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    /// It runs the first line of a call.
    FirstLine,
    /// It runs another line, or the same one again in a loop.
    Line,
    /// It raises the exception with this description.
    Exception(String),
}

/// What a watched word of an interpreter holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The way to the other watched words, which move when it changes.
    Link,
    /// The present statement.
    Statement,
    /// The present instruction.
    Instruction,
    /// The exception that is being raised.
    Exception,
}

/// The interpreter of one thread. It holds no more than addresses and caches.
pub trait Interpreter {
    /// The language.
    fn language(&self) -> Language;

    /// The thread's frames, innermost first. With its stack pointer, they are placed on the native
    /// stack too.
    fn frames(&self, memory: Memory, stack_pointer: Option<u64>) -> Vec<Frame>;

    /// The words to watch now.
    fn watched(&self, memory: Memory) -> Vec<(Role, u64)>;

    /// Adds what a write to a watched word means, which has just replaced `old`.
    fn written(&mut self, memory: Memory, role: Role, old: u64, events: &mut Vec<Event>);

    /// The values that the [instruction](Role::Instruction) may rise through without any event, after
    /// the last call of [`written`](Self::written). Such writes need not be shown.
    fn quiet(&self) -> Range<u64> {
        0..0
    }

    /// A frame's own variables.
    fn locals(&self, memory: Memory, frame: &Frame) -> Vec<Variable>;

    /// The variables of a frame's module or package.
    fn globals(&self, memory: Memory, frame: &Frame) -> Vec<Variable>;

    /// What a value looks like, with up to `limit` of its parts.
    fn shape(&self, memory: Memory, value: Value, limit: usize) -> Option<Shape>;

    /// A word that never moves, and is written at least once while each piece of code is current.
    fn pulse(&self) -> u64;

    /// The address of the current piece of code.
    fn current_code(&self, memory: Memory) -> Option<u64>;

    /// Reads what names the language's own types, so that a slice keeps it.
    fn read_builtins(&self, _memory: Memory) {}

    /// Reads all that the other methods need of the current piece of code, so that a slice keeps it.
    /// Returns its file.
    fn read_current_code(&self, memory: Memory) -> Option<Text>;
}
