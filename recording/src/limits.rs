//! Bounds on what a file may ask of its reader. A [`Writer`](crate::Writer) keeps within them.

use crate::wire::v1;

/// The most bytes in a chunk's payload, both as stored and after decompression.
pub const CHUNK_BYTES: usize = 16 << 20;

/// The most kept intervals listed in a summary.
pub(crate) const INTERVALS: usize = v1::MOST_INTERVALS;

/// The most entries in the index. A longer recording lists only some of its older states.
pub(crate) const INDEX_ENTRIES: usize = v1::MOST_INDEX_ENTRIES;
