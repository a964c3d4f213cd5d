//! The file format of recordings: a container of checksummed chunks, and the schema of each version.
//!
//! ```text
//! magic, version | Header | State, Memory, Map, Events and Data chunks ... | Summary | End
//!                                                                             ^--------'
//! ```
//!
//! A [`Writer`] appends chunks, each with a [`Kind`] and a guest time in nanoseconds. A [`Reader`]
//! walks them in order or jumps to one by its [`ChunkId`]. What a chunk holds is declared in
//! [`wire`] for each [`Version`], and serialised with [`encode`], [`decode`] and [`take`].
//!
//! The summary chunk carries an index of the [`Kind::State`] chunks, so opening a file costs the
//! same however long it is. A file that was cut short has no summary: the reader rebuilds the index
//! by scanning and stops at the last whole chunk. docs/format.md is the specification.

#![forbid(unsafe_code)]

mod body;
mod chunk;
mod codec;
mod costs;
mod damage;
mod error;
mod header;
mod identity;
mod index;
pub mod limits;
mod reader;
mod source;
mod summary;
#[cfg(test)]
mod tests;
mod version;
pub mod wire;
mod writer;

pub use chunk::{Chunk, ChunkId, Kind};
pub use codec::{at_most, decode, encode, encoded, take};
pub use costs::{Activity, Costs, KeptOut, Obstacle};
pub use error::{Error, Result};
pub use header::{Header, Level, Origin};
pub use identity::Identity;
pub use index::{IndexEntry, Usage};
pub use reader::{Chunks, Reader};
pub use summary::Summary;
pub use version::Version;
pub use writer::{Effort, Writer};
