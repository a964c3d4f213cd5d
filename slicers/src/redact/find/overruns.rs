//! Notices the matches of a pattern that are too long to be seen whole.
//!
//! A search sees only so far around a change. A match that runs out of that view may still be a
//! match, if cut short, or may be none for want of its end. Both begin with a *head* of the pattern:
//! all of it up to and including a long repetition. A long head that reaches the end of a view is
//! *open*, until a longer match that starts with the same bytes is seen to end.

use std::ops::Range;

use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::hir::{Hir, HirKind, Repetition};
use relog_cpu::PAGE_SIZE;
use rustc_hash::FxHashMap;

/// The length from which a match may not fit into a view.
const LONG: usize = PAGE_SIZE;
/// A repetition that can be longer than this ends a head.
const LONG_REPETITION: usize = 256;
/// How many of its first bytes name a match.
const NAME: usize = 256;

/// The long matches of one pattern.
pub(super) struct Overruns {
    heads: Vec<Regex>,
    /// The length of the longest with each name, and whether that one is open.
    longest: FxHashMap<[u8; NAME], (usize, bool)>,
}

fn exceeds(syntax: &Hir, length: usize) -> bool {
    syntax.properties().maximum_len().is_none_or(|longest| longest > length)
}

fn heads(syntax: &Hir) -> Vec<Hir> {
    match syntax.kind() {
        _ if !exceeds(syntax, LONG_REPETITION) => Vec::new(),
        HirKind::Repetition(optional) if optional.max == Some(1) => heads(&optional.sub),
        HirKind::Repetition(repetition) => {
            let greedy = Repetition { min: 1, greedy: true, ..repetition.clone() };
            [Hir::repetition(greedy)].into_iter().chain(heads(&repetition.sub)).collect()
        }
        HirKind::Capture(group) => heads(&group.sub),
        HirKind::Alternation(choices) => choices.iter().flat_map(heads).collect(),
        HirKind::Concat(parts) => {
            let ending_in = |index| {
                let whole = move |head| Hir::concat([&parts[..index], &[head]].concat());
                heads(&parts[index]).into_iter().map(whole)
            };
            (0..parts.len()).flat_map(ending_in).collect()
        }
        _ => Vec::new(),
    }
}

impl Overruns {
    /// For a pattern that is known to compile.
    pub fn new(pattern: &Regex) -> Self {
        let mut parser = regex_syntax::ParserBuilder::new().unicode(false).utf8(false).build();
        let syntax = parser.parse(pattern.as_str()).expect("it has been parsed before");
        let compile = |head: Hir| {
            // Written out, a head says for each of its parts whether that is Unicode.
            RegexBuilder::new(&head.to_string())
                .build()
                .expect("it is part of a pattern that compiles")
        };
        let heads = if exceeds(&syntax, LONG) { heads(&syntax) } else { Vec::new() };
        Self { heads: heads.into_iter().map(compile).collect(), longest: FxHashMap::default() }
    }

    /// Looks at a view, of which the `focus` is new.
    pub fn note(&mut self, pattern: &Regex, view: &[u8], focus: &Range<usize>) {
        let heads = self.heads.iter().filter(|_| view.len() >= LONG);
        let long = heads.flat_map(|head| head.find_iter(view)).filter(|head| head.len() >= LONG);
        for head in long.filter(|head| head.start() < focus.end && focus.start < head.end()) {
            let match_from = |start| pattern.find_at(view, start).filter(|it| it.start() == start);
            let whole = match_from(head.start());
            let found = whole.unwrap_or(head);
            let is_open = found.end() == view.len();
            let is_harmless = match whole {
                // The next view finds the rest of what can begin anywhere, as a run of digits can.
                Some(_) => {
                    match_from(head.start() + LONG / 2).is_some_and(|it| it.end() == view.len())
                }
                // Any program that holds the start of a pattern has bytes after it.
                None => head.as_bytes().contains(&0),
            };
            if let (Some(name), false) = (head.as_bytes().first_chunk(), is_harmless) {
                let longest = self.longest.entry(*name).or_default();
                *longest = (found.len(), is_open).max(*longest);
            }
        }
    }

    /// Whether the end of some match has not been seen.
    pub fn has_open(&self) -> bool {
        self.longest.values().any(|&(_, is_open)| is_open)
    }
}
