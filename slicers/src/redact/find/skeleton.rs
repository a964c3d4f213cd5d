//! The skeleton of a text, which is its letters and digits, and a quick search for parts of one.
//!
//! The search sees all memory that changes. It copies the symbols to a buffer, with no branch for
//! each byte, and then probes the buffer at a stride that no window of a secret can slip through.

use super::escapes::{FOREIGN, escape};

/// How many symbols of a skeleton count as the secret. One that has fewer must be whole.
pub(super) const WINDOW: usize = 10;
/// A skeleton with fewer symbols would be met by chance.
pub(super) const SHORTEST: usize = 6;
/// How many symbols a probe looks at.
const PROBE: usize = 5;
const SYMBOL_BITS: usize = 6;
const SIEVE_BITS: u32 = 18;
/// How many bytes are read before the buffer is probed.
const BATCH: usize = 496;
/// Room for a batch after the end of the last. A power of two spares the tests of bounds.
const BUFFER: usize = 512;

/// The symbol of each byte, from 1 to 36, or 0 for a separator.
pub(super) static SYMBOLS: [u8; 256] = {
    let (mut symbols, mut byte) = ([0; 256], 0);
    while byte < symbols.len() {
        if let Some(digit) = (byte as u8 as char).to_digit(36) {
            symbols[byte] = digit as u8 + 1;
        }
        byte += 1;
    }
    symbols
};

/// The last symbols of a skeleton, the latest lowest.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Key(u64);

impl Key {
    pub fn of(symbols: impl IntoIterator<Item = u8>) -> Self {
        symbols.into_iter().fold(Self(0), Self::with)
    }

    #[inline(always)]
    pub fn with(self, symbol: u8) -> Self {
        Self(self.0 << SYMBOL_BITS | u64::from(symbol))
    }

    #[inline(always)]
    pub fn last(self, symbols: usize) -> Self {
        Self(self.0 & ((1 << (SYMBOL_BITS * symbols)) - 1))
    }
}

/// Finds the places where a window of a secret may be.
pub(super) struct Sieve {
    /// One bit for the hash of each probe of each window.
    bits: Box<[u64; (1 << SIEVE_BITS) / 64]>,
    /// The length of the shortest window.
    shortest: usize,
}

impl Default for Sieve {
    fn default() -> Self {
        Self { bits: Box::new([0; _]), shortest: WINDOW }
    }
}

#[inline(always)]
fn bit_of(&[a, b, c, d, e]: &[u8; PROBE]) -> (usize, u64) {
    let probe = u64::from(u32::from_le_bytes([a, b, c, d])) | u64::from(e) << 32;
    let hash = probe.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SIEVE_BITS);
    (hash as usize / 64, 1 << (hash % 64))
}

impl Sieve {
    pub fn add(&mut self, window: &[u8]) {
        self.shortest = self.shortest.min(window.len());
        for (word, bit) in window.array_windows().map(bit_of) {
            self.bits[word] |= bit;
        }
    }

    /// Whether the skeleton of `bytes` has a window, which `ends_window` tells for certain.
    pub fn finds(&self, mut bytes: &[u8], ends_window: impl Fn(Key) -> bool) -> bool {
        let (mut buffer, mut length) = ([0; BUFFER], 0);
        while !bytes.is_empty() {
            let kept = length.min(WINDOW - 1);
            buffer.copy_within(length - kept..length, 0);
            (length, bytes) = read_batch(bytes, &mut buffer, kept);
            if self.finds_in(&buffer[..length], &ends_window) {
                return true;
            }
        }
        false
    }

    fn finds_in(&self, symbols: &[u8], ends_window: impl Fn(Key) -> bool) -> bool {
        let stride = self.shortest - PROBE + 1;
        let mut at = stride - 1;
        while let Some(probe) = symbols.get(at..).and_then(<[u8]>::first_chunk) {
            let (word, bit) = bit_of(probe);
            if self.bits[word] & bit != 0 {
                let mut ends = at + PROBE..=symbols.len().min(at + WINDOW);
                let key =
                    |end: usize| Key::of(symbols[end.saturating_sub(WINDOW)..end].iter().copied());
                if ends.any(|end| ends_window(key(end))) {
                    return true;
                }
            }
            at += stride;
        }
        false
    }
}

/// Appends the symbols of a batch to the `length` in the buffer. Returns its new length, and the
/// bytes that are left.
fn read_batch<'a>(
    bytes: &'a [u8],
    buffer: &mut [u8; BUFFER],
    mut length: usize,
) -> (usize, &'a [u8]) {
    let mut append = |byte: u8| {
        let symbol = SYMBOLS[usize::from(byte)];
        buffer[length % BUFFER] = symbol;
        length = length.wrapping_add(usize::from(symbol != 0));
    };
    let batch = &bytes[..bytes.len().min(BATCH)];
    let mut starts = memchr::memchr3_iter(b'%', b'\\', b'&', batch);
    let escaped = starts.find_map(|at| Some((at, escape(&bytes[at..])?)));
    let mut end = escaped.map_or(batch.len(), |(at, _)| at);
    let (lines, rest) = batch[..end].as_chunks::<16>();
    for line in lines.iter().filter(|line| **line != [0; 16]) {
        line.iter().copied().for_each(&mut append);
    }
    rest.iter().copied().for_each(&mut append);
    if let Some((_, (code, escape_length))) = escaped {
        append(code.min(FOREIGN.into()) as u8);
        end += escape_length;
    }
    (length, &bytes[end..])
}
