//! The `slicers` crate of relog.
