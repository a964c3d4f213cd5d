//! Searches a recording for secrets, in its stored bytes and throughout its replay.

use std::mem::discriminant;
use std::ops::ControlFlow;

use relog_cpu::{Access, Observer, Ram, Verdict};
use relog_introspect::ProcessId;
use relog_recording::Reader;
use relog_replay::{Replay, Stop};
use relog_taint_engine::Label;
use rustc_hash::FxHashMap;

use super::find::{Finder, Hit, Matcher, Places, SecretLocation, Sighting};
use super::report::{Culprit, masked};
use super::{Limit, Options, RedactError, Secrets};
use crate::error::Error;
use crate::stages::{ProgressSink, Task};

/// One secret in one kind of place in one process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// The name of the secret, which does not give it away.
    pub secret: String,
    /// The guest time at which it was first seen, unless it is in the stored bytes.
    pub time: Option<u64>,
    /// Where it was first seen.
    pub place: SecretLocation,
    /// The process that ran then, or that the kernel had last run.
    pub process: Option<Culprit>,
    /// The most bytes of it that were seen together.
    pub length: usize,
    /// How often it was seen.
    pub times: u64,
}

/// Replays a recording, checking it as `verify` does, and lists where the secrets are in it.
pub fn audit(
    recording: &Reader,
    secrets: &Secrets,
    options: &Options,
    progress: &mut dyn ProgressSink,
) -> Result<Vec<Finding>, RedactError> {
    let mut matcher = options.matcher(secrets);
    audit_with(recording, secrets, &mut matcher, options.every_write, progress)
}

/// The same with a matcher that may have learnt from the recording that this one was made from.
pub(super) fn audit_with(
    recording: &Reader,
    secrets: &Secrets,
    matcher: &mut Matcher,
    every_write: bool,
    progress: &mut dyn ProgressSink,
) -> Result<Vec<Finding>, RedactError> {
    progress.begin(Task::Auditing, recording.summary().extent());
    recording.check().map_err(Error::from)?;
    let mut findings = Findings { secrets, list: Vec::new(), index: FxHashMap::default() };
    let search = ReplaySearch { secrets, every_write, places: Places::All };
    search.run(&mut Replay::open(recording, 0)?, matcher, |replay, sightings| {
        for sighting in sightings {
            findings.add(sighting.secret, sighting.place, sighting.spots.len(), Some(replay));
        }
        progress.advance(replay.time());
        ControlFlow::Continue(())
    })?;

    // Last, so that what patterns matched in the replay is found here in fragments too.
    search_stored(recording, matcher, |hit| {
        findings.add(hit.secret, SecretLocation::File, hit.range.len(), None);
    })?;
    if matcher.is_full() {
        return Err(Limit::Data.into());
    }
    if findings.list.is_empty() {
        matcher.check_overruns()?;
    }
    for process in findings.list.iter_mut().filter_map(|finding| finding.process.as_mut()) {
        process.name = masked(matcher, &process.name);
    }
    Ok(findings.list)
}

/// Whether a replay goes to its end with no secret in these places. `progress` is told guest times,
/// and may give up.
pub fn finds_nothing(
    replay: &mut Replay,
    places: Places,
    secrets: &Secrets,
    options: &Options,
    progress: &mut dyn FnMut(u64) -> ControlFlow<()>,
) -> bool {
    let search = ReplaySearch { secrets, every_write: options.every_write, places };
    let matcher = &mut options.matcher(secrets);
    let searched = search.run(replay, matcher, |replay, sightings| match sightings {
        [] => progress(replay.time()),
        _ => ControlFlow::Break(()),
    });
    let searched = searched.inspect_err(|error| tracing::debug!("a search has failed: {error}"));
    searched.unwrap_or(false) && matcher.check_overruns().is_ok()
}

/// Whether the bytes of a file are sound, and hold no secret.
pub fn stores_nothing(recording: &Reader, secrets: &Secrets, options: &Options) -> bool {
    let (matcher, mut is_clean) = (&mut options.matcher(secrets), true);
    let searched = search_stored(recording, matcher, |_| is_clean = false);
    is_clean && searched.is_ok() && matcher.check_overruns().is_ok() && recording.check().is_ok()
}

/// The search of a replay, which also checks it as `verify` does.
struct ReplaySearch<'a> {
    secrets: &'a Secrets,
    every_write: bool,
    places: Places,
}

impl ReplaySearch<'_> {
    /// Shows `visit` what it has found at each stop. Returns whether it came to the end.
    fn run(
        self,
        replay: &mut Replay,
        matcher: &mut Matcher,
        mut visit: impl FnMut(&Replay, &[Sighting]) -> ControlFlow<()>,
    ) -> Result<bool, RedactError> {
        let finder =
            Finder::new(replay, matcher, self.secrets.marked(), self.every_write, self.places);
        replay.cpu_mut().guard(finder.guard());
        let (mut observer, mut stop) = (Watching(finder), Stop::Limit);
        loop {
            observer.0.search(replay, &stop, &|_| Label::CLEAN);
            if visit(replay, &observer.0.sightings).is_break() {
                return Ok(false);
            }
            observer.0.sightings.clear();
            observer.0.released.clear();
            observer.0.check_limits()?;
            stop = match stop {
                Stop::End => return Ok(true),
                Stop::Guarded => {
                    observer.0.mark(replay);
                    replay.step(&mut observer)?
                }
                _ => replay.run(observer.0.limit(), &mut observer)?,
            };
        }
    }
}

/// Searches the bytes of the file, once they are decompressed.
pub(super) fn search_stored(
    recording: &Reader,
    matcher: &mut Matcher,
    mut found: impl FnMut(Hit),
) -> Result<(), Error> {
    for payload in recording.payloads() {
        let payload = payload?;
        matcher.find(&payload, 0..payload.len()).into_iter().for_each(&mut found);
    }
    Ok(())
}

struct Watching<'a>(Finder<'a>);

impl Observer for Watching<'_> {
    fn access(&mut self, ram: &Ram, access: &Access) -> Verdict {
        self.0.access(ram, access, false)
    }
}

struct Findings<'a> {
    secrets: &'a Secrets,
    list: Vec<Finding>,
    index: FxHashMap<(usize, std::mem::Discriminant<SecretLocation>, Option<ProcessId>), usize>,
}

impl Findings<'_> {
    fn add(
        &mut self,
        secret: usize,
        place: SecretLocation,
        length: usize,
        replay: Option<&Replay>,
    ) {
        let running = replay.and_then(|replay| replay.processes().running());
        let key = (secret, discriminant(&place), running.map(|running| running.process));
        let index = *self.index.entry(key).or_insert_with(|| {
            let secret = self.secrets.list[secret].name.clone();
            let (time, process) = (replay.map(Replay::time), replay.and_then(Culprit::of));
            self.list.push(Finding { secret, time, place, process, length, times: 0 });
            self.list.len() - 1
        });
        let finding = &mut self.list[index];
        finding.length = finding.length.max(length);
        finding.times += 1;
    }
}
