//! Bounds on what a file may ask of its reader. A [`Writer`](crate::Writer) keeps within them.

/// The most bytes in a chunk's payload, both as stored and after decompression.
pub const CHUNK_BYTES: usize = 16 << 20;

/// The most stages listed in a header.
pub(crate) const STAGES: usize = 1 << 10;

/// The most kept intervals listed in a summary.
pub(crate) const INTERVALS: usize = 1 << 18;

/// The most entries in the index. A longer recording lists only some of its older states.
pub(crate) const INDEX_ENTRIES: usize = 1 << 19;
