//! Finds secrets, their fragments, encodings and disguises in a run of bytes.

use std::ops::Range;

use aho_corasick::AhoCorasick;
use data_encoding::{BASE64_NOPAD, BASE64URL_NOPAD, HEXLOWER, HEXUPPER};
use regex::bytes::Regex;
use relog_cpu::PAGE_SIZE;
use rustc_hash::{FxHashMap, FxHashSet};

use super::disguises::{self, Disguises};
use super::overruns::Overruns;
use crate::redact::secrets::Form;
use crate::redact::{Limit, Secrets};

/// The length from which a piece of a secret counts as the secret.
pub(crate) const FRAGMENT: usize = 8;
/// Every fragment holds a whole probe that starts at a multiple of the stride.
const PROBE: usize = 4;
const STRIDE: usize = FRAGMENT - PROBE + 1;
const SIEVE_BITS: u32 = 20;
/// The most fragments that are learnt from a recording.
const MOST_FRAGMENTS: usize = 1 << 21;

/// How much of a secret a recording holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    /// None of it.
    Absent,
    /// Fragments, which do not add up to all of it: what a mistyped secret looks like.
    Fragments,
    /// All of it.
    Whole,
}

/// Bytes that are a secret or part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hit {
    pub secret: usize,
    pub range: Range<usize>,
    /// The bytes in the range that only separate the secret's, in order.
    pub separators: Vec<usize>,
}

impl Hit {
    pub fn new(secret: usize, range: Range<usize>) -> Self {
        Self { secret, range, separators: Vec::new() }
    }

    /// A hit of these bytes, if there are any.
    pub fn scattered(secret: usize, mut bytes: Vec<usize>) -> Option<Self> {
        bytes.sort_unstable();
        let range = *bytes.first()?..bytes.last()? + 1;
        let separators = bytes.array_windows().flat_map(|&[one, next]| one + 1..next).collect();
        Some(Self { secret, range, separators })
    }

    /// The bytes that are the secret's.
    pub fn bytes(&self) -> impl Iterator<Item = usize> {
        self.range.clone().filter(|at| self.separators.binary_search(at).is_err())
    }
}

/// One spelling of a secret that the user gave, and which of its bytes have been seen.
struct Spelling {
    secret: usize,
    seen: Vec<bool>,
}

struct Fragment {
    secret: usize,
    /// Each spelling that has it, and at which offset.
    uses: Vec<(usize, usize)>,
}

/// Finds secrets. What a pattern matches is learnt, so that its fragments are found from then on.
pub(crate) struct Matcher {
    /// One bit for the hash of each probe of each fragment.
    sieve: Box<[u64; (1 << SIEVE_BITS) / 64]>,
    fragments: FxHashMap<[u8; FRAGMENT], Fragment>,
    spellings: Vec<Spelling>,
    /// The texts that their fragments do not cover, and the secret of each.
    wholes: Option<(AhoCorasick, Vec<usize>)>,
    patterns: Vec<(usize, Regex, usize)>,
    /// One for each of the patterns.
    overruns: Vec<Overruns>,
    disguises: Disguises,
    /// The texts that are found in disguise, by their secrets.
    disguisable: FxHashMap<usize, Vec<u8>>,
    /// Fragments that the guest has declared harmless.
    released: FxHashSet<[u8; FRAGMENT]>,
    /// Whether the guest has declared anything harmless.
    pub has_released: bool,
    presence: Vec<Presence>,
    encodings: bool,
    reach: usize,
}

fn sieve_bit(probe: [u8; PROBE]) -> (usize, u64) {
    let hash = u32::from_le_bytes(probe).wrapping_mul(0x9e37_79b1) >> (32 - SIEVE_BITS);
    (hash as usize / 64, 1 << (hash % 64))
}

fn distinct(fragment: &[u8; FRAGMENT]) -> usize {
    (0..FRAGMENT).filter(|&index| !fragment[..index].contains(&fragment[index])).count()
}

/// Whether a run such as `--------` is too common to mean anything.
fn is_dull(fragment: &[u8; FRAGMENT]) -> bool {
    distinct(fragment) < 3
}

/// Whether binary data can be told from the numbers and addresses that fill any memory.
pub(crate) fn is_distinctive(fragment: &[u8; FRAGMENT]) -> bool {
    distinct(fragment) >= 6
        && !fragment.array_windows().any(|pair| matches!(pair, [0, 0] | [255, 255]))
}

/// The text in hex, and in base64 at each of the three places that it can have in a longer one.
fn encodings(text: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let base64 = (0..3).flat_map(move |shift| {
        let padded = [&[0; 2][..shift], text].concat();
        let certain = (8 * shift).div_ceil(6)..8 * padded.len() / 6;
        [&BASE64_NOPAD, &BASE64URL_NOPAD].map(|code| code.encode(&padded)[certain.clone()].into())
    });
    [HEXLOWER.encode(text), HEXUPPER.encode(text)].into_iter().chain(base64).map(String::into_bytes)
}

impl Matcher {
    /// With `encodings`, it also finds the secrets in hex, in base64 and in disguise.
    pub(crate) fn new(secrets: &Secrets, encodings: bool) -> Self {
        let mut matcher = Self {
            sieve: Box::new([0; _]),
            fragments: FxHashMap::default(),
            spellings: Vec::new(),
            wholes: None,
            patterns: Vec::new(),
            overruns: Vec::new(),
            disguises: Disguises::default(),
            disguisable: FxHashMap::default(),
            released: FxHashSet::default(),
            has_released: false,
            presence: vec![Presence::Absent; secrets.list.len()],
            encodings,
            reach: if encodings { disguises::REACH } else { FRAGMENT },
        };
        let mut wholes = (Vec::new(), Vec::new());
        for (secret, each) in secrets.list.iter().enumerate() {
            match &each.form {
                Form::Text(text) => {
                    matcher.add_text(secret, text);
                    if text.len() < FRAGMENT || text.array_windows().any(is_dull) {
                        matcher.reach = matcher.reach.max(text.len().min(PAGE_SIZE));
                        wholes.0.push(&text[..text.len().min(PAGE_SIZE)]);
                        wholes.1.push(secret);
                    }
                }
                Form::Pattern { regex, reach } => {
                    matcher.reach = matcher.reach.max(*reach);
                    matcher.patterns.push((secret, regex.clone(), *reach));
                    matcher.overruns.push(Overruns::new(regex));
                }
                Form::Marked => {}
            }
        }
        if !wholes.0.is_empty() {
            let texts =
                AhoCorasick::new(wholes.0).expect("2^31 states are more than the texts have");
            matcher.wholes = Some((texts, wholes.1));
        }
        matcher
    }

    fn spell(&self, text: &[u8]) -> Vec<Vec<u8>> {
        let encoded = self.encodings.then(|| encodings(text)).into_iter().flatten();
        [text.to_vec()].into_iter().chain(encoded).collect()
    }

    fn add_text(&mut self, secret: usize, text: &[u8]) {
        if self.encodings && self.disguises.add(secret, text) {
            self.disguisable.insert(secret, text.to_vec());
        }
        for spelt in self.spell(text) {
            let spelling = self.spellings.len();
            self.spellings.push(Spelling { secret, seen: vec![false; spelt.len()] });
            for (offset, fragment) in spelt.array_windows().enumerate() {
                if !is_dull(fragment) {
                    self.add_fragment(secret, fragment).uses.push((spelling, offset));
                }
            }
        }
    }

    fn add_fragment(&mut self, secret: usize, fragment: &[u8; FRAGMENT]) -> &mut Fragment {
        for (word, bit) in fragment.array_windows().copied().map(sieve_bit) {
            self.sieve[word] |= bit;
        }
        self.fragments.entry(*fragment).or_insert(Fragment { secret, uses: Vec::new() })
    }

    /// Finds the fragments of bytes that a pattern matched or the guest marked, from now on.
    pub(crate) fn learn(&mut self, secret: usize, bytes: &[u8]) {
        self.presence[secret] = Presence::Whole;
        let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
        let tells = |fragment: &&[u8; FRAGMENT]| {
            is_distinctive(fragment) || fragment.iter().all(is_text) && !is_dull(fragment)
        };
        let is_new = |matcher: &Self, fragment: &[u8; FRAGMENT]| {
            !matcher.fragments.contains_key(fragment) && !matcher.released.contains(fragment)
        };
        if !bytes.array_windows().filter(tells).any(|fragment| is_new(self, fragment)) {
            return;
        }
        // Encoding would disguise the parts that tell nothing, such as a buffer's unused zeros.
        let all_tell = bytes.array_windows().all(|fragment| tells(&fragment));
        if self.encodings && all_tell && self.is_pattern(secret) && !self.is_full() {
            self.disguises.add(secret, bytes);
        }
        for spelt in if all_tell { self.spell(bytes) } else { vec![bytes.to_vec()] } {
            for fragment in spelt.array_windows().filter(tells) {
                if !self.is_full() && is_new(self, fragment) {
                    self.add_fragment(secret, fragment);
                }
            }
        }
    }

    fn is_pattern(&self, secret: usize) -> bool {
        self.patterns.iter().any(|(pattern, ..)| *pattern == secret)
    }

    /// Whether a secret that was given as text is found in disguise too.
    pub(crate) fn knows_disguises(&self, secret: usize) -> bool {
        self.disguisable.contains_key(&secret)
    }

    /// Forgets what was learnt for `secret` from bytes that the guest has declared harmless.
    pub(crate) fn release(&mut self, secret: usize, bytes: &[u8]) {
        self.has_released = true;
        for fragment in self.spell(bytes).iter().flat_map(|spelt| spelt.array_windows()) {
            if self.fragments.get(fragment).is_some_and(|known| known.secret == secret) {
                self.fragments.remove(fragment);
                self.released.insert(*fragment);
            }
        }
    }

    /// A number that rises whenever something is learnt or forgotten.
    pub(crate) fn knowledge(&self) -> usize {
        self.fragments.len() + 2 * self.released.len()
    }

    /// Whether so much has been learnt that no more will be.
    pub(crate) fn is_full(&self) -> bool {
        self.knowledge() >= MOST_FRAGMENTS
    }

    /// Fails if a pattern has begun to match something whose end was never in view.
    pub(crate) fn check_overruns(&self) -> Result<(), Limit> {
        if self.overruns.iter().any(Overruns::has_open) { Err(Limit::Match) } else { Ok(()) }
    }

    /// How many bytes on either side of a change can be part of a hit.
    pub(crate) fn reach(&self) -> usize {
        self.reach
    }

    /// Two changes with no more bytes between them are searched sooner together than apart.
    pub(crate) fn bridge(&self) -> usize {
        // Without those, a search seldom looks far beyond its focus.
        if self.patterns.is_empty() && self.wholes.is_none() { 0 } else { 2 * self.reach }
    }

    /// How much of a secret has been seen.
    pub(crate) fn presence(&self, secret: usize) -> Presence {
        let mut spellings = self.spellings.iter().filter(|spelling| spelling.secret == secret);
        let whole = spellings.any(|spelling| !spelling.seen.contains(&false));
        if whole { Presence::Whole } else { self.presence[secret] }
    }

    /// The hits that overlap `focus`. It notes what was seen, and learns what patterns matched.
    pub(crate) fn find(&mut self, bytes: &[u8], focus: Range<usize>) -> Vec<Hit> {
        for ((_, regex, reach), overruns) in self.patterns.iter().zip(&mut self.overruns) {
            let view =
                focus.start.saturating_sub(reach + 1)..bytes.len().min(focus.end + reach + 1);
            overruns.note(
                regex,
                &bytes[view.clone()],
                &(focus.start - view.start..focus.end - view.start),
            );
        }
        let mut hits = Vec::new();
        self.find_wholes(bytes, &focus, &mut hits);
        for hit in &hits {
            self.presence[hit.secret] = Presence::Whole;
            if self.is_pattern(hit.secret) {
                self.learn(hit.secret, &bytes[hit.range.clone()]);
            }
        }
        let wholes = hits.len();
        self.find_fragments(bytes, &focus, &mut hits);
        for fragment in
            hits[wholes..].iter().flat_map(|hit| bytes[hit.range.clone()].array_windows())
        {
            for &(spelling, offset) in self.fragments.get(fragment).iter().flat_map(|f| &f.uses) {
                let spelling = &mut self.spellings[spelling];
                spelling.seen[offset..][..FRAGMENT].fill(true);
                let presence = &mut self.presence[spelling.secret];
                *presence = Presence::Fragments.max(*presence);
            }
        }
        let mut hits = merged(hits);
        for hit in self.disguises.find(bytes, &focus) {
            let is_plain = |plain: &Hit| {
                let is_outside = |at| !plain.range.contains(&at) && focus.contains(&at);
                let overlaps =
                    plain.range.start < hit.range.end && hit.range.start < plain.range.end;
                plain.secret == hit.secret && overlaps && !hit.bytes().any(is_outside)
            };
            if hits.iter().any(is_plain) {
                continue;
            }
            let text = self.disguisable.get(&hit.secret);
            let is_whole = text.is_some_and(|it| disguises::spells(&bytes[hit.range.clone()], it));
            let seen = if is_whole { Presence::Whole } else { Presence::Fragments };
            self.presence[hit.secret] = self.presence[hit.secret].max(seen);
            hits.push(hit);
        }
        hits
    }

    /// The hits in all of `bytes`, without noting or learning anything.
    pub(crate) fn peek(&self, bytes: &[u8]) -> Vec<Hit> {
        self.peek_at(bytes, 0..bytes.len())
    }

    /// The hits that overlap `focus`, without noting or learning anything.
    pub(crate) fn peek_at(&self, bytes: &[u8], focus: Range<usize>) -> Vec<Hit> {
        let mut hits = self.disguises.find(bytes, &focus);
        hits.extend(self.peek_undisguised(bytes, focus));
        hits
    }

    /// The same without disguises, which is quick enough for every write.
    pub(crate) fn peek_undisguised(&self, bytes: &[u8], focus: Range<usize>) -> Vec<Hit> {
        let mut hits = Vec::new();
        self.find_wholes(bytes, &focus, &mut hits);
        self.find_fragments(bytes, &focus, &mut hits);
        hits
    }

    fn find_wholes(&self, bytes: &[u8], focus: &Range<usize>, hits: &mut Vec<Hit>) {
        let around = |reach| focus.start.saturating_sub(reach)..bytes.len().min(focus.end + reach);
        let touches = |range: &Range<usize>| range.start < focus.end && focus.start < range.end;
        if let Some((texts, secrets)) = &self.wholes {
            let input = aho_corasick::Input::new(bytes).span(around(texts.max_pattern_len()));
            let found = texts.find_overlapping_iter(input).filter(|m| touches(&m.range()));
            hits.extend(found.map(|m| Hit::new(secrets[m.pattern()], m.range())));
        }
        for (secret, regex, reach) in &self.patterns {
            // One byte more lets a word boundary see what follows.
            let window = around(reach + 1);
            let (bytes, mut from) = (&bytes[..window.end], window.start);
            while let Some(whole) = regex.find_at(bytes, from).filter(|m| m.start() < focus.end) {
                if touches(&whole.range()) {
                    let groups = regex.captures_at(bytes, whole.start());
                    let part = groups.and_then(|groups| groups.name("secret")).unwrap_or(whole);
                    hits.push(Hit::new(*secret, part.range()));
                }
                from = whole.end();
            }
        }
    }

    fn find_fragments(&self, bytes: &[u8], focus: &Range<usize>, hits: &mut Vec<Hit>) {
        let first = focus.start.saturating_sub(FRAGMENT - 1);
        let window = &bytes[first..bytes.len().min(focus.end + FRAGMENT - 1)];
        if self.fragments.is_empty() {
            return;
        }
        // Each stride ends with a probe, since a fragment at the window's start has one there.
        let strides = window.get(PROBE - 1..).unwrap_or_default().as_chunks::<STRIDE>().0;
        for (index, &[_, probe @ ..]) in strides.iter().enumerate() {
            let (word, bit) = sieve_bit(probe);
            if self.sieve[word] & bit != 0 {
                for start in index * STRIDE..(index + 1) * STRIDE {
                    let known = window[start..].first_chunk().and_then(|f| self.fragments.get(f));
                    let Some(&Fragment { secret, .. }) = known else { continue };
                    hits.push(Hit::new(secret, first + start..first + start + FRAGMENT));
                }
            }
        }
    }
}

/// Joins the hits of one secret that overlap.
fn merged(mut hits: Vec<Hit>) -> Vec<Hit> {
    hits.sort_by_key(|hit| (hit.secret, hit.range.start));
    hits.dedup_by(|next, kept| {
        let joins = next.secret == kept.secret && next.range.start <= kept.range.end;
        if joins {
            kept.range.end = kept.range.end.max(next.range.end);
        }
        joins
    });
    hits
}
