//! The history index: who wrote these bytes, and who called this function.
//!
//! Storing every write would take more space than any disk has, so `build` cuts a process slice
//! into `epochs` of a few million instructions. For each it stores a slice that replays on its own,
//! and a `footprint`: which bytes were written and which were run. A `query` replays only
//! the epochs whose footprint has its `target`, with the `player`, and `sources` names the code.
//! docs/history-index.md describes `schema.sql`.

mod build;
mod database;
mod epochs;
mod footprint;
mod player;
mod query;
mod sources;
mod target;

use std::path::PathBuf;

pub(crate) use build::Indexing;
pub use build::build_index;
pub use query::{Action, Answer, Index};
pub use target::{BadTarget, Target};

/// Why an index cannot be built or asked. The messages read well after a file's name.
#[derive(Debug, thiserror::Error)]
pub enum IndexError {
    /// A replay failed.
    #[error(transparent)]
    Replay(#[from] relog_replay::Error),
    /// The relogger that measures what a slice would hold failed.
    #[error(transparent)]
    Stage(#[from] relog_slicers::internal::Error),
    /// A recording cannot be read.
    #[error(transparent)]
    Recording(#[from] relog_recording::Error),
    /// SQLite failed.
    #[error("the index cannot be used: {0}")]
    Database(#[from] rusqlite::Error),
    /// A file cannot be read or written.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The input is a machine recording.
    #[error("this is a whole machine; first cut out a process with: relog slice --process P")]
    NotProcesses,
    /// The file is something else.
    #[error("this is not an index; make one from a process slice with: relog index FILE -o DB")]
    NotAnIndex,
    /// The schema is of another version, or was changed.
    #[error(
        "this index has another schema than this relog writes; make it again with: relog index"
    )]
    OtherSchema,
    /// The recording has been replaced, so positions in answers would mislead.
    #[error(
        "this index does not belong to {0:?}, which has changed since; make it again with: relog index"
    )]
    Stale(PathBuf),
    /// No program or library has the symbol.
    #[error("no program or library of the indexed processes has a symbol {0}")]
    UnknownSymbol(String),
}

type Result<T = ()> = std::result::Result<T, IndexError>;
