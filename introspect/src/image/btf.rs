//! Just enough of BTF, the kernel's own type information, to find where a field is.
//!
//! The format is described in the kernel's `Documentation/bpf/btf.rst`.

use rustc_hash::FxHashMap;

use super::bytes::{u16_at, u32_at};

const MAGIC: u16 = 0xeb9f;
const VERSION: u8 = 1;
/// A type starts with three words: name, kind and count, size or type. So does a member: name,
/// type, bit offset.
const RECORD: usize = 12;
/// How many anonymous members and typedefs one lookup may pass through. Damaged types can loop.
const STEPS: u32 = 1000;

mod kind {
    pub const INT: u32 = 1;
    pub const PTR: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const FWD: u32 = 7;
    pub const TYPEDEF: u32 = 8;
    pub const VOLATILE: u32 = 9;
    pub const CONST: u32 = 10;
    pub const RESTRICT: u32 = 11;
    pub const FUNC: u32 = 12;
    pub const FUNC_PROTO: u32 = 13;
    pub const VAR: u32 = 14;
    pub const DATASEC: u32 = 15;
    pub const FLOAT: u32 = 16;
    pub const DECL_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

#[derive(Clone, Copy)]
struct Type<'a> {
    kind: u32,
    size_or_type: u32,
    /// What follows the record: for a struct, its members.
    tail: &'a [u8],
}

/// The types of one kernel.
pub struct Btf<'a> {
    /// Type ids start at 1.
    types: Vec<Type<'a>>,
    structs: FxHashMap<&'a [u8], Type<'a>>,
    strings: &'a [u8],
}

impl<'a> Btf<'a> {
    /// Indexes a `.BTF` section, unless it is damaged.
    pub fn parse(section: &'a [u8]) -> Option<Self> {
        if u16_at(section, 0)? != MAGIC || *section.get(2)? != VERSION {
            return None;
        }
        let body = section.get(u32_at(section, 4)? as usize..)?;
        let part = |at| {
            body.get(u32_at(section, at)? as usize..)?.get(..u32_at(section, at + 4)? as usize)
        };
        let (mut records, strings) = (part(8)?, part(16)?);

        let mut btf = Self { types: Vec::new(), structs: FxHashMap::default(), strings };
        while !records.is_empty() {
            let (record, rest) = records.split_at_checked(RECORD)?;
            let info = u32_at(record, 4)?;
            let kind = info >> 24 & 0x1f;
            let (tail, rest) = rest.split_at_checked(tail_length(kind, info as u16 as usize)?)?;
            let entry = Type { kind, size_or_type: u32_at(record, 8)?, tail };
            if kind == kind::STRUCT {
                btf.structs.entry(btf.name(u32_at(record, 0)?)?).or_insert(entry);
            }
            btf.types.push(entry);
            records = rest;
        }
        Some(btf)
    }

    /// The size of a struct.
    pub fn size(&self, name: &str) -> Option<u32> {
        Some(self.structs.get(name.as_bytes())?.size_or_type)
    }

    /// The byte offset of a path such as `task_struct.se.sum_exec_runtime`.
    pub fn offset(&self, path: &str) -> Option<u32> {
        let mut names = path.split('.');
        let mut outer = *self.structs.get(names.next()?.as_bytes())?;
        let (mut total, mut steps) = (0u32, STEPS);
        for name in names {
            let (offset, inner) = self.member(outer, name.as_bytes(), &mut steps)?;
            (total, outer) = (total.checked_add(offset)?, inner);
        }
        Some(total)
    }

    /// The value of a constant of some enum.
    pub fn constant(&self, name: &str) -> Option<u32> {
        let enums = self.types.iter().filter(|entry| entry.kind == kind::ENUM);
        let mut constants = enums.flat_map(|entry| entry.tail.as_chunks::<8>().0);
        let own_name = |constant: &[u8]| self.name(u32_at(constant, 0)?);
        u32_at(constants.find(|constant| own_name(*constant) == Some(name.as_bytes()))?, 4)
    }

    /// Finds a member, looking inside anonymous structs and unions as C does.
    fn member(&self, outer: Type<'a>, name: &[u8], steps: &mut u32) -> Option<(u32, Type<'a>)> {
        if !matches!(outer.kind, kind::STRUCT | kind::UNION) {
            return None;
        }
        outer.tail.chunks_exact(RECORD).find_map(|member| {
            let own_name = self.name(u32_at(member, 0)?)?;
            if own_name != name && !own_name.is_empty() {
                return None;
            }
            let inner = self.resolve(u32_at(member, 4)?, steps)?;
            // The top byte is the width of a bit field.
            let offset = (u32_at(member, 8)? & 0xff_ffff) / 8;
            if own_name == name {
                return Some((offset, inner));
            }
            let (deeper, found) = self.member(inner, name, steps)?;
            Some((offset.checked_add(deeper)?, found))
        })
    }

    /// Strips typedefs and qualifiers.
    fn resolve(&self, mut id: u32, steps: &mut u32) -> Option<Type<'a>> {
        use kind::*;
        loop {
            *steps = steps.checked_sub(1)?;
            let entry = *self.types.get(id.checked_sub(1)? as usize)?;
            match entry.kind {
                TYPEDEF | VOLATILE | CONST | RESTRICT | TYPE_TAG => id = entry.size_or_type,
                _ => return Some(entry),
            }
        }
    }

    fn name(&self, offset: u32) -> Option<&'a [u8]> {
        const LONGEST: usize = 512;
        let rest = self.strings.get(offset as usize..)?;
        Some(&rest[..memchr::memchr(0, &rest[..rest.len().min(LONGEST)])?])
    }
}

fn tail_length(kind: u32, count: usize) -> Option<usize> {
    use kind::*;
    match kind {
        PTR | FWD | TYPEDEF | VOLATILE | CONST | RESTRICT | FUNC | FLOAT | TYPE_TAG => Some(0),
        INT | VAR | DECL_TAG => Some(4),
        ARRAY => Some(12),
        ENUM | FUNC_PROTO => Some(8 * count),
        STRUCT | UNION | DATASEC | ENUM64 => Some(12 * count),
        _ => None,
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::super::bytes::damage;
    use super::*;

    /// `struct outer { int a; union { const inner_t b; }; }`, and a struct that contains itself.
    pub fn sample() -> Vec<u8> {
        let strings = b"\0outer\0a\0b\0c\0loop\0";
        let (outer, a, b, c, looping) = (1, 7, 9, 11, 13);
        let info = |kind: u32, count: u32| kind << 24 | count;
        #[rustfmt::skip]
        let types: &[u32] = &[
            /* 1 */ 0, info(kind::INT, 0), 4, 32,
            /* 2 */ 0, info(kind::STRUCT, 2), 8, a, 1, 0, c, 1, 32,
            /* 3 */ 0, info(kind::TYPEDEF, 0), 2,
            /* 4 */ 0, info(kind::CONST, 0), 3,
            /* 5 */ 0, info(kind::UNION, 1), 8, b, 4, 0,
            /* 6 */ outer, info(kind::STRUCT, 2), 16, a, 1, 0, 0, 5, 64,
            /* 7 */ looping, info(kind::STRUCT, 2), 8, 0, 7, 0, 0, 7, 0,
        ];
        let length = 4 * types.len() as u32;
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, length, length, strings.len() as u32];
        header.iter().chain(types).flat_map(|word| word.to_le_bytes()).chain(*strings).collect()
    }

    #[test]
    fn finds_fields_through_anonymous_members_and_typedefs() {
        let section = sample();
        let btf = Btf::parse(&section).unwrap();
        assert_eq!(btf.size("outer"), Some(16));
        assert_eq!(btf.offset("outer.b"), Some(8));
        assert_eq!(btf.offset("outer.b.c"), Some(12));
        assert_eq!(btf.offset("outer.c"), None);
        assert_eq!(btf.offset("loop.a"), None);
    }

    #[test]
    fn damage_is_refused_or_harmless() {
        let mut parsed = 0;
        for seed in 0..20_000 {
            let section = damage(sample(), seed);
            if let Some(btf) = Btf::parse(&section) {
                parsed += 1;
                assert_eq!(btf.offset("outer.absent"), None, "seed {seed}");
                assert_eq!(btf.offset("loop.absent"), None, "seed {seed}");
            }
        }
        assert!((1000..19_000).contains(&parsed), "{parsed} damaged sections parsed");
    }
}
