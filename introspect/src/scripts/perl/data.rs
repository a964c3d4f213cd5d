//! Scalars, arrays, hashes and globs, and how the language writes them.

use std::fmt::Write;
use std::iter;

use super::layout::Layout;
use crate::Text;
use crate::scripts::value::{STRING_SHOWN, is_printable};
use crate::scripts::{Key, Memory, Shape, Value, Variable};

/// The fields of a value's head. What the last holds depends on its type.
const BODY: u64 = 0;
const FLAGS: u64 = 12;
pub const CONTENTS: u64 = 16;

const TYPE_MASK: u32 = 0xff;
const REGEXP: u32 = 8;
const GLOB: u32 = 9;
const ARRAY: u32 = 11;
const HASH: u32 = 12;
const CODE: u32 = 13;
const IS_INTEGER: u32 = 0x100;
const IS_NUMBER: u32 = 0x200;
const IS_STRING: u32 = 0x400;
const IS_REFERENCE: u32 = 0x800;
const IS_BLESSED: u32 = 0x10_0000;
const HAS_EXTRAS: u32 = 0x200_0000;
const IS_UTF8: u32 = 0x2000_0000;
const IS_UNSIGNED: u32 = 0x8000_0000;
/// In `xcv_flags`: the code has a name of its own, and no glob.
const IS_NAMED: u32 = 0x8000;
/// The most buckets of a hash, and entries of a bucket, that are read.
const MAX_BUCKETS: u64 = 1 << 20;
const MAX_CHAIN: usize = 1 << 8;

/// The data of one interpreter.
#[derive(Clone, Copy)]
pub struct Data<'a> {
    pub memory: Memory<'a>,
    pub layout: &'static Layout,
}

impl Data<'_> {
    fn flags(self, value: u64) -> Option<u32> {
        self.memory.u32(value, FLAGS)
    }

    /// The body of a value, if that is of this type.
    fn body(self, value: u64, kind: u32) -> Option<u64> {
        self.memory
            .pointer(value, BODY)
            .filter(|_| self.flags(value).is_some_and(|it| it & TYPE_MASK == kind))
    }

    /// A field in the body of a value, which for a number may lie in its head.
    fn field(self, value: u64, offset: u64) -> Option<u64> {
        self.memory.u64(self.memory.u64(value, BODY)?, offset)
    }

    /// The start of a string.
    pub fn string(self, value: u64) -> Option<Vec<u8>> {
        self.flags(value).filter(|flags| flags & IS_STRING != 0)?;
        let length = self.field(value, 16)?.min(STRING_SHOWN);
        self.memory.bytes(self.memory.pointer(value, CONTENTS)?, 0, length)
    }

    pub fn referent(self, value: u64) -> Option<u64> {
        self.flags(value).filter(|flags| flags & IS_REFERENCE != 0)?;
        self.memory.pointer(value, CONTENTS)
    }

    /// The text of a hash's key.
    fn key(self, key: u64) -> Option<Text> {
        let length = u64::from(self.memory.u32(key, 4)?).min(STRING_SHOWN);
        self.memory.bytes(key, 8, length).map(Text)
    }

    /// The keys and values of a hash, in no order.
    pub fn entries(self, hash: u64) -> Option<impl Iterator<Item = (Option<Text>, Value)>> {
        let memory = self.memory;
        let last = memory.u64(self.body(hash, HASH)?, 24)?.min(MAX_BUCKETS);
        let buckets = memory.pointer(hash, CONTENTS).into_iter();
        let firsts =
            buckets.flat_map(move |at| (0..=last).map(move |it| memory.pointer(at, 8 * it)));
        let chain =
            move |first| iter::successors(first, move |&it| memory.pointer(it, 0)).take(MAX_CHAIN);
        Some(firsts.flat_map(chain).map(move |entry| {
            let key = memory.pointer(entry, 8).and_then(|key| self.key(key));
            (key, memory.pointer(entry, 16).map_or(Value::MISSING, Value))
        }))
    }

    fn package_name(self, package: u64) -> Option<Text> {
        let (memory, body) = (self.memory, self.body(package, HASH)?);
        self.flags(package).filter(|flags| flags & HAS_EXTRAS != 0)?;
        let extras = match self.layout.has_extras_in_body {
            true => body + 32,
            false => {
                memory.pointer(package, CONTENTS)? + 8 * (u64::from(memory.u32(body, 24)?) + 1)
            }
        };
        let has_several = memory.u32(extras, 28)? != 0;
        let name = memory.pointer(extras, 0)?;
        self.key(if has_several { memory.pointer(name, 0)? } else { name })
    }

    fn qualified(self, package: Option<u64>, key: u64) -> Option<Text> {
        let package = package.and_then(|package| self.package_name(package));
        let prefix = package.map(|name| [&name.0[..], b"::"].concat()).unwrap_or_default();
        Some(Text([prefix, self.key(key)?.0].concat()))
    }

    fn glob_name(self, glob: u64) -> Option<Text> {
        let body = self.body(glob, GLOB)?;
        self.qualified(self.memory.pointer(body, 40), self.memory.pointer(body, 32)?)
    }

    /// The name of a subroutine, with its package.
    pub fn code_name(self, code: u64) -> Option<Text> {
        let (memory, body) = (self.memory, self.body(code, CODE)?);
        let name = memory.pointer(body, 56)?;
        match memory.u32(body, 92)? & IS_NAMED != 0 {
            true => self.qualified(memory.pointer(body, 32), name),
            false => self.glob_name(name),
        }
    }

    /// The scalars, arrays and hashes of a package whose names are words.
    pub fn package_variables(self, package: u64) -> Vec<Variable> {
        let mut variables = Vec::new();
        for (name, Value(glob)) in self.entries(package).into_iter().flatten() {
            let is_word = |Text(name): &Text| {
                name.first().is_some_and(|first| !first.is_ascii_digit())
                    && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
            };
            let slots = self.body(glob, GLOB).and(self.memory.pointer(glob, CONTENTS));
            let (Some(name), Some(slots)) = (name.filter(is_word), slots) else { continue };
            for (sigil, slot) in [('$', 0), ('@', 40), ('%', 32)] {
                let variable = |at| Variable { name: format!("{sigil}{name}"), value: Value(at) };
                variables.extend(self.memory.pointer(slots, slot).map(variable));
            }
        }
        variables.sort_by(|a, b| a.name[1..].cmp(&b.name[1..]));
        variables
    }

    pub fn shape(self, value: u64, limit: usize) -> Option<Shape> {
        let Some(target) = self.referent(value) else {
            return self.contents(value, [["(", ")"]; 2], limit);
        };
        let flags = self.flags(target)?;
        let mut shape = match flags & TYPE_MASK {
            ARRAY | HASH => self.contents(target, [["[", "]"], ["{", "}"]], limit)?,
            REGEXP => {
                let start = self.memory.pointer(target, CONTENTS)?;
                let pattern =
                    self.memory.bytes(start, 0, self.field(target, 16)?.min(STRING_SHOWN))?;
                return Some(Shape::plain(format!("qr/{}/", Text(pattern))));
            }
            _ => Shape::container(["\\", ""], iter::once((Key::Index, Value(target))), limit),
        };
        if flags & IS_BLESSED != 0 {
            shape.open.insert_str(0, "bless(");
            _ = write!(shape.close, ", \"{}\")", self.package_name(self.field(target, 0)?)?);
        }
        Some(shape)
    }

    /// A value that is no reference, with the brackets for an array and for a hash.
    fn contents(self, value: u64, brackets: [[&str; 2]; 2], limit: usize) -> Option<Shape> {
        let flags = self.flags(value)?;
        Some(match flags & TYPE_MASK {
            ARRAY => {
                let start = self.memory.u64(value, CONTENTS)?;
                let length = self.field(value, 16)?.wrapping_add(1);
                let element = |index: u64| match self.memory.u64(start, 8 * index) {
                    Some(0) => ABSENT,
                    _ => self.memory.pointer(start, 8 * index).map_or(Value::MISSING, Value),
                };
                Shape::container(
                    brackets[0],
                    (0..length).map(|it| (Key::Index, element(it))),
                    limit,
                )
            }
            HASH => {
                let mut entries: Vec<_> = self.entries(value)?.take(limit + 1).collect();
                entries.sort_by(|a, b| a.0.cmp(&b.0));
                let key = |key: Option<Text>| key.map_or("?".into(), |key| quote(&key.0, false));
                let parts =
                    entries.into_iter().map(|(name, it)| (Key::Text(key(name), " => "), it));
                Shape::container(brackets[1], parts, limit)
            }
            CODE => Shape::plain(format!("&{}", self.code_name(value)?)),
            GLOB => Shape::plain(format!("*{}", self.glob_name(value)?)),
            _ if flags & IS_STRING != 0 => {
                let rest = if self.field(value, 16)? > STRING_SHOWN { "..." } else { "" };
                Shape::plain(quote(&self.string(value)?, flags & IS_UTF8 != 0) + rest)
            }
            _ if flags & IS_INTEGER != 0 => Shape::plain(match self.field(value, 32)? {
                number if flags & IS_UNSIGNED != 0 => number.to_string(),
                number => (number as i64).to_string(),
            }),
            _ if flags & IS_NUMBER != 0 => {
                Shape::plain(f64::from_bits(self.field(value, 40)?).to_string())
            }
            _ => Shape::plain("undef"),
        })
    }
}

/// Stands for an element that an array has never been given.
pub const ABSENT: Value = Value(1);

/// A string in double quotes, of characters if it `is_utf8` and otherwise of bytes.
fn quote(bytes: &[u8], is_utf8: bool) -> String {
    let characters: String = match is_utf8 {
        true => String::from_utf8_lossy(bytes).into(),
        false => bytes.iter().copied().map(char::from).collect(),
    };
    let mut text = String::from('"');
    for character in characters.chars() {
        match character {
            '"' | '\\' | '$' | '@' => text.extend(['\\', character]),
            '\n' | '\r' | '\t' => text.extend(character.escape_default()),
            _ if is_printable(character) && (is_utf8 || character.is_ascii()) => {
                text.push(character)
            }
            _ => _ = write!(text, "\\x{{{:x}}}", u32::from(character)),
        }
    }
    text + "\""
}
