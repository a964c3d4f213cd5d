//! The contents of strings, tuples, dictionaries and frames.

use super::layout::Layout;
use crate::Text;
use crate::scripts::{Memory, Value, Variable};

pub const TYPE: u64 = 8;
/// The length of a string, or `ob_size`.
pub const LENGTH: u64 = 16;
pub const BYTES_DATA: u64 = 32;
pub const BASIC_SIZE: u64 = 32;
const TYPE_NAME: u64 = 24;
const TYPE_FLAGS: u64 = 168;
const HEAP_TYPE: u64 = 1 << 9;
const HAS_GC: u64 = 1 << 14;
pub const IS_STRING: u64 = 1 << 28;
pub const IS_DICT: u64 = 1 << 29;

/// The bits of a string's `state`, and where a subclass's instance points to its characters.
const STRING_STATE: u64 = 32;
const COMPACT: u8 = 0x20;
const ASCII: u8 = 0x40;
/// The longest name or path.
const LONGEST_NAME: u64 = 4096;
/// The most variables of one frame or module.
const MAX_VARIABLES: usize = 1 << 16;
/// A function's code has its variables in slots, and other code in a dictionary.
const CO_OPTIMIZED: u32 = 1;
/// `co_localspluskinds`, and the kinds in it that are cells.
const SLOT_KINDS: u64 = 104;
const CELL_KINDS: u8 = 0xc0;
const CELL_SIZE: u64 = 24;

/// The objects of the interpreter that one thread's `state` belongs to.
#[derive(Clone, Copy)]
pub struct Objects<'a> {
    pub memory: Memory<'a>,
    pub layout: &'static Layout,
    pub state: u64,
}

impl Objects<'_> {
    /// A pointer in a frame, where 3.14 uses the lowest bit as a tag.
    pub fn reference(self, base: u64, offset: u64) -> Option<u64> {
        Some(self.memory.pointer(base, offset)? & !1).filter(|&object| object != 0)
    }

    pub fn type_of(self, object: u64) -> Option<u64> {
        self.memory.pointer(object, TYPE)
    }

    pub fn flags(self, class: u64) -> Option<u64> {
        self.memory.u64(class, TYPE_FLAGS)
    }

    pub fn is(self, object: u64, flag: u64) -> bool {
        self.type_of(object).and_then(|class| self.flags(class)).is_some_and(|it| it & flag != 0)
    }

    pub fn type_name(self, class: u64) -> Option<String> {
        if self.flags(class)? & HEAP_TYPE != 0 {
            return self.name(self.memory.pointer(class, self.layout.objects.class_name)?);
        }
        let name = self.memory.c_string(self.memory.pointer(class, TYPE_NAME)?);
        name.map(|name| name.to_string()).or_else(|| self.builtin_name(class))
    }

    /// A forked process has not mapped the constants that it never read, such as the names of types.
    pub fn builtin_name(self, class: u64) -> Option<String> {
        let builtins = self.namespace(self.current_frame()?, self.layout.frame.builtins);
        builtins.into_iter().find_map(|Variable { name, value }| match name.as_str() {
            "None" => (self.type_of(value.0)? == class).then(|| "NoneType".into()),
            _ => (value.0 == class).then_some(name),
        })
    }

    /// Up to `limit` code points of a string.
    pub fn characters(self, string: u64, limit: u64) -> Option<Vec<u32>> {
        let (memory, at) = (self.memory, self.layout.objects);
        let state = memory.u8(string, STRING_STATE)?;
        let width = Some(state >> 2 & 7).filter(|width| matches!(width, 1 | 2 | 4))?;
        let start = match (state & COMPACT != 0, state & ASCII != 0) {
            (true, true) => string + at.ascii_text,
            (true, false) => string + at.wide_text,
            (false, _) => memory.pointer(string, at.wide_text)?,
        };
        let length = memory.u64(string, LENGTH)?.min(limit);
        let bytes = memory.bytes(start, 0, length * u64::from(width))?;
        let number = |bytes: &[u8]| bytes.iter().rfold(0, |sum, &byte| sum << 8 | u32::from(byte));
        Some(bytes.chunks(width.into()).map(number).collect())
    }

    /// A name or a path, as the bytes that the file system has for it.
    pub fn text(self, string: u64) -> Option<Text> {
        let mut bytes = Vec::new();
        for point in self.characters(string, LONGEST_NAME)? {
            match char::from_u32(point) {
                Some(character) => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
                None => bytes.push(point as u8),
            }
        }
        Some(Text(bytes))
    }

    pub fn name(self, string: u64) -> Option<String> {
        self.text(string).map(|text| text.to_string())
    }

    pub fn bytes(self, object: u64) -> Option<Vec<u8>> {
        self.memory.bytes(object, BYTES_DATA, self.memory.u64(object, LENGTH)?)
    }

    /// The pointers of an array.
    pub fn array(self, start: u64, length: u64) -> impl Iterator<Item = Value> {
        (0..length).map(move |index| Value(self.memory.pointer(start, 8 * index).unwrap_or(0)))
    }

    pub fn tuple(self, tuple: u64) -> Option<impl Iterator<Item = Value>> {
        Some(self.array(tuple + self.layout.objects.tuple_items, self.memory.u64(tuple, LENGTH)?))
    }

    /// The keys and values of a dictionary.
    pub fn dictionary(self, dictionary: u64) -> Option<impl Iterator<Item = (Value, Value)>> {
        self.entries(self.memory.pointer(dictionary, 32)?, self.memory.pointer(dictionary, 40))
    }

    /// The entries of a `PyDictKeysObject`. Instances share one, and each has its own `values`.
    pub fn entries(
        self,
        keys: u64,
        values: Option<u64>,
    ) -> Option<impl Iterator<Item = (Value, Value)>> {
        const MAX_ENTRIES: u64 = 1 << 22;
        let memory = self.memory;
        let (count, first_key, size) = if self.layout.minor <= 10 {
            let slots = u64::from(memory.u32(keys, 8)?);
            let width = match slots {
                ..=0xff => 1,
                0x100..=0xffff => 2,
                _ => 4,
            };
            (memory.u64(keys, 32)?, keys + 40 + slots * width + 8, 24)
        } else {
            let start = keys + 32 + (1 << memory.u8(keys, 9).filter(|&bits| bits < 40)?);
            let has_hashes = memory.u8(keys, 10)? == 0;
            let (key, size) = if has_hashes { (start + 8, 24) } else { (start, 16) };
            (memory.u64(keys, 24)?, key, size)
        };
        Some((0..count.min(MAX_ENTRIES)).filter_map(move |index| {
            let key = first_key + index * size;
            let value =
                values.map_or(key + 8, |it| it + self.layout.objects.dict_values + 8 * index);
            let is_deleted = memory.u64(value, 0) == Some(0);
            let read = |at| memory.pointer(at, 0).map_or(Value::MISSING, Value);
            (!is_deleted).then(|| (read(key), read(value)))
        }))
    }

    /// The variables in the dictionary to which a field of a frame points.
    pub fn namespace(self, frame: u64, field: u64) -> Vec<Variable> {
        let dictionary = self.memory.pointer(frame, field).filter(|&it| self.is(it, IS_DICT));
        let entries = dictionary.and_then(|it| self.dictionary(it)).into_iter().flatten();
        let variable = |(key, value): (Value, _)| Some(Variable { name: self.name(key.0)?, value });
        entries.take(MAX_VARIABLES).filter_map(variable).collect()
    }

    /// The name of each slot of a frame, and whether it is meant for a cell.
    pub fn slot_names(self, code: u64) -> Option<Vec<(Option<String>, bool)>> {
        let mut names = Vec::new();
        for (tuple, &field) in self.layout.code.slot_names.iter().enumerate() {
            let strings = self.tuple(self.memory.pointer(code, field)?)?.take(MAX_VARIABLES);
            names.extend(strings.map(|name| (self.name(name.0), tuple > 0)));
        }
        if self.layout.minor >= 11 {
            let kinds = self.bytes(self.memory.pointer(code, SLOT_KINDS)?)?;
            names.iter_mut().zip(kinds).for_each(|(name, kind)| name.1 = kind & CELL_KINDS != 0);
        }
        Some(names)
    }

    pub fn locals(self, frame: u64) -> Option<Vec<Variable>> {
        let code = self.code_of(frame)?;
        let variable = |(index, (name, has_cell)): (u64, (Option<String>, bool))| {
            let value = self.slot(frame + self.layout.frame.slots + 8 * index, has_cell)?;
            Some(Variable { name: name?, value })
        };
        let mut variables: Vec<_> =
            (0..).zip(self.slot_names(code)?).filter_map(variable).collect();
        if self.memory.u32(code, self.layout.code.flags)? & CO_OPTIMIZED == 0 {
            variables.extend(self.namespace(frame, self.layout.frame.locals));
        }
        Some(variables)
    }

    /// What a slot holds, unless its variable is unbound.
    fn slot(self, at: u64, has_cell: bool) -> Option<Value> {
        if self.memory.u64(at, 0).is_none() {
            return Some(Value::MISSING);
        }
        let object = self.reference(at, 0)?;
        let size = self.type_of(object).and_then(|class| self.memory.u64(class, BASIC_SIZE));
        match has_cell && size == Some(CELL_SIZE) && self.is(object, HAS_GC) {
            true => self.slot(object + 16, false),
            false => Some(Value(object)),
        }
    }
}
