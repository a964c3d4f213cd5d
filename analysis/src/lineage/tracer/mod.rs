//! The second replay: numbers the bytes at each edge, and notes their parents.
//!
//! This file has what all edges share. `files`, `packets` and `calls` each know one kind.

mod calls;
mod files;
mod memory;
mod names;
mod packets;

use std::ops::Range;

use rangemap::RangeSet;
use relog_cpu::PAGE_SIZE;
use relog_introspect::io::Piece;
use relog_introspect::scripts::Stacks;
use relog_recording::Reader;
use relog_replay::{Moment, Position, Replay, Stop};
use relog_taint_engine::{Policy, Shadow, TaintedReplay};
use rustc_hash::FxHashMap;

use super::error::Result;
use super::graph::{Action, Crossing, Graph, Parents, Run};
use super::numbering::{Numbering, parents_of};
use super::place::Site;
use super::survey::Subject;
use super::traffic::{News, Traffic};
use super::{Gap, LineageError, Survey, Way};
use crate::files::Contents;
use crate::io::{Progress, Seen, Unseen};
use crate::network::part_of;
pub(super) use names::Name;

const ALL: Range<u64> = 0..u64::MAX;
const NONE: Range<u64> = 0..0;
/// The labels of a frame take eight times its size, so this many take 4 GiB.
const MOST_TAINTED_FRAMES: usize = 1 << 17;

/// All that the replay has found.
pub(super) struct Trace {
    pub graph: Graph,
    /// The numbers of the bytes in question.
    pub asked: RangeSet<u64>,
    /// Their offsets.
    pub asked_bytes: Range<u64>,
    /// What the bytes were, by their numbers.
    pub texts: Contents,
    pub names: FxHashMap<Site, Name>,
    /// The pipes between relog's init and the command, which are no part of any story.
    pub relays: Vec<Site>,
    /// Each with how many nodes there were before it.
    pub gaps: Vec<(Gap, usize)>,
    pub unseen: Unseen,
}

struct Tracer<'a> {
    survey: &'a Survey,
    stacks: &'a mut Stacks,
    traffic: Traffic,
    trace: Trace,
    files: files::Files,
    packets: packets::Packets,
    calls: calls::Calls,
}

pub(super) fn trace(
    recording: &Reader,
    survey: &Survey,
    stacks: &mut Stacks,
    progress: Progress,
) -> Result<Trace> {
    let policy = Policy { linkage: survey.query.linkage, ..Policy::default() };
    let mut replay = Replay::open(recording, 0)?;
    let asked_bytes = match &survey.subject {
        Subject::Stream(_, bytes) | Subject::Version(_, bytes, _) | Subject::Versions(_, bytes) => {
            bytes.clone()
        }
        &Subject::Memory(_, at) => {
            replay.stop_at(Some(Moment::Position(at)));
            NONE
        }
    };
    // What came before a slice is as unknown as a gap.
    let before = 0..recording.summary().extent().start;
    let has_past = !before.is_empty() && !replay.processes().processes().is_empty();
    let gaps = Vec::from_iter(has_past.then(|| (Gap { times: before, at: replay.position() }, 0)));
    let (graph, asked, texts, names, relays, unseen) = Default::default();
    let (files, packets, calls) = Default::default();
    let mut tracer = Tracer {
        survey,
        stacks,
        traffic: Traffic::new(TaintedReplay::new(replay, policy).into(), survey.shows_kernel)?,
        trace: Trace { graph, asked, asked_bytes, texts, names, relays, gaps, unseen },
        files,
        packets,
        calls,
    };
    loop {
        let news = tracer.traffic.next()?;
        let replay = tracer.traffic.replay();
        let is_over = replay.position() > survey.until;
        progress(replay.time());
        if is_over || matches!(news.seen, Seen::Stop(Stop::End)) {
            return tracer.finish(&news);
        }
        tracer.see(&news)?;
    }
}

impl Tracer<'_> {
    fn see(&mut self, news: &News) -> Result {
        if matches!(news.seen, Seen::Stop(_)) {
            self.forget_revealed();
        }
        self.see_files(news)?;
        news.payloads.iter().try_for_each(|payload| self.see_payload(payload))?;
        self.see_calls(news)?;
        match &news.seen {
            Seen::Stop(Stop::Time) => self.see_memory()?,
            Seen::Stop(Stop::Gap(times)) => self.cross_gap(times),
            _ => {}
        }
        Ok(())
    }

    fn finish(mut self, last: &News) -> Result<Trace> {
        self.see_files(last)?;
        self.finish_files();
        self.name_sites();
        self.trace.relays = self.calls.relays();
        self.trace.unseen = self.traffic.kernel().map(|it| it.watch.unseen()).unwrap_or_default();
        Ok(self.trace)
    }

    /// Anything may happen in a gap, so no trail leads through one. The cuts of redaction are
    /// different: they leave what they did not write as it was.
    fn cross_gap(&mut self, times: &Range<u64>) {
        let gap = Gap { times: times.clone(), at: self.position() };
        self.trace.gaps.push((gap, self.trace.graph.nodes.len()));
        if !times.is_empty() {
            let frames: Vec<_> = self.shadow().frames().map(|(frame, _)| frame).collect();
            frames.into_iter().for_each(|frame| self.shadow().clear(frame.address(), PAGE_SIZE));
            self.calls.cross_gap();
        }
    }

    /// Bytes that a cut has written are unknown until they are needed, and have stale labels.
    fn forget_revealed(&mut self) {
        if self.trace.gaps.last().is_some_and(|(gap, _)| gap.times.is_empty()) {
            let revealed = self
                .traffic
                .replay()
                .injected()
                .iter()
                .filter(|it| !it.changed && it.copied_from.is_none());
            for injected in revealed.copied().collect::<Vec<_>>() {
                self.shadow().clear(injected.phys, injected.length);
            }
        }
    }

    /// Removes the labels of the bytes that are unknown in the frames of some pieces.
    fn forget_unknown(&mut self, pieces: &[Piece]) {
        for frame in pieces.iter().map(|piece| piece.at.frame()) {
            for run in (!self.traffic.replay().known().bytes(frame)).runs() {
                self.shadow().clear(frame.address() + run.start as u64, run.len());
            }
        }
    }

    fn shadow(&mut self) -> &mut Shadow {
        self.traffic.driver().shadow().expect("this replay has taint")
    }

    fn position(&self) -> Position {
        self.traffic.replay().position()
    }

    /// The offsets of a site at which bytes get numbers even if they have no parents.
    fn sources_in(&self, site: &Site) -> Range<u64> {
        let Survey { query, subject, reach, .. } = self.survey;
        match (query.way, subject, site) {
            (Way::Backwards, ..) if reach.as_ref().is_none_or(|reach| reach.has(site)) => ALL,
            (_, Subject::Stream(asked, bytes), _) if asked == site => bytes.clone(),
            (_, Subject::Version(asked, bytes, _), Site::File(file)) if asked == file => {
                bytes.clone()
            }
            (_, Subject::Versions(asked, bytes), Site::File(file)) if asked.contains(file) => {
                bytes.clone()
            }
            _ => NONE,
        }
    }

    /// The runs of a site that are to get numbers.
    fn worth_following(&self, site: &Site, runs: Vec<Run>) -> Vec<Run> {
        let sources = self.sources_in(site);
        let kept =
            |run: Run| if run.parents == Parents::None { run.clip(&sources) } else { Some(run) };
        runs.into_iter().filter_map(kept).collect()
    }

    /// The runs to number among the bytes of a site from `offset`, which lie in `pieces`.
    fn runs_for(&mut self, site: &Site, offset: u64, pieces: &[Piece]) -> Vec<Run> {
        let runs = parents_of(self.shadow(), offset, pieces);
        self.worth_following(site, runs)
    }

    /// Numbers the runs that are put in a site, where its bytes from `offset` lie in `pieces`. It
    /// changes no label.
    fn put(
        &mut self,
        site: Site,
        action: Option<Action>,
        runs: Vec<Run>,
        offset: u64,
        pieces: &[Piece],
    ) -> Result<Numbering> {
        let asked = match &self.survey.subject {
            Subject::Stream(asked, _) => *asked == site,
            Subject::Versions(asked, _) => {
                matches!(site, Site::File(file) if asked.contains(&file))
            }
            Subject::Memory(..) => site == Site::Memory,
            Subject::Version(..) => false,
        };
        let numbering = self.add(Crossing::Put(site), action, runs)?;
        for (bytes, first) in numbering.within(&ALL) {
            self.keep_text(first, bytes.start - offset..bytes.end - offset, pieces)?;
        }
        if asked {
            self.ask_about(&numbering);
        }
        Ok(numbering)
    }

    fn add(
        &mut self,
        crossing: Crossing,
        action: Option<Action>,
        runs: Vec<Run>,
    ) -> Result<Numbering> {
        /// Counting the tainted frames takes a while.
        const CHECK_EVERY: usize = 256;
        if runs.is_empty() {
            return Ok(Numbering::default());
        }
        let node = self.trace.graph.add(crossing, action, runs)?;
        if node % CHECK_EVERY == 0 {
            self.require_room(0)?;
        }
        Ok(self.trace.graph.nodes[node].numbering())
    }

    /// Fails unless the labels of this many more frames would fit in memory.
    fn require_room(&mut self, frames: usize) -> Result {
        if self.shadow().frames().count() + frames > MOST_TAINTED_FRAMES {
            return Err(LineageError::TooMuchTaint(
                ((MOST_TAINTED_FRAMES * PAGE_SIZE) >> 20) as u64,
            ));
        }
        Ok(())
    }

    /// Makes those bytes the ones in question that lie at the offsets in question.
    fn ask_about(&mut self, numbering: &Numbering) {
        let Trace { asked, asked_bytes, .. } = &mut self.trace;
        asked.extend(
            numbering
                .within(asked_bytes)
                .map(|(bytes, first)| first..first + (bytes.end - bytes.start)),
        );
    }

    /// Remembers that the bytes from the number `first` are this `part` of what `pieces` hold.
    fn keep_text(&mut self, first: u64, part: Range<u64>, pieces: &[Piece]) -> Result {
        let pieces = part_of(pieces, part.start as usize..part.end as usize);
        Ok(self.trace.texts.learn(self.traffic.replay(), first, &pieces)?)
    }

    /// What the process on the CPU is doing, if there are `runs` for it to be about.
    fn action_on(&mut self, runs: &[Run]) -> Option<Action> {
        runs.first()?;
        let (replay, (by, thread)) = (self.traffic.replay(), self.traffic.actor()?);
        let process = replay.processes().processes().iter().rfind(|it| it.id.pid == by.pid);
        let frames = process.map(|it| replay.stack(self.stacks, it.id, thread)).unwrap_or_default();
        let line = frames.into_iter().map(|frame| frame.place).find(|place| place.line.is_some());
        Some(Action { by, at: replay.now(), line })
    }
}
