//! An analysis, as another process can be told it.

use serde::{Deserialize, Serialize};

use super::Analysis;
use crate::index::Indexing;
use crate::io::{IoScan, Topic};
use crate::overview::Scan;
use crate::profile::Sampler;
use crate::strace;
use crate::verify::Verification;

#[derive(Serialize, Deserialize)]
pub(crate) enum Question {
    Verify,
    Overview,
    Profile(Sampler),
    Io(Topic),
    Trace(strace::Segments),
    Index,
}

/// What a process does with any analysis that it is told.
pub(super) trait Answerer {
    type Output;

    fn answer<A: Analysis>(self, analysis: &A) -> Self::Output;
}

impl Question {
    pub(super) fn put_to<T: Answerer>(&self, answerer: T) -> T::Output {
        match self {
            Self::Verify => answerer.answer(&Verification),
            Self::Overview => answerer.answer(&Scan),
            Self::Profile(sampler) => answerer.answer(sampler),
            Self::Io(topic) => answerer.answer(&IoScan(*topic)),
            Self::Trace(segments) => answerer.answer(segments),
            Self::Index => answerer.answer(&Indexing),
        }
    }
}
