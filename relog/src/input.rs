//! Opens the recording that a verb reads.

use std::{ops::Range, path::Path};

use relog_recording::Reader;
use relog_replay::{Moment, Replay, Stop, check_position};

use crate::{
    error::{About, Error, FAILURE, Result},
    stage,
    units::{self, When},
};

/// Opens a recording for a verb that works on what is sound, and warns of damage as it is met.
pub fn open(file: &Path) -> Result<Reader> {
    Ok(warn_about(file, open_to_describe(file)?))
}

/// Like [`open`], for a verb that replays nothing and shows by itself what it has opened.
pub fn open_to_describe(file: &Path) -> Result<Reader> {
    let name = file.display().to_string();
    let warn = move |damage: &relog_recording::Error| {
        tracing::warn!("{name}: {damage}; what that costs is listed by: relog verify {name}");
    };
    Reader::open_tolerant(file, warn).about(file)
}

/// Like [`open`], for a verb that lists the damage itself.
pub fn open_to_examine(file: &Path) -> Result<Reader> {
    Ok(warn_about(file, Reader::open_tolerant(file, |_| {}).about(file)?))
}

/// Opens a recording for a verb that answers for every byte, and so fails at any damage.
pub fn open_whole(file: &Path) -> Result<Reader> {
    Ok(warn_about(file, Reader::open(file).about(file)?))
}

/// Warns if a recording was cut short or comes from another vendor's CPU.
fn warn_about(file: &Path, reader: Reader) -> Reader {
    if !reader.is_complete() {
        tracing::warn!(
            "{} was cut short, or is still being written; using it up to its last whole chunk",
            file.display()
        );
    }
    if !reader.header().host_cpu.starts_with(&relog_cpu::host_vendor()) {
        tracing::warn!(
            "{} was recorded on another vendor's CPU ({}); its replay diverges if the guest used a \
             result that the manuals leave open",
            file.display(),
            crate::text::escape(&reader.header().host_cpu),
        );
    }
    reader
}

/// What `--time` means in a recording. Without one it is everything.
pub fn range(file: &Path, recording: &Reader, time: Option<&Range<When>>) -> Result<Range<Moment>> {
    let Some(time) = time else { return Ok(Moment::START..Moment::END) };
    let range = units::range_within(time, recording).usage_about(file)?;
    check_range(recording, &range).map_err(|error| stage::explain(error.into(), file, file))?;
    Ok(range)
}

/// Fails if it is plain without a replay that `range` lies outside the recording.
fn check_range(recording: &Reader, range: &Range<Moment>) -> relog_replay::Result<()> {
    let time = |moment, open| match moment {
        Moment::Time(time) => Ok(time),
        Moment::Position(position) => check_position(recording, position).map(|()| open),
    };
    let (start, end) = (time(range.start, 0)?, time(range.end, u64::MAX)?);
    let kept = &recording.summary().intervals;
    if kept.iter().any(|kept| kept.start < end && start <= kept.end) {
        Ok(())
    } else {
        Err(relog_replay::Error::EmptyRange { range: range.clone(), kept: kept.clone() })
    }
}

/// How a replay has gone, for a verb that reports a divergence and goes on at the next checkpoint.
#[derive(Clone, Copy, Default)]
pub enum Course {
    #[default]
    Matched,
    Diverged,
}

impl Course {
    /// Reports the divergences that an analysis has met.
    pub fn after(file: &Path, divergences: &[String]) -> Self {
        divergences.iter().for_each(|message| eprintln!("relog: {}: {message}", file.display()));
        if divergences.is_empty() { Self::Matched } else { Self::Diverged }
    }

    /// Runs to the next stop.
    pub fn run(&mut self, replay: &mut Replay, file: &Path) -> Result<Stop> {
        self.run_with(replay, file, Replay::run_unwatched)
    }

    /// The same, with another way to `run`.
    pub fn run_with(
        &mut self,
        replay: &mut Replay,
        file: &Path,
        mut run: impl FnMut(&mut Replay) -> relog_replay::Result<Stop>,
    ) -> Result<Stop> {
        loop {
            let error = match run(replay) {
                Ok(stop) => return Ok(stop),
                Err(error) => error,
            };
            let message = error.to_string();
            replay.recover(error).about(file)?;
            eprintln!("relog: {}: {message}", file.display());
            *self = Self::Diverged;
        }
    }

    /// The verb's result, once it has printed the rest.
    pub fn result(self) -> Result {
        match self {
            Self::Matched => Ok(()),
            Self::Diverged => Err(Error::silent(FAILURE)),
        }
    }
}
