//! Where some bytes came from, and where they went.
//!
//! # The idea
//!
//! Whenever bytes cross an edge, as into a file, a packet or a pipe, or out of one into a process,
//! each gets a new number as its taint. What its taint was until then are its *parents*. Between
//! the edges the taint engine carries the numbers, through programs and the kernel alike. So one
//! replay builds a graph of bytes, and either question is a walk over it.
//!
//! ```text
//! first replay:  traffic --> survey --> which bytes are meant, and what can reach them at all
//! second replay: traffic --> tracer --> graph --> answer
//! ```
//!
//! Only tainted instructions are slow, so few bytes are numbered that have no parents. Forwards
//! those are the bytes in question. Backwards they are the inputs that `reach` cannot rule out.

mod answer;
mod error;
mod graph;
mod numbering;
mod place;
mod reach;
mod survey;
mod tracer;
mod traffic;

use std::ops::Range;

use relog_introspect::Text;
use relog_introspect::scripts::Stacks;
use relog_recording::Reader;
use relog_replay::Moment;
pub use relog_taint_engine::Linkage;

use crate::io::Progress;
pub use answer::{Bytes, Gap, Lineage, Part, Step};
pub use error::LineageError;
pub use graph::Action;
pub use place::{BadPlace, Place};
pub use survey::Survey;

/// Which way to follow the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// To what they were made from.
    Backwards,
    /// To what was made from them.
    Forwards,
}

/// Which bytes of a place are meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selection {
    /// As many of these as it has.
    Range(Range<u64>),
    /// The only ones that spell this text, which is not empty.
    Matching(Text),
}

/// A question.
#[derive(Clone, Debug)]
pub struct Query {
    /// Where the bytes are.
    pub place: Place,
    /// Which they are.
    pub selection: Selection,
    /// When they are there. By default, in the end.
    pub at: Option<Moment>,
    /// Which way to follow them.
    pub way: Way,
    /// Which dependencies count.
    pub linkage: Linkage,
}

/// Finds the bytes in question, in one replay.
pub fn locate(
    recording: &Reader,
    query: Query,
    progress: Progress,
) -> Result<Survey, LineageError> {
    Survey::take(recording, query, progress)
}

/// Follows them, in another. `stacks` gives the lines of the steps, and the addresses of symbols.
pub fn follow(
    recording: &Reader,
    survey: &Survey,
    stacks: &mut Stacks,
    progress: Progress,
) -> Result<Lineage, LineageError> {
    let trace = tracer::trace(recording, survey, stacks, progress)?;
    Ok(Lineage::new(&trace, &survey.query)?)
}
