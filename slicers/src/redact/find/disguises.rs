//! Finds secrets that are escaped, widened, recased, reversed or spread out.
//!
//! # The idea
//!
//! All of those leave a text's *skeleton* as it is, or reverse it: its ASCII letters and digits,
//! with escapes read and case ignored. The zeros of UTF-16 and UTF-32 are separators like any other.
//! So the skeleton of what is searched is compared with each [`WINDOW`] symbols of a secret's.
//!
//! A hit is made of those symbols and of the secret's own punctuation among them. Other separators
//! are no part of it, as tracing them back would taint a program's constants.

use std::array;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::escapes::{FOREIGN, escape};
use super::matcher::Hit;
use super::skeleton::{Key, SHORTEST, SYMBOLS, Sieve, WINDOW};

/// A skeleton of digits alone is met by chance sooner than others.
const SHORTEST_NUMBER: usize = 8;
/// The most bytes between two symbols that are not the secret's own.
const WIDEST_GAP: usize = 8;
/// The most bytes that a window may be spread over.
pub(super) const REACH: usize = 160;
/// No window is spread across this many bytes that are all strangers to it, even after an escape's end.
const BREAK: usize = 16;

/// One byte, or one escape.
struct Character {
    /// ASCII, or [`FOREIGN`].
    code: u8,
    range: Range<usize>,
}

/// A letter or digit, and which of a text's characters it is.
#[derive(Clone, Copy)]
struct Symbol {
    value: u8,
    index: usize,
}

/// A set of ASCII characters.
#[derive(Clone, Copy, Default)]
struct Punctuation(u128);

impl Punctuation {
    fn of(characters: &[Character]) -> Self {
        Self(characters.iter().fold(0, |set, character| set | 1 << character.code))
    }

    /// Whether a character may be one of the set's, or help to spell one.
    fn admits(self, character: &Character) -> bool {
        let has = |code: u8| self.0 >> code & 1 != 0;
        has(character.code)
            || character.code == b'+' && has(b' ')
            || character.range.len() > 1 && self.0 != 0
    }
}

/// A text, read for its skeleton.
struct Reading {
    characters: Vec<Character>,
    symbols: Vec<Symbol>,
}

impl Reading {
    fn new(bytes: &[u8], mut part: Range<usize>, reads_escapes: bool) -> Self {
        let (mut characters, mut symbols) = (Vec::new(), Vec::new());
        while !part.is_empty() {
            let escaped = escape(&bytes[part.clone()]).filter(|_| reads_escapes);
            let (code, length) = escaped.unwrap_or((bytes[part.start].into(), 1));
            let code = code.min(FOREIGN.into()) as u8;
            if let value @ 1.. = SYMBOLS[usize::from(code)] {
                symbols.push(Symbol { value, index: characters.len() });
            }
            characters.push(Character { code, range: part.start..part.start + length });
            part.start += length;
        }
        Self { characters, symbols }
    }

    /// The separators before a symbol, or after the last.
    fn gap(&self, symbol: usize) -> &[Character] {
        let start = symbol.checked_sub(1).map_or(0, |before| self.symbols[before].index + 1);
        let end = self.symbols.get(symbol).map_or(self.characters.len(), |it| it.index);
        &self.characters[start..end]
    }

    /// The bytes that a window of a secret has here, if it is not spread too far.
    fn locate(&self, symbols: Range<usize>, window: &Window) -> Option<Vec<usize>> {
        let mut found = Vec::new();
        for symbol in symbols.clone() {
            if symbol > symbols.start {
                let (own, others): (Vec<_>, Vec<_>) =
                    self.gap(symbol).iter().partition(|it| window.inside.admits(it));
                if others.len() > WIDEST_GAP {
                    return None;
                }
                found.extend(own);
            }
            found.push(&self.characters[self.symbols[symbol].index]);
        }
        if found.last()?.range.end - found[0].range.start > REACH {
            return None;
        }
        found.extend(window.before.among(self.gap(symbols.start).iter().rev()));
        found.extend(window.after.among(self.gap(symbols.end).iter()));
        Some(found.into_iter().flat_map(|character| character.range.clone()).collect())
    }
}

/// The punctuation that a secret has next to a window.
struct Edge {
    set: Punctuation,
    length: usize,
}

impl Edge {
    fn of(gap: &[Character]) -> Self {
        Self { set: Punctuation::of(gap), length: gap.len() }
    }

    /// Picks it out of the separators that lead away from the window.
    fn among<'a>(
        &self,
        gap: impl Iterator<Item = &'a Character>,
    ) -> impl Iterator<Item = &'a Character> {
        gap.take(self.length * WIDEST_GAP).filter(|it| self.set.admits(it)).take(self.length)
    }
}

/// Some consecutive symbols of a secret.
struct Window {
    secret: usize,
    before: Edge,
    inside: Punctuation,
    after: Edge,
}

/// Whether symbols repeat or count, like those in the tables of any program.
fn is_dull(window: &[Symbol]) -> bool {
    let distinct = window.iter().fold(0_u64, |set, symbol| set | 1 << symbol.value).count_ones();
    let steps = window.array_windows().filter(|[a, b]| a.value.abs_diff(b.value) == 1).count();
    let is_number = window.iter().all(|symbol| symbol.value <= SYMBOLS[usize::from(b'9')]);
    distinct < 4 || steps + 3 >= window.len() || is_number && window.len() < SHORTEST_NUMBER
}

/// Finds secrets by their skeletons.
pub(super) struct Disguises {
    sieve: Sieve,
    windows: FxHashMap<Key, Window>,
    /// The bytes that may be a symbol, a secret's punctuation or the start of an escape.
    familiar: [bool; 256],
}

impl Default for Disguises {
    fn default() -> Self {
        let familiar =
            array::from_fn(|byte| SYMBOLS[byte] != 0 || b"%\\&+".contains(&(byte as u8)));
        Self { sieve: Sieve::default(), windows: FxHashMap::default(), familiar }
    }
}

impl Disguises {
    /// Adds a secret. Returns whether it has enough of a skeleton to be found.
    pub fn add(&mut self, secret: usize, text: &[u8]) -> bool {
        let reversed: Vec<_> = text.iter().rev().copied().collect();
        let mut is_added = false;
        // What looks like an escape in the secret itself is read as one unless it is disguised.
        for (text, escapes) in [(text, false), (text, true), (&reversed, false), (&reversed, true)]
        {
            let reading = Reading::new(text, 0..text.len(), escapes);
            for Character { code, .. } in &reading.characters {
                let last = if *code == FOREIGN { u8::MAX } else { *code };
                self.familiar[usize::from(*code)..=usize::from(last)].fill(true);
            }
            let length = reading.symbols.len().clamp(SHORTEST, WINDOW);
            let windows = reading.symbols.windows(length).enumerate();
            for (first, symbols) in windows.filter(|(_, symbols)| !is_dull(symbols)) {
                let gaps = (first + 1..first + length).map(|it| Punctuation::of(reading.gap(it)));
                let window = Window {
                    secret,
                    before: Edge::of(reading.gap(first)),
                    inside: Punctuation(gaps.fold(0, |all, gap| all | gap.0)),
                    after: Edge::of(reading.gap(first + length)),
                };
                let values: Vec<_> = symbols.iter().map(|symbol| symbol.value).collect();
                self.sieve.add(&values);
                self.windows.entry(Key::of(values)).or_insert(window);
                is_added = true;
            }
        }
        is_added
    }

    /// The windows that end as `key` does, with their lengths.
    fn ending(&self, key: Key) -> impl Iterator<Item = (usize, &Window)> {
        let is_full = move |length: &usize| key.last(*length) != key.last(length - 1);
        let lengths = (SHORTEST..=WINDOW).filter(is_full);
        lengths.filter_map(move |length| Some((length, self.windows.get(&key.last(length))?)))
    }

    /// As much of `part` as no [`BREAK`] cuts off from `focus`.
    fn within_breaks(
        &self,
        bytes: &[u8],
        focus: &Range<usize>,
        part: &Range<usize>,
    ) -> Range<usize> {
        let is_break = |chunk: &[u8; BREAK]| {
            !chunk.iter().fold(false, |any, &byte| any | self.familiar[usize::from(byte)])
        };
        let before = bytes[part.start..focus.start].as_rchunks().1.iter().rev().position(is_break);
        let after = bytes[focus.end..part.end].as_chunks().0.iter().position(is_break);
        let start = before.map_or(part.start, |chunks| focus.start - chunks * BREAK);
        start..after.map_or(part.end, |chunks| focus.end + chunks * BREAK)
    }

    /// The hits that overlap `focus`.
    pub fn find(&self, bytes: &[u8], focus: &Range<usize>) -> Vec<Hit> {
        let part = focus.start.saturating_sub(REACH)..bytes.len().min(focus.end + REACH);
        let ends_window = |key| self.ending(key).next().is_some();
        let unbroken = || &bytes[self.within_breaks(bytes, focus, &part)];
        if self.windows.is_empty() || !self.sieve.finds(unbroken(), ends_window) {
            return Vec::new();
        }
        let reading = Reading::new(bytes, part, true);
        let mut runs: Vec<(usize, Vec<usize>)> = Vec::new();
        let mut key = Key::default();
        for (index, symbol) in reading.symbols.iter().enumerate() {
            key = key.with(symbol.value);
            for (length, window) in self.ending(key) {
                let Some(found) = reading.locate(index + 1 - length..index + 1, window) else {
                    continue;
                };
                match runs.last_mut() {
                    Some((secret, run))
                        if *secret == window.secret
                            && run.iter().rev().any(|&at| at == found[0]) =>
                    {
                        run.extend(found);
                    }
                    _ => runs.push((window.secret, found)),
                }
            }
        }
        let hits = runs.into_iter().filter_map(|(secret, run)| Hit::scattered(secret, run));
        hits.filter(|hit| hit.range.start < focus.end && focus.start < hit.range.end).collect()
    }
}

/// Whether `bytes` spell `text` exactly, but for escapes and the zeros of wide characters.
pub(super) fn spells(bytes: &[u8], text: &[u8]) -> bool {
    let essence = |bytes: &[u8], reads_escapes| {
        let characters = Reading::new(bytes, 0..bytes.len(), reads_escapes).characters.into_iter();
        let codes = characters.map(|it| if it.code == b'+' { b' ' } else { it.code });
        codes.filter(|code| !matches!(*code, 0 | b'\\' | FOREIGN)).collect::<Vec<_>>()
    };
    let text = essence(text, false);
    !text.is_empty() && essence(bytes, true).windows(text.len()).any(|part| part == text)
}
