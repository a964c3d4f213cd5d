//! The kernel's symbols, in the form that a recording stores.

use relog_recording::wire::{FromWire, ToWire, v1};
use relog_recording::{decode, encoded, mirror};

/// Symbols that only mark padding or export tables, and would double the table's size.
const NOISE: [&[u8]; 4] = [b"__pfx_", b"__ksymtab_", b"__kstrtab", b"__crc_"];

/// A kernel's symbol table, without its modules'.
#[derive(Clone, Debug, Default)]
pub struct Symbols {
    /// From each symbol to the one before it, which compresses better than addresses.
    distances: Vec<u64>,
    /// One line a symbol: its type letter, then its name.
    lines: String,
    build_id: Vec<u8>,
}

mirror! {
    struct Symbols = v1::Symbols { distances, lines, build_id }
}

/// A symbol of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol<'a> {
    /// Its virtual address, or for a per-CPU variable its offset.
    pub address: u64,
    /// Its name.
    pub name: &'a str,
    /// Whether it is code.
    pub is_function: bool,
}

impl Symbols {
    /// `list` must give each symbol's address, type letter and name, in address order.
    pub(super) fn new(build_id: &[u8], list: impl FnOnce(&mut dyn FnMut(u64, u8, &[u8]))) -> Self {
        const MAX_TEXT: usize = 12 << 20;
        let (mut symbols, mut previous) =
            (Self { build_id: build_id.to_vec(), ..Self::default() }, 0);
        list(&mut |address, letter, name| {
            let wanted = name.iter().all(u8::is_ascii_graphic)
                && !NOISE.iter().any(|prefix| name.starts_with(prefix))
                && symbols.lines.len() < MAX_TEXT;
            if wanted && let Ok(name) = str::from_utf8(name) {
                symbols.distances.push(address - previous);
                symbols.lines.push(letter.into());
                symbols.lines.push_str(name);
                symbols.lines.push('\n');
                previous = address;
            }
        });
        symbols
    }

    /// Whether it has more than functions, which is all that kallsyms has by default.
    pub(super) fn has_variables(&self) -> bool {
        self.iter().any(|symbol| symbol.name == "init_task")
    }

    /// Reads [`Description::symbols`](crate::Description::symbols). The table is empty if the
    /// kernel had none, or if the bytes are damaged.
    pub fn decode(bytes: &[u8]) -> Self {
        decode::<v1::Symbols>(bytes).map(Self::from_wire).unwrap_or_default()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        encoded::<v1::Symbols>(&self.to_wire())
    }

    /// The kernel's GNU build id, or nothing if it has none.
    pub fn build_id(&self) -> &[u8] {
        &self.build_id
    }

    /// Every symbol, in address order.
    pub fn iter(&self) -> impl Iterator<Item = Symbol<'_>> {
        let mut address = 0u64;
        self.distances.iter().zip(self.lines.split('\n')).filter_map(move |(&distance, line)| {
            address = address.saturating_add(distance);
            let (letter, name) = line.split_at_checked(1)?;
            Some(Symbol { address, name, is_function: matches!(letter, "t" | "T" | "w" | "W") })
        })
    }
}
