//! The file format of recordings: a container of checksummed chunks that knows nothing of CPUs.
//!
//! ```text
//! magic, version | Header | State, Memory, Map, Events and Data chunks ... | Summary | End
//!                                                                             ^--------'
//! ```
//!
//! A [`Writer`] appends chunks, each with a [`Kind`] and a guest time in nanoseconds. A [`Reader`]
//! walks them in order or jumps to one by its [`ChunkId`]. What a chunk holds is the business of
//! the crate that wrote it; [`encode`], [`decode`] and [`take`] are the shared way to serialise it.
//!
//! The summary chunk carries an index of the [`Kind::State`] chunks, so opening a file costs the
//! same however long it is. A file that was cut short has no summary: the reader rebuilds the index
//! by scanning and stops at the last whole chunk. docs/format.md is the specification.

#![forbid(unsafe_code)]

mod chunk;
mod codec;
mod error;
mod header;
mod index;
pub mod limits;
mod reader;
mod source;
#[cfg(test)]
mod tests;
mod writer;

pub use chunk::{Chunk, ChunkId, Kind};
pub use codec::{at_most, decode, encode, encoded_size, take};
pub use error::{Error, Result};
pub use header::{FORMAT_VERSION, Header, Level, Origin, Summary};
pub use index::{IndexEntry, Usage};
pub use reader::{Chunks, Reader};
pub use writer::{Effort, Writer};
