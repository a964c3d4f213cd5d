//! Values as `repr` writes them, for the types that need no code to run.

use std::fmt::Write;

use super::objects::{BASIC_SIZE, BYTES_DATA, IS_DICT, IS_STRING, LENGTH, Objects};
use crate::scripts::value::{STRING_SHOWN, is_printable};
use crate::scripts::{Key, Shape, Value};

const HAS_INLINE_VALUES: u64 = 1 << 2;
const HAS_MANAGED_DICT: u64 = 1 << 4;
const IS_BASE: u64 = 1 << 10;
const IS_INT: u64 = 1 << 24;
const IS_LIST: u64 = 1 << 25;
const IS_TUPLE: u64 = 1 << 26;
const IS_BYTES: u64 = 1 << 27;
const IS_EXCEPTION: u64 = 1 << 30;
const IS_TYPE: u64 = 1 << 31;
const DICT_OFFSET: u64 = 288;
/// The distance from `ht_name` to `ht_cached_keys`.
const SHARED_KEYS: u64 = 24;
/// The longest integer that is written out, in digits of 30 bits.
const INT_DIGITS: u64 = 512;
const MAX_SET_SLOTS: u64 = 1 << 22;

impl Objects<'_> {
    pub fn shape(self, object: u64, limit: usize) -> Option<Shape> {
        let memory = self.memory;
        let class = self.type_of(object)?;
        let flags = self.flags(class)?;
        let is = |flag| flags & flag != 0;
        let sequence = |brackets, items: &mut dyn Iterator<Item = Value>| {
            Shape::container(brackets, items.map(|item| (Key::Index, item)), limit)
        };
        let length = || memory.u64(object, LENGTH);
        let rest = || Some(if length()? > STRING_SHOWN { "..." } else { "" });
        let binary = |start, offset| {
            let bytes = memory.bytes(start, offset, length()?.min(STRING_SHOWN))?;
            Some(format!("b{}{}", quote(bytes.into_iter().map(u32::from), true), rest()?))
        };
        Some(if is(IS_STRING) {
            Shape::plain(quote(self.characters(object, STRING_SHOWN)?.into_iter(), false) + rest()?)
        } else if is(IS_BYTES) {
            Shape::plain(binary(object, BYTES_DATA)?)
        } else if is(IS_INT) {
            Shape::plain(match (self.integer(object)?, is(IS_BASE)) {
                (number, true) => number,
                (number, false) => if number == "0" { "False" } else { "True" }.into(),
            })
        } else if is(IS_LIST) {
            sequence(["[", "]"], &mut self.array(memory.u64(object, 24)?, length()?))
        } else if is(IS_TUPLE) {
            sequence(["(", if length()? == 1 { ",)" } else { ")" }], &mut self.tuple(object)?)
        } else if is(IS_DICT) {
            let entries = self.dictionary(object)?.map(|(key, it)| (Key::Value(key, ": "), it));
            Shape::container(["{", "}"], entries, limit)
        } else if is(IS_EXCEPTION) {
            let open = self.type_name(class)? + "(";
            sequence([&open, ")"], &mut self.tuple(memory.pointer(object, 24)?)?)
        } else if is(IS_TYPE) {
            Shape::plain(format!("<class '{}'>", self.type_name(object)?))
        } else {
            match self.type_name(class)?.as_str() {
                "NoneType" => Shape::plain("None"),
                "float" => Shape::plain(float(f64::from_bits(memory.u64(object, 16)?))),
                "bytearray" => {
                    Shape::plain(format!("bytearray({})", binary(memory.u64(object, 40)?, 0)?))
                }
                name @ ("set" | "frozenset") if memory.u64(object, 24)? == 0 => {
                    Shape::plain(format!("{name}()"))
                }
                "set" => sequence(["{", "}"], &mut self.set(object)?),
                "frozenset" => sequence(["frozenset({", "})"], &mut self.set(object)?),
                "function" => {
                    let name =
                        self.name(memory.pointer(object, self.layout.objects.function_name)?)?;
                    Shape::plain(format!("<function {name} at {object:#x}>"))
                }
                name => {
                    let named =
                        |(key, it): (Value, _)| Some((Key::Attribute(self.name(key.0)?), it));
                    let attributes = self.attributes(object, class).into_iter().flatten();
                    let text = format!("<{name} object at {object:#x}>");
                    Shape::container([&text, ""], attributes.filter_map(named), limit)
                }
            }
        })
    }

    fn integer(self, object: u64) -> Option<String> {
        const GROUP: u64 = 1_000_000_000;
        let size = self.memory.u64(object, LENGTH)?;
        let (digits, is_negative) = match self.layout.minor {
            ..=11 => ((size as i64).unsigned_abs(), (size as i64) < 0),
            _ => (size >> 3, size & 3 == 2),
        };
        if digits > INT_DIGITS {
            return Some(format!("<int of about {} bits>", digits.saturating_mul(30)));
        }
        // Groups of nine decimal digits, lowest first.
        let mut groups = vec![0];
        for index in (0..digits).rev() {
            let mut carry = u64::from(self.memory.u32(object, 24 + 4 * index)?);
            for group in &mut groups {
                let sum = (*group << 30) + carry;
                (*group, carry) = (sum % GROUP, sum / GROUP);
            }
            while carry > 0 {
                groups.push(carry % GROUP);
                carry /= GROUP;
            }
        }
        let mut text = format!("{}{}", if is_negative { "-" } else { "" }, groups.pop()?);
        groups.iter().rev().for_each(|group| _ = write!(text, "{group:09}"));
        Some(text)
    }

    fn set(self, set: u64) -> Option<impl Iterator<Item = Value>> {
        const DELETED: u64 = u64::MAX;
        let (mask, table) = (self.memory.u64(set, 32)?, self.memory.pointer(set, 40)?);
        Some((0..=mask.min(MAX_SET_SLOTS)).filter_map(move |index| {
            let entry = table + 16 * index;
            match (self.memory.u64(entry, 0), self.memory.u64(entry, 8)) {
                (Some(0), _) | (_, Some(DELETED)) => None,
                _ => Some(self.memory.pointer(entry, 0).map_or(Value::MISSING, Value)),
            }
        }))
    }

    /// The entries of an object's `__dict__`, which from 3.11 on may be no more than its values.
    fn attributes(self, object: u64, class: u64) -> Option<impl Iterator<Item = (Value, Value)>> {
        let (memory, flags) = (self.memory, self.flags(class)?);
        let before = |distance| memory.pointer(object.checked_sub(distance)?, 0);
        let (dictionary, values) = match self.layout.minor {
            minor if minor <= 10 || flags & HAS_MANAGED_DICT == 0 => {
                (memory.pointer(object, memory.pointer(class, DICT_OFFSET)?), None)
            }
            11 => (before(24), before(32)),
            12 => (before(24).filter(|it| it & 1 == 0), before(24).map(|it| it + 1)),
            _ => {
                let end = memory.pointer(class, BASIC_SIZE).map(|size| object.wrapping_add(size));
                (before(24), end.filter(|_| flags & HAS_INLINE_VALUES != 0))
            }
        };
        let (keys, values) = match dictionary {
            Some(it) => (memory.pointer(it, 32)?, memory.pointer(it, 40)),
            None => (
                memory.pointer(class, self.layout.objects.class_name + SHARED_KEYS)?,
                Some(values?),
            ),
        };
        self.entries(keys, values)
    }
}

fn quote(points: impl Iterator<Item = u32> + Clone, is_binary: bool) -> String {
    let has = |wanted| points.clone().any(|point| point == u32::from(wanted));
    let mark = if has('\'') && !has('"') { '"' } else { '\'' };
    let mut text = String::from(mark);
    for point in points {
        match char::from_u32(point) {
            Some(it) if it == mark || it == '\\' => text.extend(['\\', it]),
            Some(it @ ('\n' | '\r' | '\t')) => text.extend(it.escape_default()),
            Some(it) if is_printable(it) && (it.is_ascii() || !is_binary) => text.push(it),
            _ if point <= 0xff => _ = write!(text, "\\x{point:02x}"),
            _ if point <= 0xffff => _ = write!(text, "\\u{point:04x}"),
            _ => _ = write!(text, "\\U{point:08x}"),
        }
    }
    text.push(mark);
    text
}

fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
