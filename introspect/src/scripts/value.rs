//! A script's values as text, in the notation that each interpreter describes.

use super::{Interpreter, Memory};

/// How deep containers are shown within each other.
const DEPTH: usize = 4;
/// How many parts of one container are shown on its line.
const PARTS_SHOWN: usize = 100;
/// A line that has grown this long takes no more parts.
const LINE_LENGTH: usize = 2000;
/// The most characters that are shown of a string.
pub(super) const STRING_SHOWN: u64 = 4096;
/// What stands for a value whose memory is missing.
const MISSING: &str = "<not in the recording>";

/// The address of a value. It holds until the replay moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value(pub(super) u64);

impl Value {
    /// Stands for a value whose address the recording lacks.
    pub(super) const MISSING: Self = Self(0);
}

/// A value with a name.
#[derive(Clone, Debug)]
pub struct Variable {
    /// As the script writes it. For a part of a container, its index or its key.
    pub name: String,
    /// What it holds.
    pub value: Value,
}

/// What a part of a value goes by.
#[derive(Clone, Debug)]
pub enum Key {
    /// Its place in a sequence.
    Index,
    /// Text, and what the language writes between that and the part.
    Text(String, &'static str),
    /// Another value, and what the language writes between the two.
    Value(Value, &'static str),
    /// The name of an attribute, which the value's own text leaves out.
    Attribute(String),
}

/// How a value is written: `open`, its parts, and `close`.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    pub(super) open: String,
    pub(super) parts: Vec<(Key, Value)>,
    /// Whether it has more parts than these.
    pub(super) is_cut: bool,
    pub(super) close: String,
}

impl Shape {
    pub(super) fn plain(text: impl Into<String>) -> Self {
        Self { open: text.into(), ..Self::default() }
    }

    /// A container with up to `limit` of these parts.
    pub(super) fn container(
        [open, close]: [&str; 2],
        mut parts: impl Iterator<Item = (Key, Value)>,
        limit: usize,
    ) -> Self {
        let shown = parts.by_ref().take(limit).collect();
        let is_cut = parts.next().is_some();
        Self { open: open.into(), parts: shown, is_cut, close: close.into() }
    }
}

/// A value on one line, as its language writes it. `...` marks what is left out.
pub fn show(interpreter: &dyn Interpreter, memory: Memory, value: Value) -> String {
    let mut writer = Writer { interpreter, memory, text: String::new(), within: Vec::new() };
    writer.write(value);
    writer.text
}

/// Up to `limit` of a value's elements or attributes, and whether it has more.
pub fn parts(
    interpreter: &dyn Interpreter,
    memory: Memory,
    value: Value,
    limit: usize,
) -> (Vec<Variable>, bool) {
    let shape = interpreter.shape(memory, value, limit).unwrap_or_default();
    let named = shape.parts.into_iter().enumerate().map(|(index, (key, value))| {
        let name = match key {
            Key::Index => index.to_string(),
            Key::Text(name, _) | Key::Attribute(name) => name,
            Key::Value(key, _) => show(interpreter, memory, key),
        };
        Variable { name, value }
    });
    (named.collect(), shape.is_cut)
}

struct Writer<'a> {
    interpreter: &'a dyn Interpreter,
    memory: Memory<'a>,
    text: String,
    /// The containers that are being written.
    within: Vec<Value>,
}

impl Writer<'_> {
    fn write(&mut self, value: Value) {
        let is_too_deep = self.within.len() == DEPTH || self.within.contains(&value);
        let limit = if is_too_deep { 0 } else { PARTS_SHOWN };
        let Some(shape) = self.interpreter.shape(self.memory, value, limit) else {
            return self.text.push_str(MISSING);
        };
        self.text += &shape.open;
        self.within.push(value);
        let (mut separator, mut is_cut) = ("", shape.is_cut && !shape.close.is_empty());
        for (key, part) in shape.parts.iter().filter(|(key, _)| !matches!(key, Key::Attribute(_))) {
            if self.text.len() > LINE_LENGTH {
                is_cut = true;
                break;
            }
            self.text += separator;
            self.write_key(key);
            self.write(*part);
            separator = ", ";
        }
        if is_cut {
            self.text.extend([separator, "..."]);
        }
        self.within.pop();
        self.text += &shape.close;
    }

    fn write_key(&mut self, key: &Key) {
        match key {
            Key::Index | Key::Attribute(_) => {}
            Key::Text(text, joint) => self.text.extend([text.as_str(), joint]),
            Key::Value(key, joint) => {
                self.write(*key);
                self.text += joint;
            }
        }
    }
}

/// Whether a character can be shown as itself, without acting on a terminal.
pub(super) fn is_printable(character: char) -> bool {
    matches!(character, '"' | '\'' | '\\') || character.escape_debug().len() == 1
}
