//! Tells the relogger what it must not store.

use std::ops::Range;

use relog_cpu::{
    Access, Accessor, Frame, Observer, PAGE_SIZE, Ram, RegisterSet, Verdict, VirtAddr,
};
use relog_introspect::{ProcessEvent, Text};
use relog_replay::{ByteSet, Replay};
use relog_taint_engine::{Shadow, TaintTracker};
use rustc_hash::FxHashMap;

use super::find::{FRAGMENT, Finder};
use super::handover::Handover;
use super::injections::Injections;
use super::report::{MASK, masked};
use crate::relogger::{Filter, Granularity};

/// The taint and the search of one pass, as the replay's observer and the relogger's filter.
pub(super) struct RedactionFilter<'a> {
    pub tracker: TaintTracker,
    pub finder: Finder<'a>,

    handover: Option<Handover>,
    injections: Injections,
    /// Names and arguments with tainted bytes, and their masked forms.
    texts: FxHashMap<Vec<u8>, Text>,
}

impl<'a> RedactionFilter<'a> {
    /// A recording that is `partial` leaves out some of what moves data.
    pub(super) fn new(tracker: TaintTracker, finder: Finder<'a>, partial: bool) -> Self {
        let (injections, texts) = Default::default();
        let handover = partial.then(Handover::default);
        Self { tracker, finder, handover, injections, texts }
    }

    /// The handover, if there is one, and the shadow that it works on.
    pub(super) fn handover(&mut self) -> Option<(&mut Handover, &mut Shadow)> {
        Some((self.handover.as_mut()?, &mut self.tracker.shadow))
    }

    /// Relabels what outside hands wrote on the way to the last stop.
    pub(super) fn relabel_injected(&mut self, replay: &Replay) {
        match &self.handover {
            Some(handover) => self.injections.relabel(replay, &mut self.tracker.shadow, handover),
            None => self.injections.clear_labels(&mut self.tracker.shadow),
        }
        replay.disk_transfers().iter().for_each(|each| self.tracker.shadow.transfer(each));
    }

    /// Looks for secrets in a name or an argument, and for its bytes among the tainted ones.
    pub(super) fn examine(&mut self, ram: &Ram, text: &Text) {
        self.finder.matcher.find(&text.0, 0..text.0.len());
        let mut result = self.texts.get(&text.0).unwrap_or(text).clone();
        self.handover.iter().for_each(|each| each.recognise(&text.0, |at, _| result.0[at] = MASK));

        // The text was read from memory, where a zero ends it.
        let ended = [&text.0[..], &[0]].concat();
        let width = ended.len().min(FRAGMENT);
        let mut places = FxHashMap::<_, Vec<_>>::default();
        ended
            .windows(width)
            .enumerate()
            .for_each(|(at, part)| places.entry(part).or_default().push(at));
        let shadow = &self.tracker.shadow;
        for (frame, labels) in shadow.frames().filter(|_| !text.0.is_empty()) {
            let Some((page, tainted)) = ram.page(frame).zip(shadow.tainted_bytes(frame)) else {
                continue;
            };
            for start in tainted_windows(tainted, width) {
                for &at in places.get(&page[start..][..width]).into_iter().flatten() {
                    let bytes = result.0[at..].iter_mut().zip(&labels[start..][..width]);
                    bytes.filter(|(_, label)| label.spreads()).for_each(|(byte, _)| *byte = MASK);
                }
            }
        }
        if result != *text {
            self.texts.insert(text.0.clone(), result);
        }
    }

    /// The text without its secrets.
    pub(super) fn scrubbed(&self, text: &Text) -> Text {
        let mut result = masked(self.finder.matcher, text);
        for (byte, tainted) in
            result.0.iter_mut().zip(self.texts.get(&text.0).iter().flat_map(|t| &t.0))
        {
            *byte = if *tainted == MASK { MASK } else { *byte };
        }
        result
    }
}

/// The starts of the windows of `width` bytes that hold a tainted byte.
fn tainted_windows(tainted: &ByteSet, width: usize) -> impl Iterator<Item = usize> {
    let starts = move |run: Range<usize>| {
        run.start.saturating_sub(width - 1)..run.end.min(PAGE_SIZE - width + 1)
    };
    tainted.runs().flat_map(starts)
}

impl Observer for RedactionFilter<'_> {
    fn access(&mut self, ram: &Ram, access: &Access) -> Verdict {
        let taint = self.tracker.access(ram, access);
        let search = self.finder.access(ram, access, taint != Verdict::Cache);

        if access.accessor == Accessor::Device && taint != Verdict::Cache {
            self.injections.note(ram, access);
        }
        taint.and(search)
    }
}

impl Filter for RedactionFilter<'_> {
    fn secret(&self, frame: Frame) -> Option<ByteSet> {
        self.tracker.shadow.tainted_bytes(frame).copied()
    }

    fn granularity(&self, frame: Frame, written_in_gap: bool) -> Granularity {
        let near_secrets = written_in_gap || self.tracker.shadow.frame(frame).is_some();
        if near_secrets { Granularity::Bytes } else { Granularity::BytesUnlessBusy }
    }

    fn secret_registers(&self) -> RegisterSet {
        self.tracker.shadow.tainted_registers()
    }

    fn is_secret_address(&self, address: VirtAddr) -> bool {
        self.tracker.is_chosen(address)
    }

    fn scrub_event(&self, event: &mut ProcessEvent) {
        event.change.visit_text(|text| *text = self.scrubbed(text));
    }
}
