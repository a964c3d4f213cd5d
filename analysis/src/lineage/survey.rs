//! The first replay: which bytes a question is about, and until when to follow things.

use std::ops::Range;

use relog_introspect::io::{Direction, Piece};
use relog_introspect::{ProcessId, Selector, Text};
use relog_recording::{Level, Reader};
use relog_replay::{Position, Replay, Stop};
use rustc_hash::{FxHashMap, FxHashSet};

use super::error::Result;
use super::place::{PlaceKind, Site};
use super::reach::{Contacts, Holder, Reach};
use super::traffic::{Channel, News, Traffic, length_of, printed, site_of};
use super::{LineageError, Query, Selection, Way};
use crate::files::{Contents, FileId, Note, Recall};
use crate::io::{Progress, Seen, ranges_text};

/// The bytes in question, as the second replay will know them.
pub(super) enum Subject {
    /// These bytes of a stream.
    Stream(Site, Range<u64>),
    /// These bytes of a file, as it was at this position.
    Version(FileId, Range<u64>, Position),
    /// All that these files ever had at these offsets.
    Versions(FxHashSet<FileId>, Range<u64>),
    /// Some memory of this process, at this position.
    Memory(ProcessId, Position),
}

/// A question, and what a first replay has found out for it.
pub struct Survey {
    pub(super) query: Query,
    pub(super) subject: Subject,
    pub(super) shows_kernel: bool,
    /// Nothing after this matters.
    pub(super) until: Position,
    /// For a backward question, if the recording shows enough to rule anything out.
    pub(super) reach: Option<Reach>,
}

struct Surveyor<'a> {
    query: &'a Query,
    traffic: Traffic,
    contacts: Option<Contacts>,
    progress: Progress<'a>,
}

impl Survey {
    pub(super) fn take(recording: &Reader, query: Query, progress: Progress) -> Result<Self> {
        let replay = Replay::open(recording, 0)?;
        replay.require_processes()?;
        let shows_kernel = check_sight(&replay, &query.place.kind)?;
        let traffic = Traffic::new(replay.into(), shows_kernel)?;
        let is_backwards = query.way == Way::Backwards;
        let contacts = traffic.kernel().filter(|_| is_backwards).map(Contacts::new);
        let mut surveyor = Surveyor { query: &query, traffic, contacts, progress };
        let (subject, complete) = match &query.place.kind {
            PlaceKind::Stream(site) => surveyor.stream(site)?,
            PlaceKind::File(path) => surveyor.file(path)?,
            PlaceKind::Memory(selector, _) => surveyor.memory(selector)?,
        };
        let target = match &subject {
            Subject::Stream(site, _) => Some(site.clone().into()),
            Subject::Version(file, ..) => Some(Site::File(*file).into()),
            Subject::Memory(process, _) => Some(Holder::Process(process.pid)),
            Subject::Versions(..) => None,
        };
        let Surveyor { traffic, contacts, .. } = surveyor;
        let reach = (contacts.zip(traffic.kernel()).zip(target))
            .map(|((contacts, kernel), target)| contacts.reach(kernel, target));
        let until = if is_backwards { complete } else { Position::END };
        Ok(Self { query, subject, shows_kernel, until, reach })
    }
}

/// Whether the replay shows its kernel. It must, if the place is one that only the kernel knows.
fn check_sight(replay: &Replay, place: &PlaceKind) -> Result<bool> {
    let Err(reason) = Traffic::require_kernel(replay) else { return Ok(true) };
    let has_stdin = replay.level() == Level::Process;
    match place {
        PlaceKind::Stream(Site::Stdout | Site::Stderr) | PlaceKind::Memory(..) => Ok(false),
        PlaceKind::Stream(Site::Stdin) if has_stdin => Ok(false),
        _ => Err(LineageError::NoKernel(reason, if has_stdin { ", stdin" } else { "" })),
    }
}

/// Each method returns the bytes in question, and the position by which they were all there.
impl Surveyor<'_> {
    fn next(&mut self) -> Result<News> {
        let news = self.traffic.next()?;
        if let Some((contacts, kernel)) = self.contacts.as_mut().zip(self.traffic.kernel()) {
            contacts.see(kernel, &news);
        }
        (self.progress)(self.traffic.replay().time());
        Ok(news)
    }

    fn stream(&mut self, site: &Site) -> Result<(Subject, Position)> {
        let alarm = Recall::alarm(self.traffic.replay().recording(), self.query.at)?;
        self.traffic.driver().stop_at(alarm);
        let mut contents = Contents::default();
        // Each size that the stream has had, and since when.
        let mut growth = Vec::new();
        loop {
            let news = self.next()?;
            for (offset, length, pieces) in self.added_to(site, &news, contents.size) {
                contents.learn(self.traffic.replay(), offset, &pieces)?;
                contents.size = contents.size.max(offset + length);
                growth.push((contents.size, self.traffic.replay().position()));
            }
            let is_enough = matches!(&self.query.selection, Selection::Range(bytes) if bytes.end <= contents.size);
            if is_enough || matches!(news.seen, Seen::Stop(Stop::Time | Stop::End)) {
                break;
            }
        }
        if contents.size == 0 {
            return Err(self.explain_empty(site));
        }
        let bytes = select(self.query, &contents)?;
        let complete = growth[growth.partition_point(|&(size, _)| size < bytes.end)].1;
        Ok((Subject::Stream(site.clone(), bytes), complete))
    }

    /// The offsets, lengths and whereabouts of what a stream of this size has just got.
    fn added_to(&self, site: &Site, news: &News, size: u64) -> Vec<(u64, u64, Vec<Piece>)> {
        let payloads = news.payloads.iter().filter(|payload| site_of(payload) == *site);
        let mut added: Vec<_> =
            payloads.map(|it| (it.offset, length_of(&it.pieces), it.pieces.clone())).collect();
        if let Seen::Stop(Stop::Output(output)) = &news.seen
            && let Some((_, pieces)) = printed(output).filter(|(stream, _)| stream == site)
        {
            added.push((size, output.bytes.len() as u64, pieces));
        }
        if let Some((call, length)) = &news.returned
            && call.direction == Direction::In
            && matches!(&call.channel, Channel::Stream(stream) if stream == site)
        {
            added.push((size, *length, self.traffic.pieces(&call.buffers, *length)));
        }
        added
    }

    fn explain_empty(&self, site: &Site) -> LineageError {
        let connections = self.traffic.kernel().map_or(0, |it| it.flows.connections().len());
        let listed = match connections {
            0 => "it has none".into(),
            last => format!("`relog connections` lists the ids 1 to {last}, with their bytes"),
        };
        let when = if self.query.at.is_some() { " by then" } else { "" };
        let others = match *site {
            Site::Received(id) | Site::Sent(id) if !(1..=connections).contains(&id) => {
                return LineageError::NoConnection { id, others: listed + when };
            }
            Site::Received(_) | Site::Sent(_) => format!("{when}; {listed}"),
            _ => format!("{when}; `relog files` and `relog connections` list other places"),
        };
        LineageError::Empty { place: self.query.place.name.clone(), others }
    }

    fn file(&mut self, path: &Text) -> Result<(Subject, Position)> {
        let mut recall = Recall::new(self.traffic.driver(), path, self.query.at)?;
        let mut holders = FxHashSet::default();
        // For each file, when it was first seen and last changed, and the largest size it had.
        let mut lives = FxHashMap::<FileId, (Range<Position>, u64)>::default();
        while !recall.is_done() {
            let news = self.next()?;
            let kernel = self.traffic.kernel().expect("files were required to show");
            recall.see(&kernel.watch, &kernel.files.table, &news.notes, &news.seen)?;
            for note in &news.notes {
                let (&Note::Named(file, ..) | &Note::Changed(file, ..)) = note else { continue };
                let now = self.traffic.replay().position();
                let (life, size) = lives.entry(file).or_insert((now..now, 0));
                (life.end, *size) = (now, kernel.files.table.get(file).inode.size.max(*size));
                holders.extend(
                    matches!(note, Note::Named(_, name, _) if name == path).then_some(file),
                );
            }
        }
        let kernel = self.traffic.kernel().expect("files were required to show");
        let mut version = recall.finish(&kernel.files.table)?;
        let is_any_version = self.query.way == Way::Forwards
            && self.query.at.is_none()
            && matches!(self.query.selection, Selection::Range(_));
        if is_any_version {
            version.contents.size = holders.iter().map(|file| lives[file].1).max().unwrap_or(0);
            return Ok((
                Subject::Versions(holders, select(self.query, &version.contents)?),
                Position::END,
            ));
        }
        let (bytes, life) = (select(self.query, &version.contents)?, &lives[&version.file].0);
        let complete = version.at.clamp(life.start, life.end);
        Ok((Subject::Version(version.file, bytes, version.at), complete))
    }

    fn memory(&mut self, selector: &Selector) -> Result<(Subject, Position)> {
        let alarm = Recall::alarm(self.traffic.replay().recording(), self.query.at)?;
        self.traffic.driver().stop_at(alarm);
        let mut last_seen = FxHashMap::default();
        loop {
            let news = self.next()?;
            let replay = self.traffic.replay();
            match news.seen {
                Seen::Stop(Stop::Entering(_)) => {
                    last_seen.extend(replay.running().map(|it| (it.process, replay.position())));
                }
                Seen::Stop(Stop::Time | Stop::End) => break,
                _ => {}
            }
        }
        let replay = self.traffic.replay();
        let process = replay.processes().select_one(selector)?;
        let at = match self.query.at {
            Some(_) => process.end.is_none().then(|| replay.position()),
            None => last_seen.get(&process.id).copied(),
        };
        let at = at.ok_or_else(|| LineageError::NotRunning(process.label()))?;
        Ok((Subject::Memory(process.id, at), at))
    }
}

/// The bytes that a question chooses among the `contents` of its place.
pub(super) fn select(query: &Query, contents: &Contents) -> Result<Range<u64>> {
    /// How much of a place is shown to someone who has sought the wrong text in it.
    const SAMPLE: u64 = 60;
    let (place, size) = (query.place.name.clone(), contents.size());
    let text = match &query.selection {
        _ if size == 0 => {
            let others = "; `relog files` lists its versions, and --at chooses one".into();
            return Err(LineageError::Empty { place, others });
        }
        Selection::Range(bytes) if bytes.start >= size => {
            return Err(LineageError::PastEnd { place, size });
        }
        Selection::Range(bytes) => return Ok(bytes.start..bytes.end.min(size)),
        Selection::Matching(text) => &text.0,
    };
    let matches: Vec<_> =
        contents.find(text)?.into_iter().map(|at| at..at + text.len() as u64).collect();
    match &matches[..] {
        [only] => Ok(only.clone()),
        [] => {
            let missing = contents.missing(&(0..size));
            let known = match &missing[..] {
                [] => format!(
                    "; it begins with \"{}\"",
                    Text(contents.prefix(&(0..size.min(SAMPLE)))?)
                ),
                _ => format!(
                    ", unless in the bytes {}, which the recording lacks",
                    ranges_text(&missing)
                ),
            };
            Err(LineageError::NoMatch { place, size, known })
        }
        _ => Err(LineageError::ManyMatches {
            place,
            times: matches.len(),
            ranges: ranges_text(&matches),
        }),
    }
}
