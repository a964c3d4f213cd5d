//! Recovers the symbol table that a stripped kernel carries for its own use.
//!
//! The kernel's `scripts/kallsyms.c` puts these tables in `.rodata`, each aligned as [`Style`] says:
//!
//! ```text
//! offsets, base      before Linux 6.4: one i32 a symbol, and the address that they count from
//! count
//! names              for each symbol a length, then that many token numbers
//! markers            where every 256th name starts
//! (name order)       in some versions
//! tokens             256 NUL-terminated strings
//! token index        where each token starts
//! offsets, base      since Linux 6.4; without the base since 7.0
//! ```
//!
//! Nothing points to them, so the search starts from the tokens, in which each digit stands for
//! itself.

use super::bytes::{u16_at, u32_at, u64_at};

const DIGIT_TOKENS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
const NAMES_PER_MARKER: usize = 256;
/// The letters that `nm` gives to symbols; one leads each name.
const TYPES: &[u8] = b"AaBbDdRrTtVvWw";
const KERNEL_TEXT: u64 = 0xffff_ffff_8000_0000;
const MAX_SYMBOLS: usize = 1 << 21;
const MAX_NAME: usize = 1024;
/// Places at which the digits may appear before the real tokens.
const MAX_CANDIDATES: usize = 16;

/// How the tables are written.
#[derive(Clone, Copy)]
enum Style {
    /// Offsets count from a base.
    Based,
    /// Since Linux 7.0, each offset counts from its own address.
    SelfRelative,
}

impl Style {
    fn alignment(self) -> usize {
        match self {
            Self::Based => 8,
            Self::SelfRelative => 4,
        }
    }
}

/// The tables, found and checked.
pub struct Kallsyms<'a> {
    tokens: Vec<&'a [u8]>,
    names: Vec<&'a [u8]>,
    addresses: Vec<u64>,
}

impl<'a> Kallsyms<'a> {
    /// Searches the kernel's `.rodata`, which is loaded at `address`.
    pub fn find(rodata: &'a [u8], address: u64) -> Option<Self> {
        memchr::memmem::find_iter(rodata, DIGIT_TOKENS).take(MAX_CANDIDATES).find_map(|digits| {
            let read = |style| Self::read(rodata, address, digits, style);
            read(Style::Based).or_else(|| read(Style::SelfRelative))
        })
    }

    fn read(rodata: &'a [u8], address: u64, digits: usize, style: Style) -> Option<Self> {
        let alignment = style.alignment();
        let (tokens_start, tokens, index_end) = tokens_around(rodata, digits, alignment)?;
        let (count_at, names) = names_before(&rodata[..tokens_start], &tokens, alignment)?;
        let table = |at: usize, size: usize| rodata.get(at..)?.get(..size);
        let addresses = match style {
            Style::Based => {
                let size = (4 * names.len()).next_multiple_of(alignment) + 8;
                [Some(index_end), count_at.checked_sub(size)]
                    .into_iter()
                    .find_map(|at| based_addresses(table(at?, size)?, names.len()))?
            }
            Style::SelfRelative => {
                let table_address = address.wrapping_add(index_end as u64);
                relative_addresses(table(index_end, 4 * names.len())?, table_address)?
            }
        };
        Some(Self { tokens, names, addresses })
    }

    /// Calls `visit` with each symbol's address, type letter and name, in address order.
    pub fn for_each(&self, mut visit: impl FnMut(u64, u8, &[u8])) {
        let mut text = Vec::new();
        for (name, &address) in self.names.iter().zip(&self.addresses) {
            text.clear();
            for &token in *name {
                text.extend_from_slice(self.tokens[usize::from(token)]);
                if text.len() > MAX_NAME {
                    break;
                }
            }
            if let [letter, name @ ..] = &text[..] {
                visit(address, *letter, name);
            }
        }
    }
}

/// Given the token for `0`: where the tokens start, the tokens, and where their index ends.
fn tokens_around(
    rodata: &[u8],
    digits: usize,
    alignment: usize,
) -> Option<(usize, Vec<&[u8]>, usize)> {
    let zero = usize::from(b'0');
    let last_nul = memchr::memchr_iter(0, &rodata[digits..]).nth(255 - zero)?;
    let index = (digits + last_nul + 1).next_multiple_of(alignment);
    let offset = |token: usize| u16_at(rodata, index + 2 * token).map(usize::from);
    let start = digits.checked_sub(offset(zero)?)?;

    let mut tokens = Vec::new();
    let mut expected = 0;
    for token in rodata[start..index].split(|&byte| byte == 0).take(256) {
        if offset(tokens.len())? != expected || token.len() > MAX_NAME {
            return None;
        }
        expected += token.len() + 1;
        tokens.push(token);
    }
    (tokens.len() == 256).then_some((start, tokens, index + 2 * 256))
}

/// Searches backwards for a count that is followed by that many names and then their markers.
fn names_before<'a>(
    rodata: &'a [u8],
    tokens: &[&[u8]],
    alignment: usize,
) -> Option<(usize, Vec<&'a [u8]>)> {
    // Wrong guesses fail within a few names, unless the image was crafted.
    let mut budget = 2 * MAX_SYMBOLS;
    (0..rodata.len()).step_by(alignment).rev().find_map(|at| {
        let (count, padding) = rodata.get(at..at + alignment)?.split_first_chunk()?;
        let count = u32::from_le_bytes(*count) as usize;
        if !(NAMES_PER_MARKER + 1..=MAX_SYMBOLS).contains(&count)
            || padding.iter().any(|&byte| byte != 0)
        {
            return None;
        }
        Some((at, names(&rodata[at + alignment..], count, tokens, alignment, &mut budget)?))
    })
}

fn names<'a>(
    table: &'a [u8],
    count: usize,
    tokens: &[&[u8]],
    alignment: usize,
    budget: &mut usize,
) -> Option<Vec<&'a [u8]>> {
    let (mut names, mut markers, mut at) = (Vec::new(), Vec::new(), 0);
    while names.len() < count {
        *budget = budget.checked_sub(1)?;
        if names.len() % NAMES_PER_MARKER == 0 {
            markers.push(at as u32);
        }
        let (prefix, length) = match *table.get(at..)? {
            [short @ 0..0x80, ..] => (1, usize::from(short)),
            [low, high, ..] => (2, usize::from(low & 0x7f) | usize::from(high) << 7),
            _ => return None,
        };
        let name = table.get(at + prefix..at + prefix + length)?;
        if !TYPES.contains(tokens[usize::from(*name.first()?)].first()?) {
            return None;
        }
        names.push(name);
        at += prefix + length;
    }
    let stored = table.get(at.next_multiple_of(alignment)..)?;
    markers
        .iter()
        .enumerate()
        .all(|(i, &marker)| u32_at(stored, 4 * i) == Some(marker))
        .then_some(names)
}

/// Decodes `count` offsets and the base after them, if that gives rising kernel addresses.
fn based_addresses(table: &[u8], count: usize) -> Option<Vec<u64>> {
    let base = u64_at(table, table.len() - 8).filter(|&base| base >= KERNEL_TEXT)?;
    let offsets =
        table.as_chunks().0[..count].iter().map(|&bytes| i64::from(i32::from_le_bytes(bytes)));
    // Until Linux 6.15 per-CPU symbols are stored as they are, and all others negated.
    let negated = offsets.clone().next_back()? < 0;
    let address = |offset: i64| match (negated, offset < 0) {
        (true, true) => base.wrapping_add((-1 - offset) as u64),
        (true, false) => offset as u64,
        (false, _) => base.wrapping_add(offset as u64),
    };
    Some(offsets.map(address).collect::<Vec<_>>()).filter(|addresses| addresses.is_sorted())
}

/// Decodes offsets that lie at `table_address`, if that gives rising kernel addresses.
fn relative_addresses(table: &[u8], table_address: u64) -> Option<Vec<u64>> {
    let address = |(index, &bytes): (usize, &[u8; 4])| {
        let own = table_address.wrapping_add(4 * index as u64);
        own.wrapping_add_signed(i32::from_le_bytes(bytes).into())
    };
    let addresses: Vec<_> = table.as_chunks().0.iter().enumerate().map(address).collect();
    (addresses.is_sorted() && *addresses.last()? >= KERNEL_TEXT).then_some(addresses)
}

#[cfg(test)]
mod tests {
    use super::super::bytes::damage;
    use super::*;

    const BASE: u64 = 0xffff_ffff_8100_0000;
    const RODATA: u64 = BASE + 0x800;
    const COUNT: usize = 301;

    fn symbol(i: usize) -> (u64, String) {
        match i {
            0 => (0x40, "Aper_cpu".into()),
            1 => (BASE, format!("T{}", "long".repeat(50))),
            _ => (BASE + 16 * i as u64, format!("tf{i}")),
        }
    }

    /// The count, the names, the markers, the tokens and their index.
    fn name_tables() -> [Vec<u8>; 5] {
        let (mut names, mut markers) = (Vec::new(), Vec::new());
        for (i, (_, name)) in (0..COUNT).map(symbol).enumerate() {
            if i % NAMES_PER_MARKER == 0 {
                markers.extend((names.len() as u32).to_le_bytes());
            }
            match name.len() {
                short @ 0..0x80 => names.push(short as u8),
                long => names.extend([long as u8 | 0x80, (long >> 7) as u8]),
            }
            names.extend(name.bytes());
        }
        let tokens: Vec<u8> = (0..=255u8).flat_map(|byte| [byte.max(1), 0]).collect();
        let index: Vec<u8> = (0..256u16).flat_map(|token| (2 * token).to_le_bytes()).collect();
        [(COUNT as u32).to_le_bytes().into(), names, markers, tokens, index]
    }

    fn lay_out(tables: &[Vec<u8>], style: Style) -> Vec<u8> {
        let mut rodata = DIGIT_TOKENS.to_vec();
        for table in tables {
            rodata.resize(rodata.len().next_multiple_of(style.alignment()), 0);
            rodata.extend(table);
        }
        rodata
    }

    fn sample(offsets_last: bool) -> Vec<u8> {
        let offsets = (0..COUNT).map(symbol).flat_map(|(address, _)| {
            let offset = address.checked_sub(BASE);
            offset.map_or(address as i32, |offset| -1 - offset as i32).to_le_bytes()
        });
        let mut tables = vec![offsets.collect(), BASE.to_le_bytes().into()];
        tables.extend(name_tables());
        tables.rotate_left(if offsets_last { 2 } else { 0 });
        lay_out(&tables, Style::Based)
    }

    /// These kernels have no per-CPU symbols at low addresses.
    fn self_relative_symbol(i: usize) -> (u64, String) {
        (symbol(i).0.max(BASE), symbol(i).1)
    }

    fn self_relative_sample() -> Vec<u8> {
        let mut rodata = lay_out(&name_tables(), Style::SelfRelative);
        for (address, _) in (0..COUNT).map(self_relative_symbol) {
            let own = RODATA + rodata.len() as u64;
            rodata.extend((address.wrapping_sub(own) as i32).to_le_bytes());
        }
        rodata
    }

    fn decode(rodata: &[u8]) -> Option<Vec<(u64, String)>> {
        let mut symbols = Vec::new();
        Kallsyms::find(rodata, RODATA)?.for_each(|address, letter, name| {
            symbols.push((address, format!("{}{}", letter as char, String::from_utf8_lossy(name))));
        });
        Some(symbols)
    }

    #[test]
    fn decodes_both_orders_of_tables() {
        for offsets_last in [false, true] {
            assert_eq!(decode(&sample(offsets_last)), Some((0..COUNT).map(symbol).collect()));
        }
    }

    #[test]
    fn decodes_offsets_that_count_from_themselves() {
        let expected = (0..COUNT).map(self_relative_symbol).collect();
        assert_eq!(decode(&self_relative_sample()), Some(expected));
    }

    #[test]
    fn damage_is_refused_or_leaves_a_sorted_table() {
        let samples = [sample(false), sample(true), self_relative_sample()];
        let mut decoded = 0;
        for seed in 0..4000 {
            if let Some(symbols) = decode(&damage(samples[seed as usize % 3].clone(), seed)) {
                decoded += 1;
                assert!(symbols.is_sorted_by_key(|symbol| symbol.0), "seed {seed}");
            }
        }
        assert!((100..3900).contains(&decoded), "{decoded} damaged tables decoded");
    }
}
